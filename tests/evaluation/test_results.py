import json

import pytest

from qavit_hf.cli import main
from qavit_hf.evaluation import Evaluation, Suite, paper_averages
from qavit_hf.metrics import vqa_official


def test_results_survive_saving_and_score_alike_from_their_file(evaluation_of, tmp_path, capsys):
    evaluation = evaluation_of(["Yes.", "nö\u2028\n", "yes"], subsets={"first": [0]}, settings={"model": "m"})
    evaluation.save(tmp_path)
    assert Evaluation.load(tmp_path) == evaluation
    assert {path.name for path in tmp_path.iterdir()} == {"predictions.jsonl", "scores.json"}

    assert main(["score", str(tmp_path / "predictions.jsonl"), "--metric", "exact_match", "--json"]) == 0
    rescored, saved = json.loads(capsys.readouterr().out), json.loads((tmp_path / "scores.json").read_text())
    assert rescored == {key: saved[key] for key in rescored}
    with pytest.raises(FileExistsError):
        evaluation.save(tmp_path)


def test_a_folder_with_predictions_missing_is_refused(evaluation_of, tmp_path):
    evaluation_of(["yes", "no"]).save(tmp_path)
    file = tmp_path / "predictions.jsonl"
    file.write_text(file.read_text().splitlines()[0])
    with pytest.raises(ValueError, match="1 of 2 questions"):
        Evaluation.load(tmp_path)


def test_subsets_by_id_and_type(evaluation_of):
    evaluation = evaluation_of(["yes", "no", "yes", "yes"], subsets={"read": ["0", 1]})
    assert {name: subset.score for name, subset in evaluation.by_type.items()} == {"even": 1, "odd": 0.5}
    assert (evaluation.subsets["read"].score, evaluation.subsets["read"].questions) == (0.5, 2)
    assert evaluation.subset(ids=[0, 1], types="odd").score == 0


@pytest.mark.parametrize(
    ("selection", "message"),
    [({"ids": [9]}, "id '9'"), ({"types": ["count"]}, "'count'.*'even', 'odd'"), ({"ids": []}, "no questions")],
)
def test_a_selection_that_misses_is_an_error(evaluation_of, selection, message):
    with pytest.raises(ValueError, match=message):
        evaluation_of(["yes", "no"]).subset(**selection)


@pytest.mark.parametrize(
    ("benchmark", "key", "entry"),
    [
        ("vqav2", "7", {"question_id": 7, "answer": "yes"}),
        ("textvqa", 7, {"question_id": 7, "answer": "Yes."}),
        ("stvqa", 7, {"question_id": 7, "answer": "Yes."}),
        ("docvqa", "7", {"questionId": 7, "answer": "Yes."}),
        ("infographicvqa", 7, {"questionId": 7, "answer": "Yes."}),
        ("vizwiz", "VizWiz_test_00000000.jpg", {"image": "VizWiz_test_00000000.jpg", "answer": "Yes."}),
        ("vizwiz", "VizWiz_test_00000000", {"image": "VizWiz_test_00000000.jpg", "answer": "Yes."}),
        ("coco_captions", 7, {"image_id": 7, "caption": "Yes."}),
        ("textcaps", "0012345678901234", {"image_id": "0012345678901234", "caption": "Yes."}),
    ],
)
def test_an_unlabelled_split_gets_its_servers_submission(evaluation_of, tmp_path, benchmark, key, entry):
    evaluation = evaluation_of(["Yes."], ids=[key], references=(), benchmark=benchmark)
    evaluation.save(tmp_path)
    assert (evaluation.score, evaluation.interval) == (None, None)
    assert json.loads((tmp_path / "submission.json").read_text()) == [entry]


def test_vqav2_answers_are_submitted_as_the_official_scorer_credits_them(evaluation_of, tmp_path):
    evaluation_of(["Two.", "A dog.", "None", "Men's"], references=(), benchmark="vqav2").save(tmp_path)
    submitted = [entry["answer"] for entry in json.loads((tmp_path / "submission.json").read_text())]
    assert vqa_official(submitted, [[answer] * 10 for answer in ("2", "dog", "0", "men's")]).score == 1


@pytest.mark.parametrize("benchmark", ["docvqa", "vizwiz", "coco_captions"])
def test_real_submissions_are_reproduced(test_data, evaluation_of, tmp_path, benchmark):
    real = json.loads((test_data / "formats" / benchmark / "submission.json").read_bytes())
    ids, answers = zip(*(entry.values() for entry in real), strict=True)
    evaluation_of(answers, ids=ids, references=(), benchmark=benchmark).save(tmp_path)
    assert json.loads((tmp_path / "submission.json").read_text()) == real


def test_averages_are_those_of_the_papers_tables():
    base = {"vqav2": 71.7, "coco_captions": 114.9, "textvqa": 45.0, "stvqa": 51.1, "textcaps": 96.1, "vizwiz": 23.9}
    assert paper_averages(base) == pytest.approx({"general": 93.3, "scene_text": 72.1}, abs=0.05)
    assert paper_averages({"docvqa": 44.1, "infographicvqa": 32.1, "vqav2": 70}) == pytest.approx({"documents": 38.1})


def test_an_average_needs_one_score_for_each_of_its_benchmarks(evaluation_of):
    runs = {"a": evaluation_of(["yes"], benchmark="docvqa"), "b": evaluation_of(["no"], benchmark="infographicvqa")}
    assert Suite(runs).averages == {"documents": 0.5}
    assert Suite(runs | {"again": runs["a"]}).averages == {}
    assert Suite(runs | {"a": evaluation_of(["yes"], references=(), benchmark="docvqa")}).averages == {}
