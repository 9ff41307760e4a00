"""Object tags and region features from a DETR detector, which stands in for the paper's VinVL."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from qavit_hf.cues.base import Record, pack_json, require, unpack_json
from qavit_hf.cues.pretrained import PretrainedCue

# DETR was trained with the longer side held to 1333 pixels, at a shorter side of 800.
_LONGEST_RATIO = 1333 / 800
_SMALLEST_SIDE = 32


@dataclass(frozen=True)
class Regions:
    """The detector's most confident regions of one image, the best first.

    Attributes:
        features: `(n, width)`, float32.
        boxes: `(n, 4)`: left, top, right and bottom, on 0..1.
    """

    features: torch.Tensor
    boxes: torch.Tensor


class ObjectCue(PretrainedCue):
    """The class of each detected object, by confidence. Three chairs give `chair` three times."""

    defaults = {
        "model": "facebook/detr-resnet-50",
        "revision": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
        "dtype": "auto",
        "size": 800,
        "max_regions": 36,
        "threshold": 0.7,
    }
    limits = {"size": (_SMALLEST_SIDE, 1600), "max_regions": (1, 1000), "threshold": (0, 1)}
    reading_settings = ("threshold",)

    @cached_property
    def config(self) -> Any:
        from transformers import PreTrainedConfig

        # Plain JSON, as the config's own class asks the Hub about the backbone.
        config, _ = PreTrainedConfig.get_config_dict(self.settings["model"], revision=self.settings["revision"])
        if config.get("model_type") != "detr":
            raise ValueError(
                f"The objects cue needs a 'detr' model, and {self.settings['model']} is {config.get('model_type')!r}."
            )
        return config

    def load(self) -> Any:
        from transformers import AutoModelForObjectDetection

        if (self.config.get("backbone_config") or {}).get("model_type", "timm_backbone") == "timm_backbone":
            require("objects", "timm", "torchvision")
        return self.load_model(AutoModelForObjectDetection)

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        scale = self.settings["size"] / max(min(width, height), max(width, height) / _LONGEST_RATIO)
        return max(round(width * scale), _SMALLEST_SIDE), max(round(height * scale), _SMALLEST_SIDE)

    def record(self, output: Any, row: int, image: Image.Image) -> Record:
        # The last class is "no object".
        scores, labels = output.logits[row].float().softmax(-1)[:, :-1].max(-1)
        order = scores.argsort(descending=True, stable=True)
        best = order[: self.settings["max_regions"]]
        centres, sizes = output.pred_boxes[row, best].float().chunk(2, -1)
        return {
            "tags": pack_json([self.engine.config.id2label[label] for label in labels[order].tolist()]),
            "scores": scores[order].cpu().numpy(),
            "features": output.last_hidden_state[row, best].half().cpu().numpy(),
            "boxes": torch.cat([centres - sizes / 2, centres + sizes / 2], -1).clamp(0, 1).cpu().numpy(),
        }

    def read(self, record: Record) -> tuple[str, ...]:
        return tuple(unpack_json(record["tags"])[: (record["scores"] > self.settings["threshold"]).sum()])

    def regions(self, record: Record) -> Regions:
        """Return the regions that a record holds."""
        return Regions(torch.tensor(record["features"], dtype=torch.float32), torch.tensor(record["boxes"]))
