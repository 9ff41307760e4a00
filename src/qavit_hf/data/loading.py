"""`load_examples`: from any source to checked examples."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from qavit_hf.data.checking import Checks, ImageCheck, index_examples, stream_examples
from qavit_hf.data.columns import ColumnNames
from qavit_hf.data.containers import Examples, ExampleStream
from qavit_hf.data.files import READERS, FileOptions, file_source, folder_files
from qavit_hf.data.hf_datasets import dataset_source
from qavit_hf.data.hub import HUB_ID, HubRequest, hub_source
from qavit_hf.data.records import record_source
from qavit_hf.data.source import DataError, Origin, Source
from qavit_hf.data.splits import select_rows, select_split
from qavit_hf.examples import Example


def load_examples(
    source: Any,
    *,
    images: str | os.PathLike[str] | None = None,
    split: str | None = None,
    image_column: str | None = None,
    question_column: str | None = None,
    answer_column: str | None = None,
    id_column: str | None = None,
    streaming: bool = False,
    config: str | None = None,
    prefer_split: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    check_images: ImageCheck = "exists",
    skip_bad_rows: bool = False,
) -> Examples | ExampleStream:
    """Read questions and answers, or captions, about images. Answers stay as typed, and no image is decoded.

    Args:
        source: A file (CSV, TSV, JSON, JSON Lines, Parquet, a workbook, or an official annotation file), a folder,
            a Hub id, a `datasets` object, a data frame, or a list of dicts or `Example`s. A result of this function
            is returned as it is.
        images: The folder that image paths start from. By default, the data file's.
        split: The split to read, where the source has several. `"all"` reads every row of a table with a split
            column.
        image_column: The image's column, if it has no usual name. Likewise `question_column` and `id_column`.
        answer_column: The answers' column, or the stem of numbered ones: `"gold"` for `gold_1`, `gold_2`.
        streaming: Read rows as they are needed. An `IterableDataset` is always streamed.
        config: A Hub data set's configuration, which may also be written `"owner/name:config"`.
        prefer_split: The split to take if there are several and `split` is not given. `"validation"` falls back
            to the test split, and never to the training split.
        sheet: The sheet of a workbook that has several tables.
        encoding: A text file's encoding, which is otherwise detected.
        check_images: `"exists"` looks for each file, `"decode"` also reads every image, and `"none"` does neither.
        skip_bad_rows: Leave bad rows out with a warning that lists them, instead of raising.

    Raises:
        DataError: Lists all bad rows and missing images. A stream raises it on reaching the first.
        FileNotFoundError: There is no such file or folder.

    Example:
        >>> examples = load_examples("shelves.csv", images="photos")  # doctest: +SKIP
        >>> examples[0].question, examples[0].answers, examples.where(0)  # doctest: +SKIP
        ('What is the price?', ('1.50',), 'shelves.csv row 2')
    """
    if isinstance(source, Examples | ExampleStream):
        return source
    if check_images not in get_args(ImageCheck):
        raise ValueError(f"check_images must be one of {get_args(ImageCheck)}, not {check_images!r}.")
    folder = None if images is None else Path(images).expanduser().absolute()
    if folder is not None and not folder.is_dir():
        raise FileNotFoundError(f"The images folder {images} does not exist.")
    options = FileOptions(ColumnNames(image_column, question_column, answer_column, id_column), encoding, sheet)
    if isinstance(source, str | os.PathLike):
        request = HubRequest(config, split, prefer_split, streaming, has_images=folder is not None)
        found = _named_source(source, options, request)
    else:
        found = _object_source(source, Origin("data", "data"), options.named, split, prefer_split)
    checks = Checks(folder, check_images, skip_bad_rows)
    if streaming or found.is_stream:
        return stream_examples(found, checks)
    is_made = isinstance(source, list | tuple) and all(isinstance(item, Example) for item in source)
    examples = index_examples(found, checks, gather=not is_made)
    # Rows that are in memory are not kept alive for this.
    examples.table = found.table if isinstance(source, str | os.PathLike) else None
    return examples


def _named_source(name: str | os.PathLike[str], options: FileOptions, request: HubRequest) -> Source:
    split, prefer = request.split, request.prefer
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.is_file():
        return select_rows(file_source(path, options), split, prefer)
    if not path.is_dir():
        match = HUB_ID.fullmatch(name) if isinstance(name, str) and path.suffix.lower() not in READERS else None
        if match is None:
            raise FileNotFoundError(f"There is no data file {name}. A Hub data set is written as owner/name.")
        return hub_source(match[1], replace(request, config=request.config or match[2]), options)

    if (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow"))):
        import datasets

        saved = datasets.load_from_disk(str(path))
        return replace(
            _object_source(saved, Origin(path.name, path.name), options.named, split, prefer), folders=(path,)
        )
    if any(path.glob("*/*.parquet")) or any(path.glob("*-of-*.parquet")):
        return hub_source(path, request, options)
    files = folder_files(path)
    if "" in files:
        return select_rows(file_source(files[""], options), split, prefer)

    def open_file(split_name: str) -> Source:
        source, label = file_source(files[split_name], options), str(files[split_name].relative_to(path.parent))
        return replace(source, origin=replace(source.origin, name=source.origin.benchmark or path.name, label=label))

    return select_split(list(files), open_file, split, prefer, path.name)


def _object_source(data: Any, origin: Origin, named: ColumnNames, split: str | None, prefer: str | None) -> Source:
    # An object of theirs can exist only if the library has been imported.
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if datasets and isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        splits = {str(name): part for name, part in data.items()}

        def open_dataset(name: str) -> Source:
            return dataset_source(splits[name], replace(origin, label=f"{origin.label} {name}"), named)

        return select_split(list(splits), open_dataset, split, prefer, origin.label)
    if datasets and isinstance(data, datasets.Dataset | datasets.IterableDataset):
        return select_rows(dataset_source(data, origin, named), split, prefer)
    if pandas and isinstance(data, pandas.DataFrame):
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    if isinstance(data, Mapping | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise DataError(
            f"Cannot read examples from a {type(data).__name__}. Pass a path, a Hub id, a `datasets` object, or a "
            "list of dicts with an image, a question and answers."
        )
    if not isinstance(data, Iterable):
        data = [data[row] for row in range(len(data))]
    elif isinstance(data, Iterator):
        # It can be read only once.
        data = list(data)
    return select_rows(record_source(replace(origin, unit="item"), partial(enumerate, data), named), split, prefer)
