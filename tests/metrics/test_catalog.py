import json

import pytest

from qavit_hf.examples import Example
from qavit_hf.metrics import EVALUATE_SCRIPT, METRICS, anls, default_metric, load_metric

PREDICTIONS = ["two dogs run", "a red bus"]
REFERENCES = [["two dogs run"] * 3 + ["dogs"], ["red bus", "the bus", "bus", "a blue bus"]]


@pytest.mark.parametrize(
    ("question", "answers", "benchmark", "expected"),
    [
        ("?", ["cat"], None, "exact_match"),
        ("?", ["cat", "kitten", "tabby", "feline"], None, "exact_match"),
        ("?", ["cat", "cat", "cat", "dog", "cat"], None, "vqa"),
        ("?", list("abcdefghij"), None, "vqa"),
        ("?", ["cat"] * 10, "textvqa", "vqa"),
        ("?", ["cat"], "vqav2", "exact_match"),
        ("?", [], "vizwiz", "vqa"),
        ("?", ["cat"], "docvqa", "anls"),
        ("?", ["5"], "chartqa", "relaxed_accuracy"),
        (None, ["a cat"] * 5, None, "cider"),
    ],
)
def test_default_metric_suits_the_data(question, answers, benchmark, expected):
    assert default_metric([Example(1, "a.png", question, tuple(answers))], benchmark) == expected


def test_one_question_with_a_single_answer_rules_out_voting():
    assert default_metric([Example(1, "a.png", "?", ("cat",) * 10), Example(2, "a.png", "?", ("x",))]) == "exact_match"


def test_captions_mixed_with_questions_have_no_default():
    with pytest.raises(ValueError, match="mixes 1 captioning"):
        default_metric([Example(1, "a.png", None, ("a cat",)), Example(2, "a.png", "?", ("cat",))])


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize(
    ("predictions", "references", "error", "message"),
    [
        ([], [], ValueError, "no predictions"),
        (["a"], [["a"], ["b"]], ValueError, "1 predictions and 2"),
        (["a"], [[]], ValueError, "Row 1 has no references"),
        ("ab", ["a", "b"], TypeError, "per row"),
        ([None], [["a"]], TypeError, "Row 1.*None"),
        (["5"], [5], TypeError, "Row 1.*5"),
    ],
)
def test_bad_input_is_refused(name, predictions, references, error, message):
    with pytest.raises(error, match=message):
        METRICS[name](predictions, references)


def test_a_lone_string_is_one_reference_not_its_characters():
    assert anls(["8", "85"], ["85", "85"]).rows == (0.5, 1)


@pytest.mark.parametrize("name", METRICS)
def test_evaluate_modules_agree_with_the_functions(name, tmp_path):
    module = load_metric(name, cache_dir=str(tmp_path))
    for prediction, references in zip(PREDICTIONS, REFERENCES, strict=True):
        module.add_batch(predictions=[prediction], references=[references])
    scores = METRICS[name](PREDICTIONS, REFERENCES)
    assert module.compute(per_row=True) == {name: scores.score, f"{name}_rows": list(scores.rows)}


def test_evaluate_loads_and_combines_the_script(tmp_path, monkeypatch):
    import evaluate

    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", True)
    both = evaluate.combine(
        [evaluate.load(EVALUATE_SCRIPT, name, cache_dir=str(tmp_path)) for name in ("anls", "exact_match")]
    )
    assert both.compute(predictions=["helo"], references=["hello"]) == {"anls": 0.8, "exact_match": 0}


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'bleu'.*vqa_official"):
        load_metric("bleu")


@pytest.mark.parametrize(
    ("file", "name", "scorer"),
    [
        *[
            (file, name, scorer)
            for file in ("vqa_accuracy", "vqa_accuracy_evalai", "vqa_accuracy_vizwiz")
            for name, scorer in (("vqa", "evalai"), ("vqa_official", "vqa_2021"))
        ],
        ("anls", "anls", "rrc"),
        ("relaxed_accuracy", "relaxed_accuracy", "pix2struct"),
        ("cider", "cider", "pycocoevalcap"),
    ],
)
def test_every_row_matches_the_official_scorer(test_data, file, name, scorer):
    rows = [json.loads(line) for line in (test_data / "scores" / f"{file}.jsonl").read_bytes().splitlines()]
    scores = METRICS[name]([row["prediction"] for row in rows], [row["references"] for row in rows])
    assert scores.rows == pytest.approx([row["scores"][scorer] for row in rows], abs=1e-9)
