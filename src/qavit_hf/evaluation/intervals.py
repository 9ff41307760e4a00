"""Confidence intervals for a mean over questions, some of which share an image."""

from collections.abc import Hashable, Sequence
from statistics import NormalDist

import numpy as np

CONFIDENCE = 0.95
_RESAMPLES = 2000


def confidence_interval(
    scores: Sequence[float], images: Sequence[Hashable], bounds: tuple[float, float] = (0.0, 1.0)
) -> tuple[float, float]:
    """Give a 95% interval for the mean score, by a bootstrap that draws whole images.

    Questions about one image tend to fail together, so drawing questions would give too narrow an interval.
    The same input always gives the same interval.

    Args:
        scores: One per question.
        images: For each question, any value that is equal for questions about the same image.
        bounds: The lowest and highest score that a question can have.
    """
    if len(scores) != len(images) or not len(scores):
        raise ValueError(f"Need one image for each of one or more scores, got {len(images)} for {len(scores)}.")
    numbers: dict[Hashable, int] = {}
    image = np.array([numbers.setdefault(key, len(numbers)) for key in images])
    totals, sizes = np.bincount(image, np.asarray(scores, float)), np.bincount(image)
    tail = (1 - CONFIDENCE) / 2

    if np.ptp(totals / sizes) < 1e-12:
        # A bootstrap would claim certainty. Allow the largest share of other images that so few could have missed.
        mean, unseen = float(totals.sum() / sizes.sum()), 1 - tail ** (1 / len(numbers))
        return mean - unseen * (mean - bounds[0]), mean + unseen * (bounds[1] - mean)

    generator = np.random.default_rng(0)
    draws = (generator.integers(len(numbers), size=len(numbers)) for _ in range(_RESAMPLES))
    tail = _widened(tail, len(numbers))
    low, high = np.quantile([totals[draw].sum() / sizes[draw].sum() for draw in draws], [tail, 1 - tail])
    return float(low), float(high)


def _widened(tail: float, samples: int) -> float:
    """Shrink the tails, as plain percentiles are too narrow on few samples: the expanded percentile interval."""
    normal, freedom = NormalDist(), samples - 1
    z = normal.inv_cdf(tail)
    # Student's quantile, by its series in 1 / freedom.
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return normal.cdf(t * (samples / freedom) ** 0.5)
