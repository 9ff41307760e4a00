import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qavit_hf.metrics import anls, exact_match, relaxed_accuracy


@pytest.mark.parametrize(
    ("prediction", "answers", "expected"),
    [
        ("helo", ["hello"], 0.8),
        (" Hello  World", ["hello world"], 1),
        ("ab", ["ac"], 0.5),
        ("abc", ["axy"], 0),
        ("helo", ["bye", "hello"], 0.8),
        ("helo      ", ["hello"], 0.9),
        ("straße", ["strabe"], 6 / 7),
        ("", ["hello"], 0),
        ("", [""], 1),
    ],
)
def test_anls(prediction, answers, expected):
    assert anls([prediction], [answers]).score == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "answer", "expected"),
    [
        ("105", "100", 1),
        ("100", "105.2", 1),
        ("105.2", "100", 0),
        ("-98", "-100", 1),
        ("12%", "0.12", 1),
        ("12%", "12", 0),
        ("0", "0", 1),
        ("0.0", "0", 0),
        ("2019", "2020", 1),
        ("1,000", "1000", 0),
        ("YES", "yes", 1),
        ("yes.", "yes", 0),
        ("nan", "nan", 0),
    ],
)
def test_relaxed_accuracy(prediction, answer, expected):
    assert relaxed_accuracy([prediction], [[answer]]).score == expected


@pytest.mark.parametrize(
    "pair",
    [
        (" The Table. ", "table"),
        ("Two.", "2"),
        ("twelve chairs", "12 chairs"),
        ("a book,the scissor", "book, scissor"),
        ("garbage_bin", "garbage bin"),
        ("T-shirt", "t shirt"),
        ("1,000", "1000"),
        ("3.5.", "3.5"),
        ("−2", "-2"),
        ('"Stop."', "stop"),
        ("don’t", "dont"),
        ("U.S.A.", "usa"),
        ("St. Louis", "st louis"),
        ("A.", "a"),
        ("cafe\u0301", "CAFÉ"),
        ("猫。", "猫"),
    ],
)
def test_exact_match_ignores_spelling_without_meaning(pair):
    assert exact_match(pair, pair[::-1]).rows == (1, 1)


@pytest.mark.parametrize(
    "pair",
    [
        ("3.5", "35"),
        ("3,5", "35"),
        ("0,125", "125"),
        (".5", "5"),
        ("-2", "2"),
        ("1-2", "12"),
        ("10:30", "1030"),
        ("1/2", "12"),
        ("10²", "102"),
        ("007", "7"),
        ("50%", "50"),
        ("<5", ">5"),
        ("5'", '5"'),
        ("C++", "C"),
        ("A+", "A-"),
        ("A", "the"),
        ("A", ""),
        ("vitamin A", "vitamin"),
        ("A, B", "B"),
        ("?", "!"),
        ("none", "0"),
        ("book", "book, scissor"),
        ("red, green", "green, red"),
        ("कि", "का"),
    ],
)
def test_exact_match_keeps_meaning(pair):
    assert exact_match(pair, pair[::-1]).rows == (0, 0)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(max_size=12), st.text(max_size=12))
def test_any_text_matches_itself_and_scores_symmetrically(first, second):
    for metric in (anls, exact_match):
        assert metric([first], [[second, first]]).score == 1
        assert 0 <= metric([first], [[second]]).score == metric([second], [[first]]).score <= 1


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(-99999, 99999), st.integers(-99999, 99999), st.sampled_from([1, 10, 1000]))
def test_different_numbers_never_match_exactly(first, second, divisor):
    assert exact_match([f"{first / divisor:,}"], [str(second / divisor)]).score == (first == second)
