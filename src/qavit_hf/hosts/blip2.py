"""BLIP-2 and InstructBLIP, whose Q-Former reads the tower for a T5, OPT or Vicuna language model."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from qavit_hf.fusion.towers import ImageInputs
from qavit_hf.hardware import check_tensor
from qavit_hf.hosts.base import Host, stack_image_features


class Blip2Host(Host):
    model_class = "Blip2ForConditionalGeneration"
    tower = "vision_model"
    projector = "language_projection"
    language = ("language_model",)
    generator = "language_model"
    prompt = "Question: {question} Short answer:"
    answer_prefix = " "

    def language_inputs(
        self,
        host: PreTrainedModel,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        image_outputs: ModelOutput | None,
        inputs: ImageInputs,
    ) -> dict[str, Any]:
        # These hosts' `generate` takes no `mm_encoder_outputs`, so the features go to the language model directly.
        embeddings = self.get_embeddings(host)(input_ids)
        if image_outputs is not None:
            features = stack_image_features(image_outputs).to(embeddings)
            mask = host.get_placeholder_mask(input_ids, inputs_embeds=embeddings)
            message = "The prompts' image tokens do not match the number of image features."
            check_tensor(mask.expand_as(embeddings).sum() == features.numel(), message)
            embeddings = embeddings.masked_scatter(mask, features)
        return {"inputs_embeds": embeddings, "attention_mask": attention_mask}

    def process_image(self, processor: Any, image: Any, max_tiles: int | None, upscale: bool) -> dict[str, Tensor]:
        # The processor puts the query tokens ahead of any text by itself.
        outputs = processor(images=[image], text=[""], add_special_tokens=False)
        pixels = torch.stack([torch.as_tensor(values) for values in outputs["pixel_values"]])
        return {"pixel_values": pixels, "input_ids": torch.tensor(outputs["input_ids"])}


class InstructBlipHost(Blip2Host):
    model_class = "InstructBlipForConditionalGeneration"
    extra_inputs = ("qformer_input_ids", "qformer_attention_mask")

    def text_tokenizers(self, processor: Any) -> dict[str, Any]:
        return {"qformer_": processor.qformer_tokenizer}
