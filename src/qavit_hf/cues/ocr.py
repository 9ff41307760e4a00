"""The words in an image, read by RapidOCR with the models that come in its package."""

import importlib.util
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from qavit_hf.cues.base import Cue, Record, pack_json, require, unpack_json
from qavit_hf.cues.reading_order import reading_order

# The detector works on whole cells of this many pixels.
_CELL = 32
_LONGEST_SIDE = 8192
_MOST_ENLARGED = 4
_LINE_WIDTH = 192
# By how much a reading in a less likely direction must be surer.
_MARGIN = 0.1


class OcrCue(Cue):
    """The words of an image, in reading order."""

    defaults = {"min_side": 640, "max_pixels": 3_000_000, "threshold": 0.5}
    limits = {"min_side": (0, 4096), "max_pixels": (10_000, 50_000_000), "threshold": (0, 1)}
    reading_settings = ("threshold",)

    def load(self) -> Any:
        if sys.version_info >= (3, 15) and importlib.util.find_spec("onnxruntime") is None:
            raise ImportError(
                "The ocr cue needs onnxruntime, which has no build for Python 3.15. In a Python 3.14 environment, run "
                '`pip install ".[ocr]"` in your clone of qavit-hf. Data with OCR tokens, as `qavit cues` writes it '
                "there, is read on any version."
            )
        require("ocr", "rapidocr", "onnxruntime")
        from rapidocr import ModelType, OCRVersion, RapidOCR

        parameters = {
            "Global.log_level": "error",
            # RapidOCR sizes by the shorter side, which makes a thin strip enormous. `_fit` does it instead.
            "Global.use_preprocess_img": False,
            "Global.use_vertical_padding": False,
            "Det.limit_side_len": _CELL,
            # Most lines are a word or a number, and the recogniser's time would go on padding them.
            "Rec.rec_img_shape": [3, 48, _LINE_WIDTH],
            "EngineConfig.onnxruntime.intra_op_num_threads": torch.get_num_threads(),
            "EngineConfig.onnxruntime.inter_op_num_threads": 1,
        }
        for stage in ("Det", "Rec"):
            parameters |= {f"{stage}.ocr_version": OCRVersion.PPOCRV6, f"{stage}.model_type": ModelType.SMALL}
        return RapidOCR(params=parameters)

    def analyse(self, images: Sequence[Image.Image]) -> list[Record]:
        return [{"lines": pack_json(self._lines(image))} for image in images]

    def _lines(self, image: Image.Image) -> list[tuple[str, float]]:
        pixels = self._fit(image)
        boxes = getattr(self.engine(pixels, use_cls=False, use_rec=False), "boxes", None)
        if boxes is None or not len(boxes):
            return []
        boxes = np.array(boxes, np.float32)[reading_order(np.array(boxes, np.float32))]
        return list(map(self._recognise, self.engine.crop_text_regions(pixels, boxes), boxes))

    def _recognise(self, crop: np.ndarray, box: np.ndarray) -> tuple[str, float]:
        """Read a line the likeliest way up, and the other ways only if that reading is unsure.

        RapidOCR's angle classifier turns some upright numbers over, and leaves some axis titles upside down.
        """
        length, thickness = np.linalg.norm(box[1] - box[0]), np.linalg.norm(box[3] - box[0])
        # A tall box comes turned a quarter to the left. It holds a narrow character, or a line that runs up or down.
        turns = (0, 2) if thickness < 1.5 * length else (-1, 2, 0) if thickness < 2.5 * length else (2, 0)
        best = "", 0.0
        for turn in turns:
            read = self.engine.recognize_txt([np.ascontiguousarray(np.rot90(crop, turn))])
            if read.scores[0] > best[1] + (_MARGIN if best[0] else 0):
                best = read.txts[0], float(read.scores[0])
            if best[1] > 1 - _MARGIN:
                break
        return best

    def _fit(self, image: Image.Image) -> np.ndarray:
        """Enlarge a small image, reduce a huge one, and fill out the detector's cells. Returns BGR."""
        width, height = image.size
        enlarged = min(max(self.settings["min_side"] / max(width, height), 1), _MOST_ENLARGED)
        scale = min(
            enlarged, math.sqrt(self.settings["max_pixels"] / (width * height)), _LONGEST_SIDE / max(image.size)
        )
        image = image.resize((max(round(width * scale), 1), max(round(height * scale), 1)), Image.Resampling.BICUBIC)
        padding = ((0, -image.height % _CELL), (0, -image.width % _CELL), (0, 0))
        return np.pad(np.asarray(image)[..., ::-1], padding, mode="edge")

    def read(self, record: Record) -> tuple[str, ...]:
        lines = [text for text, score in unpack_json(record["lines"]) if score > self.settings["threshold"]]
        return tuple(" ".join(lines).split())
