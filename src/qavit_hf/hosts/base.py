"""What the model and the processor need to know about a family of vision-language models."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from qavit_hf.fusion.hooks import register_pre_hook_once
from qavit_hf.fusion.towers import ImageInputs, find_module


class Host:
    """Adapts one family. The defaults fit a LLaVA-like model: image tokens in a chat prompt, and a decoder.

    Paths start from the host model. A `Host` keeps no state: its methods get the model or processor to act on.

    Attributes:
        model_class: The stock model, or its name in transformers.
        projector: The module that maps the tower's features into the language model. It is trained in full.
        language: The modules that LoRA adapts.
        generator: The module with `generate` and the output head; empty for the host itself.
        attention: The names of the language model's query, key and value projections, as regular expressions.
        extra_inputs: The processor's tensors that belong to the tower or connector, besides `pixel_values`.
        prompt: The text around `{question}` that asks for a short answer.
        template: The frame around that `{text}`, for a processor without a chat template.
        answer_prefix: What the language model writes before an answer's first word.
        tiled: Whether `max_tiles` applies.
    """

    model_class: Any
    tower = "model.vision_tower"
    projector = "model.multi_modal_projector"
    language: tuple[str, ...] = ("model.language_model",)
    generator = ""
    attention = {"q": "q_proj|q|query", "k": "k_proj|k|key", "v": "v_proj|v|value"}
    extra_inputs: tuple[str, ...] = ()
    prompt = "{question}\nAnswer the question using a single word or phrase."
    template = "{text}"
    answer_prefix = ""
    tiled = False

    # The model's side.

    def get_model_class(self) -> Any:
        return getattr(transformers, self.model_class) if isinstance(self.model_class, str) else self.model_class

    def is_encoder_decoder(self, config: PreTrainedConfig) -> bool:
        # InstructBLIP-T5 has False at the top level.
        return bool(config.text_config.is_encoder_decoder)

    def reads(self, config: PreTrainedConfig) -> list[int] | None:
        """Return the tower layers whose outputs become features, or `None` for the tower's `last_hidden_state`."""
        indices = getattr(config, "vision_feature_layer", None)
        if indices is None:
            return None
        state_count = config.vision_config.num_hidden_layers + 1
        # Hidden state 0 is the embedding, so state `i` is the output of layer `i - 1`.
        return [index % state_count - 1 for index in ([indices] if isinstance(indices, int) else indices)]

    def prepare(self, host: PreTrainedModel) -> None:
        """Apply compatibility hooks to `host` in place. Must be idempotent."""
        if self.projector:
            register_pre_hook_once(find_module(host, self.projector), _cast_to_weight_dtype)

    def get_generator(self, host: PreTrainedModel) -> PreTrainedModel:
        return find_module(host, self.generator) if self.generator else host

    def get_embeddings(self, host: PreTrainedModel) -> nn.Embedding:
        return self.get_generator(host).get_input_embeddings()

    def get_encoder(self, host: PreTrainedModel) -> PreTrainedModel:
        """Return the language model's text encoder, for an encoder-decoder host."""
        return self.get_generator(host).get_encoder()

    def get_image_features(self, host: PreTrainedModel, inputs: ImageInputs) -> ModelOutput:
        """Run the tower and the projector. `pooler_output` has each image's `(token_count, hidden_size)` embeddings."""
        return host.base_model.get_image_features(**inputs, return_dict=True)

    def language_inputs(
        self,
        host: PreTrainedModel,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        image_outputs: ModelOutput | None,
        inputs: ImageInputs,
    ) -> dict[str, Any]:
        """Return the generator's arguments, given the result of `get_image_features` and the `extra_inputs`."""
        features = {} if image_outputs is None else {"mm_encoder_outputs": {"image": image_outputs}}
        return {"input_ids": input_ids, "attention_mask": attention_mask, **features}

    def decode(
        self, host: PreTrainedModel, language: dict[str, Any], rows: Tensor | None, labels: Tensor | None, **kwargs: Any
    ) -> ModelOutput:
        """Run an encoder-decoder, its encoder once for each prompt. `rows` gives each answer's prompt."""
        generator = self.get_generator(host)
        if kwargs.get("decoder_input_ids") is None:
            if labels is None:
                raise ValueError("An encoder-decoder host needs `labels` or `decoder_input_ids`.")
            kwargs["decoder_input_ids"] = generator.prepare_decoder_input_ids_from_labels(labels)
        if rows is None:
            return generator(**language, **kwargs)
        encoded = self.get_encoder(host)(**language).last_hidden_state
        encoded, mask = (x if x is None else x[rows.to(x.device)] for x in (encoded, language["attention_mask"]))
        return generator(encoder_outputs=(encoded,), attention_mask=mask, **kwargs)

    def generate(self, host: PreTrainedModel, input_ids: Tensor, language: dict[str, Any], **kwargs: Any) -> Any:
        if not self.is_encoder_decoder(host.config):
            # With the ids beside any `inputs_embeds`, a decoder returns its prompt, as it does in transformers.
            language = language | {"input_ids": input_ids}
        return self.get_generator(host).generate(**language, **kwargs)

    # The processor's side.

    def load_processor(self, name: str, processor_class: str | None = None, **kwargs: Any) -> Any:
        """The stock processor saved at `name`."""
        loader = getattr(transformers, processor_class) if processor_class else transformers.AutoProcessor
        return loader.from_pretrained(name, **kwargs)

    def image_token(self, processor: Any) -> str | None:
        """The placeholder that marks an image in a prompt."""
        token = getattr(processor, "image_token", None)
        return None if token is None else str(token)

    def process_image(self, processor: Any, image: Any, max_tiles: int | None, upscale: bool) -> dict[str, Tensor]:
        """One image's tensors, with the `input_ids` that stand for it in a prompt."""
        text = [self.image_token(processor)]
        return dict(processor(images=[image], text=text, add_special_tokens=False, return_tensors="pt"))

    def text_tokenizers(self, processor: Any) -> dict[str, Any]:
        """Further tokenizers that read the prompt, by the prefix of their tensors' names."""
        return {}


def stack_image_features(image_outputs: ModelOutput | None) -> Tensor:
    """Return `(batch_size, token_count, hidden_size)` features, for a host that takes one image with each prompt."""
    if image_outputs is None:
        raise ValueError("This host needs one image for each prompt, but `pixel_values` is None.")
    return torch.stack(list(image_outputs.pooler_output))


def _cast_to_weight_dtype(projector: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The projector is in float32 while it trains, and the tower may not be."""
    weight = next(projector.parameters())
    return ((args[0].to(weight.dtype), *args[1:]), kwargs) if weight.is_floating_point() else None
