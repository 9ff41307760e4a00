"""Qwen2.5-VL, which takes images at their own shape and gives each token a position in three axes."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, Qwen2_5_VLProcessor
from transformers.utils import ModelOutput

from qavit_hf.fusion.towers import ImageInputs
from qavit_hf.hosts.base import Host


class QwenImageProcessing(Qwen2_5_VLProcessor):
    """The stock processor less its video processor, which cannot be built without torchvision."""

    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str | None = None, **kwargs: Any) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


class Qwen2_5_VLHost(Host):
    model_class = "Qwen2_5_VLForConditionalGeneration"
    tower = "model.visual"
    projector = "model.visual.merger"
    extra_inputs = ("image_grid_thw",)

    def language_inputs(
        self,
        host: PreTrainedModel,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        image_outputs: ModelOutput | None,
        inputs: ImageInputs,
    ) -> dict[str, Any]:
        language = super().language_inputs(host, input_ids, attention_mask, image_outputs, inputs)
        if image_outputs is None:
            return language
        return language | {"mm_token_type_ids": (input_ids == host.config.image_token_id).int(), **inputs}

    def generate(self, host: PreTrainedModel, input_ids: Tensor, language: dict[str, Any], **kwargs: Any) -> Any:
        if "image_grid_thw" in language and "position_ids" not in kwargs:
            # Without `position_ids`, the host stores offsets on its module, where other threads overwrite them.
            language = dict(language)
            grid, token_types = language.pop("image_grid_thw"), language.pop("mm_token_type_ids")
            mask = torch.ones_like(input_ids) if language["attention_mask"] is None else language["attention_mask"]
            positions, _ = host.model.get_rope_index(
                input_ids, mm_token_type_ids=token_types, image_grid_thw=grid, attention_mask=mask
            )
            kwargs["position_ids"] = torch.cat([(mask.cumsum(-1) - 1).clamp(min=0)[None], positions])
        return super().generate(host, input_ids, language, **kwargs)

    def load_processor(self, name: str, processor_class: str | None = None, **kwargs: Any) -> Any:
        return QwenImageProcessing.from_pretrained(name, **kwargs)

    def process_image(self, processor: Any, image: Any, max_tiles: int | None, upscale: bool) -> dict[str, Tensor]:
        # The stock processor refuses images over 200 times as long as they are wide.
        least = -(-max(image.size) // 100)
        if min(image.size) * 200 < max(image.size):
            image = image.resize((max(image.width, least), max(image.height, least)))
        return super().process_image(processor, image, max_tiles, upscale)
