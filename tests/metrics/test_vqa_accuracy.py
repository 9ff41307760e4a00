import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qavit_hf.metrics import vqa, vqa_official


@pytest.mark.parametrize("metric", [vqa, vqa_official])
@pytest.mark.parametrize(("votes", "expected"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_votes_of_ten_annotators(metric, votes, expected):
    assert metric(["cat"], [["cat"] * votes + ["dog"] * (10 - votes)]).score == pytest.approx(expected)


def test_only_the_official_scorer_skips_normalisation_when_annotators_agree():
    references = [["black"] * 10, ["black"] * 9 + ["grey"]]
    assert vqa(["Black."] * 2, references).rows == (1, 1)
    assert vqa_official(["Black."] * 2, references).rows == (0, 1)


@pytest.mark.parametrize(
    ("prediction", "answer", "evalai", "official"),
    [
        ("The Two dogs!", "2 dogs", 1, 1),
        ("none", "0", 1, 1),
        ("dont\twalk\n", "don't walk", 1, 1),
        ("couldnt've", "couldn't've", 1, 1),
        ("im", "i'm", 0, 0),
        ("t-shirt", "t shirt", 1, 1),
        ("t-shirt - red", "tshirt red", 1, 1),
        ("1,000-2", "10002", 0, 1),
        ("red,white", "red white", 0, 1),
        ("dog's", "dog 's", 1, 0),
        ("-2", "2", 1, 1),
        ("3.5", "35", 0, 0),
        ("10 : 30", "10:30", 0, 0),
        ("x" + "." * 32, "x", 1, 1),
        ("x" + "." * 33, "x", 0, 0),
    ],
)
def test_normalisers_keep_the_official_rules(prediction, answer, evalai, official):
    references = [[answer] * 9 + ["other"]]
    assert (vqa([prediction], references).score, vqa_official([prediction], references).score) == (evalai, official)


@pytest.mark.parametrize("metric", [vqa, vqa_official])
def test_one_reference_is_refused(metric):
    with pytest.raises(ValueError, match=r"row 2 has one reference.*exact_match"):
        metric(["cat", "cat"], [["cat"] * 10, ["cat"]])


def test_too_few_references_for_full_marks_warn():
    with pytest.warns(UserWarning, match="cannot reach full"):
        assert vqa(["cat"], [["cat"] * 3]).score == pytest.approx(2 / 3)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from("xyz"), min_size=4, max_size=12))
def test_score_is_the_mean_over_leaving_one_annotator_out(answers):
    subsets = [answers[:i] + answers[i + 1 :] for i in range(len(answers))]
    expected = sum(min(subset.count("x") / 3, 1) for subset in subsets) / len(subsets)
    assert vqa(["x"], [answers]).score == pytest.approx(expected)
