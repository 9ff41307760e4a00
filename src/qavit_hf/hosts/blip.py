"""BLIP-VQA: a text encoder reads the question while attending to the image, and a decoder answers from it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import ModelOutput

from qavit_hf.fusion.hooks import register_pre_hook_once
from qavit_hf.fusion.towers import ImageInputs
from qavit_hf.hosts.base import Host, stack_image_features


class BlipVqaHost(Host):
    model_class = "BlipForQuestionAnswering"
    tower = "vision_model"
    projector = ""
    language = ("text_encoder", "text_decoder")
    generator = "text_decoder"
    prompt = "{question}"

    def is_encoder_decoder(self, config: Any) -> bool:
        return True

    def prepare(self, host: PreTrainedModel) -> None:
        for layer in host.text_decoder.bert.encoder.layer:
            register_pre_hook_once(layer.crossattention.self, _restore_mask)
        for model in (host.text_encoder, host.text_decoder.bert):
            register_pre_hook_once(model.embeddings, _copy_word_embeddings)
        text = host.config.text_config
        # The stock `generate` passes these on each call, and leaves others in the config.
        host.text_decoder.generation_config.update(eos_token_id=text.sep_token_id, pad_token_id=text.pad_token_id)

    def get_embeddings(self, host: PreTrainedModel) -> Any:
        return host.text_encoder.get_input_embeddings()

    def get_encoder(self, host: PreTrainedModel) -> Any:
        return host.text_encoder

    def get_image_features(self, host: PreTrainedModel, inputs: ImageInputs) -> ModelOutput:
        features = host.vision_model(inputs["pixel_values"]).last_hidden_state
        return BaseModelOutputWithPooling(last_hidden_state=features, pooler_output=features)

    def language_inputs(
        self,
        host: PreTrainedModel,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        image_outputs: ModelOutput | None,
        inputs: ImageInputs,
    ) -> dict[str, Any]:
        attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        features = stack_image_features(image_outputs)
        encoded = host.text_encoder(input_ids=input_ids, attention_mask=attention_mask, encoder_hidden_states=features)
        return {"encoder_hidden_states": encoded.last_hidden_state, "encoder_attention_mask": attention_mask}

    def decode(
        self,
        host: PreTrainedModel,
        language: dict[str, Tensor],
        rows: Tensor | None,
        labels: Tensor | None,
        **kwargs: Any,
    ) -> Any:
        ids = kwargs.pop("decoder_input_ids", None)
        if ids is None:
            if labels is None:
                raise ValueError("BLIP-VQA needs `labels` or `decoder_input_ids`.")
            ids = nn.functional.pad(labels[:, :-1], (1, 0), value=host.decoder_start_token_id)
            ids = ids.masked_fill(ids < 0, host.decoder_pad_token_id)
        if rows is not None:
            language = {name: tensor[rows] for name, tensor in language.items()}
        mask = kwargs.pop("decoder_attention_mask", None)
        return host.text_decoder(input_ids=ids, attention_mask=mask, **language, **kwargs)

    def generate(self, host: PreTrainedModel, input_ids: Tensor, language: dict[str, Tensor], **kwargs: Any) -> Any:
        start = input_ids.new_full((len(input_ids), 1), host.decoder_start_token_id)
        return host.text_decoder.generate(input_ids=start, **language, **kwargs)

    def image_token(self, processor: Any) -> None:
        return None

    def process_image(self, processor: Any, image: Any, max_tiles: int | None, upscale: bool) -> dict[str, Tensor]:
        return dict(processor(images=[image], return_tensors="pt"))


def _copy_word_embeddings(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """BLIP adds positions in place, which torch rejects once checkpointing has made the embeddings need a gradient."""
    if kwargs.get("input_ids") is not None:
        kwargs |= {"input_ids": None, "inputs_embeds": module.word_embeddings(kwargs["input_ids"]).clone()}
    return args, kwargs


def _restore_mask(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """transformers passes the cross-attention its mask under a name that it ignores, so padding changes answers."""
    if kwargs.get("encoder_attention_mask") is None:
        kwargs["encoder_attention_mask"] = kwargs.get("attention_mask")
    return args, kwargs
