"""Decode any source."""

import io
import struct
from typing import IO, Any

from PIL import Image, JpegImagePlugin, PngImagePlugin

from qavit_hf.images.pixels import as_viewed, from_array
from qavit_hf.images.sources import (
    TIMEOUT,
    ImageError,
    StoredImage,
    file_bytes,
    image_name,
    is_url,
    open_file,
    unwrap,
    url_bytes,
)

MAX_PIXELS = 250_000_000

# Pillow knows more, but some of them run outside programs, and others take any text for a header.
_OTHER_FORMATS = ("WEBP", "AVIF", "GIF", "TIFF", "BMP", "JPEG2000", "PPM", "ICO")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def load_image(source: Any, *, timeout: float = TIMEOUT, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Read an image as a viewer shows it: upright, in sRGB, with transparency on white.

    Args:
        source: A path, an `http(s)`, `file` or `data` URL, bytes, a binary file, a PIL image, an array or tensor,
            a `{"bytes", "path"}` dict from `datasets`, or a `StoredImage`. It is never changed.
        timeout: Seconds that a download may take.
        max_pixels: Larger images are refused before they are decoded.

    Returns:
        An RGB image. A PIL image that needs no change is returned itself.

    Raises:
        ImageError: The source is not a readable image, or is too large.
        OSError: The file cannot be opened, or the download fails.
    """
    name = image_name(source)
    source = unwrap(source.fetch() if isinstance(source, StoredImage) else source)
    if isinstance(source, str):
        if not is_url(source):
            with open_file(source) as file:
                return _decode(file, name, max_pixels)
        source = url_bytes(source, timeout)
    if isinstance(source, Image.Image):
        return as_viewed(source, name, max_pixels)
    if hasattr(source, "read"):
        source = file_bytes(source, name)
    if isinstance(source, bytes | bytearray | memoryview):
        return _decode(io.BytesIO(source), name, max_pixels)
    if hasattr(source, "__array__"):
        return as_viewed(from_array(source, max_pixels), name, max_pixels)
    raise ImageError(f"Cannot read {source!r:.60} as an image. Pass a path, a URL, bytes, a PIL image or an array.")


def snapshot(source: Any, earlier: dict[int, Image.Image]) -> Any:
    """Return a source of the present image, which stays so if the object or file is later changed or closed.

    `earlier` is a memo between calls, through which an object that has not changed keeps one `image_key`.
    """
    name, content = image_name(source), unwrap(source)
    if isinstance(content, str) and not is_url(content):
        with open_file(content) as file:
            return {"bytes": file.read(), "path": name}
    if isinstance(content, Image.Image) or hasattr(content, "__array__"):
        image = load_image(content)
        if earlier.get(id(content)) != image:
            # An image that was made from an array may share its memory.
            earlier[id(content)] = image.copy()
        return earlier[id(content)]
    if hasattr(content, "read"):
        content = file_bytes(content, name)
    if isinstance(content, bytes | bytearray | memoryview):
        return {"bytes": bytes(content), "path": name}
    return content


def _decode(file: IO[bytes], name: str, max_pixels: int) -> Image.Image:
    if not file.seekable():
        file = io.BytesIO(file.read())
    head = file.read(64)
    file.seek(0)
    try:
        image = _open_lazily(file, head)
    except Image.UnidentifiedImageError:
        raise ImageError(f"Cannot read image {name}: {_what_else(head)}.") from None
    except Image.DecompressionBombError as error:
        raise ImageError(f"Cannot read image {name}: it is over Pillow's limit for its format. {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error) as error:
        raise ImageError(f"Cannot read image {name}: it is truncated or damaged ({error}).") from None
    viewed = as_viewed(image, name, max_pixels)
    # The decoder's object refers to a file that is about to close.
    viewed = viewed.copy() if viewed is image else viewed
    viewed.info = {}
    return viewed


def _open_lazily(file: IO[bytes], head: bytes) -> Image.Image:
    # `Image.open` refuses 200-megapixel phone photos unless a limit is changed for the whole process, and reads HEIC
    # only after a registration for the whole process. These classes need neither.
    if head.startswith(b"\xff\xd8\xff"):
        return JpegImagePlugin.JpegImageFile(file)
    if head.startswith(b"\x89PNG"):
        return PngImagePlugin.PngImageFile(file)
    if head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS and b"avif" not in head:
        from pillow_heif import HeifImageFile

        return HeifImageFile(file)
    return Image.open(file, formats=_OTHER_FORMATS)


def _what_else(head: bytes) -> str:
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "the file is empty"
    if start.startswith(b"%pdf"):
        return "it is a PDF. Export the page as PNG or JPEG"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull`"
    if start.startswith((b"<svg", b"<?xml")):
        return "it is SVG or other XML. Export it as PNG"
    if start.startswith(b"<"):
        return "it is an HTML page, not an image"
    return f"it is damaged, or is none of JPEG, PNG, HEIC, {', '.join(_OTHER_FORMATS)}"
