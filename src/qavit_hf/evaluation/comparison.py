"""The paired difference between two evaluations of the same questions."""

import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from ..metrics import get_metric
from .intervals import CONFIDENCE, confidence_interval
from .results import Evaluation, Prediction
from .selection import select, some_of


@dataclass(frozen=True)
class Comparison:
    """Two evaluations of the same questions, with their predictions in the same order.

    Attributes:
        difference: The score of `b` minus that of `a`; `None` if the questions have no references.
        interval: The difference's 95% confidence interval.
        a_better: How many questions `a` scores higher on; likewise `b_better`.
    """

    a: Evaluation
    b: Evaluation
    difference: float | None
    interval: tuple[float, float] | None
    a_better: int
    b_better: int
    names: tuple[str, str] = field(repr=False)

    @property
    def metric(self) -> str:
        return self.a.metric

    @property
    def disagreements(self) -> list[tuple[Prediction, Prediction]]:
        """The questions that were answered differently, with the largest gaps in score first."""
        pairs = zip(self.a.predictions, self.b.predictions, strict=True)
        return sorted(((a, b) for a, b in pairs if a.prediction != b.prediction), key=lambda pair: -abs(gain(*pair)))

    def __str__(self) -> str:
        lines = [f"A = {self.names[0]}, {self.a}", f"B = {self.names[1]}, {self.b}"]
        if self.difference is not None and self.interval is not None:
            low, high = self.interval
            verdict = "B is better" if low > 0 else "A is better" if high < 0 else "no clear difference"
            lines.append(f"B - A: {self.difference:+.4f} (95% interval {low:+.4f} to {high:+.4f}): {verdict}")
        lines.append(
            f"The answers differ on {len(self.disagreements)} of {len(self.a.predictions)} questions; "
            f"A scores higher on {self.a_better} and B on {self.b_better}."
        )
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "difference": self.difference,
            "interval": self.interval,
            "confidence": CONFIDENCE,
            "questions": len(self.a.predictions),
            "disagreements": len(self.disagreements),
            "a": {"name": self.names[0], "score": self.a.score, "interval": self.a.interval, "better": self.a_better},
            "b": {"name": self.names[1], "score": self.b.score, "interval": self.b.interval, "better": self.b_better},
        }


def gain(a: Prediction, b: Prediction) -> float:
    """How much higher `b` scores than `a`; 0 for a question without references."""
    return (b.score or 0.0) - (a.score or 0.0)


def compare(
    a: Evaluation | str | os.PathLike[str],
    b: Evaluation | str | os.PathLike[str],
    *,
    metric: str | None = None,
    ids: Collection[str | int] | None = None,
    types: Collection[str] | None = None,
    common: bool = False,
) -> Comparison:
    """Compare two evaluations, or their folders, question by question. A positive difference favours `b`.

    Args:
        metric: Score both again with this metric. It is needed if they were scored differently.
        ids: Compare only the questions with these ids.
        types: Compare only the questions of these types.
        common: Compare the questions that both answered. Without it, they must have answered the same ones.
    """
    names = (_name(a), _name(b))
    a, b = (run if isinstance(run, Evaluation) else Evaluation.load(run) for run in (a, b))
    if metric is None and a.metric != b.metric:
        raise ValueError(f"The runs were scored with {a.metric} and {b.metric}. Name one with --metric (metric=).")
    metric = metric or a.metric
    maximum = get_metric(metric).maximum

    in_a, in_b = ({str(row.id): row for row in run.predictions} for run in (a, b))
    shared = [row for key, row in in_a.items() if key in in_b]
    if not shared:
        raise ValueError("The runs have no question id in common.")
    if not common and (unpaired := sorted(in_a.keys() ^ in_b.keys())):
        raise ValueError(
            f"Only one of the runs answered the questions {some_of(unpaired)}. To compare the {len(shared)} that both "
            "answered, use --common (common=True)."
        )
    rows_a = select(shared, ids=ids, types=types)
    rows_b = [in_b[str(row.id)] for row in rows_a]
    _check_same_questions(rows_a, rows_b, captions=metric == "cider")
    if len(rows_a) == len(in_a) == len(in_b):
        _note_other_images(a, b)

    # Scored afresh, since a CIDEr score depends on which questions are scored with it.
    a = Evaluation.of(rows_a, metric, benchmark=a.benchmark, settings=a.settings)
    b = Evaluation.of(rows_b, metric, benchmark=b.benchmark, settings=b.settings)
    pairs = [pair for pair in zip(a.predictions, b.predictions, strict=True) if pair[0].references]
    gains = [gain(*pair) for pair in pairs]
    if not pairs:
        interval = None
    elif all(first.prediction == second.prediction for first, second in pairs):
        interval = (0.0, 0.0)
    else:
        interval = confidence_interval(gains, [row.image_index for row, _ in pairs], (-maximum, maximum))
    return Comparison(
        a=a,
        b=b,
        difference=fmean(gains) if gains else None,
        interval=interval,
        a_better=sum(value < 0 for value in gains),
        b_better=sum(value > 0 for value in gains),
        names=names,
    )


def _name(run: Evaluation | str | os.PathLike[str]) -> str:
    return (run.settings.get("model") or "unnamed model") if isinstance(run, Evaluation) else os.fspath(run)


def _check_same_questions(rows_a: list[Prediction], rows_b: list[Prediction], captions: bool) -> None:
    """Ids are often row numbers, which unrelated data sets share. A caption's prompt may differ, with the seed."""
    if unlike := [
        a.id
        for a, b in zip(rows_a, rows_b, strict=True)
        if sorted(a.references) != sorted(b.references) or (a.question != b.question and not captions)
    ]:
        raise ValueError(f"The runs had different data: other questions or references have the ids {some_of(unlike)}.")


def _note_other_images(a: Evaluation, b: Evaluation) -> None:
    # Not an error: comparing against blank or shuffled images is a usual control.
    first, second = (run.settings.get("fingerprint") for run in (a, b))
    if first and second and first["questions"] == second["questions"] and first["images"] != second["images"]:
        warnings.warn("The runs had the same questions, but not the same images.", stacklevel=3)
