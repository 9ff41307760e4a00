"""Name, compare and fetch an image's source, without decoding it."""

import base64
import hashlib
import http.client
import io
import os
import time
import urllib.parse
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import IO, Any

MAX_DOWNLOAD_BYTES = 100 * 2**20
TIMEOUT = 30.0


class ImageError(ValueError):
    """A source that cannot be read as an image. The message names the source and the cause."""


class StoredImage(ABC):
    """An image that stays in its store, such as a row of a data set, until it is needed. `str()` names it."""

    __slots__ = ()

    @abstractmethod
    def fetch(self) -> Any:
        """Return the image, undecoded, in a form that `load_image` reads."""

    def key(self) -> Hashable:
        """Return the `image_key` of the image."""
        return image_key(self.fetch())

    def rough_key(self) -> Hashable:
        """Return a key that takes no reading. Copies of the image should share it, and other images may."""
        return str(self)


def image_key(source: Any) -> Hashable:
    """Return a key that is equal for sources that are certainly the same image, without decoding it.

    Paths and URLs compare by address, and encoded images by content. Any other object compares by identity, so its
    key holds only while the object is alive.
    """
    if isinstance(source, StoredImage):
        return source.key()
    source = unwrap(source)
    if isinstance(source, str):
        return source if is_url(source) else os.path.abspath(os.path.expanduser(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return hashlib.sha256(source).digest()
    return id(source)


def read_source(source: Any) -> Any:
    """Return a source as `{"bytes", "path"}`, read or downloaded but undecoded. Pictures in memory stay as they are."""
    name = image_name(source)
    source = unwrap(source.fetch() if isinstance(source, StoredImage) else source)
    if isinstance(source, str) and is_url(source):
        source = url_bytes(source, TIMEOUT)
    elif isinstance(source, str):
        with open_file(source) as file:
            source = file.read()
    elif hasattr(source, "read"):
        source = file_bytes(source, name)
    return {"bytes": bytes(source), "path": name} if isinstance(source, bytes | bytearray | memoryview) else source


def image_name(source: Any) -> str:
    """Name a source for a message: its path or URL if it has one, or else what it is."""
    if isinstance(source, Mapping):
        source = source.get("path") or source.get("bytes")
    if isinstance(source, str | os.PathLike | StoredImage):
        name = str(source)
        return f"{name[:32]}..." if name[:5].lower() == "data:" or len(name) > 4096 else name
    if isinstance(source, bytes | bytearray | memoryview):
        return f"<{len(source):,} bytes>"
    name = getattr(source, "filename", "") or getattr(source, "name", "")
    return name if name and isinstance(name, str) else f"<{type(source).__name__}>"


def is_url(text: str) -> bool:
    """Tell an `http(s)` or `data` URL from a path."""
    return text[:8].lower().startswith(("http://", "https://", "data:"))


def unwrap(source: Any) -> Any:
    if isinstance(source, Mapping) and (source.get("bytes") is not None or source.get("path")):
        source = source["path"] if source.get("bytes") is None else source["bytes"]
    if isinstance(source, str) and source.startswith("file://"):
        return urllib.request.url2pathname(urllib.parse.urlsplit(source).path)
    return os.fsdecode(source) if isinstance(source, os.PathLike) else source


def open_file(path: str) -> IO[bytes]:
    try:
        return open(os.path.expanduser(path), "rb")
    except OSError as error:
        raise type(error)(f"Cannot read image {image_name(path)}: {(error.strerror or str(error)).lower()}.") from None


def file_bytes(file: Any, name: str) -> bytes:
    """Read a whole file and leave its position alone, so that it can be read again for the next question."""
    if isinstance(file, io.TextIOBase):
        raise ImageError(f"Cannot read image {name}: it is open as text. Open it with mode 'rb'.")
    if not (hasattr(file, "seekable") and file.seekable()):
        return file.read()
    position = file.tell()
    file.seek(0)
    content = file.read()
    file.seek(position)
    return content


def url_bytes(url: str, timeout: float) -> bytes:
    return _data_url_bytes(url) if url[:5].lower() == "data:" else _download(url, timeout)


def _data_url_bytes(url: str) -> bytes:
    header, _, payload = url.partition(",")
    content = urllib.parse.unquote_to_bytes(payload)
    try:
        return base64.b64decode(content + b"==") if header.lower().endswith(";base64") else content
    except ValueError:
        raise ImageError(f"Cannot read image {image_name(url)}: its base64 text is damaged.") from None


def _download(url: str, timeout: float) -> bytes:
    deadline = time.monotonic() + timeout
    address = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
    content = bytearray()
    try:
        # Common image hosts refuse urllib's own name.
        request = urllib.request.Request(address, headers={"User-Agent": "qavit-hf"})
        with urllib.request.urlopen(request, timeout=timeout) as response:
            declared = int(response.headers.get("Content-Length") or 0)
            while max(declared, len(content)) <= MAX_DOWNLOAD_BYTES:
                if not (chunk := response.read1(2**16)):
                    return bytes(content)
                if time.monotonic() > deadline:
                    raise TimeoutError
                content += chunk
    except TimeoutError:
        raise TimeoutError(f"Cannot download image {url}: it took over {timeout:g} seconds.") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise OSError(f"Cannot download image {url}: {error}.") from None
    raise ImageError(f"Cannot download image {url}: it is over the limit of {MAX_DOWNLOAD_BYTES // 2**20} MB.")
