"""The questions and answers of the most similar training image."""

from collections import Counter
from typing import Any

import torch
from PIL import Image

from qavit_hf.cues.base import Record
from qavit_hf.cues.copies import thumbnail
from qavit_hf.cues.index import ReferenceIndex
from qavit_hf.cues.pretrained import PretrainedCue
from qavit_hf.examples import Example


class ReferenceCue(PretrainedCue):
    """One `"question answer"` for each question about the nearest other image in `index`."""

    defaults = {
        "model": "microsoft/resnet-50",
        "revision": "34c2154c194f829b11125337b98c8f5f9965ff19",
        "dtype": "float32",
        "size": 224,
        "threshold": 0.65,
        "copy_tolerance": 20,
    }
    limits = {"size": (32, 1024), "threshold": (-1, 1), "copy_tolerance": (0, 255)}
    reading_settings = ("threshold", "copy_tolerance")

    index: ReferenceIndex | None = None

    def load(self) -> Any:
        from transformers import AutoModel

        return self.load_model(AutoModel)

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        return self.settings["size"], self.settings["size"]

    def record(self, output: Any, row: int, image: Image.Image) -> Record:
        if output.get("pooler_output") is None:
            raise ValueError(f"The reference cue needs a model with a pooled output, unlike {self.settings['model']}.")
        features = torch.nn.functional.normalize(output.pooler_output[row].flatten().float(), dim=0)
        return {"features": features.half().cpu().numpy(), "thumbnail": thumbnail(image)}

    def empty_index(self) -> ReferenceIndex:
        """An index for this cue's features."""
        return ReferenceIndex(f"{self.model_id} at {self.settings['size']} px", self.settings["copy_tolerance"])

    def checked_index(self) -> ReferenceIndex:
        """Return `index`, and raise if there is none or it was made with other settings."""
        if self.index is None:
            raise ValueError(
                "The reference cue has no index of training images. An index holds training answers, so published "
                "models usually leave it out. Make one with `processor.cue_extractor.build_index(examples)`, or give "
                "--index DIR, a folder that `qavit cues --reference-data TRAINING_DATA --index DIR` has filled."
            )
        wanted = self.empty_index()
        for name in ("model", "copy_tolerance"):
            if (made := getattr(self.index, name)) != getattr(wanted, name):
                raise ValueError(
                    f"The reference index was made with the {name} {made!r}, and the cue's settings give "
                    f"{getattr(wanted, name)!r}. Use the index's settings, or build a new index."
                )
        return self.index

    def read(self, record: Record) -> tuple[str, ...]:
        neighbour = self.checked_index().nearest(record["features"], record["thumbnail"], self.settings["threshold"])
        return neighbour.texts if neighbour else ()


def reference_answer(example: Example) -> tuple[str, str]:
    """The question and its most common answer, or else no question and a caption."""
    if not (answers := Counter(filter(None, example.answers))):
        raise ValueError(f"The reference index needs labelled examples, and example {example.id!r} has no answer.")
    return example.question or "", answers.most_common(1)[0][0]
