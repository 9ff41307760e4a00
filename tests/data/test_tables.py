import csv
import io
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from qavit_hf.data import DataError, load_examples

CLEAN = "image,question,answer\na.png,How much?,1.50\nb.png,Who?,007\n"
HEADER = ["image", "question", "answer"]


def read(path, **options):
    return [(Path(e.image).name, e.question, e.answers) for e in load_examples(path, **options)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("How much", "How\xa0much"),
        CLEAN.replace("image,question,answer", "File Name,QUESTION,Answer(s)"),
        CLEAN.replace("a.png", r"C:\Users\me\photos\a.png").replace("b.png", r".\B.PNG"),
        CLEAN.replace(".png", ""),
        CLEAN.replace("b.png", "image,question,answer\nb.png"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        "Shelf survey, March\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        ",image,question,answer\n0,a.png,How much?,1.50\n1,b.png,Who?,007",
    ],
    ids=repr,
)
def test_ways_of_saving_a_table_make_no_difference(write, content):
    assert read(write("t.csv", content)) == [("a.png", "How much?", ("1.50",)), ("b.png", "Who?", ("007",))]


@pytest.mark.parametrize("answer", ["None", "NA", "N/A", "null", "nan", "true", "2020-01-05", "red; blue", '["a"]'])
def test_answers_stay_as_typed(write, answer):
    assert read(write("t.csv", f"image,question,answer\na.png,Q,{answer}\n"))[0][2] == (answer,)


@pytest.mark.parametrize(
    ("encoding", "answer"),
    [
        ("cp1252", "£5"),
        ("cp1252", "it’s"),
        ("cp1252", "naïve crème brûlée, 5°C"),
        ("cp1250", "Żółta łódź na zdjęciu"),
        ("cp1254", "Fotoğraftaki ışık kırmızı"),
        ("cp949", "사진 속 자동차는 빨간색"),
        ("big5", "照片中的汽車是紅色"),
        ("utf-16", "5 €"),
        ("cp1251", "Какого цвета машина на фото"),
        ("cp932", "この看板には何と書いてありますか"),
    ],
)
def test_legacy_encodings_are_read_with_a_note(write, encoding, answer):
    path = write("t.csv", f"image;question;answer\na.png;What does it say?;{answer}\n".encode(encoding))
    with pytest.warns(UserWarning, match=r"t\.csv is read as .*--encoding"):
        assert read(path)[0][2] == (answer,)


@pytest.mark.filterwarnings("ignore:.*is read as")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_can_follow_much_ascii(write, encoding):
    content = "image,question,answer\n" + f"a.png,{'Q' * 999},A\n" * 300 + "a.png,Q,crème brûlée\n"
    assert read(write("t.csv", content.encode(encoding)))[-1][2] == ("crème brûlée",)


def test_a_named_encoding_is_used_and_checked(write):
    path = write("t.csv", "image,question,answer\na.png,Q,Łódź\n".encode("cp1250"))
    assert read(path, encoding="cp1250")[0][2] == ("Łódź",)
    for wrong in ("utf-8", "no-such"):
        with pytest.raises(DataError, match=r"t\.csv"):
            read(path, encoding=wrong)


@pytest.mark.parametrize("seed", range(30))
def test_any_text_survives_a_csv_writer(write, seed):
    rng = random.Random(seed)
    alphabet = rng.choice(["ab0.,;\t|\"' \né€", "唬链羚鼎扁井废当", "€£°±½"])

    def text():
        return "".join(rng.choices(alphabet, k=rng.randrange(40))).strip() or "x"

    rows = [["a.png", text(), text()] for _ in range(rng.randint(1, 12))]
    buffer = io.StringIO()
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    csv.writer(buffer, delimiter=rng.choice(",;\t|"), quoting=quoting).writerows([HEADER, *rows])
    path = write("t.csv", buffer.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    assert read(path) == [(image, question, (answer,)) for image, question, answer in rows]


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("answer_1,answer_2,answer_3", "red,,blue", {}),
        ("Answer,Answer 2", "red,blue", {}),
        ("answer,answer", "red,blue", {}),
        ("answers", "\"['red', 'blue']\"", {}),
        ("answers", '"[""red"", ""blue""]"', {}),
        ("gold1,gold2,answer", "red,blue,no", {"answer_column": "gold"}),
    ],
)
def test_several_answers(write, header, cells, options):
    assert read(write("t.csv", f"image,question,{header}\na.png,Q,{cells}\n"), **options)[0][2] == ("red", "blue")


def test_stray_quotes_in_a_tsv_are_text(write):
    rows = 'image\tquestion\tanswer\na.png\t"Stop" or go?\t"go\nb.png\tHow wide?\t5"\na.png\tWho?\tme\n'
    assert [row[1:] for row in read(write("t.tsv", rows))] == [
        ('"Stop" or go?', ('"go',)),
        ("How wide?", ('5"',)),
        ("Who?", ("me",)),
    ]


def test_all_faults_are_reported_together_by_row(write):
    write("empty.png", b"")
    rows = ["Title", "image,question,answer", "a.png,Q,A", "gone.png,Q,A", "a.png,Red, or blue?,red", "", "a.png,,A"]
    path = write("t.csv", "\n".join([*rows, "a.png,Q,", 'a.png,"Q,A', "empty.png,Q,A", ",Q,A", "b.png,Q,A"]))
    with pytest.raises(DataError) as caught:
        load_examples(path)
    causes = {4: "gone.png", 5: "beyond", 7: "question", 8: "no answer", 9: "quote", 10: "empty file", 11: "no image"}
    for problem, (row, cause) in zip(caught.value.problems, causes.items(), strict=True):
        assert problem.startswith(f"t.csv row {row}: ") and cause in problem and problem in str(caught.value)
    with pytest.warns(UserWarning, match="7 bad rows, left out"):
        kept = load_examples(path, skip_bad_rows=True)
    assert [kept.where(i) for i in range(len(kept))] == ["t.csv row 3", "t.csv row 12"]


def test_unknown_columns_can_be_named(write):
    path = write("t.csv", "Bild;Frage;Antwort;Nr\na.png;Was?;das;x1\n")
    with pytest.raises(DataError, match=r"'Bild', 'Frage'.*--image-column"):
        load_examples(path)
    with pytest.warns(UserWarning, match="unlabelled.*Antwort"):
        load_examples(path, image_column="bild", question_column="frage")
    (example,) = load_examples(
        path, image_column="bild", question_column="frage", answer_column="antwort", id_column="nr"
    )
    assert (example.id, example.question, example.answers) == ("x1", "Was?", ("das",))
    with pytest.raises(DataError, match="no column 'gold'"):
        load_examples(write("u.csv", CLEAN), answer_column="gold")


@pytest.mark.parametrize("options", [{}, {"answer_column": "answer"}])
def test_answers_without_questions_are_not_taken_for_captions(write, options):
    with pytest.raises(DataError, match="no question column"):
        load_examples(write("t.csv", "image,text,answer\na.png,Who?,me\n"), **options)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("image,question,answer,question2,answer2\na.png,Q,A,R,B", "several question columns"),
        (bytes(range(32)) * 9, "not text"),
    ],
)
def test_tables_that_would_be_misread_are_refused(write, content, cause):
    with pytest.raises(DataError, match=cause):
        load_examples(write("t.csv", content))


def test_captions_are_gathered_by_image(write):
    path = write("t.csv", "image,caption\na.png,one\nb.png,two\na.png,three\n")
    assert read(path) == [("a.png", None, ("one", "three")), ("b.png", None, ("two",))]


@pytest.mark.parametrize("content", ["", "\n\n", "image,question,answer\n"])
def test_a_table_without_rows_is_an_error(write, content):
    with pytest.raises(DataError, match="no examples"):
        load_examples(write("t.csv", content))


def test_workbook_cells_read_as_they_are_shown(workbook):
    shown = {
        "1.50": (1.5, "0.00"),
        "007": (7, "000"),
        "50%": (0.5, "0%"),
        "$1,200.00": (1200, '"$"#,##0.00'),
        "3.5 €": (3.5, "0.0#\\ [$€-407]"),
        "12": (12, "General"),
        "0.3": (0.1 + 0.2, "General"),
        "9:30": (9.5 / 24, "h:mm"),
        "TRUE": True,
        "None": "None",
    }
    rows = [["Survey"], [], ["", *HEADER], *(["", "a.png", "Q", value] for value in shown.values())]
    examples = load_examples(workbook({"Notes": [["Read me"]], "Data": rows}))
    assert [example.answers[0] for example in examples] == list(shown)
    assert examples.where(0) == "book.xlsx row 4"


def test_workbook_dates_get_a_note(workbook):
    with pytest.warns(UserWarning, match="dates, first in row 2"):
        assert read(workbook({"S": [HEADER, ["a.png", "Q", (43835, "dd/mm/yyyy")]]}))[0][2] == ("2020-01-05",)


def test_merged_cells_fill_their_rows(workbook):
    path = workbook({"S": [HEADER, ["a.png", "Q1", "A"], ["", "Q2", "B"]]}, merged=["A2:A3"])
    assert [row[0] for row in read(path)] == ["a.png", "a.png"]


def test_a_workbook_with_several_tables_needs_a_sheet(workbook):
    path = workbook({"One": [HEADER, ["a.png", "Q", "A"]], "Two": [HEADER, ["b.png", "Q", "B"]]})
    with pytest.raises(DataError, match=r"\['One', 'Two'\].*--sheet"):
        load_examples(path)
    assert read(path, sheet="Two") == [("b.png", "Q", ("B",))]


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.pdf"])
def test_a_file_of_the_wrong_kind_is_named(write, name):
    with pytest.raises(DataError, match=name):
        load_examples(write(name, CLEAN))


def test_parquet_numbers_read_as_they_print(write):
    path = write("t.parquet", b"")
    answers = pa.array([0.1, 2.0], pa.float32())
    pq.write_table(pa.table({"image": ["a.png", "b.png"], "question": ["Q", "R"], "answer": answers}), path)
    assert read(path) == [("a.png", "Q", ("0.1",)), ("b.png", "R", ("2",))]
