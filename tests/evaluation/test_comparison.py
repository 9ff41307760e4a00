import json
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from PIL import Image

from qavit_hf.cli import main
from qavit_hf.evaluation import compare, write_comparison_page


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_pairing_finds_a_gain_that_the_two_intervals_hide(evaluation_of):
    a, b = evaluation_of(["yes"] * 50 + ["no"] * 50), evaluation_of(["yes"] * 58 + ["no"] * 42)
    comparison = compare(a, replace(b, predictions=b.predictions[::-1]))
    assert b.interval[0] < a.interval[1]
    assert 0 < comparison.interval[0] < comparison.difference == pytest.approx(0.08)
    assert (comparison.a_better, comparison.b_better) == (0, 8)
    assert "B is better" in str(comparison)
    assert compare(b, a).interval == pytest.approx([-bound for bound in comparison.interval[::-1]])


def test_a_run_does_not_differ_from_itself(evaluation_of):
    comparison = compare(*[evaluation_of(["yes", "no"])] * 2)
    assert (comparison.difference, comparison.interval, comparison.disagreements) == (0, (0, 0), [])


def test_two_wins_out_of_two_prove_nothing(evaluation_of):
    assert "no clear difference" in str(compare(evaluation_of(["no", "no"]), evaluation_of(["yes", "yes"])))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"ids": [5, 6]}, "no question id in common"),
        ({"ids": [0, 6]}, "--common"),
        ({"references": ("no",)}, "different data"),
        ({"question": "Why?"}, "different data"),
        ({"metric": "anls"}, "exact_match and anls"),
    ],
)
def test_runs_that_cannot_be_paired_are_refused(evaluation_of, other, message):
    with pytest.raises(ValueError, match=message):
        compare(evaluation_of(["yes", "no"]), evaluation_of(["yes", "no"], **other))


def test_a_part_of_the_questions_can_be_compared_under_another_metric(evaluation_of):
    a, b = evaluation_of(["no", "no", "no"]), evaluation_of(["yess", "yes"], metric="anls")
    assert compare(a, b, metric="anls", common=True, types=["even"]).difference == 0.75


def test_unlabelled_runs_still_show_where_they_disagree(evaluation_of):
    comparison = compare(evaluation_of(["a", "b"], references=()), evaluation_of(["a", "c"], references=()))
    assert comparison.difference is None
    assert [a.id for a, _ in comparison.disagreements] == [1]


def test_the_page_shows_the_largest_gaps_and_keeps_text_as_text(evaluation_of, pictures, tmp_path):
    text = '<script>alert("é")</script> &amp;'
    options = {"image": str(pictures[0]), "question": text + "?", "references": ("yes", text + " too")}
    options |= {"ids": ["<u>", "<s>", "<i>"], "settings": {"model": "<b>"}}
    a, b = evaluation_of(["same", "wrong", text], **options), evaluation_of(["same", "also wrong", "yes"], **options)
    write_comparison_page(compare(a, b), tmp_path / "page.html", limit=1)
    page = Page(tmp_path / "page.html")
    assert page.tags.count("img") == 1
    assert not {"script", "b", "i"} & set(page.tags)
    assert {text, text + "?", "id <i>"} <= set(page.texts)
    assert "also wrong" not in page.texts


def test_pictures_that_are_not_files_come_from_the_data(evaluation_of, tmp_path):
    comparison = compare(evaluation_of(["no"]), evaluation_of(["yes"]))
    with pytest.warns(UserWarning, match="1 of 1 pictures.*--data"):
        write_comparison_page(comparison, tmp_path / "page.html")
    picture = Image.new("RGB", (900, 90))
    write_comparison_page(comparison, tmp_path / "page.html", data=[{"image": picture, "question": "Is it?"}])
    assert Page(tmp_path / "page.html").tags.count("img") == 1
    assert picture.size == (900, 90)


def test_the_command_compares_folders_without_torch(evaluation_of, pictures, tmp_path):
    evaluation_of(["no", "yes", "no"], image=str(pictures[0])).save(tmp_path / "a")
    evaluation_of(["yes", "yes", "no"], image=str(pictures[0])).save(tmp_path / "b")
    (tmp_path / "ids.txt").write_bytes("0\r\n\r\n1\r\n".encode("utf-8-sig"))
    code = """
import sys
from _qavit_command import main
assert main(["compare", "a", "b", "--json", "--ids", "ids.txt", "--html", "page.html"]) == 0
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["difference"] == 0.5
    assert Page(tmp_path / "page.html").tags.count("img") == 1


def test_the_command_names_a_folder_without_results(tmp_path, capsys):
    assert main(["compare", str(tmp_path), str(tmp_path)]) == 1
    assert f"{tmp_path} holds no finished evaluation" in capsys.readouterr().err
