"""Turn the values in a row into text, as they were typed."""

import ast
import datetime
import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

_ANSWER_KEYS = ("answer", "raw", "caption", "text")
_QUOTED_LIST = re.compile(r"""\[\s*(["'].*["']\s*)?\]""", re.DOTALL)
_ADJACENT_QUOTES = re.compile(r"""["']\s+["']""")


class TypedNumber(str):
    """A decimal number as its file spells it, so that the answer 1.50 keeps its zero."""

    __slots__ = ()


def as_text(value: Any, what: str) -> str:
    """Return one value as text without the space around it, and a missing value as `""`.

    Raises:
        ValueError: The value is a list or an object. The message calls it `what`.
    """
    if isinstance(value, str):
        # No-break spaces come with text that is pasted from a page, and look like any other.
        return value.strip() if value.isascii() else value.replace("\xa0", " ").strip().strip("\u200b\ufeff")
    if value is None:
        return ""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float | np.floating):
        return _float_text(float(value))
    if isinstance(value, int | np.integer | Decimal | datetime.date | datetime.time):
        return str(value)
    raise ValueError(f"the {what} must be text, not {value!r:.60}")


def as_id(value: Any) -> str | int:
    """Return an id as an integer if it is stored as one, or else as text."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    # pandas writes 7.0 for 7 in a column that has ever held a gap.
    if isinstance(value, float | TypedNumber) and re.fullmatch(r"\d+\.0", str(value)):
        return int(str(value)[:-2])
    return as_text(value, "id")


def is_list(value: Any) -> bool:
    """Tell a list of values from one value. pandas gives lists as arrays."""
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)


def as_answers(value: Any) -> tuple[str, ...]:
    """Return the answers in a value: one, a list, or a list of annotators' records. Text is never split."""
    if isinstance(value, Mapping):
        key = next((key for key in _ANSWER_KEYS if key in value), None)
        if key is not None:
            return as_answers(value[key])
    if not is_list(value):
        return (text,) if (text := as_text(value, "answer")) else ()
    # A blank among other answers stays, because scorers count annotators.
    answers = tuple([as_text(item, "answer") if type(item) is str else _one_answer(item) for item in value])
    return answers if any(answers) else ()


def written_list(value: Any) -> Any:
    """Return the list of strings that a cell spells out, as `["a", "b"]` or `['a', 'b']`, or else the value itself."""
    if not isinstance(value, str) or not _QUOTED_LIST.fullmatch(text := value.strip()):
        return value
    try:
        return json.loads(text, parse_float=str)
    except ValueError:
        pass
    try:
        items = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return value
    if len(items) == 1 and _ADJACENT_QUOTES.search(text):
        # Python would join the items of a printed NumPy array into one string.
        raise ValueError(f"the list {text:.60} has no commas between its answers")
    return items


def _one_answer(item: Any) -> str:
    if isinstance(item, Mapping):
        item = next((item[key] for key in _ANSWER_KEYS if key in item), item)
    return as_text(item, "answer")


def _float_text(value: float) -> str:
    if math.isnan(value):
        return ""
    if value.is_integer():
        return str(int(value))
    # A 32-bit 0.1 arrives as 0.10000000149011612.
    if len(repr(value)) > 15 and float(np.float32(value)) == value:
        return np.format_float_positional(np.float32(value))
    return np.format_float_positional(value)
