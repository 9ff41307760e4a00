"""Keep each cue's records on disk, by the content of the image and the settings that made them."""

import hashlib
import json
import os
import warnings
import zlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image
from safetensors.numpy import load, save

from qavit_hf.cues.base import Record
from qavit_hf.data.replacing import replacing
from qavit_hf.images import load_image, read_source

CACHE_VARIABLE = "QAVIT_CUE_CACHE"

# From the digest of a file to that of its pixels. Rename it when `load_image` comes to give other pixels.
_FILES_SHELF = "files-1"


def shelf_name(cue: str, signature: Mapping[str, Any]) -> str:
    """Name the folder for a cue's records under these settings."""
    return f"{cue}-{hashlib.sha256(json.dumps(signature, sort_keys=True).encode()).hexdigest()[:16]}"


class Cache:
    """One small file for each entry, with a checksum. Processes need no lock: they would write the same bytes."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "qavit", "cues")
        self.folder = Path(folder or os.environ.get(CACHE_VARIABLE) or usual).expanduser().absolute()
        self._has_warned = False

    def read(self, shelf: str, key: str) -> bytes | None:
        """Return an entry, or `None` if it is missing or damaged."""
        try:
            with open(os.path.join(self.folder, shelf, key[:2], key), "rb") as file:
                checksum, content = file.read(4), file.read()
        except OSError:
            return None
        return content if checksum == _checksum(key, content) else None

    def write(self, shelf: str, key: str, content: bytes) -> None:
        try:
            with replacing(self.folder / shelf / key[:2] / key) as path:
                path.write_bytes(_checksum(key, content) + content)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"Cannot write to the cue cache {self.folder} ({error.strerror}), so cues will be extracted "
                    f"again each time. Set {CACHE_VARIABLE} to another folder.",
                    stacklevel=2,
                )

    def read_record(self, shelf: str, key: str) -> Record | None:
        content = self.read(shelf, key)
        return None if content is None else load(content)

    def write_record(self, shelf: str, key: str, record: Record) -> None:
        self.write(shelf, key, save(record))


def _checksum(key: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4, "little")


class Picture:
    """An image and its `key`, the digest of its pixels. A file that the cache has met is not decoded for the key."""

    def __init__(self, source: Any, cache: Cache) -> None:
        self._source = read_source(source)
        is_encoded = isinstance(self._source, dict) and "bytes" in self._source
        file_key = hashlib.sha256(self._source["bytes"]).hexdigest() if is_encoded else None
        if file_key and (known := cache.read(_FILES_SHELF, file_key)):
            self.key = known.decode()
            return
        digest = hashlib.sha256(str(self.image.size).encode())
        digest.update(self.image.tobytes())
        self.key = digest.hexdigest()
        if file_key:
            cache.write(_FILES_SHELF, file_key, self.key.encode())

    @cached_property
    def image(self) -> Image.Image:
        return load_image(self._source)
