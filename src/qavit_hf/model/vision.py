"""The question-aware tower alone, with no language model around it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig
from transformers.utils import ModelOutput

from qavit_hf.checkpoints.options import build_text_encoder, check_weights, hub_options
from qavit_hf.checkpoints.pretrained import remember_checkpoint
from qavit_hf.fusion.towers import ImageInputs, get_tower_spec
from qavit_hf.hub.publishable import Publishable
from qavit_hf.integrations.bitsandbytes import dequantize_state_dict
from qavit_hf.integrations.peft import merge_lora_state_dict
from qavit_hf.model.base import QAViTPreTrainedModel
from qavit_hf.model.configuration import QAViTConfig, QAViTVisionConfig
from qavit_hf.model.modeling import QAViTForConditionalGeneration

_SHARED_SETTINGS = (
    *("fusion", "fusion_layers", "question_strength", "fixed_prompt_ids", "train_tower"),
    *("embedding_update_rank", "embedding_update_alpha"),
)


@dataclass
class QAViTVisionOutput(ModelOutput):
    """`last_hidden_state` is `(images, tokens, width)`, an image's tiles end to end, padded where the mask is 0."""

    last_hidden_state: Tensor | None = None
    attention_mask: Tensor | None = None


class QAViTVisionModel(Publishable, QAViTPreTrainedModel):
    """Pixels and a question in, question-aware features out: those that the host's projector would read."""

    config_class = QAViTVisionConfig
    main_input_name = "pixel_values"

    def __init__(self, config: QAViTVisionConfig) -> None:
        super().__init__(config)
        text = config.question_encoder_config
        if config.vision_config is None or text is None:
            raise ValueError("QAViTVisionConfig needs a `vision_config` and a `question_encoder_config`.")
        self.tower = get_tower_spec(config.vision_config).build(config.vision_config)
        if config.question_encoder == "embeddings":
            self.question_model = nn.Embedding(text.vocab_size, getattr(text, "word_embed_proj_dim", text.hidden_size))
        else:
            self.question_model = build_text_encoder(text)
        self.fusion = self._build_fusion()
        self.post_init()
        self.freeze()

    def get_tower(self) -> Any:
        return self.tower

    def feature_layers(self) -> Sequence[int] | None:
        return self.config.feature_layers

    def question_modules(self) -> tuple[Any, Any]:
        if isinstance(self.question_model, nn.Embedding):
            return self.question_model, None
        return self.question_model.get_input_embeddings(), self.question_model

    def get_image_input_names(self) -> Sequence[str]:
        return ("pixel_attention_mask", "image_grid_thw")

    def run_image_encoder(self, inputs: ImageInputs) -> Sequence[Tensor]:
        return get_tower_spec(self.tower.config).run_tower(self.tower, inputs, self.feature_layers())

    def get_input_embeddings(self) -> Any:
        return self.question_modules()[0]

    def forward(
        self,
        pixel_values: Tensor,
        question_input_ids: Tensor | None = None,
        question_attention_mask: Tensor | None = None,
        question_strength: float | None = None,
        **inputs: Any,
    ) -> QAViTVisionOutput:
        """Encode each image given its question. Takes all that `QAViTProcessor` returns, and ignores the prompt."""
        question = self.encode_question(question_input_ids, question_attention_mask, question_strength)
        image_inputs = self.select_image_inputs({"pixel_values": pixel_values, **inputs})
        images = list(self.encode_images(image_inputs, question, inputs.get("trunk_hidden_states")))
        mask = pad_sequence([image.new_ones(len(image), dtype=torch.long) for image in images], batch_first=True)
        return QAViTVisionOutput(pad_sequence(images, batch_first=True), mask)

    @classmethod
    def from_model(cls, model: QAViTForConditionalGeneration) -> Self:
        """Copy the tower, the fusion and the question encoder out of a whole model, with any LoRA merged."""
        if any(weight.is_meta for weight in model.parameters()) or hasattr(model.fusion, "modules_to_save"):
            raise ValueError("Cannot copy from an offloaded model, or from a peft model before `merge_and_unload()`.")
        embeddings, encoder = model.question_modules()
        text = copy.deepcopy(model.config.get_text_config() if encoder is None else encoder.config)
        text.vocab_size = embeddings.num_embeddings
        config = QAViTVisionConfig(
            copy.deepcopy(model.get_tower().config),
            text,
            feature_layers=model.feature_layers(),
            question_encoder="embeddings" if encoder is None else "model",
            **{name: getattr(model.config, name) for name in _SHARED_SETTINGS},
        )
        vision = cls._from_config(config, dtype=model.dtype)
        # A T5's encoder stack lacks the wrapper that it has when it stands alone.
        inner = vision.question_model.encoder if hasattr(vision.question_model, "shared") else vision.question_model
        pairs = [(vision.tower, model.get_tower()), (vision.fusion, model.fusion), (inner, encoder or embeddings)]
        for target, source in pairs:
            state = merge_lora_state_dict(source, dequantize_state_dict(source, source.state_dict(), model.dtype))
            report = target.load_state_dict(state, strict=False)
            check_weights(type(model).__name__, report.missing_keys, ())
        vision.processor, vision._checkpoint = model.processor, model._checkpoint
        return vision.to(model.device).eval()

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a saved vision model, or take one out of a whole model's checkpoint."""
        config = kwargs.get("config") or AutoConfig.from_pretrained(name, **hub_options(kwargs))
        if isinstance(config, QAViTConfig):
            return cls.from_model(QAViTForConditionalGeneration.from_pretrained(name, *args, **kwargs))
        return remember_checkpoint(super().from_pretrained(name, *args, **kwargs), name, kwargs)
