"""Turning users' text into tokens, so that it stays text and none of it is lost."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

# Marks a place where text is tokenised in two parts. Unicode reserves this code point for such private use.
# One that a user typed is doubled, and so stays text.
SEAM = "\ufdd0"
_LONE_SEAM = re.compile(f"(?<!{SEAM}){SEAM}(?!{SEAM})")
_PASSAGE = re.compile(r"\S(?:.*\S)?", re.DOTALL)
# No token has more characters, so longer text is rejected without tokenizing it.
MAX_TOKEN_CHARACTERS = 100


def _authors_cleanup(question: str) -> str:
    """What the authors' code does to a question, short of cutting it at 50 words and 30 tokens."""
    return question.lower().translate(dict.fromkeys(map(ord, '.!"()*#:;~')))


CLEANUPS: dict[str, Callable[[str], str]] = {"authors": _authors_cleanup}


def stripped(text: Any, what: str) -> str:
    """`text` without the space around it. Raises a `ValueError` unless it is text with something to read."""
    if not isinstance(text, str):
        missing = text is None or (isinstance(text, float) and text != text)
        raise ValueError(f"The {what} is missing." if missing else f"The {what} must be text, not {text!r:.60}.")
    if not any(char.isprintable() and not char.isspace() for char in text):
        raise ValueError(f"The {what} is empty.")
    # A lone surrogate, which a badly decoded command line can hold, would crash the tokenizer.
    if not text.isascii() and text != text.encode(errors="replace").decode():
        raise ValueError(f"The {what} {text[:60]!r} is not valid Unicode.")
    return text.strip()


def pieces(protected: str) -> list[str]:
    """The parts that are tokenised apart. Joined, they are the text as it was before `protect`."""
    return [piece.replace(SEAM * 2, SEAM) for piece in _LONE_SEAM.split(protected)]


class TextEncoder:
    """Encodes with one tokenizer. A control token counts as one in a prompt's frame, but not in a user's text.

    Args:
        controls: Added tokens that steer the model, though the tokenizer may not call them special.
    """

    def __init__(self, tokenizer: Any, controls: Iterable[str | None] = ()) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.control_ids = {index for index, token in added.items() if token.special or token.content in controls}
        self.control_ids.update(tokenizer.all_special_ids)
        rests: dict[str, list[str]] = {}
        for name in tokenizer.convert_ids_to_tokens(sorted(self.control_ids)):
            if name and len(name) > 1:
                rests.setdefault(re.escape(name[0]), []).append(re.escape(name[1:]))
        # An empty match after the first character of each control token, overlapping ones too.
        self._inside = re.compile("|".join(f"(?<={first})(?={'|'.join(rests[first])})" for first in rests) or "(?!)")
        names = "|".join(f"{first}(?:{'|'.join(sorted(rests[first], key=len, reverse=True))})" for first in rests)
        self._control = re.compile(names or "(?!)")
        bare, framed = self._ids("a"), tokenizer("a")["input_ids"]
        start = next(i for i in range(len(framed)) if framed[i : i + len(bare)] == bare)
        self.opening, self.closing = framed[:start], framed[start + len(bare) :]
        self.adds_space = self._ids("a a") == bare * 2
        self.keeps_lines = self._ids("a\na") != self._ids("a a")

    def protect(self, text: str) -> str:
        """Put a seam in each control token that `text` spells, so that `encode` gives its characters."""
        return self._inside.sub(SEAM, text.replace(SEAM, SEAM * 2))

    def find_passages(self, protected: str, start: int, end: int) -> list[tuple[int, int]]:
        """Return the spans of text between the control tokens of `protected[start:end]`, without outer whitespace."""
        bounds = [
            start,
            *(index for match in self._control.finditer(protected, start, end) for index in match.span()),
            end,
        ]
        matches = (_PASSAGE.search(protected, *span) for span in zip(bounds[::2], bounds[1::2], strict=True))
        return [match.span() for match in matches if match]

    def encode(self, text: str, framed: bool = False) -> list[int]:
        """Token ids. `framed` adds the tokenizer's own start and end, unless the text brings its start."""
        first, *rest = pieces(text)
        ids = self._ids(first) + [token for piece in rest for token in self._continuing_ids(piece)]
        if not framed or (self.opening and ids[: len(self.opening)] == self.opening):
            return ids
        return [*self.opening, *ids, *self.closing]

    def check(self, text: str, what: str, limit: int, setting: str, allow_unknown: bool) -> int:
        """The text's length in tokens. Raises a `ValueError` if it is too long or cannot be represented."""
        shown = repr(text if len(text) <= 60 else text[:57] + "...")
        ids = self.encode(self.protect(text)) if len(text) <= MAX_TOKEN_CHARACTERS * limit else None
        if ids is None or len(ids) > limit:
            size = f"{len(text):,} characters" if ids is None else f"{len(ids):,} tokens"
            raise ValueError(f"The {what} {shown} has {size}, over the limit of {limit} tokens (`{setting}`).")
        controls = self.control_ids.intersection(ids)
        if not ids or controls - {self.tokenizer.unk_token_id}:
            # Normalisation has removed all of the text, or turned a look-alike into a control token.
            raise ValueError(f"This model's tokenizer cannot represent the {what} {shown} as text. Reword it.")
        if controls and not allow_unknown:
            lost = [char for char in dict.fromkeys(text) if controls.intersection(self._ids(char))]
            raise ValueError(
                f"This model's tokenizer cannot represent {' '.join(lost[:10]) or 'some characters'} in the {what} "
                f"{shown}. Reword it, or set `allow_unknown_tokens` to let those characters go unread."
            )
        return len(ids)

    def readable(self, text: str) -> str:
        """What the tokenizer can read of text from an image, which must never be an error or a control token."""
        text = " ".join("".join(char if char.isprintable() else " " for char in text).split())
        if self._is_plain(text):
            return text
        # The tokenizer may fold a look-alike into a control token's spelling, which `protect` would then miss.
        text = unicodedata.normalize("NFKC", text)
        lacking = {ord(char): " " for char in set(text) if not self._is_plain(char)}
        words = text.translate(lacking).split()
        return " ".join(word if self._is_plain(word) else " ".join(word) for word in words)

    def _is_plain(self, text: str) -> bool:
        return self.control_ids.isdisjoint(self.encode(self.protect(text)))

    def continuation(self, text: str, ids: list[int], **decoding: Any) -> str:
        """What `ids` add to `text`. Decoded alone, they might lose the space before their first word."""
        before = self.encode(self.protect(text))
        return self.tokenizer.decode(before + ids, **decoding)[len(self.tokenizer.decode(before, **decoding)) :]

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"] if text else []

    def _continuing_ids(self, text: str) -> list[int]:
        """The ids of text that follows a seam. SentencePiece would start it with a space, but not after a newline."""
        if not self.adds_space:
            return self._ids(text)
        newline, ids = self._ids("\n"), self._ids("\n" + text)
        return ids[len(newline) :] if ids[: len(newline)] == newline else self._ids(text)
