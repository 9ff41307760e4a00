"""LoRA on the host's language model, injected in place so that the model keeps its class and its weights' names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from qavit_hf.hosts import Host
from qavit_hf.kernels.linear import apply_linear, is_unwrapped_linear
from qavit_hf.subclassing import ModuleMixin

# The names of a layer's LoRA matrices in a full checkpoint, whose `weight` already includes their product.
RESUME_KEYS = ("merged_lora_A", "merged_lora_B")
OWN_LORA_ERROR = (
    "This model has LoRA of its own, which a peft adapter could not record. Save it in full, with "
    "`save_pretrained(directory)`, and put the adapter on the model loaded from there."
)


class MergeableLora(ModuleMixin):
    """A peft LoRA layer from `add_lora`. It never modifies the base layer's weight.

    Attributes:
        merged_weight: A non-persistent buffer that replaces the base weight and the update for inference.
            `train()` and `load_state_dict` reset it to `None`.
    """

    merged_weight: Tensor | None

    def forward(self, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # An offloaded layer's bias exists only during its own `forward`.
        if self.merged_weight is None or self.base_layer.weight.is_meta:
            return super().forward(states, *args, **kwargs)
        return apply_linear(self.base_layer, states, self.merged_weight, self.base_layer.bias)

    def train(self, mode: bool = True) -> Self:
        if mode:
            self.merged_weight = None
        return super().train(mode)

    def update_layer(self, *args: Any, **kwargs: Any) -> NoReturn:
        """peft calls this to add an adapter to the layer, and would overwrite the existing one."""
        raise ValueError(OWN_LORA_ERROR)

    @torch.no_grad()
    def compute_merged_weight(self) -> Tensor:
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        return _add_update(self.base_layer.weight, down, up, self.scaling["default"])

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Also accept a full checkpoint's names, which a plain `Trainer` would skip with only a warning."""
        self.merged_weight = None
        down, up = (state.pop(prefix + key, None) for key in RESUME_KEYS)
        if prefix + "bias" in state:
            state[prefix + "base_layer.bias"] = state.pop(prefix + "bias")
        if (weight := state.pop(prefix + "weight", None)) is not None:
            if down is not None and up is not None and self._is_base_of(weight, down, up):
                weight = self.base_layer.weight.detach()
            else:
                down, up = self.lora_A["default"].weight.detach(), torch.zeros_like(self.lora_B["default"].weight)
            names = ("base_layer.weight", "lora_A.default.weight", "lora_B.default.weight")
            state.update(zip((prefix + name for name in names), (weight, down, up), strict=True))
        super()._load_from_state_dict(state, prefix, *args)

    def _is_base_of(self, merged: Tensor, down: Tensor, up: Tensor) -> bool:
        """Return whether `merged` is this layer's base weight plus the update, within one rounding step."""
        weight = self.base_layer.weight.detach()
        if weight.is_meta or weight.shape != merged.shape or down.shape != self.lora_A["default"].weight.shape:
            return False
        expected = _add_update(weight, down, up, self.scaling["default"]).to(merged.device).float()
        epsilon = max(torch.finfo(dtype).eps for dtype in (weight.dtype, merged.dtype))
        return torch.allclose(expected, merged.float(), rtol=2 * epsilon, atol=1e-6)


def build_lora_pattern(host_spec: Host, targets: Sequence[str]) -> str:
    """Return a regular expression for `targets` in the language model. A bare `q_proj` would also match the tower's."""
    names = "|".join(host_spec.attention.get(target, re.escape(target)) for target in targets)
    return rf"(.*\.)?({'|'.join(map(re.escape, host_spec.language))})\.(.*\.)?({names})"


def find_lora_layers(model: nn.Module) -> dict[str, Any]:
    """Return peft's LoRA layers by name, whoever added them."""
    return {name: module for name, module in model.named_modules() if "lora_A" in module._modules}


def cache_merged_weights(model: nn.Module) -> None:
    """Set each layer's `merged_weight`, rounded as in a full checkpoint. Quantized and offloaded layers have none."""
    for layer in model.modules():
        if isinstance(layer, MergeableLora):
            layer.merged_weight = layer.compute_merged_weight() if is_unwrapped_linear(layer.base_layer) else None


def get_merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the cached merged weights, by the names of the base weights that they replace."""
    return {
        f"{name}.base_layer.weight": layer.merged_weight
        for name, layer in model.named_modules()
        if isinstance(layer, MergeableLora) and layer.merged_weight is not None
    }


def unload_lora(model: nn.Module) -> None:
    """Replace each layer from `add_lora` with its base layer, which gets a new, merged weight."""
    layers = find_lora_layers(model)
    if not all(is_unwrapped_linear(layer.base_layer) for layer in layers.values()):
        raise ValueError(OWN_LORA_ERROR)
    for name, layer in layers.items():
        layer.base_layer.weight = nn.Parameter(layer.compute_merged_weight(), requires_grad=False)
        model.set_submodule(name, layer.base_layer)
    vars(model).pop("peft_config", None)


def merge_lora_state_dict(model: nn.Module, state: Mapping[str, Tensor], resumable: bool = False) -> dict[str, Tensor]:
    """Convert `state` to that of `model` without LoRA layers. `resumable` keeps the matrices under `RESUME_KEYS`."""
    state = dict(state)
    for name, layer in find_lora_layers(model).items():
        weight = state.pop(f"{name}.base_layer.weight")
        if weight.is_meta:
            raise ValueError("LoRA cannot be merged into an offloaded host. Save with `trained_only=True`.")
        for adapter in layer.lora_A:
            down, up = (state.pop(f"{name}.lora_{matrix}.{adapter}.weight") for matrix in "AB")
            if adapter not in layer.merged_adapters and adapter in layer.active_adapters:
                weight = _add_update(weight, down, up, layer.scaling[adapter])
            if resumable:
                state.update(zip((f"{name}.{key}" for key in RESUME_KEYS), (down, up), strict=True))
        state[f"{name}.weight"] = weight
        if f"{name}.base_layer.bias" in state:
            state[f"{name}.bias"] = state.pop(f"{name}.base_layer.bias")
    return state


def _add_update(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    with torch.autocast(up.device.type, enabled=False):
        update = up.float() @ down.float() * scale
    return (weight.float() + update.to(weight.device)).to(weight.dtype)
