"""What every metric takes and returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

References = Iterable[str | Sequence[str]]


@dataclass(frozen=True)
class Scores:
    """A metric's result: `rows` holds one score per prediction, and `score` is their mean."""

    score: float
    rows: tuple[float, ...] = field(repr=False)

    @classmethod
    def of(cls, rows: Iterable[float]) -> "Scores":
        scores = tuple(map(float, rows))
        return cls(fmean(scores), scores)

    def __float__(self) -> float:
        return self.score


def paired_rows(predictions: Iterable[str], references: References) -> list[tuple[str, tuple[str, ...]]]:
    """Pair each prediction with its references, of which a lone string is one. Errors count rows from 1."""
    if isinstance(predictions, str) or isinstance(references, str):
        raise TypeError("Pass one prediction and one list of references per row, as in (['cat'], [['cat', 'kitten']]).")
    predictions, references = list(predictions), list(references)
    if len(predictions) != len(references):
        raise ValueError(f"Got {len(predictions)} predictions and {len(references)} lists of references.")
    if not predictions:
        raise ValueError("There are no predictions to score.")

    rows = []
    for number, (prediction, given) in enumerate(zip(predictions, references, strict=True), 1):
        answers = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str | dict) else (given,)
        if not answers:
            raise ValueError(f"Row {number} has no references.")
        for text in (prediction, *answers):
            if not isinstance(text, str):
                raise TypeError(f"Row {number}: predictions and references must be strings, got {text!r}.")
        rows.append((prediction, answers))
    return rows
