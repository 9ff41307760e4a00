"""Read a Hub repository's CSV and JSON files with the local readers, because `datasets` retypes `007` and `1.50`."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qavit_hf.data.files import READERS, FileOptions
from qavit_hf.data.hf_datasets import LinkedImage
from qavit_hf.data.source import Draft, Fault, Origin, Source, concatenate_sources

if TYPE_CHECKING:
    from datasets import DatasetBuilder

_METADATA_NAMES = ("metadata.csv", "metadata.jsonl")


def open_text_files(
    builder: "DatasetBuilder", split: str, origin: Origin, options: FileOptions, streaming: bool
) -> Source | None:
    """Describe a split that is stored as CSV, as JSON, or as images with a metadata file. Otherwise return `None`."""
    import datasets

    # Only `datasets` can map the class indices of a declared `ClassLabel` to their names.
    if builder.name not in ("csv", "json", "imagefolder") or "ClassLabel" in repr(builder.info.features):
        return None
    urls = [str(url) for url in builder.config.data_files[split]]
    manager = datasets.DownloadManager()
    if builder.name != "imagefolder":
        paths = map(Path, manager.iter_files(manager.download_and_extract(urls)))
        return concatenate_sources([READERS[f".{builder.name}"](path, origin, options) for path in paths])
    metadata_urls = [url for url in urls if posixpath.basename(url) in _METADATA_NAMES]
    if not metadata_urls:
        return None
    archive_urls = [url for url in urls if url.endswith(".zip")]
    directories = [] if not archive_urls else manager.download_and_extract(archive_urls)
    image_urls = [url for url in urls if url not in archive_urls]
    images = dict(
        zip(image_urls, map(LinkedImage, image_urls) if streaming else manager.download(image_urls), strict=True)
    )
    sources = []
    for url in metadata_urls:
        source = READERS[posixpath.splitext(url)[1]](Path(manager.download(url)), origin, options)
        read = partial(_resolve_images, source, posixpath.dirname(url), images)
        sources.append(replace(source, read=read, folders=(*map(Path, directories), *source.folders)))
    return concatenate_sources(sources)


def _resolve_images(source: Source, directory_url: str, images: dict[str, object]) -> Iterator[Draft | Fault]:
    """Replace each `file_name`, which is relative to its metadata file, with the repository's image."""
    for item in source.read():
        if isinstance(item, Draft) and isinstance(item.image, str):
            item.image = images.get(f"{directory_url}/{posixpath.normpath(item.image)}", item.image)
        yield item
