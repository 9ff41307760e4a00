"""Read JSON and JSON Lines a record at a time. Parsed whole, official files take several gigabytes."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TextIO

from qavit_hf.data.cells import TypedNumber
from qavit_hf.data.columns import ColumnNames, has_role, plain
from qavit_hf.data.source import DataError, Fault, Record
from qavit_hf.data.splits import split_kind
from qavit_hf.data.text_files import TextFile

# NaN is how Python writes a missing value.
_DECODER = json.JSONDecoder(parse_float=TypedNumber, parse_constant=lambda _: None, strict=False)
_CONTENT = re.compile(r"\S")
_CHUNK = 2**18
_MAX_VALUE = 64 * 2**20
_HEADER_KEYS = ("info", "license", "licenses", "categories", "meta", "metadata")


class Member(NamedTuple):
    """An item of a top-level list (`key` is `None`), an item of a list under `key`, or a value under `key`."""

    key: str | None
    in_list: bool
    value: Any


class _Cursor:
    """A position in a JSON text that holds only the unread part of one chunk."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._lines_before = "", 0, 0

    def _extend(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        if more:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def error(self, reason: str, at: int | None = None) -> DataError:
        line = self._lines_before + self._text.count("\n", 0, self._at if at is None else at) + 1
        return DataError(f"Cannot read {self._name}: line {line} is not valid JSON ({reason}).")

    def peek(self) -> str:
        """Move to the next character that is not space and return it, or `""` at the end."""
        while (match := _CONTENT.search(self._text, self._at)) is None:
            self._at = len(self._text)
            if not self._extend():
                return ""
        self._at = match.start()
        return match[0]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if may_be_cut and len(self._text) - self._at > _MAX_VALUE:
                    raise self.error("one record is over 64 MB") from None
                if not (may_be_cut and self._extend()):
                    raise self.error(error.msg, error.pos) from None
            except RecursionError:
                raise self.error("it is nested too deeply") from None
            else:
                # A number near the chunk's end may go on in the next.
                if end < len(self._text) - 2 or not self._extend():
                    self._at = end
                    return value

    def until(self, closer: str) -> Iterator[None]:
        """Stop at each item of the list or object that has just been opened."""
        while not self.take(closer):
            yield
            if not self.take(",") and self.peek() != closer:
                raise self.error(f"expected ',' or '{closer}'" if self.peek() else "the file ends too soon")


def members(text: TextFile) -> Iterator[Member]:
    """Walk the top of a JSON document, and the lists directly under it."""
    with text.open() as file:
        cursor = _Cursor(file, text.path.name)
        while cursor.peek():
            if cursor.take("["):
                yield from (Member(None, True, cursor.value()) for _ in cursor.until("]"))
            elif cursor.take("{"):
                for _ in cursor.until("}"):
                    key = cursor.value()
                    if not isinstance(key, str) or not cursor.take(":"):
                        raise cursor.error("expected a quoted name and ':'")
                    if cursor.take("["):
                        yield from (Member(key, True, cursor.value()) for _ in cursor.until("]"))
                    else:
                        yield Member(key, False, cursor.value())
            else:
                raise cursor.error("expected a list or an object")


def list_records(text: TextFile, key: str | None) -> Iterator[Record]:
    """Yield the items of the list under `key`, or of the top-level list, counted from 1."""
    return enumerate((member.value for member in members(text) if member.key == key and member.in_list), 1)


def _is_image(image_column: str | None, key: object) -> bool:
    return has_role(key, "image") if image_column is None else plain(key) == plain(image_column)


def first_record(text: TextFile, image_column: str | None = None) -> tuple[dict[str, Any], Member | None]:
    """Return the values at the top of a document, and the first record after them: a listed or keyed object."""
    header: dict[str, Any] = {}
    for member in members(text):
        is_object = isinstance(member.value, dict) and member.key not in _HEADER_KEYS
        if is_object and (member.in_list or any(_is_image(image_column, key) for key in member.value)):
            return header, member
        if member.key is not None:
            header.setdefault(member.key, [member.value] if member.in_list else member.value)
    return header, None


def is_json_lines(text: TextFile) -> bool:
    """Tell by the content, since `Dataset.to_json` and others write JSON Lines to `.json` files."""
    with text.open() as file:
        lines = (line for line in iter(lambda: file.readline(_CHUNK), "") if line.strip())
        first, second = next(lines, "").strip(), next(lines, "").strip()
    if text.path.suffix.lower() in (".jsonl", ".ndjson"):
        return not first.startswith("[") and first != "{"
    return first.startswith("{") and first.endswith("}") and second.startswith("{")


def line_records(text: TextFile) -> Iterator[Record | Fault]:
    """Yield the value on each line that is not blank, with its line number."""
    with text.open() as file:
        for number, line in enumerate(file, 1):
            # Joining files leaves byte order marks inside, and cutting up a list leaves commas.
            if line := line.strip().lstrip("\ufeff").removesuffix(","):
                try:
                    yield number, _DECODER.decode(line)
                except json.JSONDecodeError as error:
                    yield Fault(number, f"it is not valid JSON ({error.msg}, at character {error.pos + 1})")
                except RecursionError:
                    yield Fault(number, "it is nested too deeply")


def document_records(text: TextFile, named: ColumnNames) -> Iterator[Record]:
    """Yield the records of a document of no official format, in any of the shapes that people and pandas write."""
    is_image = partial(_is_image, named.image)
    header, first = first_record(text, named.image)
    if first is not None and first.key is None:
        yield from list_records(text, None)
    elif first is not None and any(map(is_image, first.value)):
        yield from _grouped_records(text, first.in_list)
    elif first is None and not header:
        yield from list_records(text, None)
    else:
        with text.open() as file:
            cursor = _Cursor(file, text.path.name)
            documents = iter(lambda: cursor.value() if cursor.peek() else None, None)
            yield from enumerate((record for document in documents for record in _unpacked(document, is_image)), 1)


def _grouped_records(text: TextFile, in_list: bool) -> Iterator[Record]:
    """Yield records that are keyed by id, or listed under names such as `data`, or `train` and `test`."""
    records = (m for m in members(text) if m.in_list == in_list and m.key not in _HEADER_KEYS)
    first_key = None
    for number, (key, _, value) in enumerate(records, 1):
        first_key = first_key or key
        if not isinstance(value, dict):
            if in_list and key == first_key:
                yield number, value
        elif not in_list:
            yield number, {"id": key} | value
        else:
            yield number, {"split": key} | value if split_kind(key or "") else value


def _unpacked(document: Any, is_image: Callable[[object], bool]) -> list[Any]:
    """Return the rows of a table that is stored by column, or else the document as one record."""
    if not isinstance(document, dict):
        return [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
    images = next((value for key, value in document.items() if is_image(key)), None)
    cells = document.values()
    if isinstance(images, list) and all(isinstance(cell, list) and len(cell) == len(images) for cell in cells):
        return [dict(zip(document, row, strict=True)) for row in zip(*cells, strict=True)]
    if isinstance(images, dict) and all(isinstance(cell, dict) for cell in cells):
        return [{name: column.get(row) for name, column in document.items()} for row in images]
    return [document]
