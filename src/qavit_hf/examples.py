"""The one record that the readers, the trainer, the evaluation and the command line share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Cues = dict[str, tuple[str, ...]]


@dataclass(frozen=True, slots=True)
class Example:
    """A question about an image, with the answers that count as right.

    Attributes:
        id: Unique within its data set, in the type that the data set gives it.
        image: Anything that `load_image` reads. It is not decoded until it is needed.
        question: The bare question. `None` marks a captioning example, whose prompt is drawn when it is used.
        answers: One per annotator, repeats kept; the captions of a captioning example; empty in an unlabelled split.
        weight: Scales the example's share of the training loss.
        type: The data set's own category for the question, if it has one.
        cues: Text about the image, by cue name. An empty cue was looked for and not found; a cue that is not named
            has yet to be extracted.
    """

    id: str | int
    image: Any
    question: str | None
    answers: tuple[str, ...] = ()
    weight: float = 1.0
    type: str | None = None
    cues: Mapping[str, tuple[str, ...]] | None = field(default=None, hash=False)
