"""Fine-tuning the whole model: LoRA, and the precision of the weights that train."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from qavit_hf.hosts import Host, get_host
from qavit_hf.integrations.accelerate import get_execution_device
from qavit_hf.integrations.peft import (
    MergeableLora,
    build_lora_pattern,
    cache_merged_weights,
    find_lora_layers,
    get_merged_weights,
)
from qavit_hf.model.base import QAViTPreTrainedModel
from qavit_hf.subclassing import add_mixin

if TYPE_CHECKING:
    from peft import LoraConfig


class TunableModel(QAViTPreTrainedModel):
    """The part of `QAViTForConditionalGeneration` that decides what trains, and in which form."""

    host: Any
    is_prepared_for_inference = False
    _is_downcast = False  # whether `prepare_for_inference` has cast trained weights from float32

    @property
    def host_spec(self) -> Host:
        return get_host(self.config.host_config.model_type)

    def lora_config(
        self, rank: int = 16, alpha: float = 32, dropout: float = 0.0, targets: Sequence[str] = ("q", "v")
    ) -> "LoraConfig":
        """Return a config for `get_peft_model`: LoRA on the language model; the fusion and projector in full.

        `targets` takes `"q"`, `"k"` and `"v"` for any host, and module names.
        """
        from peft import LoraConfig

        targets = [targets] if isinstance(targets, str) else targets
        names = [name for name, _ in self.named_modules()]
        for target in targets:
            if not any(map(re.compile(build_lora_pattern(self.host_spec, [target])).fullmatch, names)):
                raise ValueError(f"The language model has no module {target!r} for LoRA. Use q, k, v or module names.")
        return LoraConfig(
            r=rank,
            lora_alpha=alpha,
            lora_dropout=dropout,
            target_modules=build_lora_pattern(self.host_spec, targets),
            modules_to_save=self.get_trained_module_names(),
        )

    def add_lora(
        self, rank: int = 16, alpha: float = 32, dropout: float = 0.0, targets: Sequence[str] = ("q", "v")
    ) -> None:
        """Put LoRA on the language model in place, as `QAViTTrainer` does. Arguments are those of `lora_config`."""
        from peft import inject_adapter_in_model

        if find_lora_layers(self):
            raise ValueError("This model already has LoRA.")
        config = self.lora_config(rank, alpha, dropout, targets)
        config.modules_to_save = None
        trainable = [weight for weight in self.parameters() if weight.requires_grad]
        if not getattr(self, "is_quantized", False):
            # peft imports bitsandbytes wherever it is installed, and that import reports a missing 4-bit CPU kernel.
            logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        inject_adapter_in_model(config, self.host)
        for layer in find_lora_layers(self).values():
            add_mixin(layer, MergeableLora)
            layer.register_buffer("merged_weight", None, persistent=False)
            if layer.base_layer.weight.is_meta:
                # peft follows an offloaded weight to the meta device, where LoRA would hold no values.
                for part in (layer.lora_A, layer.lora_B):
                    part.to_empty(device=get_execution_device(layer.base_layer))
                layer.reset_lora_parameters("default", True)
            trainable += [*layer.lora_A.float().parameters(), *layer.lora_B.float().parameters()]
        for weight in trainable:
            weight.requires_grad_(True)
        self.config.lora = {
            "rank": rank,
            "alpha": alpha,
            "dropout": dropout,
            "targets": [targets] if isinstance(targets, str) else list(targets),
        }
        self.is_prepared_for_inference = False
        self.set_speedups().train(self.training)

    def prepare_for_training(self) -> None:
        """Drop the merged LoRA weights, and cast the trainable weights to float32, which resolves small updates."""
        for layer in self.modules():
            if isinstance(layer, MergeableLora):
                layer.merged_weight = None
        self.set_speedups()
        self.is_prepared_for_inference = self._is_downcast = False
        for weight in self.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()

    def prepare_for_inference(self, dtype: torch.dtype | None = None) -> None:
        """Cache the merged LoRA weights and cast the host to one precision, as in a reloaded checkpoint."""
        dtype = dtype or self.dtype
        # In float16, transformers holds some weights in float32 because they overflow.
        float32_names = set(self._keep_in_fp32_modules or ()) if dtype == torch.float16 else set()
        for name, weight in self.host.named_parameters():
            if weight.requires_grad and ".lora_" not in name and float32_names.isdisjoint(name.split(".")):
                self._is_downcast |= weight.dtype == torch.float32 and dtype != torch.float32
                weight.data = weight.data.to(dtype)
        cache_merged_weights(self)
        self.is_prepared_for_inference = True
        self.set_speedups().eval()

    def train(self, mode: bool = True) -> Self:
        if mode and self._is_downcast:
            self.prepare_for_training()
        self.is_prepared_for_inference &= not mode
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = self.dtype
        super()._apply(fn, recurse)
        if self.dtype != dtype and get_merged_weights(self):
            # Casting a merged weight would round it twice.
            cache_merged_weights(self)
        return self
