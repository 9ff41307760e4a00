"""Write examples back as JSON Lines that `load_examples` reads."""

import datetime
import hashlib
import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from qavit_hf.data.cells import TypedNumber
from qavit_hf.data.containers import Examples, ExampleStream
from qavit_hf.data.replacing import replacing
from qavit_hf.examples import Example
from qavit_hf.images import image_name, is_url, read_source

_SUFFIXES = {b"\xff\xd8\xff": ".jpg", b"\x89PN": ".png", b"GIF": ".gif", b"RIF": ".webp"}


@dataclass(frozen=True)
class Row:
    """A row to copy: its first example, its cells, and the columns that hold its image and its cues."""

    example: Example
    cells: Mapping[str, Any]
    image_column: str = "image"
    cues_column: str = "cues"


def example_cells(example: Example) -> dict[str, Any]:
    """Lay out an example under the usual column names."""
    image = example.image if isinstance(example.image, str) else image_name(example.image)
    row: dict[str, Any] = {"id": example.id, "image": image, "question": example.question, "answers": example.answers}
    if example.question is None:
        row["captioning"] = True
    if example.type is not None:
        row["type"] = example.type
    if example.weight != 1:
        row["sample_weight"] = example.weight
    if example.cues is not None:
        row["cues"] = dict(example.cues)
    return row


def source_rows(examples: Examples | ExampleStream) -> Iterator[Row]:
    """Yield the rows that the examples came from, with the user's own columns.

    An official annotation file or a stream gives `example_cells`. So do captions, as they may come from many rows.
    """
    if isinstance(examples, ExampleStream) or examples.table is None:
        yield from (Row(example, example_cells(example)) for example in examples)
        return
    firsts = examples.by_row()
    for number, cells, layout in examples.table():
        if (example := firsts.get(number)) is None:
            continue
        cells, image_column = dict(cells), layout.image
        if example.question is None:
            usual = example_cells(replace(example, cues=None))
            own = {*cells} - {*layout.used, *usual} | {layout.split, layout.ocr, layout.cues}
            cells, image_column = usual | {name: cell for name, cell in cells.items() if name in own}, "image"
        yield Row(example, cells, image_column, layout.cues or "cues")


def image_address(image: Any, file: Path) -> str:
    """Return how a data file can name an image. One with no address is saved in a folder beside the file."""
    folder = os.path.abspath(file.parent)
    if not isinstance(image, str):
        content = read_source(image)
        if not isinstance(content, dict):
            raise ValueError(f"Cannot copy the image {image_name(image)}: it is neither a file nor encoded bytes.")
        name = hashlib.sha256(content["bytes"]).hexdigest()[:32] + _SUFFIXES.get(content["bytes"][:3], ".image")
        if not (image := Path(folder, f"{file.stem}_images", name)).exists():
            with replacing(image) as path:
                path.write_bytes(content["bytes"])
    elif is_url(image):
        return image
    # Relative paths let a project move. But from a folder that is reached through a link, `..` leads elsewhere.
    is_near = Path(image).parts[:2] == Path(folder).parts[:2] and os.path.realpath(folder) == folder
    if is_near or Path(image).is_relative_to(folder):
        return Path(os.path.relpath(image, folder)).as_posix()
    return str(image)


def json_line(cells: Mapping[str, Any]) -> str:
    """Write a row as one line, with its numbers spelled as they were read."""
    members = []
    for name, value in cells.items():
        try:
            members.append(f"{_json(str(name))}: {_json(value)}")
        except TypeError:
            warnings.warn(f"The column {name!r} is left out where JSON cannot hold it.", stacklevel=1)
    return f"{{{', '.join(members)}}}\n"


def _json(value: Any) -> str:
    if isinstance(value, TypedNumber | Decimal):
        return str(value)
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_json(str(name))}: {_json(item)}' for name, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    return json.dumps(str(value) if isinstance(value, datetime.date | datetime.time) else value, ensure_ascii=False)
