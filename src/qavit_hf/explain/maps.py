"""Heat maps, and what their values measure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

STAGES = {"before": "before fusion", "after": "after fusion", "last": "last layer"}


@dataclass(frozen=True, eq=False)
class HeatMap:
    """A value for every patch, unscaled.

    Attributes:
        values: `(height, width)`, aligned with the explanation's `image`. 0 where the tower does not see.
        patches: Each tile's own `(rows, columns)` grid, in the order of the explanation's `boxes`.
        layer: For Grad-CAM, the tower layer whose output is read, or -1 for the embedding. For attention, its layer.
    """

    values: np.ndarray = field(repr=False)
    patches: tuple[np.ndarray, ...] = field(repr=False)
    layer: int


@dataclass(frozen=True, eq=False)
class AnswerMaps:
    """An answer, its probability, and its maps by stage: `"before"`, `"after"` and `"last"`.

    Attributes:
        attention: Empty where the question does not reach the tower. With one fused layer, it has `"before"` alone.
        words: The part of the question that `attention` is for, if one was chosen.
        question_off: The same with the question hidden from the tower, if that was asked for and there is a fusion.
    """

    question: str
    answer: str
    score: float
    grad_cam: dict[str, HeatMap]
    attention: dict[str, HeatMap]
    words: str | None = None
    question_off: "AnswerMaps | None" = None


def _elementwise(states: Tensor, gradients: Tensor, patches: Tensor) -> Tensor:
    return (states[patches] * gradients[patches]).relu().sum(-1)


def _pooled(states: Tensor, gradients: Tensor, patches: Tensor) -> Tensor:
    return (states[patches] @ gradients[patches].mean((0, 1))).relu()


# From `(tokens, width)` states and gradients, and `(rows, columns)` token indices, to `(rows, columns)` values.
# Selvaraju et al. average the gradient over positions. In a transformer, whose channels mean different things at
# different positions, that loses where the gradient is.
GRAD_CAMS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {"elementwise": _elementwise, "pooled": _pooled}


def attention_paid(probabilities: Tensor, chosen: Sequence[int] | None, shares_softmax: bool) -> Tensor:
    """Reduce `(tokens, question tokens)` attention to a value for each token: what it pays to the `chosen` ones."""
    if chosen is not None:
        return probabilities[:, list(chosen)].sum(-1)
    # A softmax over the question alone always sums to 1, so there the most attended token stands for the question.
    return probabilities.sum(-1) if shares_softmax else probabilities.amax(-1)


def find_words(words: str, ids: Sequence[int], tokenizer: Any) -> list[int]:
    """The positions in `ids` of the tokens that spell the first occurrence of `words`, whatever its case."""

    def squeezed(text: str) -> str:
        # Tokenizers do not give spaces back as they were, and decode half a character as U+FFFD.
        return "".join(text.casefold().replace("\ufffd", "").split())

    texts = [tokenizer.decode(ids[:end], skip_special_tokens=True) for end in range(len(ids) + 1)]
    wanted = squeezed(tokenizer.decode(tokenizer(words)["input_ids"], skip_special_tokens=True))
    whole, ends = squeezed(texts[-1]), [len(squeezed(text)) for text in texts]
    starts = [start for start in range(len(whole)) if wanted and whole.startswith(wanted, start)]
    if not starts:
        raise ValueError(f"The words {words!r} are not in the question that the tower gets, {texts[-1]!r}.")
    # "red" should find the word, and not the end of "coloured".
    breaks = {len(squeezed(texts[-1][:end])) for end in range(len(texts[-1]) + 1) if _is_break(texts[-1], end)}
    start = next((start for start in starts if {start, start + len(wanted)} <= breaks), starts[0])
    inside = (index for index in range(len(ids)) if ends[index] < start + len(wanted))
    return [index for index in inside if ends[index + 1] + texts[index + 1].endswith("\ufffd") > start]


def _is_break(text: str, position: int) -> bool:
    return position in (0, len(text)) or not text[position - 1 : position + 1].isalnum()
