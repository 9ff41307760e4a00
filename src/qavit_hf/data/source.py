"""What every reader produces: drafts of examples and faults, each with its row."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from qavit_hf.data.columns import Layout

_FAULTS_SHOWN = 50


class DataError(ValueError):
    """Data that cannot be read.

    Attributes:
        problems: One line for each bad row or missing image. The message shows the first 50.
    """

    def __init__(self, message: str, problems: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems)


def list_problems(problems: Sequence[str]) -> str:
    """Lay out problems for a message, one a line."""
    lines = [f"  {problem}" for problem in problems[:_FAULTS_SHOWN]]
    if len(problems) > _FAULTS_SHOWN:
        lines.append(f"  ... and {len(problems) - _FAULTS_SHOWN:,} more")
    return "\n".join(lines)


@dataclass(slots=True)
class Draft:
    """An example before it is checked.

    Attributes:
        row: Where it is in the source, counted in the source's `unit`.
        image: As the source gives it. A tuple lists the names that the file may have.
        id: `None` if the source has none, which numbers the examples from 0.
        id_may_repeat: The id may be the image's or the conversation's, so a repeat is no fault.
        split: The row's own split, if the source keeps several in one table.
    """

    row: int
    image: Any
    question: str | None
    answers: tuple[str, ...] = ()
    id: str | int | None = None
    weight: float = 1.0
    type: str | None = None
    split: str | None = None
    id_may_repeat: bool = False
    cues: Mapping[str, tuple[str, ...]] | None = None


@dataclass(frozen=True, slots=True)
class Fault:
    """A row that cannot be read, and why."""

    row: int
    reason: str


Record = tuple[int, Any]
"""A row's number, and its cells by column name."""

Table = Callable[[], Iterable[tuple[int, Mapping[str, Any], Layout]]]
"""Starts a pass over a source's rows as they are written: each one's number, cells and layout."""


@dataclass(frozen=True)
class Origin:
    """What a set of examples is called, and how its rows are found."""

    name: str
    label: str
    unit: str = "row"
    benchmark: str | None = None
    hub_id: str | None = None

    def where(self, row: int) -> str:
        return f"{self.label} {self.unit} {row}"


@dataclass(frozen=True)
class Source:
    """A data set that can be read any number of times.

    Attributes:
        read: Starts a pass. It must be picklable, since streams travel to data loader workers.
        folders: Where relative image paths start, in order of preference.
        subfolders: The folders within those that may hold the images.
        has_splits: Its drafts name their splits.
        is_stream: It may be too long to index.
        table: Its rows, if they have named columns.
    """

    origin: Origin
    read: Callable[[], Iterable[Draft | Fault]]
    folders: tuple[Path, ...] = ()
    subfolders: tuple[str, ...] = ("images",)
    has_splits: bool = False
    is_stream: bool = False
    table: Table | None = None


def concatenate_sources(sources: Sequence[Source]) -> Source:
    """Join sources under the first one's origin. Row numbers continue from one source to the next."""
    if len(sources) == 1:
        return sources[0]
    directories = tuple(dict.fromkeys(directory for source in sources for directory in source.folders))
    has_splits = any(source.has_splits for source in sources)
    read = partial(_read_concatenated, sources)
    return replace(sources[0], read=read, folders=directories, has_splits=has_splits, table=None)


def _read_concatenated(sources: Sequence[Source]) -> Iterator[Draft | Fault]:
    next_row = 0
    for source in sources:
        offset = next_row
        for item in source.read():
            next_row = max(next_row, offset + item.row + 1)
            yield replace(item, row=offset + item.row)
