"""What a `Predictor` takes and returns."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from qavit_hf.model.generation import Answer, Options
from qavit_hf.processing.chat import Chat


@dataclass(frozen=True)
class Request:
    """A chat to answer. Its text is never parsed as a rendered prompt.

    Attributes:
        chat: Its images are anything that `load_image` reads. `Chat.of_question` makes one of a single question.
        brief: Whether to put the processor's `prompt` setting around the last user turn.
        top_k: The maximum number of distinct answers.
        options: Those of `generate`; `question_strength`; and `until`, strings before which an answer ends.
        cues: Known cues of the chat's images, which are then not extracted.
        tower_question: The tower's question, already checked, if it is not the last user turn.
        continuation: The text whose likelihood `Predictor.score` computes.
        seed: Seeds torch's global generator, if this request is the first of its batch.
        image_id: Equal for requests with the same images. By default, their `image_key`s are compared.
        name: The prefix of error messages about this request.
        tag: The caller's own value, such as an index.
    """

    chat: Chat
    brief: bool = True
    top_k: int = 1
    options: Options = field(default_factory=dict)
    cues: Mapping[str, Any] | None = None
    tower_question: str | None = None
    continuation: str | None = None
    seed: int | None = None
    image_id: Hashable = None
    name: str = ""
    tag: Any = None


@dataclass(frozen=True)
class Result:
    """The answers to `request`, the likeliest first."""

    request: Request
    answers: list[Answer]


@dataclass(frozen=True)
class Likelihood:
    """The log-probability of `request.continuation`, and whether greedy decoding would begin with that text."""

    request: Request
    log_probability: float
    is_greedy: bool
