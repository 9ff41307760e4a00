"""Training images with their questions and answers, searched by cosine similarity."""

import functools
import hashlib
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from qavit_hf.cues.base import pack_json, unpack_json
from qavit_hf.cues.copies import THUMBNAIL_BYTES, differences
from qavit_hf.hub.files import REFERENCE_INDEX, find_reference_index
from qavit_hf.hub.staging import stage_files

FORMAT_VERSION = 1

_SKETCH_WORDS = 32
_SHORTLIST = 1024
_REMEMBERED = 200_000


@dataclass(frozen=True)
class Neighbour:
    """An image of the index: its position, its cosine similarity to the query, and its `"question answer"` texts."""

    position: int
    similarity: float
    texts: tuple[str, ...]


class ReferenceIndex:
    """The features, thumbnail and answers of each distinct image. `CueExtractor.build_index` fills one.

    Reading every image's features would take too long. So each image also has a 2048-bit sketch, the signs of fixed
    random projections, whose Hamming distance estimates the angle. The 1,024 nearest sketches are compared exactly.

    Args:
        model: Names what makes the features.
        copy_tolerance: Two images are copies if no cell of their thumbnails differs by more than this, on 0..255.
    """

    def __init__(self, model: str, copy_tolerance: int) -> None:
        self.model = model
        self.copy_tolerance = copy_tolerance
        self._answers: list[dict[str, str]] = []
        self._found: dict[bytes, Neighbour | None] = {}
        # These have spare room at the end. The sketches are scanned whole, and have a column for each image.
        self._features = np.empty((0, 0), np.float16)
        self._thumbnails = np.empty((0, THUMBNAIL_BYTES), np.uint8)
        self._sketches = np.empty((_SKETCH_WORDS, 0), np.uint64)

    def __len__(self) -> int:
        return len(self._answers)

    def __repr__(self) -> str:
        return f"<ReferenceIndex of {len(self):,} images, by {self.model}>"

    def checksum(self) -> int:
        """Changes with the images and their answers."""
        return zlib.crc32(self._thumbnails[: len(self)].data, zlib.crc32(pack_json(self._answers).data))

    def add(self, features: np.ndarray, thumbnail: np.ndarray, answers: Mapping[str, str]) -> None:
        """Add an image with the answer to each question; a caption's question is empty. A later answer replaces one.

        Look-alikes stay apart. Joined, one's answers could be found by a copy of it that is no copy of the other.
        """
        features = self._unit(features)
        self._found.clear()
        position = self._positions.setdefault(hashlib.sha256(thumbnail.tobytes()).digest(), len(self))
        if position == len(self):
            if position == len(self._features):
                self._grow(len(features))
            self._features[position], self._thumbnails[position] = features, thumbnail
            self._sketches[:, position] = _sketch(features)
            self._answers.append({})
        self._answers[position] |= answers

    @functools.cached_property
    def _positions(self) -> dict[bytes, int]:
        return {hashlib.sha256(row).digest(): position for position, row in enumerate(self._thumbnails[: len(self)])}

    def nearest(self, features: np.ndarray, thumbnail: np.ndarray, threshold: float) -> Neighbour | None:
        """Return the most similar image that is no copy of this one, if its similarity exceeds `threshold`."""
        if not self._answers:
            return None
        features = self._unit(features)
        # Training asks about each image once for each of its questions, in every epoch.
        key = hashlib.sha256(features.tobytes() + thumbnail.tobytes() + repr(threshold).encode()).digest()
        if key not in self._found:
            if len(self._found) >= _REMEMBERED:
                self._found.clear()
            self._found[key] = self._search(features, thumbnail, threshold)
        return self._found[key]

    def _search(self, features: np.ndarray, thumbnail: np.ndarray, threshold: float) -> Neighbour | None:
        positions = self._shortlist(features)
        similarities = torch.from_numpy(self._features[positions]).float().numpy() @ features
        ranks = np.argsort(-similarities, kind="stable")[: (similarities > threshold).sum()]
        # Usually the first or second is no copy. Among forms that look alike, all may be.
        for part in np.split(ranks, [4, 64]):
            others = part[differences(thumbnail, self._thumbnails[positions[part]]) > self.copy_tolerance]
            if len(others):
                position = int(positions[others[0]])
                texts = (f"{question} {answer}".lstrip() for question, answer in self._answers[position].items())
                return Neighbour(position, float(similarities[others[0]]), tuple(texts))
        return None

    def _unit(self, features: np.ndarray) -> np.ndarray:
        width = self._features.shape[1] or features.size
        if features.shape != (width,) or not np.isfinite(features := features.astype(np.float32)).all():
            raise ValueError(f"Features must be {width} finite numbers in a row. These have shape {features.shape}.")
        return features / max(np.linalg.norm(features), np.float32(1e-12))

    def _shortlist(self, features: np.ndarray) -> np.ndarray:
        if len(self) <= _SHORTLIST:
            return np.arange(len(self))
        distances = np.zeros(len(self), np.uint16)
        for words, word in zip(self._sketches[:, : len(self)], _sketch(features), strict=True):
            distances += np.bitwise_count(words ^ word)
        # Ties go by position, so that every machine makes the same list.
        ranks = distances.astype(np.int64) * len(self) + np.arange(len(self))
        return np.sort(np.argpartition(ranks, _SHORTLIST)[:_SHORTLIST])

    def _grow(self, width: int) -> None:
        spare = max(len(self) // 4, 256)
        self._features = np.pad(self._features.reshape(len(self), width), ((0, spare), (0, 0)))
        self._thumbnails = np.pad(self._thumbnails, ((0, spare), (0, 0)))
        self._sketches = np.pad(self._sketches, ((0, 0), (0, spare)))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the index into a folder. An earlier one there is replaced whole or not at all."""
        description = {"model": self.model, "copy_tolerance": self.copy_tolerance, "answers": self._answers}
        arrays = {
            "json": pack_json(description),
            "features": self._features[: len(self)],
            "thumbnails": self._thumbnails[: len(self)],
            "sketches": np.ascontiguousarray(self._sketches[:, : len(self)]).view(np.int64),
        }
        with stage_files(Path(folder)) as staging_directory:
            save_file(arrays, path := staging_directory / REFERENCE_INDEX, {"format_version": str(FORMAT_VERSION)})
            # One file and one rename, so that an interruption always leaves a complete index.
            path.replace(find_reference_index(Path(folder)) or Path(folder, REFERENCE_INDEX))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "ReferenceIndex":
        """Open the index that `save` wrote into a folder. Its features stay on disk until they are read."""
        if (path := find_reference_index(Path(folder))) is None:
            raise FileNotFoundError(f"{folder} holds no reference index: it has no {REFERENCE_INDEX}.")
        try:
            # The torch reader maps the file into memory, where the NumPy one would copy it.
            with safe_open(path, "pt") as file:
                if (version := (file.metadata() or {}).get("format_version")) != str(FORMAT_VERSION):
                    raise ValueError(f"its format is {version}, and this version of qavit-hf reads {FORMAT_VERSION}")
                description = unpack_json(file.get_tensor("json").numpy())
                index = cls(description["model"], description["copy_tolerance"])
                index._answers = description["answers"]
                index._features = file.get_tensor("features").numpy()
                index._thumbnails = file.get_tensor("thumbnails").numpy()
                index._sketches = file.get_tensor("sketches").numpy().view(np.uint64)
        except (SafetensorError, ValueError, KeyError) as error:
            raise ValueError(f"Cannot read the reference index {path}: {error}.") from None
        return index


def _sketch(features: np.ndarray) -> np.ndarray:
    return np.packbits(_directions(len(features)) @ features > 0).view(np.uint64)


@functools.cache
def _directions(width: int) -> np.ndarray:
    # Saved sketches depend on these. NumPy promises never to change the stream of `RandomState`.
    return np.random.RandomState(0).standard_normal((64 * _SKETCH_WORDS, width)).astype(np.float32)
