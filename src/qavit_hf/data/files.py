"""Choose the reader for a file or a folder."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qavit_hf.data.columns import ColumnNames
from qavit_hf.data.hf_datasets import dataset_source
from qavit_hf.data.json_files import document_records, is_json_lines, line_records
from qavit_hf.data.official import official_source
from qavit_hf.data.records import record_source
from qavit_hf.data.source import DataError, Origin, Record, Source
from qavit_hf.data.splits import split_kind
from qavit_hf.data.spreadsheets import find_sheet, sheet_records
from qavit_hf.data.tables import delimited_records
from qavit_hf.data.text_files import TextFile


@dataclass(frozen=True)
class FileOptions:
    """What the user has said about a file."""

    named: ColumnNames
    encoding: str | None = None
    sheet: str | None = None


def _delimited(path: Path, origin: Origin, options: FileOptions) -> Source:
    read = partial(delimited_records, TextFile.detect(path, options.encoding), options.named)
    return record_source(origin, read, options.named, (path.parent,))


def _json(path: Path, origin: Origin, options: FileOptions) -> Source:
    text = TextFile.detect(path, options.encoding)
    if is_json_lines(text):
        return record_source(replace(origin, unit="line"), partial(line_records, text), options.named, (path.parent,))
    if options.named == ColumnNames() and (source := official_source(text)):
        return source
    read = partial(document_records, text, options.named)
    return record_source(replace(origin, unit="record"), read, options.named, (path.parent,))


def _workbook(path: Path, origin: Origin, options: FileOptions) -> Source:
    read = partial(sheet_records, path, find_sheet(path, options.named, options.sheet), options.named)
    return record_source(origin, read, options.named, (path.parent,))


def _parquet(path: Path, origin: Origin, options: FileOptions) -> Source:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        schema = pq.read_schema(path)
    except pa.ArrowInvalid as error:
        raise DataError(f"Cannot read {path.name}: {error}") from None
    holds_images = any("binary" in str(field.type) for field in schema)
    if not holds_images and b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return record_source(origin, partial(_parquet_records, path), options.named, (path.parent,))
    import datasets

    # Parquet has no access by row, so `datasets` unpacks the images into its cache and maps that into memory.
    return dataset_source(datasets.Dataset.from_parquet(str(path)), origin, options.named, (path.parent,))


def _parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        yield from enumerate(record for batch in file.iter_batches(1000) for record in batch.to_pylist())


READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), _delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), _workbook),
    ".parquet": _parquet,
}


def file_source(path: Path, options: FileOptions) -> Source:
    """Describe a file of examples. Its images are looked for beside it."""
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise DataError(f"Cannot read {path.name}: a data file's name must end in one of {', '.join(READERS)}.")
    name = path.parent.name if path.stem.lower() == "metadata" else path.stem
    return reader(path, Origin(name, path.name), options)


def folder_files(folder: Path) -> dict[str, Path]:
    """Return a folder's data files by split, from `train.csv` or `train/metadata.csv`, or its one file under `""`.

    Raises:
        DataError: The folder has no data file, or there is no telling which is meant.
    """

    def data_files(parent: Path) -> list[Path]:
        # Excel keeps a `~$` lock file beside an open workbook, and macOS leaves `._` files in archives.
        visible = [path for path in sorted(parent.iterdir()) if not path.name.startswith((".", "~$"))]
        files = [path for path in visible if path.suffix.lower() in READERS and path.suffix.lower() != ".txt"]
        return [path for path in files if path.stem.lower() == "metadata"] or files

    files = data_files(folder)
    splits = [(path.stem, path) for path in files if split_kind(path.stem)]
    if len(files) == 1 and not splits:
        return {"": files[0]}
    for child in sorted(folder.iterdir()):
        if child.is_dir() and split_kind(child.name):
            splits += [(child.name, path) for path in data_files(child)]
    if splits and len(dict(splits)) == len(splits):
        return dict(splits)
    if found := [str(path.relative_to(folder)) for path in dict.fromkeys(files + [path for _, path in splits])]:
        raise DataError(f"{folder} has several data files. Name one of {found}.")
    raise DataError(f"{folder} has no data file. Put a table of images, questions and answers in it.")
