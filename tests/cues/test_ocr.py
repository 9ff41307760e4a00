import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from qavit_hf.cues import CueExtractor
from qavit_hf.cues.reading_order import reading_order

WORDS = ("Fresh", "milk", "1.50", "Brown", "bread", "1996", "Green", "apples", "7")


@pytest.fixture(scope="module")
def extractor(tmp_path_factory):
    return CueExtractor(["ocr"], cache_dir=tmp_path_factory.mktemp("cache"))


def price_list(mode="RGB", paper="white"):
    image = Image.new(mode, (640, 400), paper)
    for number, word in enumerate(WORDS):
        # Each word sits a little higher than the one before it, which a sort by height would reverse.
        place = (70 + 200 * (number % 3), 120 + 55 * (number // 3) - 3 * (number % 3))
        ImageDraw.Draw(image).text(place, word, "black", ImageFont.load_default(28))
    return image


@pytest.mark.parametrize("slant", [0, 12, -12])
@pytest.mark.ocr
def test_words_come_in_reading_order(extractor, slant, capfd):
    image = price_list().rotate(slant, Image.Resampling.BICUBIC, fillcolor="white")
    assert extractor.extract([image]) == [{"ocr": WORDS}]
    assert capfd.readouterr() == ("", "")


@pytest.mark.ocr
def test_text_on_a_transparent_ground(extractor):
    assert extractor.extract([price_list("RGBA", (0, 0, 0, 0))]) == [{"ocr": WORDS}]


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
@pytest.mark.ocr
def test_a_line_is_read_any_way_up(extractor, turn):
    image = Image.new("RGB", (320, 64), "white")
    ImageDraw.Draw(image).text((20, 16), "Average ticket price", "black", ImageFont.load_default(26))
    assert extractor.extract([image.rotate(turn, expand=True)]) == [{"ocr": ("Average", "ticket", "price")}]


@pytest.mark.parametrize("size", [(1, 1), (1, 50_000), (50_000, 2)])
@pytest.mark.ocr
def test_a_blank_strip_has_no_words(extractor, size):
    assert extractor.extract([Image.new("RGB", size, "white")]) == [{"ocr": ()}]


def box(x, y, width, height, angle=0.0):
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return np.array([[0, 0], [width, 0], [width, height], [0, height]]) @ turn + (x, y)


@pytest.mark.parametrize("seed", range(20))
def test_any_slanted_grid_is_ordered_by_rows(seed):
    rng = np.random.default_rng(seed)
    angle = rng.uniform(-0.6, 0.6)
    corners = [box(0, 0, 150 * x, 30 * y + rng.uniform(-3, 3), angle)[2] for y in range(5) for x in range(4)]
    boxes = np.array([box(*corner, rng.uniform(40, 140), 20, angle) for corner in corners])
    shuffled = rng.permutation(len(boxes))
    assert shuffled[reading_order(boxes[shuffled])].tolist() == list(range(len(boxes)))


def test_tilted_labels_do_not_tilt_a_chart():
    values = [box(100 * column, 0, 40, 15) for column in range(4)]
    labels = [box(100 * column, 200, 120, 15, 0.7) for column in range(4)]
    assert reading_order(np.array(values + labels)) == list(range(8))


def test_python_315_without_onnxruntime_names_the_cause_and_remedy(tmp_path, monkeypatch):
    extractor = CueExtractor(["ocr"], cache_dir=tmp_path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    with pytest.raises(ImportError, match=r"no build for Python 3\.15\. In a Python 3\.14 environment"):
        extractor.extract([price_list()])
