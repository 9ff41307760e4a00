"""Drawing heat maps on a picture, and laying them out as a figure."""

import os
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from qavit_hf.explain.maps import STAGES, AnswerMaps, HeatMap

# From cold to hot. Lightness only rises, so the scale also reads in grey and with colour blindness.
_COLOURS = np.array([(12, 8, 60), (106, 23, 110), (204, 56, 68), (250, 150, 10), (252, 255, 164)])
# Pillow's own font has little beyond English. These come with Linux, macOS and Windows.
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")
_INK, _FAINT = "#111111", "#555555"
_GAP = 8

Boxes = Sequence[tuple[float, float, float, float]]


def overlay(
    image: Image.Image, seen: np.ndarray, boxes: Boxes, heat_map: HeatMap, size: int
) -> tuple[Image.Image, float, float]:
    """The map on the picture, and the values that its coldest and hottest colours stand for."""
    shape = _fitted(image.size, size)
    visible = np.asarray(Image.fromarray(seen).resize(shape, Image.Resampling.NEAREST))
    values = np.asarray(Image.fromarray(heat_map.values).resize(shape, Image.Resampling.BILINEAR))
    tiles = zip(boxes, heat_map.patches, strict=True)
    patch = statistics.median((right - left) * shape[0] / grid.shape[1] for (left, _, right, _), grid in tiles)
    # A few lone patches hold far higher values than the rest, and unsmoothed would leave all else dark.
    values = _blurred(values, visible, 0.7 * patch)
    low, high = (float(values[visible].min()), float(values[visible].max())) if visible.any() else (0.0, 0.0)
    heat = ((values - low) / (high - low)).clip(0, 1) if high - low > 1e-4 * high else np.zeros_like(values)
    colours = np.stack([np.interp(heat, np.linspace(0, 1, len(_COLOURS)), channel) for channel in _COLOURS.T], axis=-1)
    grey = np.asarray(image.resize(shape, Image.Resampling.LANCZOS).convert("L"))[..., None]
    stripes = np.add(*np.indices(visible.shape))[..., None] % 8 < 2
    pixels = np.where(visible[..., None], 0.35 * grey + 0.65 * colours, 0.25 * grey + 190 - 40 * stripes)
    return Image.fromarray(pixels.round().astype(np.uint8)), low, high


def draw_figure(
    image: Image.Image,
    seen: np.ndarray,
    boxes: Boxes,
    answers: Sequence[AnswerMaps],
    note: str,
    panel_size: int,
    font_file: str | os.PathLike[str] | None,
) -> Image.Image:
    """A row for each question: the picture, Grad-CAM with the question off and at each stage, then attention."""
    line, large, small = label_fonts(panel_size, font_file)
    picture = image.resize(_fitted(image.size, panel_size), Image.Resampling.LANCZOS)
    headings = [("Picture", ""), *(heading for heading, _ in _columns(answers[0]))]
    step = round(max(picture.width, *(small.getlength(text) for pair in headings for text in pair))) + _GAP
    width = len(headings) * step + _GAP
    titles = [list(_wrapped(_title(maps), large, width - 2 * _GAP)) for maps in answers]
    title_line, below = round(line * 1.3), picture.height + line + 2 * _GAP
    footer = list(_wrapped(note, large, width - 2 * _GAP)) if note else []
    height = 2 * line + 2 * _GAP + len(footer) * title_line + sum(len(title) * title_line + below for title in titles)

    figure = Image.new("RGB", (width, height), "white")
    pen = ImageDraw.Draw(figure)
    for column, (kind, stage) in enumerate(headings):
        pen.text((_GAP + column * step, _GAP), kind, _INK, small)
        pen.text((_GAP + column * step, _GAP + line), stage, _FAINT, small)
    top = 2 * line + 2 * _GAP
    for maps, title in zip(answers, titles, strict=True):
        pen.line((_GAP, top - _GAP // 2, width - _GAP, top - _GAP // 2), "#cccccc")
        for text in title:
            pen.text((_GAP, top), text, _INK, large)
            top += title_line
        figure.paste(picture, (_GAP, top))
        for column, (_, heat_map) in enumerate(_columns(maps), 1):
            panel, low, high = overlay(image, seen, boxes, heat_map, panel_size)
            figure.paste(panel, (_GAP + column * step, top))
            scale = next(_wrapped(f"{low:.3g} to {high:.3g}", small, step - _GAP))
            pen.text((_GAP + column * step, top + picture.height + 2), scale, _FAINT, small)
        top += below
    for row, text in enumerate(footer):
        pen.text((_GAP, top - _GAP + row * title_line), text, _INK, large)
    return figure


def label_fonts(panel_size: int, file: str | os.PathLike[str] | None) -> tuple[int, Any, Any]:
    """The line height, and the fonts for titles and headings. Raises an error for a bad size or file."""
    if not 64 <= panel_size <= 2048:
        raise ValueError(f"The panel size must be from 64 to 2048 pixels, not {panel_size}.")
    line = max(14, panel_size // 11)
    return line, _font(file, line), _font(file, round(0.75 * line))


def _columns(maps: AnswerMaps) -> Iterator[tuple[tuple[str, str], HeatMap]]:
    """Each map of a row, under its two-line heading."""

    def where(stage: str, heat_map: HeatMap) -> str:
        return f"{STAGES[stage]} ({'embedding' if heat_map.layer < 0 else heat_map.layer})"

    if maps.question_off is not None:
        heat_map = maps.question_off.grad_cam["last"]
        yield ("Grad-CAM, question off", where("last", heat_map)), heat_map
    for kind, stages in (("Grad-CAM", maps.grad_cam), ("Attention to the question", maps.attention)):
        for stage, heat_map in stages.items():
            yield (kind, where(stage, heat_map)), heat_map


def _title(maps: AnswerMaps) -> str:
    parts = [f"{maps.question} Answer: {maps.answer} ({maps.score:.2f})."]
    if off := maps.question_off:
        parts.append(f"Question off: {off.answer} ({off.score:.2f}).")
    if maps.words and maps.attention:
        parts.append(f'Attention is to "{maps.words}".')
    return " ".join(parts)


def _wrapped(text: str, font: Any, width: int) -> Iterator[str]:
    """Lines no wider than `width`, broken at a space where there is one. Control characters become spaces."""
    line = ""
    for char in " ".join("".join(char if char.isprintable() else " " for char in text).split()):
        if line and font.getlength(line + char) > width:
            done, _, line = line.rpartition(" ") if " " in line else (line, "", "")
            yield done
        line += char
    yield line


def _font(file: str | os.PathLike[str] | None, size: int) -> Any:
    for name in _FONTS if file is None else [file]:
        try:
            return ImageFont.truetype(name, size)
        except OSError as error:
            if file is not None:
                raise OSError(f"Cannot read the font {file}: {error}.") from None
    return ImageFont.load_default(size)


def _fitted(size: tuple[int, int], longest: int) -> tuple[int, int]:
    width, height = (max(1, round(side * longest / max(size))) for side in size)
    return width, height


def _blurred(values: np.ndarray, visible: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian mean over the visible pixels alone. Pillow's own blur takes only 8 bits."""
    down, across = (
        np.exp(-0.5 * (np.subtract.outer(np.arange(side), np.arange(side)) / max(sigma, 0.1)) ** 2)
        for side in values.shape
    )
    return down @ (values * visible) @ across / np.maximum(down @ visible @ across, 1e-9)
