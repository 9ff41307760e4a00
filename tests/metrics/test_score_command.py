import json
import subprocess
import sys

import pytest

from qavit_hf.cli import main

ROWS = [
    {"prediction": "Café.", "references": ["café"]},
    {"prediction": "two\u2028dogs", "references": ["2 dogs", "dogs"]},
    {"prediction": "", "references": "cat"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


@pytest.fixture
def score(tmp_path, capsys):
    def run(content, *options, metric="exact_match"):
        (tmp_path / "rows.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["score", str(tmp_path / "rows.jsonl"), "--metric", metric, *options])
        out, err = capsys.readouterr()
        return err if status else out

    return run


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        ("\r\n\r\n".join(LINES) + "\r\n").encode("utf-8-sig"),
        "\n".join(LINES).encode("utf-16"),
        json.dumps(ROWS, indent=2),
        "\n".join(LINES).replace("prediction", "Prediction").replace("references", "answers"),
    ],
)
def test_usual_spellings_of_a_file_score_alike(score, content):
    result = json.loads(score(content, "--per-row"))
    assert (result["metric"], result["score"], result["rows"]) == ("exact_match", pytest.approx(2 / 3), [1, 1, 0])


def test_plain_output_has_the_score_and_its_interval(score):
    assert score("\n".join(LINES)).startswith("exact_match: 0.6667 (95% interval ")


def test_numbers_stay_as_typed_and_vqa_answer_objects_are_read(score):
    content = '{"prediction": 1.50, "references": ["1.50"]}\n{"prediction": "7", "references": [{"answer": 7}]}'
    assert json.loads(score(content, "--json", metric="anls"))["score"] == 1


def test_rows_about_one_image_widen_the_interval(score):
    rows = [{"prediction": "ab"[i // 20 % 2], "references": "a"} for i in range(200)]
    apart = json.loads(score(json.dumps(rows), "--json"))["interval"]
    shared = json.loads(score(json.dumps([row | {"image": i // 20} for i, row in enumerate(rows)]), "--json"))
    assert shared["interval"][0] < apart[0] - 0.1


def test_bad_rows_are_reported_together(score):
    bad = ['{"prediction": null, "references": ["a"]}', '{"prediction": "a", "references": []}', '{"text": "a"}', "5"]
    message = score("\n".join([LINES[0], *bad]))
    assert [line.split(":")[0].strip() for line in message.splitlines()[1:]] == ["row 2", "row 3", "row 4", "row 5"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "has no rows"), (LINES[0] + '\n{"prediction": ', "line 2"), (bytes(range(32)) * 9, "not text")],
)
def test_unreadable_files_are_named(score, content, message):
    assert "rows.jsonl" in score(content) and message in score(content)


def test_the_encoding_is_detected_and_can_be_overridden(score):
    content = '{"prediction": "crème brûlée", "references": ["cr\\u00e8me br\\u00fbl\\u00e9e"]}'.encode("cp1252")
    assert json.loads(score(content, "--json"))["score"] == 1
    assert json.loads(score(content, "--json", "--encoding", "cp1251"))["score"] == 0
    assert "--encoding" in score(content, "--encoding", "utf-8")


def test_scoring_standard_input_needs_no_torch():
    code = """
import sys
from _qavit_command import main
sys.argv[1:] = ["score", "-", "--metric", "cider", "--json"]
try:
    main()
finally:
    assert not {"torch", "transformers"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", code], input="\n".join(LINES).encode(), capture_output=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["questions"] == 3
