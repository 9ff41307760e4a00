"""Where each patch lies in the original picture.

Nothing here knows a host's crops, padding or tiles. Pictures whose brightness is their own x or y coordinate go through
the host's preprocessing, and what arrives under each patch says where it came from.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from qavit_hf.fusion.towers import get_tower_spec

# Two flat greys measure the normalisation. Black could become all zeros, which marks a blank tile.
_DARK, _LIGHT = 64, 192
# Below this share of a side, 256 levels across the whole picture are too coarse, and the seen part is measured again.
_NARROW = 0.25


@dataclass(frozen=True)
class TilePlace:
    """One tile's patches on the picture.

    Attributes:
        box: Left, top, right and bottom, as shares of the picture's sides. Padding reaches beyond 0 and 1.
        tokens: `(rows, columns)`, each patch's index among the tile's tokens.
        inside: `(rows, columns)`, False for a patch of nothing but padding.
    """

    box: tuple[float, float, float, float]
    tokens: Tensor
    inside: Tensor


def locate_tiles(model: Any, processor: Any, size: tuple[int, int]) -> list[TilePlace]:
    """The tiles of an upright picture of this `(width, height)`, in the order in which the tower gets them."""
    tower = model.get_tower()
    spec = get_tower_spec(tower.config)

    def preprocess(levels: Any) -> list[tuple[Tensor, Tensor]]:
        """Each tile's `(height, width)` brightness and its tokens, for a picture of these grey `levels`."""
        picture = Image.fromarray(np.broadcast_to(np.asarray(levels, np.uint8), size[::-1])).convert("RGB")
        view = processor.host_spec.process_image(
            processor.host_processor, picture, processor.max_tiles, processor.upscale
        )
        pixel_values, tokens = spec.get_patch_layout(tower, view)
        return [(tile.double().mean(0), tokens) for tile in pixel_values]

    darks, tokens = zip(*preprocess(_DARK), strict=True)
    gains = [(light - dark) / (_LIGHT - _DARK) for (light, _), dark in zip(preprocess(_LIGHT), darks, strict=True)]
    # Padding is the same whatever the picture.
    reals = [gain > 0.9 * gain.max() for gain in gains]

    def edges(axis: int, start: float, end: float) -> list[tuple[float, float]]:
        centres = (np.arange(size[axis]) + 0.5) / size[axis]
        ramp = np.rint(255 * np.clip((centres - start) / (end - start), 0, 1))
        found = []
        for (tile, _), dark, gain, real in zip(
            preprocess(np.expand_dims(ramp, axis)), darks, gains, reals, strict=True
        ):
            positions = start + (end - start) * (_DARK + (tile - dark) / gain) / 255
            found.append(_fit(positions.where(real, torch.nan).nanmean(axis), size[axis]))
        return found

    across, down = (_refined(edges, axis) for axis in (0, 1))
    places = []
    for (left, right), (top, bottom), indices, real in zip(across, down, tokens, reals, strict=True):
        inside = functional.adaptive_max_pool2d(real[None].float(), indices.shape)[0].bool()
        places.append(TilePlace((left, top, right, bottom), indices, inside))
    return places


def spread(grids: Sequence[Tensor], places: Sequence[TilePlace], size: tuple[int, int]) -> np.ndarray:
    """Each tile's `(rows, columns)` values on a picture of `size`, as `(height, width)`.

    Values are interpolated between the patches' centres, averaged where tiles overlap, and 0 where no tile lies.
    """
    total = torch.zeros(2, size[1], size[0])
    for grid, place in zip(grids, places, strict=True):
        left, top, right, bottom = place.box
        down, across = _weights(top, bottom, len(grid), size[1]), _weights(left, right, grid.shape[1], size[0])
        total += down @ torch.stack([grid.float() * place.inside, place.inside.float()]) @ across.T
    return (total[0] / total[1].clamp(min=1e-6)).numpy()


def _refined(edges: Callable[[int, float, float], list[tuple[float, float]]], axis: int) -> list[tuple[float, float]]:
    found = edges(axis, 0.0, 1.0)
    start, end = min(first for first, _ in found), max(last for _, last in found)
    return found if end - start >= _NARROW else edges(axis, start - 2 / 255, end + 2 / 255)


def _fit(positions: Tensor, source_pixels: int) -> tuple[float, float]:
    """A tile's two edges, from the position that each of its pixels along one axis shows. NaN is padding."""
    centres = (np.arange(len(positions)) + 0.5) / len(positions)
    values = positions.numpy()
    real = np.isfinite(values)
    # Resampling repeats the picture's outermost pixels, which bends the ends of the line.
    straight = real & (np.abs(values - 0.5) < 0.5 - 1 / source_pixels)
    if straight.sum() >= 2:
        slope, first = np.polyfit(centres[straight], values[straight], 1)
        return float(first), float(first + slope)
    # Too few pixels for a line: what is not padding is the whole side.
    slope = len(values) / max(int(real.sum()), 1)
    first = -slope * real.argmax() / len(values)
    return float(first), float(first + slope)


def _weights(start: float, end: float, patches: int, pixels: int) -> Tensor:
    """The `(pixels, patches)` matrix of linear interpolation along one axis."""
    positions = ((torch.arange(pixels) + 0.5) / pixels - start) / max(end - start, 1e-9) * patches - 0.5
    weights = (1 - (positions.clamp(0, patches - 1)[:, None] - torch.arange(patches)).abs()).clamp(min=0)
    # The measured edges of neighbouring tiles may be a hair apart.
    return weights * ((positions > -0.6) & (positions < patches - 0.4))[:, None]
