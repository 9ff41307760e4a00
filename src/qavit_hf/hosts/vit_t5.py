"""The paper's ViT+T5: any supported tower, a two-layer projector and a T5 that reads the image before the text."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedModel, ProcessorMixin, initialization
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import ModelOutput

from qavit_hf.fusion.towers import ImageInputs, get_tower_spec
from qavit_hf.hosts.base import Host, stack_image_features
from qavit_hf.nested_config import NestedConfig


class ViTT5Config(NestedConfig):
    """A tower's config and a T5's.

    Args:
        feature_layer: The tower layer whose raw output is read. By default it is the stock tower's output, which
            has been through the last norm in all but CLIP.
        keep_class_token: Whether the language model sees the tower's class token, if it has one.
    """

    model_type = "qavit_vit_t5"
    sub_configs = {"vision_config": AutoConfig, "text_config": AutoConfig}

    def __init__(
        self,
        vision_config: Any = None,
        text_config: Any = None,
        feature_layer: int | None = None,
        keep_class_token: bool = True,
        **kwargs: Any,
    ) -> None:
        self.feature_layer = feature_layer
        self.keep_class_token = keep_class_token
        super().__init__({"vision_config": vision_config, "text_config": text_config}, **kwargs)


class ViTT5(PreTrainedModel):
    """The question-blind model. Its parts are built from the config unless they are given."""

    config_class = ViTT5Config
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: ViTT5Config, tower: Any = None, language_model: Any = None) -> None:
        super().__init__(config)
        width, language_width = config.vision_config.hidden_size, config.text_config.hidden_size
        self.tower: Any = tower or get_tower_spec(config.vision_config).build(config.vision_config)
        self.projector = nn.Sequential(
            nn.Linear(width, language_width), nn.ReLU(), nn.Linear(language_width, language_width)
        )
        self.language_model = language_model or AutoModelForSeq2SeqLM.from_config(config.text_config)
        self.post_init()

    def init_weights(self) -> None:
        # The parts have seen to their own weights, which may be pretrained.
        self.projector.apply(self._init_weights)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            bound = module.in_features**-0.5
            initialization.uniform_(module.weight, -bound, bound)
            initialization.uniform_(module.bias, -bound, bound)

    def forward(self, pixel_values: Tensor, input_ids: Tensor, attention_mask: Tensor, **kwargs: Any) -> Any:
        return self.language_model(**self._embed(pixel_values, input_ids, attention_mask), **kwargs)

    def generate(self, pixel_values: Tensor, input_ids: Tensor, attention_mask: Tensor, **kwargs: Any) -> Any:
        return self.language_model.generate(**self._embed(pixel_values, input_ids, attention_mask), **kwargs)

    def get_image_features(self, pixel_values: Tensor, **kwargs: Any) -> BaseModelOutputWithPooling:
        """Return the tower's features, and as `pooler_output` their projection."""
        spec, inputs = get_tower_spec(self.config.vision_config), {"pixel_values": pixel_values.to(self.tower.dtype)}
        features = spec.run_tower(self.tower, inputs, ViTT5Host().reads(self.config))
        projected = self.projector(features[:, 0 if self.config.keep_class_token else spec.class_tokens :])
        return BaseModelOutputWithPooling(last_hidden_state=features, pooler_output=projected)

    def _embed(self, pixel_values: Tensor, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        return ViTT5Host().language_inputs(self, input_ids, attention_mask, self.get_image_features(pixel_values), {})


class ViTT5Processor(ProcessorMixin):
    """The tower's image processor and the T5's tokenizer."""

    def __init__(self, image_processor: Any, tokenizer: Any, **kwargs: Any) -> None:
        super().__init__(image_processor, tokenizer)


class ViTT5Host(Host):
    model_class = ViTT5
    tower = "tower"
    projector = "projector"
    language = ("language_model",)
    generator = "language_model"
    prompt = "{question}"

    def reads(self, config: Any) -> list[int] | None:
        return None if config.feature_layer is None else [config.feature_layer % config.vision_config.num_hidden_layers]

    def language_inputs(
        self,
        host: PreTrainedModel,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        image_outputs: ModelOutput | None,
        inputs: ImageInputs,
    ) -> dict[str, Any]:
        attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        text = self.get_embeddings(host)(input_ids)
        image = text[:, :0] if image_outputs is None else stack_image_features(image_outputs).to(text)
        return {
            "inputs_embeds": torch.cat([image, text], dim=1),
            "attention_mask": torch.cat([attention_mask.new_ones(image.shape[:2]), attention_mask], dim=1),
        }

    def load_processor(self, name: str, processor_class: str | None = None, **kwargs: Any) -> Any:
        return ViTT5Processor.from_pretrained(name, **kwargs)

    def process_image(self, processor: Any, image: Any, max_tiles: int | None, upscale: bool) -> dict[str, Tensor]:
        return dict(processor.image_processor(images=[image], return_tensors="pt"))
