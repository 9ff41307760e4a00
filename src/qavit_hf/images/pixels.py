"""From a decoded image or an array to the RGB picture that a viewer shows."""

import io
import struct
import warnings
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

from qavit_hf.images.sources import ImageError

# Normalised pixels stay within this many standard deviations. On 0..255, such values are all but black.
_NORMALISED_LIMIT = 16
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def as_viewed(image: Image.Image, name: str, max_pixels: int) -> Image.Image:
    _check_size(*image.size, name, max_pixels)
    try:
        # The extra frames of an MPO are a camera's previews and depth maps.
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        image.load()
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, IndexError, struct.error) as error:
        raise ImageError(f"Cannot read image {name}: it is truncated or damaged ({error}).") from None
    except (AssertionError, AttributeError):
        raise ImageError(f"Cannot read image {name}: its file was closed before it was loaded.") from None
    if frames > 1:
        message = f"{name} has {frames} frames or pages; frame {image.tell() + 1} is used and the rest are dropped."
        warnings.warn(message, stacklevel=3)

    viewed = _to_srgb(image, name)
    if (turn := _UPRIGHT.get(_orientation(image))) is not None:
        viewed = viewed.transpose(turn)
    if viewed is image and (frames > 1 or image.info.get("icc_profile")):
        viewed = image.copy()
    if viewed is not image:
        # A leftover orientation, profile or transparent colour would be applied a second time.
        viewed.info = {}
    return viewed


def _check_size(width: int, height: int, name: str, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise ImageError(f"Cannot read image {name}: {width} x {height} is over the limit of {max_pixels:,} pixels.")
    if not width * height:
        raise ImageError(f"Cannot read image {name}: it is empty ({width} x {height} pixels).")


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError, struct.error):
        # Viewers show a picture whose metadata is damaged as it is stored.
        return 1


def _to_srgb(image: Image.Image, name: str) -> Image.Image:
    profile = image.info.get("icc_profile")
    alpha = None
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if "transparency" in image.info:
            alpha = Image.fromarray(values != image.info["transparency"])
        image = Image.fromarray(_to_eight_bits(values, name))
    elif image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        alpha = image.getchannel("A")
    if profile:
        image = _apply_profile(image, profile)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    mode = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}.get(profile[16:20])
    # Converting a picture keeps its old profile, which then describes other channels than it has.
    fits = {"RGB": ("RGB", "RGBA", "P"), "L": ("L",), "CMYK": ("CMYK",)}
    if mode is None or image.mode not in fits[mode] or (transform := _srgb_transform(profile, mode)) is None:
        return image
    return transform.apply(image if image.mode == mode else image.convert(mode))


@lru_cache(maxsize=16)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return `None` for a profile that changes nothing: sRGB itself, or a damaged one, which viewers ignore."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode == "RGB" and ImageCms.getProfileDescription(source).startswith(("sRGB IEC61966", "sRGB built-in")):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None


def from_array(source: Any, max_pixels: int) -> Image.Image:
    is_tensor = hasattr(source, "detach")
    if is_tensor:
        source = source.detach().cpu()
        # NumPy has no bfloat16.
        source = source.float() if source.is_floating_point() else source
    values = np.asarray(source)
    name = f"<array of shape {values.shape}>"
    if values.ndim == 4 and len(values) == 1:
        values = values[0]
    if values.ndim == 3:
        # Where both ends could be channels, each library's habit decides: first for tensors, last for arrays.
        first, last = values.shape[0] in (1, 3, 4), values.shape[2] in (1, 2, 3, 4)
        values = np.moveaxis(values, 0, 2) if first and (is_tensor or not last) else values
        values = values[..., 0] if values.shape[2] == 1 else values
    if values.dtype.kind not in "biuf" or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (2, 3, 4))):
        raise ImageError(f"Cannot read image {name}: expected numbers, as height x width with up to 4 channels.")
    _check_size(values.shape[1], values.shape[0], name, max_pixels)
    return Image.fromarray(_to_eight_bits(values, name))


def _looks_normalised(values: np.ndarray, low: float, high: float) -> bool:
    """For floats outside 0..1: whether they lie so near zero, or so far below it, that 0..255 cannot be meant."""
    return low < -0.25 * high or (high < _NORMALISED_LIMIT and (low < 0 or bool((values % 1).any())))


def _to_eight_bits(values: np.ndarray, name: str) -> np.ndarray:
    """Scale by the range of the type, as a viewer does. Types with no usual range take the smallest that fits."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "u" and values.itemsize == 2:
        ranges: tuple[int, ...] = (65535,)
    else:
        ranges = {"b": (1,), "f": (1, 255, 65535)}.get(values.dtype.kind, (255, 65535))
    low, high = float(values.min()), float(values.max())
    for white in ranges:
        # Resampling overshoots a little.
        slack = 0.25 * white if values.dtype.kind == "f" and white <= 255 else 0
        if white == 255 and slack and _looks_normalised(values, low, high):
            break
        if -slack <= low and high <= white + slack:
            return (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
    raise ImageError(
        f"Cannot read image {name}: its values run from {low:g} to {high:g}. Expected 0..1, 0..255 or 0..65535, "
        "not normalised values."
    )
