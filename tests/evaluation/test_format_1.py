"""Evaluations and training runs that release 0.1 saved must load and resume."""

import json
import shutil

import pytest

from qavit_hf.evaluation import Evaluation, compare
from tests.fixtures.make_format_1_runs import ROWS, RUNS_DIRECTORY, create_trainer, run_evaluation

OTHER_ROWS = [ROWS[0] | {"question": "what is red?"}, *ROWS[1:]]


def test_a_finished_evaluation_is_returned(tmp_path):
    directory = shutil.copytree(RUNS_DIRECTORY / "finished", tmp_path / "out")
    with pytest.raises(FileExistsError, match=r"other questions\."):
        run_evaluation(directory, OTHER_ROWS)
    with pytest.warns(UserWarning, match="already holds this evaluation"):
        assert run_evaluation(directory) == Evaluation.load(RUNS_DIRECTORY / "finished")
    assert not compare(directory, run_evaluation(tmp_path / "new")).disagreements


def test_an_interrupted_evaluation_keeps_its_answers(tmp_path):
    journal = shutil.copytree(RUNS_DIRECTORY / "interrupted", tmp_path / "out") / "unfinished.jsonl"
    header, batch = journal.read_text().splitlines()
    journal.write_text(f"{header}\n{json.dumps([[index, text, 0.5] for index, text, _ in json.loads(batch)])}\n")
    with pytest.raises(FileExistsError, match=r"other questions\."):
        run_evaluation(journal.parent, OTHER_ROWS)
    resumed, expected = run_evaluation(journal.parent), Evaluation.load(RUNS_DIRECTORY / "finished")
    assert [row.probability == 0.5 for row in resumed.predictions] == [True, True, False]
    assert [row.prediction for row in resumed.predictions] == [row.prediction for row in expected.predictions]


def test_a_training_run_resumes(tmp_path):
    create_trainer(tmp_path, 1).train()
    shutil.copy(RUNS_DIRECTORY / "run.json", tmp_path / "checkpoint-1")
    (tmp_path / "checkpoint-1/data_history.bin").unlink()
    with pytest.raises(ValueError, match="its data"):
        create_trainer(tmp_path, 2, OTHER_ROWS).train(resume_from_checkpoint=True)
    for max_steps in (2, 3):
        assert create_trainer(tmp_path, max_steps).train(resume_from_checkpoint=True).global_step == max_steps
