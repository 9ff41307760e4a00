"""Cues as text that fits a budget of tokens."""

import bisect
import re
import warnings
from collections.abc import Callable, Sequence

from qavit_hf.examples import Cues
from qavit_hf.processing.tokenization import TextEncoder

# What a prompt calls each cue, and what stands between its entries. Trained models depend on both.
_WORDING = {"ocr": ("OCR tokens", " "), "objects": ("Objects", ", "), "reference": ("Similar image", "; ")}
# Text past this many characters a token is not tokenised, since it could hardly fit.
_CHARACTERS_PER_TOKEN = 16


def cue_text(name: str, entries: Sequence[str], question: str, encoder: TextEncoder, budget: int) -> str:
    """One cue's entries on a line, with what matters most at the start, since it is the end that gets cut."""
    if name == "reference":
        asked = _words(question)
        entries = sorted(entries, key=lambda entry: -len(asked & _words(entry)) / (len(asked | _words(entry)) or 1))
    return encoder.readable(_wording(name)[1].join(entries)[: budget * _CHARACTERS_PER_TOKEN])


def fit_cues(
    encode: Callable[[str], list[int]],
    cues: Sequence[Cues],
    question: str,
    encoder: TextEncoder,
    budget: int,
    room: int,
) -> str:
    """Return the text of a prompt's cues, which adds at most `budget` tokens, and none past `room` tokens in all.

    Args:
        encode: Gives the prompt's tokens with some text of cues in it.
    """
    bare = encode("")
    if not any(entries for of_image in cues for entries in of_image.values()):
        return ""
    limit = min(len(bare) + budget, room)
    budget = limit - len(bare)
    if budget <= 0:
        warnings.warn(
            "The image, the question and the room kept for the answer fill the model's context, so the cues are left "
            "out. Lower `max_tiles` or `max_answer_tokens`.",
            stacklevel=2,
        )
    while budget > 0:
        # Within the prompt, a line's first and last tokens can differ from what they are alone.
        text = _lines(cues, question, encoder, budget)
        if (length := len(encode(text))) <= limit:
            return text
        budget -= length - limit
    return ""


def _lines(cues: Sequence[Cues], question: str, encoder: TextEncoder, budget: int) -> str:
    """A line for each cue that a chat's images have, in about `budget` tokens all told.

    The cues share the budget equally, and what a short one leaves goes to the others.
    """
    lines = []
    for number, of_image in enumerate(cues, 1):
        for name, entries in of_image.items():
            if text := cue_text(name, entries, question, encoder, budget):
                lines.append((f"{_wording(name)[0]}{f' of image {number}' if len(cues) > 1 else ''}: ", text))
    sizes = [_size(label + text, encoder) for label, text in lines]
    kept = [""] * len(lines)
    for done, index in enumerate(sorted(range(len(lines)), key=sizes.__getitem__)):
        (label, text), share = lines[index], budget // (len(lines) - done)
        text = text if sizes[index] <= share else _cut(label, text, encoder, share)
        if text:
            kept[index] = f"{label}{text}\n"
            budget -= min(sizes[index], share)
    return "".join(kept)


def _wording(name: str) -> tuple[str, str]:
    return _WORDING.get(name, (name.capitalize(), ", "))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _size(line: str, encoder: TextEncoder) -> int:
    return len(encoder.encode(encoder.protect(line + "\n")))


def _cut(label: str, text: str, encoder: TextEncoder, tokens: int) -> str:
    """The start of `text` that fits. It ends with a whole word if one fits, and never with half a number."""
    for boundary in (" ", r"(?<=[^\d.,])(?=.)"):
        ends = [found.start() for found in re.finditer(boundary, text)]
        if fitting := bisect.bisect(ends, tokens, key=lambda end: _size(label + text[:end], encoder)):
            return text[: ends[fitting - 1]]
    return ""
