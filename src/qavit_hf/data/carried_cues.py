"""Read the cues that a row already has: a `cues` object, or a data set's own OCR tokens."""

import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from qavit_hf.data.cells import as_text, is_list, written_list
from qavit_hf.examples import Cues

# Under the same names, data sets also keep an OCR service's whole reply, or the name of the file that holds it.
_NOT_WORDS = re.compile(r"""[\['"\s]*\{\s*\\?["']|\[\s*\[|\S+\.(json|txt|xml|hocr|tsv)$""")


def carried_cues(record: Mapping[str, Any], cues_column: str | None, ocr_column: str | None) -> Cues | None:
    """Return a row's cues by name, or `None`. A column of that name which holds something else is the user's own."""
    cues: Cues = {}
    for column, read in ((ocr_column, _ocr_cue), (cues_column, cues_object)):
        if column is not None and (value := record.get(column)) is not None:
            try:
                cues |= read(value)
            except ValueError as error:
                # With no row or value in it, the warning is shown once.
                warnings.warn(f"The column {column!r} is not used as a cue where it is not {error}.", stacklevel=1)
    return cues or None


def cues_object(value: Any) -> Cues:
    """Read an object of cues, or its JSON in a table's cell. A cue that is null has not been extracted.

    Raises:
        ValueError: It is something else. The message is the form that was expected.
    """
    with suppress(ValueError, RecursionError):
        if isinstance(value, str):
            value = json.loads(value, parse_float=str) if value.strip() else {}
        if isinstance(value, Mapping):
            return {str(name): _texts(cue) for name, cue in value.items() if cue is not None}
    raise ValueError('an object of lists, such as {"ocr": ["STOP"]}')


def _ocr_cue(value: Any) -> Cues:
    with suppress(ValueError):
        if not (isinstance(value, bool) or (isinstance(value, str) and _NOT_WORDS.match(value.strip()))):
            if is_list(value := written_list(value)):
                return {"ocr": _texts(value)}
            return {"ocr": tuple(words)} if (words := as_text(value, "cue").split()) else {}
    raise ValueError("text or a list of words")


def _texts(value: Any) -> tuple[str, ...]:
    if not is_list(value):
        raise ValueError
    return tuple(text for item in value if (text := as_text(item, "cue")))
