"""Read rows of `{prediction, references}` from JSON Lines or a JSON list."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qavit_hf.data.text_files import detect_encoding, report_decoding_errors

_PREDICTION_KEYS = ("prediction", "predictions", "pred")
_REFERENCE_KEYS = ("references", "reference", "answers", "captions")
_SHOWN_PROBLEMS = 20
# Numbers stay as they were typed: 1.50 is the answer "1.50".
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str)


@dataclass(frozen=True)
class ScoredRow:
    """A prediction and its references. `image` is equal for rows about the same image, if the file tells."""

    prediction: str
    references: tuple[str, ...]
    image: str | None


def read_predictions(content: bytes, name: str, encoding: str | None = None) -> list[ScoredRow]:
    """Parse a file's bytes. One error, which calls the file `name`, lists all the bad rows."""
    with report_decoding_errors(name):
        text = content.decode(encoding or detect_encoding(content, name)).removeprefix("\ufeff")
    rows, problems = [], []
    try:
        for number, record in enumerate(_records(text), 1):
            try:
                rows.append(_row(record))
            except ValueError as error:
                problems.append(f"  row {number}: {error}")
    except json.JSONDecodeError as error:
        raise ValueError(f"Cannot read {name} as JSON Lines or a JSON list: {error}") from error
    if problems:
        more = [f"  and {len(problems) - _SHOWN_PROBLEMS} more"] * (len(problems) > _SHOWN_PROBLEMS)
        raise ValueError("\n".join([f"Cannot score {name}:", *problems[:_SHOWN_PROBLEMS], *more]))
    if not rows:
        raise ValueError(f"{name} has no rows.")
    return rows


def _records(text: str) -> Iterator[Any]:
    position = len(text) - len(text.lstrip())
    while position < len(text):
        value, position = _DECODER.raw_decode(text, position)
        yield from value if isinstance(value, list) else [value]
        while text[position : position + 1].isspace():
            position += 1


def _row(record: Any) -> ScoredRow:
    if not isinstance(record, dict):
        raise ValueError(f"expected an object with a prediction and references, got {record!r}")
    fields = {key.strip().lower(): value for key, value in record.items()}
    prediction, references = _field(fields, _PREDICTION_KEYS), _field(fields, _REFERENCE_KEYS)
    if not isinstance(prediction, str):
        raise ValueError(f"the prediction must be text or a number, got {json.dumps(prediction)}")
    # VQAv2 and VizWiz keep each answer in an object.
    given = references if isinstance(references, list) else [references]
    answers = [answer.get("answer", answer) if isinstance(answer, dict) else answer for answer in given]
    if not answers or not all(isinstance(answer, str) for answer in answers):
        raise ValueError(f"the references must be one or more texts or numbers, got {json.dumps(references)}")
    images = (fields.get(key) for key in ("image_index", "image_id", "image"))
    return ScoredRow(prediction, tuple(answers), next((str(image) for image in images if image is not None), None))


def _field(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields:
            return fields[key]
    raise ValueError(f"there is no {keys[0]!r} among its keys {list(fields)}")
