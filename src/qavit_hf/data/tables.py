"""Read tables with a header row, as people and spreadsheets save them."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from qavit_hf.data.columns import ColumnNames, find_layout, has_role, plain
from qavit_hf.data.source import DataError, Fault, Record
from qavit_hf.data.text_files import TextFile

_DELIMITERS = ",\t;|"
_ROWS_ABOVE_HEADER = 50

Cells = tuple[int, list[str]]


def header_names(cells: list[str]) -> tuple[str, ...]:
    """Return a row's cells as column names. Repeats stay apart by trailing spaces, which no comparison sees."""
    seen: Counter[str] = Counter()
    names = []
    for cell in cells:
        name = cell.strip()
        names.append(name + " " * seen[name])
        seen[name] += 1
    return tuple(names)


def find_header(rows: list[Cells | Fault], named: ColumnNames) -> int | None:
    """Return the position of the first row that names the needed columns, below any titles and notes."""
    for position, row in enumerate(rows):
        if not isinstance(row, Fault):
            try:
                find_layout(header_names(row[1]), named)
            except ValueError:
                continue
            return position
    return None


def first_rows(rows: Iterable[Cells | Fault]) -> list[Cells | Fault]:
    """Take the rows among which the header must be."""
    return list(islice(rows, _ROWS_ABOVE_HEADER + 1))


def table_records(rows: Iterable[Cells | Fault], named: ColumnNames, label: str) -> Iterator[Record | Fault]:
    """Yield the rows below the header by column name, leaving out empty rows and repeats of the header."""
    rows = (row for row in rows if isinstance(row, Fault) or any(map(str.strip, row[1])))
    top = first_rows(rows)
    position = find_header(top, named)
    if position is None:
        raise _no_header(top, named, label)
    header = top[position]
    assert not isinstance(header, Fault)
    names = header_names(header[1])
    width = max(index for index, name in enumerate(names) if name.strip()) + 1
    names, spelled = names[:width], [name.strip() for name in names[:width]]
    for row in chain(top[position + 1 :], rows):
        if isinstance(row, Fault):
            yield row
            continue
        number, cells = row
        if extra := [cell for cell in cells[width:] if cell.strip()]:
            yield Fault(
                number,
                f"the cell {extra[0]!r:.60} is beyond the last column. Put quotes around text that holds the "
                "separator, or give the column a name",
            )
        elif cells[0].strip().lstrip("\ufeff") != spelled[0] or [c.strip() for c in cells[1:width]] != spelled[1:]:
            yield number, dict(zip(names, cells + [""] * (width - len(cells)), strict=False))


def _no_header(top: list[Cells | Fault], named: ColumnNames, label: str) -> DataError:
    rows = [row for row in top if not isinstance(row, Fault)]
    if not rows:
        return DataError(f"{label} has no examples.")
    number, cells = max(rows, key=lambda row: _likeness(row[1], named))
    try:
        find_layout(header_names(cells), named)
    except ValueError as error:
        return DataError(f"Cannot read {label}: with row {number} as the header, {error}.")
    raise AssertionError("the row is a header")


def _likeness(cells: list[str], named: ColumnNames) -> tuple[int, bool]:
    """Rank rows by how much they look like a header, to report on the likeliest."""
    given = {plain(name) for name in (named.image, named.question, named.answer) if name}
    known = sum(plain(cell) in given or any(has_role(cell, role) for role in ("image", "question")) for cell in cells)
    return known, sum(bool(cell.strip()) for cell in cells) > 1


def delimited_records(text: TextFile, named: ColumnNames) -> Iterator[Record | Fault]:
    """Read CSV or TSV. The separator is the one that reveals a header, whatever the file is called."""

    def rank(delimiter: str) -> tuple[bool, tuple[int, bool]]:
        with text.open() as file:
            top = first_rows(_split_rows(islice(filter(str.strip, file), 4 * _ROWS_ABOVE_HEADER), delimiter))
        likeness = [_likeness(row[1], named) for row in top if not isinstance(row, Fault)]
        return find_header(top, named) is not None, max(likeness, default=(0, False))

    delimiter = max(_DELIMITERS, key=rank)
    with text.open() as file:
        yield from table_records(_split_rows(file, delimiter), named, text.path.name)


def _split_rows(lines: Iterable[str], delimiter: str) -> Iterator[Cells | Fault]:
    """Yield rows numbered as a spreadsheet shows them. A stray quote never swallows the rows after it."""
    lines = iter(lines)
    waiting: deque[str] = deque()
    taken: list[str] = []

    def next_line() -> str | None:
        line = waiting.popleft() if waiting else next(lines, None)
        if line is not None:
            taken.append(line)
        return line

    number = 0
    while (line := next_line()) is not None:
        number += 1
        if '"' not in line:
            yield number, line.rstrip("\n").split(delimiter)
        else:
            reader = csv.reader(
                chain([line], iter(next_line, None)), delimiter=delimiter, skipinitialspace=True, strict=True
            )
            try:
                cells: list[str] | None = next(reader)
            except csv.Error:
                cells = None
            if cells is not None and not _swallows_rows(cells, taken, delimiter):
                yield number, cells
            else:
                waiting.extendleft(reversed(taken[1:]))
                yield _split_as_typed(number, line, delimiter)
        taken.clear()


def _swallows_rows(cells: list[str], lines: list[str], delimiter: str) -> bool:
    """Tell two stray quotes from a cell of several lines: each of the lines would be a full row without them."""
    return (
        len(lines) > 1
        and len(cells) > 1
        and all(line.count(delimiter) == len(cells) - 1 for line in lines)
        and (delimiter == "\t" or all(re.search(r"\.\w{3,4}\s*" + re.escape(delimiter), line) for line in lines))
    )


def _split_as_typed(number: int, line: str, delimiter: str) -> Cells | Fault:
    """Split a line whose quotes are not CSV's. Those that do not wrap a whole cell are part of the text."""
    mark = re.escape(delimiter)
    cell = re.compile(rf' *"((?:[^"]|"")*)" *{mark}|([^{mark}]*){mark}')
    cells = [bare or quoted.replace('""', '"') for quoted, bare in cell.findall(line.rstrip("\n") + delimiter)]
    # TSV is often written with no quoting at all, but in CSV an open quote means a lost one.
    if delimiter != "\t" and any(text.lstrip().startswith('"') and text.count('"') % 2 for text in cells):
        return Fault(number, "a quote is opened and not closed")
    return number, cells
