"""Read data sets from the Hugging Face Hub, and from local copies of its repositories."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qavit_hf.data.columns import ColumnNames, plain
from qavit_hf.data.files import FileOptions
from qavit_hf.data.hf_datasets import dataset_source
from qavit_hf.data.hub_files import open_text_files
from qavit_hf.data.official import COCO_FOLDERS
from qavit_hf.data.source import DataError, Draft, Fault, Origin, Source
from qavit_hf.data.splits import select_split

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")

# By a repository's name or its configuration's, whoever owns it: the sets have moved between owners before.
_BENCHMARKS = {
    "vqav2": "vqav2",
    "textvqa": "textvqa",
    "stvqa": "stvqa",
    "ocrvqa": "ocr_vqa",
    "docvqa": "docvqa",
    "infographicvqa": "infographicvqa",
    "infovqa": "infographicvqa",
    "chartqa": "chartqa",
    "vizwizvqa": "vizwiz",
    "textcaps": "textcaps",
    "cococaption": "coco_captions",
    "cococaption2017": "coco_captions",
    "cocokarpathy": "coco_captions",
}
# These rewrite the sets as conversations, with other prompts and one answer, so official scorers do not apply.
_COLLECTIONS = ("thecauldron", "finevision")
_NUMBERED = ("vqav2", "textvqa", "stvqa", "docvqa", "infographicvqa", "coco_captions")
_NUMBER = re.compile(r"(?:COCO_\w+_)?(\d+)(?:\.jpg)?")


@dataclass(frozen=True)
class HubRequest:
    """Which part of a repository to read, and how. `has_images` says that the user gave a folder of images."""

    config: str | None
    split: str | None
    prefer: str | None
    streaming: bool
    has_images: bool


def hub_source(repo: str | Path, request: HubRequest, options: FileOptions) -> Source:
    """Describe one split of a repository, given its id or the directory of a copy."""
    import datasets

    config, directories = request.config, (repo,) if isinstance(repo, Path) else ()
    short = Path(repo).name
    label = f"{short if directories else repo}{f':{config}' if config else ''}"
    benchmark = None
    if plain(short) not in _COLLECTIONS:
        benchmark = _BENCHMARKS.get(plain(config)) or _BENCHMARKS.get(plain(short))
    name = benchmark or (config if config and config != "default" else short)

    def open_split(split: str) -> Source:
        origin = Origin(name, f"{label} {split}", benchmark=benchmark, hub_id=None if directories else str(repo))
        # COCO's captions are text already, and its columns need the corrections below.
        if benchmark != "coco_captions" and (
            source := open_text_files(builder, split, origin, options, request.streaming)
        ):
            return replace(source, origin=replace(origin, unit=source.origin.unit))
        dataset = datasets.load_dataset(str(repo), config, split=split, streaming=request.streaming)
        if benchmark != "coco_captions":
            return dataset_source(dataset, origin, options.named, directories)
        named = _coco_columns(set(dataset.column_names or ()), options.named, request.has_images)
        source = dataset_source(dataset, origin, named, directories)
        return replace(source, subfolders=(*source.subfolders, *COCO_FOLDERS))

    try:
        builder = datasets.load_dataset_builder(str(repo), config)
        # Listing the splits through `datasets` would parse a JSON file, and fail on answers of mixed types.
        names = builder.config.data_files or datasets.get_dataset_split_names(str(repo), config)
        source = select_split(list(map(str, names)), open_split, request.split, request.prefer, label)
    except DataError:
        raise
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        what = "as a directory of shards" if directories else "from the Hub, and there is no such file here"
        hint = " Name a configuration as ID:CONFIG." if "config" in str(error).lower() else ""
        raise DataError(f"Cannot read {label} {what}: {error}{hint}") from error
    if benchmark is None or options.named.id is not None:
        return source
    # The rows as written have other ids.
    return replace(source, read=partial(_with_official_ids, source, benchmark), table=None)


def _coco_columns(columns: set[str], named: ColumnNames, has_images: bool) -> ColumnNames:
    # In lmms-eval's copy, `id` is an annotation's and `question_id` is the image's file name.
    if named.id is None and "question_id" in columns:
        named = replace(named, id="question_id")
    # The Karpathy split has no images, only their names and addresses.
    if named.image is None and {"filename", "url"} <= columns and "image" not in columns:
        named = replace(named, image="filename" if has_images else "url")
    return named


def _with_official_ids(source: Source, benchmark: str) -> Iterator[Draft | Fault]:
    """Give ids the form that the benchmark's server expects, which copies on the Hub do not keep."""
    for item in source.read():
        if isinstance(item, Draft) and isinstance(item.id, str):
            if benchmark == "vizwiz" and item.id.startswith("VizWiz_"):
                item.id = f"{item.id.removesuffix('.jpg')}.jpg"
            elif benchmark in _NUMBERED and (match := _NUMBER.fullmatch(item.id)):
                item.id = int(match[1])
        yield item
