"""Read `datasets` objects without decoding or copying their images."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from qavit_hf.data.columns import ColumnNames, find_layout
from qavit_hf.data.records import read_table, record_source
from qavit_hf.data.source import DataError, Origin, Record, Source
from qavit_hf.images import StoredImage, image_key, is_url

_BATCH_ROWS = 1000
_CAPTION_SETS = ("coco_captions", "textcaps")


class _DatasetImage(StoredImage):
    """An encoded image in a row of a one-column data set."""

    __slots__ = ("_column", "_key", "_origin", "_row", "_size")

    def __init__(self, column: Any, row: int, origin: Origin, size: int) -> None:
        self._column = column
        self._row = row
        self._origin = origin
        self._size = size
        self._key: Hashable = None

    def fetch(self) -> Any:
        cell = self._column[self._row].column(0)[0].as_py()
        return cell[0] if isinstance(cell, list) else cell

    def key(self) -> Hashable:
        # Hashing reads the whole image, so it waits until someone asks.
        if self._key is None:
            self._key = image_key(self.fetch())
        return self._key

    def rough_key(self) -> Hashable:
        return self._size

    def __repr__(self) -> str:
        return f"<image in {self._origin.where(self._row)}>"


@dataclass(frozen=True)
class LinkedImage(StoredImage):
    """An image that `datasets` has left in an archive or on the Hub, such as `zip://a.jpg::hf://datasets/...`."""

    url: str

    def fetch(self) -> bytes:
        import fsspec

        with fsspec.open(self.url, "rb", expand=False) as file:
            return file.read()

    def key(self) -> Hashable:
        return self.url

    def __str__(self) -> str:
        return self.url


def _linked(value: Any) -> Any:
    if isinstance(value, list):
        return [_linked(item) for item in value]
    path = value.get("path") if isinstance(value, dict) and value.get("bytes") is None else None
    return LinkedImage(path) if isinstance(path, str) and "://" in path and not is_url(path) else value


def dataset_source(dataset: Any, origin: Origin, named: ColumnNames, folders: tuple[Path, ...] = ()) -> Source:
    """Describe a `Dataset` or an `IterableDataset`. Rows are counted from 0, as `dataset[row]` counts them."""
    import datasets

    captions = origin.benchmark in _CAPTION_SETS
    if isinstance(dataset, datasets.IterableDataset):
        dataset = dataset.with_format(None)
        if dataset.features is not None:
            dataset = dataset.decode(False)
        source = record_source(origin, partial(_iterated_records, dataset), named, folders, captions)
        return replace(source, is_stream=True)
    if dataset.format["type"] == "custom":
        # Only the transform knows what the rows hold.
        return record_source(origin, partial(_iterated_records, dataset), named, folders, captions)
    try:
        layout = find_layout(tuple(dataset.column_names), named, captions)
    except ValueError as error:
        raise DataError(f"Cannot read {origin.label}: {error}.") from None
    unused = [column for column in layout.unknown if not layout.answers and _is_text(dataset.features[column])]
    needed = dataset.select_columns(list(dict.fromkeys(layout.used + unused)))
    read, read_all = (partial(_indexed_records, part, layout.image, origin) for part in (needed, dataset))
    source = record_source(origin, read, named, folders, captions)
    return replace(source, table=partial(read_table, read_all, named, captions))


def _is_text(feature: Any) -> bool:
    return "string" in str(getattr(getattr(feature, "feature", feature), "dtype", ""))


def _label_names(dataset: Any) -> dict[str, list[str]]:
    """Return the names of each `ClassLabel` column, whose cells are only their numbers."""
    features = {name: getattr(feature, "feature", feature) for name, feature in (dataset.features or {}).items()}
    return {name: feature.names for name, feature in features.items() if hasattr(feature, "int2str")}


def _with_labels(record: dict[str, Any], labels: dict[str, list[str]]) -> dict[str, Any]:
    def name(value: Any, names: list[str]) -> Any:
        if isinstance(value, list):
            return [name(item, names) for item in value]
        # An unlabelled split has -1.
        return value if not isinstance(value, int) else names[value] if value >= 0 else None

    return record | {column: name(record[column], names) for column, names in labels.items() if column in record}


def _iterated_records(dataset: Any) -> Iterator[Record]:
    labels = _label_names(dataset)
    for row, record in enumerate(dataset):
        yield row, _with_labels({column: _linked(value) for column, value in record.items()}, labels)


def _indexed_records(dataset: Any, image_column: str, origin: Origin) -> Iterator[Record]:
    labels = _label_names(dataset)
    images = dataset.select_columns([image_column]).with_format("arrow")
    texts = dataset.remove_columns([image_column]).with_format(None)
    for start in range(0, len(dataset), _BATCH_ROWS):
        batch = texts[start : start + _BATCH_ROWS]
        cells = (cell for chunk in images[start : start + _BATCH_ROWS].column(0).chunks for cell in chunk)
        for offset, cell in enumerate(cells):
            record = {column: values[offset] for column, values in batch.items()}
            record[image_column] = _reference(cell, partial(_DatasetImage, images, start + offset, origin))
            yield start + offset, _with_labels(record, labels)


def _reference(cell: Any, stored: Callable[[int], _DatasetImage]) -> Any:
    """Return `stored(size)` for an Arrow cell that holds an encoded image, or else its value, such as a path."""
    import pyarrow as pa

    if not cell.is_valid:
        return None
    if isinstance(cell, pa.ListScalar):
        return [_reference(item, stored) for item in cell.values]
    if isinstance(cell, pa.StructScalar) and "bytes" in cell and cell["bytes"].is_valid:
        cell = cell["bytes"]
    if isinstance(cell, pa.BinaryScalar) and "binary" in str(cell.type):
        return stored(cell.as_buffer().size)
    return _linked(cell.as_py())
