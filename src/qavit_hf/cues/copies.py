"""Tell a re-saved copy of an image from another image that only looks like it.

Features cannot: two bar charts are nearer each other than a photo is to its own JPEG. Thumbnails can, since saving
again moves every cell a little, and other content moves some cell a lot.
"""

import numpy as np
from PIL import Image

_SIDE, _COLOUR_SIDE = 32, 8
THUMBNAIL_BYTES = _SIDE**2 + 2 * _COLOUR_SIDE**2


def thumbnail(image: Image.Image) -> np.ndarray:
    """Return an RGB image's brightness in 32 x 32 cells, then its colour in 8 x 8, as one row of bytes."""
    brightness, *colours = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).convert("YCbCr").split()
    planes = [brightness, *(plane.reduce(_SIDE // _COLOUR_SIDE) for plane in colours)]
    return np.concatenate([np.asarray(plane).ravel() for plane in planes])


def differences(one: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The most that any cell differs, on 0..255, between a thumbnail and each of `others`, however it is turned."""
    # A tool that drops the EXIF orientation leaves a copy on its side, or mirrored.
    turned = [np.maximum(others, view) - np.minimum(others, view) for view in one[_TURNS]]
    return np.min([gaps.max(axis=1) for gaps in turned], axis=0)


def _turns() -> np.ndarray:
    """The order of a thumbnail's bytes under each of the eight EXIF orientations."""
    brightness, colours = np.split(np.arange(THUMBNAIL_BYTES), [_SIDE**2])
    planes = [brightness.reshape(_SIDE, _SIDE), *colours.reshape(2, _COLOUR_SIDE, _COLOUR_SIDE)]
    sides = (planes, [plane.T for plane in planes])
    return np.array([np.concatenate([np.rot90(p, turn).ravel() for p in side]) for side in sides for turn in range(4)])


_TURNS = _turns()
