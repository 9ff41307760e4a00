"""The question-aware vision-language model."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, LogitsProcessorList, ProcessorMixin
from transformers.utils import ModelOutput

from qavit_hf.checkpoints.options import build_text_encoder
from qavit_hf.fusion.towers import ImageInputs, find_module
from qavit_hf.fusion.trunk import TrunkCache
from qavit_hf.integrations.accelerate import keep_in_memory
from qavit_hf.integrations.trl import QuestionLookup
from qavit_hf.kernels.t5 import run_with_shared_prompts
from qavit_hf.loss import IGNORE, align, answer_losses, mean_loss
from qavit_hf.model.base import check_token_ids
from qavit_hf.model.checkpoints import CheckpointModel
from qavit_hf.model.configuration import QAViTConfig
from qavit_hf.model.dropout import without_dropout
from qavit_hf.model.generation import Answer, Options, generate_answers

if TYPE_CHECKING:
    from transformers import TrainingArguments


class QAViTForConditionalGeneration(CheckpointModel, GenerationMixin):
    """A stock vision-language model, the host, whose tower sees the question.

    Make one with `retrofit` or `assemble`. `host` and `question_model` are built from the config unless given.
    """

    config_class = QAViTConfig
    accepts_loss_kwargs = True

    def __init__(self, config: QAViTConfig, host: Any = None, question_model: Any = None) -> None:
        super().__init__(config)
        if config.host_config is None:
            raise ValueError("QAViTConfig needs a `host_config`. `retrofit` and `assemble` make a model with one.")
        self.host = host or self.host_spec.get_model_class()._from_config(config.host_config)
        self.host_spec.prepare(self.host)
        if config.separate_head:
            self._separate_head()
        if question_model is None and config.question_encoder == "model":
            question_model = build_text_encoder(config.question_encoder_config)
        self.question_model = question_model
        self.fusion = self._build_fusion()
        self.post_init()
        self.freeze()

    @property
    def generation_config(self) -> Any:
        """The language model's own, so that there is one set of defaults, and it is saved."""
        return self.host_spec.get_generator(self.host).generation_config

    @generation_config.setter
    def generation_config(self, value: Any) -> None:
        if "host" in self._modules:
            self.host_spec.get_generator(self.host).generation_config = value

    def get_tower(self) -> Any:
        return find_module(self.host, self.host_spec.tower)

    def get_input_embeddings(self) -> Any:
        return self.host_spec.get_embeddings(self.host)

    def get_output_embeddings(self) -> Any:
        return self.host_spec.get_generator(self.host).get_output_embeddings()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        generator = self.host_spec.get_generator(self.host)
        size = self.get_input_embeddings().num_embeddings
        embeddings = generator.resize_token_embeddings(*args, **kwargs)
        new_size = embeddings.num_embeddings
        if new_size != size:
            self.config.matches_base = False
            # BLIP-VQA's encoder has a table of its own.
            if self.get_input_embeddings() is not embeddings and self.get_input_embeddings().num_embeddings != new_size:
                self.host_spec.get_encoder(self.host).resize_token_embeddings(new_size)
            if self.fusion.embedding_update is not None and self.question_model is None:
                self.fusion.embedding_update.resize(new_size)
        return embeddings

    def feature_layers(self) -> Sequence[int] | None:
        return self.host_spec.reads(self.config.host_config)

    def question_modules(self) -> tuple[Any, Any]:
        if self.question_model is not None:
            return self.question_model.get_input_embeddings(), self.question_model
        encodes = self.config.question_encoder == "encoder"
        return self.get_input_embeddings(), self.host_spec.get_encoder(self.host) if encodes else None

    def get_image_input_names(self) -> Sequence[str]:
        return self.host_spec.extra_inputs

    def run_image_encoder(self, inputs: ImageInputs) -> ModelOutput:
        return self.host_spec.get_image_features(self.host, inputs)

    def trained_modules(self) -> list[nn.Module]:
        projector = [find_module(self.host, self.host_spec.projector)] if self.host_spec.projector else []
        return [self.fusion, *projector]

    def int8_modules(self) -> list[nn.Module]:
        encoder = self.host_spec.get_encoder(self.host).named_modules() if self.config.is_encoder_decoder else ()
        # T5's `wo` loses too much in any low precision.
        layers = [module for name, module in encoder if isinstance(module, nn.Linear) and not name.endswith(".wo")]
        return [*super().int8_modules(), *layers]

    def keep_in_memory(self) -> None:
        super().keep_in_memory()
        # A host takes its first weight's device for its own. In BLIP-2 that weight is the queries, which we read.
        keep_in_memory(next(module for module in self.host.modules() if list(module.parameters(recurse=False))))

    def _separate_head(self) -> None:
        """Keep `tie_weights` from overwriting a T5's own output head with its embeddings."""
        generator, head = self.host_spec.get_generator(self.host), self.get_output_embeddings()
        if head.weight is generator.get_input_embeddings().weight:
            head.weight = nn.Parameter(head.weight.detach().clone())
        for model in (generator, self.host):
            for table in ("_tied_weights_keys", "all_tied_weights_keys"):
                ties = getattr(model, table) or {}
                setattr(model, table, {target: source for target, source in ties.items() if "lm_head" not in target})

    def get_image_features(
        self,
        pixel_values: Tensor,
        question_input_ids: Tensor | None = None,
        question_attention_mask: Tensor | None = None,
        question_strength: float | None = None,
        trunk_hidden_states: Tensor | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Run the host's `get_image_features` with the fusion. The arguments are those of `forward`.

        Returns:
            The host's output. `pooler_output` has each image's `(token_count, hidden_size)` embeddings.
        """
        question = self.encode_question(question_input_ids, question_attention_mask, question_strength)
        inputs = self.select_image_inputs({"pixel_values": pixel_values, **kwargs})
        return self.encode_images(inputs, question, trunk_hidden_states)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        question_input_ids: Tensor | None = None,
        question_attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        answer_index: Tensor | None = None,
        answer_weights: Tensor | None = None,
        question_strength: float | None = None,
        num_items_in_batch: Tensor | float | None = None,
        trunk_hidden_states: Tensor | None = None,
        logits_to_keep: int | Tensor | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Run the model on the processor's tensors. Further arguments, such as `use_cache`, go to the host.

        Args:
            question_input_ids: The bare questions, one row for each image. Without them nothing is fused.
            labels: As for the host's kind of language model, one row for each answer.
            answer_index: For each row of `labels`, its question, where questions have several answers.
            answer_weights: For each row of `labels`, its weight in the loss.
            question_strength: Overrides the config's; 0 disables the fusion.
            num_items_in_batch: The divisor of the summed loss; by default the batch's weighted token count.
            trunk_hidden_states: The result of `encode_trunk` for these images, which skips the trunk.

        Returns:
            The output of the host or, for the BLIP families and ViT+T5, of its language model.
        """
        return_dict = kwargs.pop("return_dict", None)
        # Training needs no cache, and a host would build one by default.
        if kwargs.get("use_cache") is None:
            kwargs["use_cache"] = False if labels is not None else getattr(self.config, "use_cache", None)
        is_decoder_only = not self.config.is_encoder_decoder
        language, kwargs = self.prepare_host_inputs(
            input_ids,
            attention_mask,
            pixel_values,
            question_input_ids,
            question_attention_mask,
            answer_index=answer_index if is_decoder_only else None,
            question_strength=question_strength,
            trunk_hidden_states=trunk_hidden_states,
            logits_to_keep=logits_to_keep,
            **kwargs,
        )
        if labels is not None:
            check_token_ids(labels, self.get_input_embeddings())
            labels = self.move_to_device(labels)
        if is_decoder_only:
            outputs = self.host_spec.get_generator(self.host)(**language | kwargs)
        else:
            outputs = self._run_encoder_decoder(language, answer_index, labels, kwargs)
        if labels is not None:
            logits, targets = align(outputs.logits, labels, is_decoder_only)
            weights = None if answer_weights is None else self.move_to_device(answer_weights)
            loss = mean_loss(answer_losses(logits, targets, weights), targets, weights, num_items_in_batch)
            outputs = type(outputs)(loss=loss, **outputs)
        return outputs.to_tuple() if return_dict is False else outputs

    def _run_encoder_decoder(
        self, language: dict[str, Any], answer_index: Tensor | None, labels: Tensor | None, kwargs: dict[str, Any]
    ) -> ModelOutput:
        rows = None if answer_index is None else self.move_to_device(answer_index)
        # A checkpointed layer runs again after this call has ended, and reading the rows would wait for a device.
        shares_prompts = answer_index is not None and answer_index.is_cpu and not self._recomputes_layers()
        outputs = run_with_shared_prompts(
            lambda: self.host_spec.decode(self.host, language, rows, labels, **kwargs),
            len(next(iter(language.values()))) if shares_prompts else None,
            answer_index,
        )
        if self._runs_in_float16() and not torch.compiler.is_compiling():
            _check_overflow(outputs.logits)
        return outputs

    def _recomputes_layers(self) -> bool:
        """Return whether activation checkpointing is on: transformers' own, or torch's wrapper, which FSDP uses."""
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        is_wrapped = any("_checkpoint_wrapped_module" in module._modules for module in self.modules())
        return is_wrapped or self.is_activation_checkpointing

    @torch.no_grad()
    def compute_answer_losses(self, outputs: ModelOutput, labels: Tensor, answer_weights: Tensor | None) -> Tensor:
        """Return each answer's weighted sum of token losses, given the result of `forward` with these `labels`."""
        return answer_losses(*align(outputs.logits, labels, not self.config.is_encoder_decoder), answer_weights)

    @torch.no_grad()
    def generate(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Generate as the host does, from the arguments of `forward` and any of the host's generation options.

        Returns:
            The host's result. A decoder's sequences include the prompt.
        """
        if "labels" in kwargs:
            raise ValueError("These inputs hold the answers. To generate, call the processor without `answers`.")
        language, kwargs = self.prepare_host_inputs(input_ids, *args, **kwargs)
        if self._runs_in_float16():
            guard = [lambda ids, scores: _check_overflow(scores)]
            kwargs["logits_processor"] = LogitsProcessorList(guard + list(kwargs.get("logits_processor") or []))
        input_ids = self.move_to_device(input_ids)
        return run_with_shared_prompts(
            lambda: self.host_spec.generate(self.host, input_ids, language, **kwargs), len(input_ids)
        )

    # The predictor and the trainer call the next six methods, which the cue model also has.

    def create_trunk_cache(self, training: bool = False) -> TrunkCache:
        return self.speedups.create_trunk_cache(self.device, training)

    def precompute_inputs(self, inputs: Mapping[str, Tensor], cache: TrunkCache | None) -> dict[str, Any]:
        """Return the arguments that save work on a batch. `inputs` are read on the CPU, which waits for no device."""
        arguments: dict[str, Any] = {"trunk_hidden_states": self.encode_trunk(inputs, cache)}
        if "labels" in inputs and not self.config.is_encoder_decoder:
            # The answers end their rows, and the vocabulary is large: predict nothing before them.
            arguments["logits_to_keep"] = int((inputs["labels"] != IGNORE).sum(1).max()) + 1
        return arguments

    def predict_answers(
        self, processor: ProcessorMixin, inputs: Mapping[str, Tensor], brief: bool, top_k: int, options: Options
    ) -> list[list[Answer]]:
        """Return up to `top_k` answers for each row of `inputs`. See `generate_answers`."""
        return generate_answers(self, processor, inputs, brief, top_k, options)

    def initialize_training(
        self, args: "TrainingArguments", processor: ProcessorMixin, tasks: Mapping[str, object]
    ) -> None:
        """Check that the fusion can learn, and add the LoRA of `args` for training on `tasks` unless there is one."""
        if self.config.question_strength == 0 and self.fusion.layers:
            raise ValueError("With `question_strength=0` the fusion cannot learn. Raise it, or use `fusion='none'`.")
        if tasks and args.lora_rank and not self.config.lora and not hasattr(self, "peft_config"):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(args.seed)
                self.add_lora(args.lora_rank, args.lora_alpha, args.lora_dropout, args.lora_targets)

    def get_parameter_groups(self) -> dict[str, list[nn.Module]]:
        """Return the modules that have their own learning rate, by its name. A later entry takes precedence."""
        fusion, *projector = self.trained_modules()
        return {"tower": [self.get_tower()], "projector": projector, "fusion": [fusion]}

    def disable_host_dropout(self) -> AbstractContextManager[None]:
        return without_dropout(self)

    def _runs_in_float16(self) -> bool:
        device_type = self.device.type
        is_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
        return (torch.get_autocast_dtype(device_type) if is_autocast else self.dtype) == torch.float16

    def prepare_host_inputs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        question_input_ids: Tensor | None = None,
        question_attention_mask: Tensor | None = None,
        question_strength: float | None = None,
        *,
        answer_index: Tensor | None = None,
        trunk_hidden_states: Tensor | None = None,
        mm_encoder_outputs: Mapping[str, ModelOutput] | None = None,
        mm_token_type_ids: Tensor | None = None,
        question_lookup: QuestionLookup | None = None,
        **kwargs: Any,
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Encode the images. Returns the generator's inputs for the prompts, and the remaining `kwargs`."""
        extra_inputs = {name: self.move_to_device(tensor) for name, tensor in self.select_image_inputs(kwargs).items()}
        image_outputs = (mm_encoder_outputs or {}).get("image")
        if question_lookup is not None and question_input_ids is None:
            question_input_ids, question_attention_mask = question_lookup.find_question_inputs(
                input_ids, attention_mask
            )
        if pixel_values is not None:
            question = (question_input_ids, question_attention_mask, question_strength)
            image_outputs = self.get_image_features(pixel_values, *question, trunk_hidden_states, **kwargs)
        elif image_outputs is not None:
            # Beam search expands this object in place.
            image_outputs = type(image_outputs)(**image_outputs)
        if image_outputs is not None and answer_index is not None:
            rows = self.move_to_device(answer_index)
            features = list(image_outputs.pooler_output)
            is_uniform = len({len(image) for image in features}) == 1
            selected = (
                torch.stack(features)[rows].unbind() if is_uniform else [features[i] for i in answer_index.tolist()]
            )
            image_outputs.pooler_output = list(selected)
            extra_inputs = {name: tensor[rows] for name, tensor in extra_inputs.items()}
        excluded = self.get_image_input_names()
        kwargs = {name: value for name, value in kwargs.items() if value is not None and name not in excluded}
        check_token_ids(input_ids, self.get_input_embeddings())
        input_ids = self.move_to_device(input_ids)
        attention_mask = None if attention_mask is None else self.move_to_device(attention_mask)
        return self.host_spec.language_inputs(self.host, input_ids, attention_mask, image_outputs, extra_inputs), kwargs

    @property
    def base_model(self) -> "QAViTBackbone":
        """The model without its output head. TRL calls this, and applies the head to the labelled tokens alone."""
        return QAViTBackbone(self)

    @property
    def dtype(self) -> torch.dtype:
        """The language model's precision. Weights that train may be in float32 beside it."""
        return self.get_input_embeddings().weight.dtype


class QAViTBackbone:
    """A decoder-only model without its output head: a view of it, which adds no weight name to its state dict."""

    def __init__(self, model: QAViTForConditionalGeneration) -> None:
        self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> ModelOutput:
        """Return the output of the host's `base_model`, given the inputs of `forward`."""
        model = self._model
        if model.config.is_encoder_decoder:
            raise ValueError("`base_model` needs a decoder-only host, and this model's is an encoder-decoder.")
        language, kwargs = model.prepare_host_inputs(*args, **kwargs)
        return model.host_spec.get_generator(model.host).base_model(**language | kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model.host.base_model, name)


def _check_overflow(logits: Tensor) -> Tensor:
    if (logits.isnan() | logits.isposinf()).any():
        raise FloatingPointError("The model overflowed float16, as T5 does. Load it in bfloat16 or float32.")
    return logits
