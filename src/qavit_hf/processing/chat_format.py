"""Recognize a prompt that a chat template rendered, and locate its last user turn."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

from jinja2 import TemplateError

_SENTINEL = "QAVIT0SENTINEL"

Render = Callable[..., str]


@dataclass(frozen=True)
class ChatFormat:
    """The literal text that a chat template writes around a user turn, without trailing whitespace.

    Attributes:
        prefix: Starts every prompt, after an optional `bos_token`.
        header: Precedes a user turn's content.
        separators: The end of an assistant turn or of a system turn, followed by `header`.
        footer: Follows the content of a final user turn.
        reply_header: `footer`, followed by the start of an assistant turn.
        reply_footer: Follows the content of a final assistant turn.
    """

    bos_token: str
    prefix: str
    header: str
    separators: tuple[str, ...]
    footer: str
    reply_header: str
    reply_footer: str

    @classmethod
    def from_template(cls, render: Render, bos_token: str | None) -> Self | None:
        """Derive the format by rendering sample chats. Return `None` if the template marks no user turns.

        Args:
            render: The host processor's `apply_chat_template`.
        """
        single = _render_literals(render, ["user"])
        prompted = _render_literals(render, ["user"], add_generation_prompt=True)
        dialog = _render_literals(render, ["user", "assistant", "user", "assistant"])
        if not (single and prompted and dialog):
            return None
        with_system = _render_literals(render, ["system", "user"]) or single
        header = _find_common_prefix([dialog[0][::-1], dialog[2][::-1]])[::-1].strip()
        if not header:
            return None
        bos_token = bos_token or ""
        prefix = _find_common_prefix(
            [literals[0].lstrip().removeprefix(bos_token) for literals in (single, with_system)]
        )
        separators = tuple(text.rstrip() for text in (dialog[2], *with_system[1:-1]) if text.rstrip().endswith(header))
        reply_header = _find_common_prefix([dialog[3], prompted[1]]).rstrip()
        return cls(bos_token, prefix.strip(), header, separators, single[1].rstrip(), reply_header, dialog[4].strip())

    def find_last_user_turn(self, text: str, has_image: bool) -> tuple[int, int] | None:
        """Return the span of the last user turn's content, or `None` if `text` is not in this format.

        Args:
            has_image: Whether `text` has an image placeholder, which identifies a prompt that ends in no marker.
        """
        body = text.lstrip().removeprefix(self.bos_token).lstrip()
        if not body.startswith(self.prefix) or self.header not in text:
            return None
        starts = [text.rindex(separator) + len(separator) for separator in self.separators if separator in text]
        start = max(starts, default=text.index(self.header) + len(self.header))
        if self.reply_header and (end := text.find(self.reply_header, start)) >= 0:
            return start, end
        if self.footer and (end := text.find(self.footer, start)) >= 0:
            return start, end
        return (start, len(text)) if has_image and not self.footer else None

    def ends_with_answer(self, text: str, user_turn_end: int) -> bool:
        """Whether a complete assistant turn follows the user turn whose content ends at `user_turn_end`."""
        reply = text[user_turn_end:].partition(self.reply_header)[2].strip() if self.reply_header else ""
        return bool(reply) and reply.endswith(self.reply_footer)


def remove_frame(text: str, frame: str, field: str) -> str | None:
    """Return what replaced `field` in `frame` to give `text`, or `None` if `text` does not have that frame."""
    first, *others = map(re.escape, frame.strip().split(field))
    match = re.fullmatch(f"{first}(?P<value>.+){'(?P=value)'.join(others)}", text.strip(), re.DOTALL)
    return match and match["value"]


def _render_literals(render: Render, roles: Sequence[str], **options: Any) -> list[str] | None:
    """Return the template's text before, between and after the turns, or `None` if it rejects or omits one."""
    messages = [{"role": role, "content": [{"type": "text", "text": _SENTINEL}]} for role in roles]
    try:
        literals = render(messages, tokenize=False, **options).split(_SENTINEL)
    except TemplateError:
        return None
    return literals if len(literals) == len(roles) + 1 else None


def _find_common_prefix(texts: Sequence[str]) -> str:
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False)))
