"""Make drafts from rows with named columns, wherever the rows come from."""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from qavit_hf.data.carried_cues import carried_cues
from qavit_hf.data.cells import as_answers, as_id, as_text, is_list, written_list
from qavit_hf.data.columns import ColumnNames, Layout, find_columns, find_layout, plain
from qavit_hf.data.source import DataError, Draft, Fault, Origin, Record, Source
from qavit_hf.examples import Example

_SPEAKERS = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
_IMAGE_TOKEN = re.compile(r"\s*<image>\s*")
_ROWS_TO_FIND_A_LAYOUT = 100

ReadRecords = Callable[[], Iterable[Record | Fault]]


def record_source(
    origin: Origin, read: ReadRecords, named: ColumnNames, folders: tuple[Path, ...] = (), captions: bool = False
) -> Source:
    """Describe a source of rows, after a look at its first ones.

    Raises:
        DataError: The first rows lack a needed column.
    """
    layout = _first_layout(origin, read, named, captions)
    if layout is not None and layout.turns is None and layout.unknown:
        _note_unknown_columns(origin.label, layout, captions)
    has_splits = layout is not None and layout.split is not None
    drafts, table = partial(read_drafts, read, named, captions), partial(read_table, read, named, captions)
    return Source(origin, drafts, folders, has_splits=has_splits, table=table)


def read_table(read: ReadRecords, named: ColumnNames, captions: bool) -> Iterator[tuple[int, Mapping, Layout]]:
    """Yield each row that has the needed columns. `read_drafts` reports the others."""
    for item in read():
        if not isinstance(item, Fault) and isinstance(item[1], Mapping):
            with suppress(ValueError):
                yield *item, find_layout(tuple(item[1]), named, captions)


def _note_unknown_columns(label: str, layout: Layout, captions: bool) -> None:
    """Say so when a column whose name means nothing here may hold a part that seems to be absent."""
    if not layout.answers:
        role, reading = "answer", "it is read as unlabelled"
    elif layout.question is None and not captions and "caption" not in plain(layout.answers[0]):
        role, reading = "question", f"{layout.answers[0]!r} is read as captions"
    else:
        return
    warnings.warn(
        f"{label} has no {role} column, so {reading}. If it is one of {list(layout.unknown)}, name it with "
        f"--{role}-column ({role}_column= in Python).",
        stacklevel=2,
    )


def _first_layout(origin: Origin, read: ReadRecords, named: ColumnNames, captions: bool) -> Layout | None:
    failure = None
    for _, record in zip(range(_ROWS_TO_FIND_A_LAYOUT), read(), strict=False):
        if isinstance(record, Fault):
            continue
        if isinstance(record[1], Example):
            return None
        if isinstance(record[1], Mapping):
            try:
                return find_layout(tuple(record[1]), named, captions)
            except ValueError as error:
                failure = failure or error
    if failure is not None:
        raise DataError(f"Cannot read {origin.label}: {failure}.")
    return None


def read_drafts(read: ReadRecords, named: ColumnNames, captions: bool = False) -> Iterator[Draft | Fault]:
    """Yield each row's drafts, or its fault. Rows may differ in their columns, as JSON objects do."""
    columns: tuple[str, ...] | None = None
    for item in read():
        if isinstance(item, Fault):
            yield item
            continue
        row, record = item
        try:
            if isinstance(record, dict | Mapping):
                if tuple(record) != columns:
                    layout = find_layout(tuple(record), named, captions)
                    columns = tuple(record)
                yield from _drafts(row, record, layout)
            elif isinstance(record, Example):
                cues = carried_cues({"cues": record.cues}, "cues", None)
                draft = Draft(row, record.image, record.question, as_answers(record.answers), record.id)
                yield replace(draft, weight=record.weight, type=record.type, id_may_repeat=True, cues=cues)
            else:
                raise ValueError(f"expected an object with an image and a question, not {record!r:.60}")
        except ValueError as error:
            yield Fault(row, str(error))


def _drafts(row: int, record: Mapping[str, Any], layout: Layout) -> list[Draft]:
    draft = Draft(row, _one_image(record[layout.image]), None, id_may_repeat=layout.id_may_repeat)
    if layout.id is not None:
        draft.id = as_id(record[layout.id])
    if layout.type is not None:
        kind = record[layout.type]
        draft.type = (", ".join(map(str, kind)) if is_list(kind) else as_text(kind, "type")) or None
    if layout.weight is not None:
        draft.weight = _weight(as_text(record[layout.weight], "weight"))
    if layout.split is not None:
        draft.split = as_text(record[layout.split], "split")
    if layout.cues is not None or layout.ocr is not None:
        draft.cues = carried_cues(record, layout.cues, layout.ocr)

    if layout.turns is not None:
        return _each(draft, _exchanges(record[layout.turns]))
    question = None if layout.question is None else record[layout.question]
    if type(question) is not str and is_list(question):
        return _each(draft, _listed_questions(question, [record[column] for column in layout.answers]))
    is_caption = layout.captioning is not None and as_text(record[layout.captioning], "mark").lower() == "true"
    if layout.question is not None and not is_caption:
        draft.question = as_text(question, "question")
    for column in layout.answers:
        value = record[column]
        draft.answers += as_answers(written_list(value) if plain(column).endswith("s") else value)
    return [draft]


def _one_image(value: Any) -> Any:
    if isinstance(value, list | tuple):
        if len(value) > 1:
            raise ValueError(f"it has {len(value)} images, and an example takes one")
        value = value[0] if value else None
    if isinstance(value, dict) and value.get("bytes") is None:
        value = value.get("path") or value.get("url")
    return as_text(value, "image") if isinstance(value, int | float) else value


def _weight(text: str) -> float:
    try:
        weight = float(text or 1)
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise ValueError(f"the weight must be a number from 0 up, such as 0.5, not {text!r}")
    return weight


def _each(draft: Draft, pairs: list[tuple[str, tuple[str, ...]]]) -> list[Draft]:
    """Make one draft for each of a row's questions."""
    if not pairs:
        raise ValueError("it has no question")
    keeps_id = draft.id in (None, "") or len(pairs) == 1
    return [
        replace(draft, question=question, answers=answers, id=draft.id if keeps_id else f"{draft.id}-{turn}")
        for turn, (question, answers) in enumerate(pairs)
    ]


def _listed_questions(questions: Any, answer_cells: list[Any]) -> list[tuple[str, tuple[str, ...]]]:
    if len(questions) and isinstance(questions[0], Mapping):
        return _exchanges(questions)
    answers = answer_cells[0] if answer_cells and answer_cells[0] is not None else [None] * len(questions)
    if not is_list(answers) or len(answers) != len(questions):
        raise ValueError(f"it has a list of {len(questions)} questions, which needs a list of as many answers")
    return [(as_text(q, "question"), as_answers(a)) for q, a in zip(questions, answers, strict=True)]


def _exchanges(turns: Any) -> list[tuple[str, tuple[str, ...]]]:
    """Pair the questions and answers of a LLaVA or chat conversation, or of a list of question records."""
    if not is_list(turns) or not all(isinstance(turn, Mapping) for turn in turns):
        raise ValueError(f"the conversation must be a list of turns, not {turns!r:.60}")
    pairs: list[tuple[str, tuple[str, ...]]] = []
    for turn in turns:
        if "user" in turn:
            pairs.append((_said(turn["user"]), as_answers(turn.get("assistant"))))
        elif (speaker := turn.get("from") or turn.get("role")) is not None:
            content = turn.get("value", turn.get("content"))
            role = _SPEAKERS.get(plain(str(speaker)))
            if role is None:
                raise ValueError(f"the speaker {speaker!r} is none of {', '.join(_SPEAKERS)}")
            if role == "user":
                pairs.append((_said(content), ()))
            elif role == "assistant":
                if not pairs or pairs[-1][1]:
                    raise ValueError("the conversation has an answer with no question before it")
                pairs[-1] = (pairs[-1][0], as_answers(_joined(content)))
        elif asked := find_columns(turn, "question"):
            answers = tuple(answer for column in find_columns(turn, "answer") for answer in as_answers(turn[column]))
            pairs.append((as_text(turn[asked[0]], "question"), answers))
        else:
            raise ValueError(f"the turn {turn!r:.60} has no speaker and no question")
    return pairs


def _joined(content: Any) -> str:
    if is_list(content):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        return "\n".join(text for part in parts if (text := as_text(part, "turn")))
    return as_text(content, "turn")


def _said(content: Any) -> str:
    return _IMAGE_TOKEN.sub(" ", _joined(content)).strip()
