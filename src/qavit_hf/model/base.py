"""What the whole model and the vision model share: a tower, its fusion and a question encoder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from qavit_hf.checkpoints.options import check_weights, read_saved_dtype, resolve_loading_dtype
from qavit_hf.fusion.hooks import Recording, TowerCall, attach_fusion, run_with_fusion
from qavit_hf.fusion.layers import EmbeddingUpdate, Fusion, Question
from qavit_hf.fusion.towers import ImageInputs, find_module, get_tower_spec
from qavit_hf.fusion.trunk import TrunkCache, compute_trunk_fingerprint, encode_distinct_images
from qavit_hf.hardware import check_tensor, cpu_attention_is_slow
from qavit_hf.integrations.accelerate import get_execution_device, keep_in_memory
from qavit_hf.kernels.attention import TOWER_ATTENTION
from qavit_hf.kernels.modules import install_kernels, remove_kernels
from qavit_hf.model.configuration import check_strength
from qavit_hf.model.speedups import Speedups, check_int8

# Below this hidden size, a tower's matrix multiplications are too small for the CPU kernels to gain anything.
_MIN_KERNEL_HIDDEN_SIZE = 128
_MIN_RECOMPUTE_HIDDEN_SIZE = 1024


class QAViTPreTrainedModel(PreTrainedModel):
    """Encodes questions and runs the tower. Subclasses say where those modules are."""

    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _keep_in_fp32_modules_strict = ["fusion"]
    _no_split_modules = ["Fusion"]

    gradient_checkpointing = False
    speedups = Speedups()
    _uses_cpu_kernels = False
    fusion: Fusion

    def get_tower(self) -> Any:
        raise NotImplementedError

    def feature_layers(self) -> Sequence[int] | None:
        """The tower layers that are read, or `None` for the stock tower's output."""
        raise NotImplementedError

    def question_modules(self) -> tuple[Any, Any]:
        """The question's embedding table, and the text model that reads it, or `None` to use embeddings alone."""
        raise NotImplementedError

    def get_image_input_names(self) -> Sequence[str]:
        """Return the names of the processor's tensors that `run_image_encoder` takes besides `pixel_values`."""
        raise NotImplementedError

    def run_image_encoder(self, inputs: ImageInputs) -> Any:
        """Run the stock code that calls the tower."""
        raise NotImplementedError

    def trained_modules(self) -> list[nn.Module]:
        """The modules that train in full."""
        return [self.fusion]

    def get_trained_module_names(self) -> list[str]:
        """Return the names of the `trained_modules` that have weights."""
        modules = [module for module in self.trained_modules() if list(module.parameters())]
        return [name for name, module in self.named_modules() if module in modules]

    @property
    def device(self) -> torch.device:
        """Where inputs belong, even if the first weights are offloaded."""
        return get_execution_device(self)

    def keep_in_memory(self) -> None:
        """Bring back from offloading the weights that train. Loading does this."""
        for root in self.trained_modules():
            for module in root.modules():
                keep_in_memory(module)

    def _build_fusion(self) -> Fusion:
        config = self.config
        embeddings, encoder = self.question_modules()
        update = None
        if config.embedding_update_rank and config.fusion != "none":
            rank, alpha = config.embedding_update_rank, config.embedding_update_alpha
            update = EmbeddingUpdate(embeddings.num_embeddings, embeddings.embedding_dim, rank, alpha)
        question_size = embeddings.embedding_dim if encoder is None else encoder.config.hidden_size
        tower = self.get_tower()
        fusion = Fusion(config.fusion, config.fusion_layers, question_size, tower.config.hidden_size, update)
        attach_fusion(tower, map(int, fusion.layers), uses_final_norm=self.feature_layers() is None)
        return fusion.float()

    def init_weights(self) -> None:
        # The other parts have seen to their own weights, which may be pretrained.
        self.fusion.reset_parameters()
        tower = self.get_tower()
        spec = get_tower_spec(tower.config)
        layer: Any
        for index, layer in self.fusion.layers.items():
            layer.initialize_from(find_module(spec.get_layers(tower)[int(index)], spec.output))

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Fusion):
            module.reset_parameters()

    def freeze(self) -> None:
        """Leave only the fusion, the projector, LoRA and an unfrozen tower trainable. Loading does this."""
        for name, weight in self.named_parameters():
            weight.requires_grad_(".lora_" in name)
        tower = self.get_tower()
        spec = get_tower_spec(tower.config)
        unfrozen = spec.get_used_modules(tower, self.feature_layers()) if self.config.train_tower else []
        for module in [*self.trained_modules(), *unfrozen]:
            for weight in module.parameters():
                weight.requires_grad_(weight.is_floating_point())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Dropout in the trunk would make it differ between an image's questions.
        self.get_tower().eval()
        return self

    def set_speedups(self, **settings: Any) -> Self:
        """Change how this model computes, and free what its fast paths keep. None of this is saved.

        Args:
            kernels: `False` leaves every module to its own code. By default, the kernels are used where they gain.
            int8: Multiply in int8 when answering on a CPU. This alone changes results by more than rounding.
            packed_weights: The most bytes for copies of weights in the CPU's own layout.
            trunk_cache: The most bytes for the trunk's outputs on recent images.
        """
        speedups = replace(self.speedups, **settings)
        if settings.get("int8"):
            check_int8(self.device, self.dtype)
        self.speedups = speedups
        self._install_kernels()
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move and cast as usual, but keep the fusion, LoRA and rotary frequencies in float32, as loading does."""
        weights = [weight for name, weight in self.named_parameters() if name.startswith("fusion.") or ".lora_" in name]
        float32_ids = {id(tensor) for weight in weights for tensor in (weight, weight.grad)}
        float32_ids |= {id(buffer) for name, buffer in self.named_buffers() if name.endswith("inv_freq")}

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            is_downcast = id(tensor) in float32_ids and converted.element_size() < tensor.element_size() == 4
            return tensor.to(converted.device) if is_downcast else converted

        super()._apply(convert, recurse)
        self._install_kernels()
        return self

    def _install_kernels(self) -> None:
        """Give each module the kernel for the current settings and device."""
        speedups, config = self.speedups, self.get_tower().config
        is_useful = config.hidden_size >= _MIN_KERNEL_HIDDEN_SIZE or speedups.int8
        is_enabled = is_useful if speedups.kernels is None else speedups.kernels
        cpu = self._uses_cpu_kernels = is_enabled and self.device.type == "cpu"
        if config._attn_implementation in ("sdpa", TOWER_ATTENTION):
            is_slow = cpu and any(map(cpu_attention_is_slow, (torch.float32, torch.bfloat16)))
            config._attn_implementation = TOWER_ATTENTION if is_slow else "sdpa"
        remove_kernels(self)
        if speedups.kernels is not False:
            install_kernels(
                self,
                cpu=cpu,
                int8_layers={
                    layer for root in self.int8_modules() for layer in root.modules() if cpu and speedups.int8
                },
                packed_bytes=speedups.get_packed_bytes(),
                recompute_mlp=config.hidden_size >= _MIN_RECOMPUTE_HIDDEN_SIZE,
            )

    def int8_modules(self) -> list[nn.Module]:
        """The modules whose linear layers see many tokens at once, and so gain from int8."""
        return [self.get_tower(), *(find_module(layer, "projection") for layer in self.fusion.layers.values())]

    def encode_question(self, ids: Tensor | None, mask: Tensor | None, strength: float | None) -> Question | None:
        """Return the paper's E(Q), or `None` if nothing is to be fused."""
        strength = self.config.question_strength if strength is None else strength
        check_strength(strength)
        if ids is None or strength == 0 or not self.fusion.layers:
            return None
        if self.config.fixed_prompt_ids:
            ids, mask = torch.tensor(self.config.fixed_prompt_ids).expand(len(ids), -1), None
        embeddings, encoder = self.question_modules()
        check_token_ids(ids, embeddings)
        ids = self.move_to_device(ids)
        mask = torch.ones_like(ids) if mask is None else self.move_to_device(mask)
        # An image with no question has a row of padding, and a softmax needs one key.
        mask = mask.bool() | ~mask.any(1, keepdim=True) & (torch.arange(ids.shape[1], device=ids.device) == 0)
        if encoder is not None and self.fusion.embedding_update is None:
            states = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        else:
            states = embeddings(ids)
            if self.fusion.embedding_update is not None:
                states = states + self.fusion.embedding_update(ids).to(states)
            if encoder is not None:
                states = encoder(inputs_embeds=states, attention_mask=mask).last_hidden_state
        return Question(states, mask, strength)

    def move_to_device(self, tensor: Tensor) -> Tensor:
        # Only a copy from the CPU can be left to finish in the background.
        return tensor.to(self.device, non_blocking=tensor.is_cpu)

    def select_image_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the processor's tensors that the image encoder takes."""
        names = ("pixel_values", *self.get_image_input_names())
        return {name: inputs[name] for name in names if inputs.get(name) is not None}

    def encode_trunk(self, inputs: Mapping[str, Any], cache: TrunkCache | None = None) -> Tensor | None:
        """Run the layers below the first fused one, once for each distinct image.

        Args:
            inputs: The processor's output. Images are identified by a hash, so they are best left on the CPU.
            cache: Holds outputs between calls. `model.speedups.create_trunk_cache` makes one.

        Returns:
            The `trunk_hidden_states` argument for a call with these images, or `None` if that would save nothing.
        """
        image_inputs, tower = self.select_image_inputs(inputs), self.get_tower()
        spec, depth = get_tower_spec(tower.config), self.get_tower_depths()[0]
        modules = spec.get_lower_modules(tower, depth)
        # FSDP's processes must all run the same layers, and each copy of an image has its own gradient.
        is_sharded = any(hasattr(weight, "to_local") for module in modules for weight in module.parameters())
        if not depth or "pixel_values" not in image_inputs or image_inputs["pixel_values"].requires_grad or is_sharded:
            return None
        fingerprint = None if cache is None or not cache.max_bytes else compute_trunk_fingerprint(modules)

        def run_trunk(selected: ImageInputs) -> Tensor:
            return self._run_tower(selected, None, stop_after_trunk=True)

        cache = None if fingerprint is None else cache
        return encode_distinct_images(spec, image_inputs, run_trunk, cache, (fingerprint, self.speedups))

    def get_tower_depths(self) -> tuple[int, int]:
        """Return the number of layers in the trunk, and the number of layers that the features depend on."""
        tower, feature_layers = self.get_tower(), self.feature_layers()
        depths = [index + 1 for index in feature_layers or ()]
        depths = depths or [get_tower_spec(tower.config).get_layer_count(tower.config)]
        # The trunk also ends with the first layer whose output is read.
        return min([*depths, *map(int, self.fusion.layers.keys())]), max(depths)

    def encode_images(
        self,
        inputs: ImageInputs,
        question: Question | None,
        trunk_hidden_states: Tensor | None = None,
        recording: Recording | None = None,
    ) -> Any:
        """Return the result of `run_image_encoder`, with each image's `question` fused into the tower."""
        # On the CPU, repeated images can be found without waiting for a device.
        is_comparable = inputs["pixel_values"].is_cpu and not torch.compiler.is_compiling()
        if trunk_hidden_states is None and recording is None and is_comparable:
            is_stock = question is None and bool(self.fusion.layers)
            trunk_hidden_states = None if is_stock else self.encode_trunk(inputs)
        return self._run_tower(inputs, question, trunk_hidden_states=trunk_hidden_states, recording=recording)

    def _run_tower(self, inputs: ImageInputs, question: Question | None, **options: Any) -> Any:
        tower, (trunk_depth, depth) = self.get_tower(), self.get_tower_depths()
        spec = get_tower_spec(tower.config)
        inputs = {name: self.move_to_device(tensor) for name, tensor in inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(tower.dtype)
        row_counts = spec.count_rows(inputs)
        if question is not None and len(question.hidden_states) != len(row_counts):
            raise ValueError(
                f"Got {len(question.hidden_states)} questions for {len(row_counts)} images; each image takes one."
            )
        embedding_weights = [weight for module in spec.get_lower_modules(tower, 0) for weight in module.parameters()]
        call = TowerCall(
            spec,
            spec.get_head_count(tower.config),
            self.fusion.layers,
            question,
            row_counts,
            depth,
            trunk_depth,
            is_embedding_frozen=not any(
                tensor.requires_grad for tensor in (inputs["pixel_values"], *embedding_weights)
            ),
            checkpointing=self.gradient_checkpointing and self.training,
            use_kernels=self._uses_cpu_kernels,
            **options,
        )
        return run_with_fusion(call, lambda: self.run_image_encoder(inputs))

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """Load a checkpoint, as in transformers. A weight that it lacks is an error."""
        kwargs["dtype"] = kwargs.get("dtype") or kwargs.pop("torch_dtype", None) or "auto"
        if kwargs["dtype"] == "auto":
            config = kwargs.get("config")
            saved = config.dtype if isinstance(config, PreTrainedConfig) else read_saved_dtype(config or name, kwargs)
            kwargs["dtype"] = resolve_loading_dtype(saved, kwargs) or "auto"
        model, report = super().from_pretrained(name, *args, output_loading_info=True, **kwargs)
        check_weights(name, report["missing_keys"], [key for key in report["unexpected_keys"] if "fusion." in key])
        model.keep_in_memory()
        model.set_speedups()
        if not getattr(model, "peft_config", None):
            model.freeze()
        return (model, report) if output_loading_info else model

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        # Under their legacy names, the Trainer would not find the host's weights on resuming, and would carry on.
        kwargs.setdefault("save_original_format", False)
        super().save_pretrained(save_directory, *args, **kwargs)


def check_token_ids(ids: Tensor, embeddings: nn.Embedding) -> None:
    check_tensor(
        (ids < embeddings.num_embeddings).all(),
        f"A token id is beyond the embedding table's {embeddings.num_embeddings} rows. After adding tokens, call "
        "`model.resize_token_embeddings(len(processor.tokenizer))`.",
    )
