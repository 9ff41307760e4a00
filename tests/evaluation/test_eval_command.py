import json

import pytest

from qavit_hf.cli import main
from qavit_hf.locking import lock_directory
from tests.tiny import tiny_host, tiny_model


@pytest.fixture
def command(tmp_path, data_file):
    for part in tiny_model("idefics3"):
        part.save_pretrained(tmp_path / "model")
    paths = ["--model", tmp_path / "model", "--data", data_file, "--out", tmp_path / "out"]
    return ["eval", *map(str, paths), "--device", "cpu", "--max-new-tokens", "2"]


def test_scores_go_to_standard_output_and_progress_to_standard_error(command, tmp_path, capsys):
    (tmp_path / "read.json").write_text("[10, 11]")
    command += ["--subset", f"read={tmp_path / 'read.json'}"]
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert [line.split(":")[0] for line in out.splitlines()] == ["exact_match", "  read"]
    assert "7/7" in err

    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads((tmp_path / "out" / "scores.json").read_text())
    assert main([*command, "--metric", "anls"]) == 1
    assert "--overwrite" in capsys.readouterr().err


def test_several_data_sets_get_a_folder_each(command, data_file, tmp_path, capsys):
    command += ["--data", f"again={data_file}", "--limit", "2", "--json"]
    assert main([*command, "--type", "odd"]) == 1
    assert "one data set" in capsys.readouterr().err
    assert main(command) == 0
    assert list(json.loads(capsys.readouterr().out)["data_sets"]) == ["questions", "again"]
    assert main(["compare", str(tmp_path / "out" / "questions"), str(tmp_path / "out" / "again"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["disagreements"] == 0


def test_a_stock_host_is_the_same_model_each_time(command, tmp_path, capsys):
    for part in tiny_host("idefics3"):
        part.save_pretrained(tmp_path / "host")
    command += ["--model", str(tmp_path / "host"), "--limit", "1"]
    assert (main(command), main(command)) == (0, 0)
    assert "already holds this evaluation" in capsys.readouterr().err


def test_a_locked_directory_fails_before_the_model_loads(command, tmp_path, capsys):
    with lock_directory(tmp_path / "out", "the first run"):
        assert main([*command, "--model", str(tmp_path / "missing")]) == 1
    assert "in use by the first run" in capsys.readouterr().err


def test_submission_ids_complete_a_finished_evaluation(command, tmp_path):
    (tmp_path / "test.json").write_text(json.dumps({"questions": [{"question_id": key} for key in (10, 99)]}))
    command += ["--benchmark", "vqav2", "--metric", "anls", "--limit", "1"]
    assert main(command) == main([*command, "--submission-ids", str(tmp_path / "test.json")]) == 0
    assert [entry["question_id"] for entry in json.loads((tmp_path / "out/submission.json").read_text())] == [10, 99]
