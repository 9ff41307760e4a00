"""Read a workbook's cells as the spreadsheet shows them."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from qavit_hf.data.columns import ColumnNames, find_layout
from qavit_hf.data.source import DataError, Fault, Record
from qavit_hf.data.tables import Cells, find_header, first_rows, table_records

_BUILT_IN_FORMATS = {1: "0", 2: "0.00", 3: "#,##0", 4: "#,##0.00", 9: "0%", 10: "0.00%", 20: "h:mm", 21: "h:mm:ss"}
_DIGITS = re.compile(r"([^#0?]*)([#0,]*0|#+)(?:\.([0#]+))?([^#0?]*)")
_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].')


class _Date(str):
    """A date's text. How it was typed is lost, and how it is shown depends on the reader's locale."""


def find_sheet(path: Path, named: ColumnNames, sheet: str | None) -> str:
    """Return the sheet that the user named, or else the one that holds the table.

    Raises:
        DataError: Several sheets hold tables, or the named one is not there.
    """
    with _open(path) as workbook:
        names = workbook.sheet_names
        if sheet is not None:
            if sheet not in names:
                raise DataError(f"{path.name} has no sheet {sheet!r}. Its sheets are {names}.")
            return sheet
        sheets = ((name, workbook.get_sheet_by_name(name, load_merged_cells=False)) for name in names)
        tops = {name: first_rows(row for row in _rows(cells, {}) if any(row[1])) for name, cells in sheets}
    tables = [name for name, top in tops.items() if find_header(top, named) is not None]
    if len(tables) > 1:
        raise DataError(f"{path.name} has several tables. Choose one of {tables} with --sheet (sheet= in Python).")
    return tables[0] if tables else max(names, key=lambda name: len(tops[name]))


def sheet_records(path: Path, sheet: str, named: ColumnNames) -> Iterator[Record | Fault]:
    """Yield a sheet's rows by column name."""
    with _open(path) as workbook:
        knows_merges = path.suffix.lower() != ".ods"
        cells = workbook.get_sheet_by_name(sheet, load_merged_cells=knows_merges)
        rows = _rows(cells, _number_formats(path, sheet), cells.merged_cell_ranges if knows_merges else ())
    has_warned = False
    for item in table_records(rows, named, path.name):
        if not has_warned and not isinstance(item, Fault):
            row, record = item
            if has_warned := any(isinstance(record[name], _Date) for name in find_layout(tuple(record), named).answers):
                warnings.warn(
                    f"{path.name} has answers that are stored as dates, first in row {row}. They are read as "
                    "YYYY-MM-DD; format the cells as text to keep another spelling.",
                    stacklevel=2,
                )
        yield item


def _open(path: Path) -> Any:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        return CalamineWorkbook.from_path(path)
    except CalamineError as error:
        raise DataError(f"Cannot read {path.name}: it is damaged, locked or not a workbook ({error}).") from None


def _rows(sheet: Any, formats: dict[tuple[int, int], str], merged: Any = ()) -> Iterator[Cells]:
    values = sheet.to_python(skip_empty_area=False)
    rows = [[_shown(value, formats.get((r, c), "")) for c, value in enumerate(row)] for r, row in enumerate(values)]
    # An image's name is often merged down the rows of its questions.
    for (top, left), (bottom, _) in merged or ():
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row):
                row[left] = rows[top][left]
    return enumerate(rows, 1)


def _shown(value: Any, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _shown_number(Decimal(f"{value:.15g}"), number_format)
    if isinstance(value, datetime.time) and not value.second and "s" not in number_format:
        return f"{value:%H:%M}" if "hh" in number_format else f"{value.hour}:{value:%M}"
    return _Date(value) if isinstance(value, datetime.date) else str(value)


def _shown_number(value: Decimal, number_format: str) -> str:
    """Apply the formats that typing `1.50`, `007`, `50%` or `$1,200` leaves behind. Others give the plain number."""
    match = _DIGITS.fullmatch(_LITERAL.sub(lambda m: m[1] or m[2] or m[3] or "", number_format.split(";")[0]))
    if match is None:
        return f"{value:f}"
    before, whole, decimals, after = match.groups("")
    if "%" in after:
        value *= 100
    rounded = abs(value).scaleb(len(decimals)).to_integral_value(ROUND_HALF_UP).scaleb(-len(decimals))
    digits, _, fraction = f"{rounded:{',' * (',' in whole)}.{len(decimals)}f}".partition(".")
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    return f"{'-' * (value < 0)}{before}{digits.zfill(whole.count('0'))}{'.' * bool(fraction)}{fraction}{after}"


def _number_formats(path: Path, sheet: str) -> dict[tuple[int, int], str]:
    """Return an xlsx sheet's number formats by row and column. calamine gives only values: 0.5 for `50%`."""
    if path.suffix.lower() not in (".xlsx", ".xlsm"):
        return {}
    with zipfile.ZipFile(path) as archive:
        if "xl/styles.xml" not in archive.namelist():
            return {}
        styles, book, links = (
            ElementTree.fromstring(archive.read(f"xl/{part}"))
            for part in ("styles.xml", "workbook.xml", "_rels/workbook.xml.rels")
        )
        codes = _BUILT_IN_FORMATS | {
            int(item.attrib["numFmtId"]): item.attrib["formatCode"] for item in styles.iterfind("{*}numFmts/*")
        }
        by_style = [codes.get(int(style.get("numFmtId", 0)), "") for style in styles.iterfind("{*}cellXfs/*")]
        entry = next(item for item in book.iterfind("{*}sheets/*") if item.get("name") == sheet)
        link = next(value for key, value in entry.attrib.items() if key.endswith("}id"))
        target = next(item.attrib["Target"] for item in links if item.get("Id") == link)
        formats = {}
        with archive.open(target[1:] if target.startswith("/") else f"xl/{target}") as file:
            for _, element in ElementTree.iterparse(file):
                if element.tag.endswith("}c") and (place := re.fullmatch(r"([A-Z]+)(\d+)", element.get("r", ""))):
                    if 0 < (style := int(element.get("s", 0))) < len(by_style):
                        column = sum((ord(letter) - 64) * 26**i for i, letter in enumerate(reversed(place[1])))
                        formats[int(place[2]) - 1, column - 1] = by_style[style]
                elif element.tag.endswith("}row"):
                    element.clear()
    return formats
