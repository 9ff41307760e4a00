"""`CueExtractor`: from images to their cues, through the cache."""

import json
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from PIL import Image
from tqdm.auto import tqdm

from qavit_hf.cues.base import Cue, Record
from qavit_hf.cues.cache import Cache, Picture, shelf_name
from qavit_hf.cues.catalog import CUES
from qavit_hf.cues.index import ReferenceIndex
from qavit_hf.cues.objects import ObjectCue, Regions
from qavit_hf.cues.reference import ReferenceCue, reference_answer
from qavit_hf.examples import Cues, Example
from qavit_hf.hardware import checked_device
from qavit_hf.hub.files import CUE_CONFIG, REFERENCE_INDEX, find_reference_index, processor_settings, read_json
from qavit_hf.hub.private_data import hide_private_data, restore_cue_model_paths
from qavit_hf.hub.staging import stage_files
from qavit_hf.images import image_key

FORMAT_VERSION = 1

_BATCH_IMAGES = 16
_BATCH_PIXELS = 32_000_000
_INDEX_EXAMPLES = 64


class CueExtractor:
    """Extracts cues from images. Models are loaded when an image is first missing from the disk cache.

    Args:
        names: The cues that `extract` gives, from `CUES`.
        settings: By cue name, the settings that differ from its defaults.
        index: The training images that the reference cue searches.
        cache_dir: By default `$QAVIT_CUE_CACHE`, or else `~/.cache/qavit/cues`.
        device: For the detector and the feature model. By default that of the model whose pipeline, trainer or
            evaluation uses the extractor, or else the accelerator, if there is one.

    Example:
        >>> CueExtractor(["ocr", "objects"]).extract(["street.jpg"])  # doctest: +SKIP
        [{'ocr': ('STOP',), 'objects': ('stop sign', 'car')}]
    """

    def __init__(
        self,
        names: Sequence[str],
        settings: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        index: ReferenceIndex | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.names = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
        settings = settings or {}
        if unknown := [name for name in (*self.names, *settings) if name not in CUES]:
            raise ValueError(f"There is no cue {unknown[0]!r}. The cues are {list(CUES)}.")
        self._cache_dir, self._device = cache_dir, None if device is None else checked_device(device)
        self._cues: dict[str, Cue] = {}
        for name, kind in CUES.items():
            try:
                self._cues[name] = kind(settings.get(name, {}), self._device)
            except ValueError as error:
                raise ValueError(f"Cannot set up the {name} cue: {error}.") from None
        self._cache = Cache(cache_dir)
        self._objects = cast(ObjectCue, self._cues["objects"])
        self._reference = cast(ReferenceCue, self._cues["reference"])
        self.index = index

    def __repr__(self) -> str:
        return f"CueExtractor({list(self.names)})"

    def changed(
        self, names: Sequence[str], settings: Mapping[str, Mapping[str, Any]] | None = None, **options: Any
    ) -> "CueExtractor":
        """A new extractor for the cues `names`, with whatever the arguments leave open taken from this one."""
        merged = self.settings
        for name, change in (settings or {}).items():
            if "model" in change:
                merged.get(name, {}).pop("revision", None)
            merged[name] = {**merged.get(name, {}), **change}
        own: dict[str, Any] = {"index": self.index, "cache_dir": self._cache_dir, "device": self._device}
        extractor = CueExtractor(names, merged, **own | options)
        if self._device is None and (followed := self._objects.device) is not None:
            extractor.follow(torch.device(followed))
        return extractor

    def follow(self, device: torch.device) -> None:
        """Run on the device of the model that reads the cues, unless this extractor was given its own."""
        if self._device is None:
            for cue in self._cues.values():
                cue.move(device)

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """Every setting of every cue, as JSON values."""
        return {name: dict(cue.settings) for name, cue in self._cues.items()}

    @property
    def index(self) -> ReferenceIndex | None:
        """The training images that the reference cue searches. It may be assigned."""
        return self._reference.index

    @index.setter
    def index(self, index: ReferenceIndex | None) -> None:
        if not isinstance(index, ReferenceIndex | None):
            raise TypeError(
                f"index must be a ReferenceIndex, such as `ReferenceIndex.load(folder)`, not {index!r:.60}."
            )
        self._reference.index = index

    @property
    def region_width(self) -> int:
        """The width of the features in `regions`."""
        return self._objects.config["d_model"]

    def extract(
        self, images: Sequence[Any], given: Sequence[Mapping[str, Any] | None] | None = None, *, progress: bool = False
    ) -> list[Cues]:
        """Return the cues of each image, by name.

        Args:
            images: Anything that `load_image` reads.
            given: For each image, cues that are known already, such as `Example.cues`. They are not extracted.
            progress: Show a bar on standard error.
        """
        images = _as_list(images)
        if given is not None and len(given) != len(images):
            raise ValueError(f"given has {len(given)} items for {len(images)} images. Use None for an image with none.")
        results = [self._known(known or {}) for known in given or [None] * len(images)]
        needs = [[name for name in self.names if name not in cues] for cues in results]
        if any("reference" in names for names in needs):
            self._reference.checked_index()
        for positions, name, record in self._records(images, needs, progress):
            cue = self._cues[name].read(record)
            for position in positions:
                results[position].setdefault(name, cue)
        return [{name: cues[name] for name in self.names} for cues in results]

    def _known(self, given: Mapping[str, Any]) -> Cues:
        known = {name: given[name] for name in self.names if given.get(name) is not None}
        for name, cue in known.items():
            if not isinstance(cue, list | tuple) or not all(isinstance(text, str) for text in cue):
                raise ValueError(f"The given {name} cue must be a list of strings, not {cue!r:.60}.")
        return {name: tuple(cue) for name, cue in known.items()}

    def regions(self, images: Sequence[Any], *, progress: bool = False) -> list[Regions]:
        """Return the detector's regions of each image. They come from the same cached pass as the object tags."""
        images, found = _as_list(images), {}
        for positions, _, record in self._records(images, [["objects"]] * len(images), progress):
            found.update(dict.fromkeys(positions, self._objects.regions(record)))
        return [found[position] for position in range(len(images))]

    def build_index(self, examples: Iterable[Example], *, progress: bool = False) -> ReferenceIndex:
        """Make or grow `index` from labelled examples, and return it. Examples that it has change nothing."""
        index = self._reference.empty_index() if self.index is None else self._reference.checked_index()
        rest = iter(tqdm(examples, desc="Index", unit="example", disable=not progress))
        # In parts, since a stream's examples may hold their images.
        while part := list(islice(rest, _INDEX_EXAMPLES)):
            images, answers = [example.image for example in part], list(map(reference_answer, part))
            for positions, _, record in self._records(images, [["reference"]] * len(part), progress=False):
                index.add(record["features"], record["thumbnail"], dict(answers[position] for position in positions))
        self.index = index
        return index

    def _records(
        self, images: list[Any], needs: Sequence[Sequence[str]], progress: bool
    ) -> Iterator[tuple[list[int], str, Record]]:
        """Yield the positions of an image, a cue that it needs, and the record, in the order of the images."""
        groups: dict[Hashable, list[int]] = {}
        for position, image in enumerate(images):
            if needs[position]:
                groups.setdefault(image_key(image), []).append(position)
        wanted = {name for names in needs for name in names}
        shelves = {name: shelf_name(name, self._cues[name].signature()) for name in wanted}
        waiting: list[tuple[list[int], str, str]] = []
        records: dict[tuple[str, str], Record] = {}
        misses: dict[str, dict[str, Image.Image]] = {}
        with tqdm(total=len(groups), desc="Cues", unit="image", disable=not (progress and groups)) as bar:
            count = pixels = 0
            for number, positions in enumerate(groups.values(), 1):
                picture = Picture(images[positions[0]], self._cache)
                for name in dict.fromkeys(name for position in positions for name in needs[position]):
                    waiting.append((positions, name, picture.key))
                    if (record := self._cache.read_record(shelves[name], picture.key)) is not None:
                        records[name, picture.key] = record
                    else:
                        misses.setdefault(name, {})[picture.key] = picture.image
                        pixels += picture.image.width * picture.image.height
                count += 1
                if count == _BATCH_IMAGES or pixels > _BATCH_PIXELS or number == len(groups):
                    for name, batch in misses.items():
                        for key, record in zip(batch, self._cues[name].analyse(list(batch.values())), strict=True):
                            self._cache.write_record(shelves[name], key, record)
                            records[name, key] = record
                    yield from ((where, name, records[name, key]) for where, name, key in waiting)
                    bar.update(count)
                    waiting, records, misses, count, pixels = [], {}, {}, 0, 0

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Atomically write `cues.json` and, if there is one, the index. The index holds training answers."""
        with stage_files(Path(folder)) as staging_directory:
            self.write_files(staging_directory)
            if processor_settings(Path(folder)):
                hide_private_data(staging_directory)

    def write_files(self, staging_directory: Path, include_index: bool = True) -> None:
        """Write the files of `save_pretrained` into a staging directory, as a step of an atomic save."""
        if include_index and self.index is not None:
            self.index.save(staging_directory)
        content = {"format_version": FORMAT_VERSION, "names": self.names, "settings": self.settings}
        text = json.dumps(content | {"uses_index": self._uses_index}, indent=2) + "\n"
        (staging_directory / CUE_CONFIG).write_text(text, encoding="utf-8")

    @property
    def _uses_index(self) -> bool:
        return "reference" in self.names or self.index is not None

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        index: ReferenceIndex | None = None,
        device: torch.device | str | None = None,
        **hub_options: Any,
    ) -> "CueExtractor":
        """Load from a folder or a Hub repository, with its index if it has one and `index` is not given.

        `hub_options` are those of `hf_hub_download`, such as `revision`, `subfolder` and `token`.
        """
        if (path := _find(name, CUE_CONFIG, hub_options)) is None:
            raise FileNotFoundError(f"{name} has no {CUE_CONFIG}.")
        content = read_json(path)
        version, names, settings = map(content.get, ("format_version", "names", "settings"))
        if version != FORMAT_VERSION or not isinstance(names, list) or not isinstance(settings, dict):
            raise ValueError(
                f"Cannot read {path}, of format {version}. This version of qavit-hf reads format {FORMAT_VERSION}, "
                "which has names and settings."
            )
        restore_cue_model_paths(path.parent, settings)
        needs_index = index is None and content.get("uses_index")
        # For a repository, `_find` downloads the index next to `path`.
        if needs_index and (_find(name, REFERENCE_INDEX, hub_options) or find_reference_index(path.parent)):
            index = ReferenceIndex.load(path.parent)
        return cls(names, settings, index=index, device=device)


def _find(name: str | os.PathLike[str], file: str, hub_options: Mapping[str, Any]) -> Path | None:
    if isinstance(name, os.PathLike) or os.path.isdir(name):
        path = Path(name, hub_options.get("subfolder") or "", file)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(name, file, **hub_options))
    except EntryNotFoundError:
        return None


def _as_list(images: Sequence[Any]) -> list[Any]:
    if isinstance(images, str | bytes | os.PathLike | Mapping | Image.Image):
        raise TypeError("images must be a list. Put a single image in brackets.")
    return list(images)
