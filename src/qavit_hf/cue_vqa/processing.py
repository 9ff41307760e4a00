"""The cue model's processor: images and questions in; tokens, cues and regions out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, BatchFeature

from qavit_hf.checkpoints.options import hub_options
from qavit_hf.cue_vqa.pool import pool_key
from qavit_hf.examples import Cues
from qavit_hf.hub.shim import CUE_MODEL
from qavit_hf.images import image_key
from qavit_hf.loss import IGNORE
from qavit_hf.processing.base import BaseProcessor
from qavit_hf.processing.chat import Chat, for_each
from qavit_hf.processing.cue_prompts import cue_text
from qavit_hf.processing.padding import Padding, pad, padded
from qavit_hf.processing.settings import SharedSettings, check_counts
from qavit_hf.processing.targets import distinct_answers
from qavit_hf.processing.tokenization import TextEncoder, stripped

_IMAGES_AT_ONCE = 4096


@dataclass
class CueVQASettings(SharedSettings):
    """The settings of `SharedSettings`, where `max_cue_tokens` is each cue's own budget, and:

    Attributes:
        max_regions: How many of the detector's regions are read, the most confident first.
    """

    max_cue_tokens: int = 64
    max_regions: int = 36

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(self, "max_regions")


class CueVQAProcessor(BaseProcessor):
    """Extracts each image's cues and regions once, for all the members. `build_cue_model` makes one.

    Args:
        answers: The answer pool.
        context_tokens: How many positions BERT has for the question and a cue together.
        settings: See `CueVQASettings`.
    """

    settings_class = CueVQASettings
    generative = False
    host_type = CUE_MODEL

    def __init__(
        self,
        tokenizer: Any,
        answers: Sequence[str],
        context_tokens: int = 512,
        cue_extractor: Any = None,
        **settings: Any,
    ) -> None:
        super().__init__(tokenizer)
        self.answers = list(answers)
        self.context_tokens = context_tokens
        self.cue_extractor = cue_extractor
        self.update(**settings)
        self._text = TextEncoder(tokenizer)
        self._labels = {pool_key(answer): index for index, answer in enumerate(self.answers)}

    @classmethod
    def get_attributes(cls) -> list[str]:
        return ["tokenizer"]

    @property
    def model_input_names(self) -> list[str]:
        texts = ["", *(f"{name}_" for name in self.cues)]
        names = [prefix + name for prefix in texts for name in ("input_ids", "attention_mask")]
        return [*names, "region_features", "region_boxes", "region_mask"]

    def check_question(self, question: Any, brief: bool = True) -> str:
        """The question as the model gets it. Raises a `ValueError` if it is empty, too long or unrepresentable."""
        if not brief:
            raise ValueError("A cue model picks short answers from a pool, so it cannot write captions or sentences.")
        question, limit = stripped(question, "question"), min(self.max_question_tokens, self.context_tokens - 2)
        self._text.check(question, "question", limit, "max_question_tokens", self.allow_unknown_tokens)
        return question

    def check_answer(self, answer: Any) -> int:
        """A training answer's length, which is one label. Raises a `ValueError` if it is empty."""
        stripped(answer, "answer")
        return 1

    def update(self, **settings: Any) -> None:
        super().update(**settings)
        kept = self.cue_extractor.settings["objects"]["max_regions"]
        if self.max_regions > max(kept, CueVQASettings.max_regions):
            super().update(cue_settings={"objects": {"max_regions": self.max_regions}})

    def label(self, answer: str) -> int:
        """The answer's place in the pool, or -100, which the loss ignores, if it has none."""
        return self._labels.get(pool_key(answer), IGNORE)

    def encode_chats(
        self,
        chats: Sequence[Chat],
        images: Sequence[Any] | None = None,
        answers: Any = None,
        brief: bool | Sequence[bool] = True,
        return_tensors: str | None = "pt",
        *,
        cues: Any = None,
        **padding: Any,
    ) -> BatchFeature:
        """The tensors for `chats`, each of which is one question about one image."""
        if Padding.of(padding) not in (Padding(True), Padding(False), Padding("longest")):
            raise ValueError("A cue model's batch is padded to its longest row. Leave out the padding options.")
        if any(len(chat.turns) > 1 or len(chat.images) > 1 for chat in chats):
            raise ValueError("A cue model has no chat format. Give it one image and one question.")
        briefs = zip(chats, for_each(brief, chats), strict=True)
        questions = [self.check_question(chat.question, short) for chat, short in briefs]
        images = [chat.images[0] for chat in chats] if images is None else images
        if not chats or len(images) != len(chats):
            raise ValueError(f"Got {len(images)} images for {len(chats)} questions. Give one each, or one for all.")
        rows = [self._text.encode(self._text.protect(question), framed=True) for question in questions]
        data = padded("", rows, self.tokenizer)
        asked = list(zip(self.find_cues(images, cues), questions, rows, strict=True))
        for name in self.cues:
            ids = [self._cue_ids(name, found[name], question, len(row)) for found, question, row in asked]
            data |= padded(f"{name}_", ids, self.tokenizer)
        data |= self._regions(images)
        if answers is not None:
            _, texts, weights = distinct_answers(answers, len(chats))
            data |= weights | {"labels": pad([[self.label(text)] for text in texts], IGNORE)}
        return BatchFeature(data, tensor_type=return_tensors)

    def _cue_ids(self, name: str, entries: Sequence[str], question: str, taken: int) -> list[int]:
        """The cue and its separator, in the positions that the question leaves. An absent cue has no token at all."""
        budget = max(0, min(self.max_cue_tokens, self.context_tokens - taken) - len(self._text.closing))
        ids = self._text.encode(self._text.protect(cue_text(name, entries, question, self._text, budget)))[:budget]
        return ids and ids + self._text.closing

    def _regions(self, images: Sequence[Any]) -> dict[str, Tensor]:
        found = self.cue_extractor.regions(list(images))
        features, boxes = (
            [torch.as_tensor(getattr(regions, part)[: self.max_regions], dtype=torch.float32) for regions in found]
            for part in ("features", "boxes")
        )
        return {
            "region_features": pad_sequence(features, batch_first=True),
            "region_boxes": pad_sequence(boxes, batch_first=True),
            "region_mask": pad([[1] * len(one) for one in boxes], 0),
        }

    def prefetch(self, images: Sequence[Any], given: Any = None, *, progress: bool = False) -> list[Cues]:
        found = super().prefetch(images, given, progress=progress)
        distinct = list({image_key(image): image for image in images}.values())
        # Regions are too large to hold for a whole data set, so each batch reads its own from the cache.
        for start in range(0, len(distinct), _IMAGES_AT_ONCE):
            self.cue_extractor.regions(distinct[start : start + _IMAGES_AT_ONCE], progress=progress)
        return found

    def _own_config(self) -> dict[str, Any]:
        return {"host_type": self.host_type, "answers": self.answers, "context_tokens": self.context_tokens}

    def _save_parts(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)

    @classmethod
    def from_pretrained(cls, name: Any, **kwargs: Any) -> "CueVQAProcessor":
        """Load a saved processor. Any of its settings can be overridden."""
        hub = hub_options(kwargs)
        saved = cls._read_saved(name, hub)
        del saved["host_type"]
        processor = cls(AutoTokenizer.from_pretrained(name, **hub), **saved)
        processor.update(**{name: kwargs[name] for name in cls.setting_names() if name in kwargs})
        return processor
