import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qavit_hf.evaluation import confidence_interval


def test_independent_questions_get_the_textbook_interval():
    assert confidence_interval([0, 1] * 200, range(400)) == pytest.approx((0.451, 0.549), abs=0.006)


def test_asking_each_question_ten_times_does_not_narrow_the_interval():
    scores, images = [0, 1, 1, 0.3] * 10, list(range(40))
    assert confidence_interval(scores * 10, images * 10) == pytest.approx(confidence_interval(scores, images))


def test_the_interval_usually_holds_the_true_score_when_images_differ_in_difficulty():
    generator, images = np.random.default_rng(0), np.repeat(np.arange(60), 8)
    samples = (generator.random(480) < generator.beta(0.5, 0.5, 60)[images] for _ in range(40))
    intervals = [confidence_interval(sample, images) for sample in samples]
    assert sum(low <= 0.5 <= high for low, high in intervals) >= 35


def test_a_perfect_score_on_few_images_is_not_certain():
    assert confidence_interval([1] * 10, range(10)) == pytest.approx((0.6915, 1), abs=1e-4)
    assert confidence_interval([1, 0], ["one image"] * 2) == pytest.approx((0.0125, 0.9875))


def test_scores_and_images_must_pair_up():
    with pytest.raises(ValueError, match="got 1 for 2"):
        confidence_interval([0, 1], [0])


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4)), min_size=1, max_size=12))
def test_the_interval_surrounds_the_score(rows):
    scores, images = zip(*rows, strict=True)
    low, high = confidence_interval(scores, images)
    assert 0 <= low <= high <= 1
    assert low - 1e-9 <= np.mean(scores) <= high + 1e-9


def test_few_images_widen_the_interval_as_students_t_does():
    scores = np.linspace(0, 1, 8)
    margin = 2.365 * scores.std(ddof=1) / 8**0.5
    assert confidence_interval(scores, range(8)) == pytest.approx((0.5 - margin, 0.5 + margin), abs=0.03)
