"""Chat messages for the host's own template, which decides the valid roles, fields and order of parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, Self

from qavit_hf.processing.chat import read_image, read_parts

Message = dict[str, Any]


@dataclass(frozen=True)
class Messages:
    """A chat whose contents are lists of parts, with its images moved to `images` (`None` for a placeholder)."""

    turns: list[Message]
    images: list[Any]

    @classmethod
    def parse(cls, messages: Sequence[Mapping[str, Any]]) -> Self:
        """Raises a `ValueError` for a malformed message, or a part that is neither text nor an image."""
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError(f"A chat is a non-empty list of messages, got {messages!r:.60}.")
        turns, images = [], []
        for message in messages:
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise ValueError(f"A chat's message needs a role, got {message!r:.80}.")
            turn = dict(message)
            # An assistant turn that only calls tools has no content.
            if turn.get("content") is not None or turn["role"] != "assistant":
                parts = read_parts(turn.get("content"))
                images += [read_image(part) for part in parts if part["type"] != "text"]
                turn["content"] = [dict(part) if part["type"] == "text" else {"type": "image"} for part in parts]
            turns.append(turn)
        return cls(turns, images)

    @property
    def question_index(self) -> int | None:
        """The index of the last user turn."""
        return max((index for index, turn in enumerate(self.turns) if turn["role"] == "user"), default=None)

    @property
    def has_answer_before_question(self) -> bool:
        """Whether an assistant turn lies between the first image and the last user turn."""
        turns = dropwhile(
            lambda turn: {"type": "image"} not in (turn.get("content") or []), self.turns[: self.question_index or 0]
        )
        return any(turn["role"] == "assistant" for turn in turns)

    def get_text(self, index: int | None) -> str:
        """Return the text parts of the turn at `index`, one a line."""
        parts = [] if index is None else self.turns[index].get("content") or []
        return "\n".join(text for part in parts if (text := part.get("text", "").strip()))

    def frame_question(self, before: str, after: str, question: str | None = None) -> list[Message]:
        """Return the turns with `before` and `after` around the last user turn's text.

        Args:
            question: Replaces that text, if it is a single part.
        """
        if (index := self.question_index) is None or not (before or after or question):
            return self.turns
        parts = [dict(part) for part in self.turns[index]["content"]]
        if not any(part["type"] == "text" for part in parts):
            parts.append({"type": "text", "text": ""})
        texts = [part for part in parts if part["type"] == "text"]
        if question and len(texts) == 1:
            texts[0]["text"] = question
        texts[0]["text"] = before + texts[0]["text"]
        texts[-1]["text"] += after
        return [*self.turns[:index], self.turns[index] | {"content": parts}, *self.turns[index + 1 :]]


def map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Apply `transform` to each string in nested lists and dict values."""
    if isinstance(value, Mapping):
        return {key: map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value
