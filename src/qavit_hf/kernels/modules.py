"""Faster MLPs, and the table by which each of a model's modules gets its kernel."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qavit_hf.hardware import onednn_is_faster
from qavit_hf.kernels.dropout import FastDropout
from qavit_hf.kernels.linear import (
    GELU,
    RELU,
    SILU,
    TANH_GELU,
    Activation,
    OneDNNLinear,
    apply_linear,
    is_unwrapped_linear,
    supports_tensor,
)
from qavit_hf.kernels.t5 import FastT5Attention
from qavit_hf.subclassing import ModuleMixin, add_mixin, remove_mixin

# Each activation module as `function(scale * x) / scale`.
_ACTIVATIONS: dict[str, tuple[Activation, float]] = {
    "GELUActivation": (GELU, 1.0),
    "GELUTanh": (TANH_GELU, 1.0),
    "NewGELUActivation": (TANH_GELU, 1.0),
    "QuickGELUActivation": (SILU, 1.702),
    "ReLU": (RELU, 1.0),
    "SiLU": (SILU, 1.0),
    "SiLUActivation": (SILU, 1.0),
}


class FusedMLP(ModuleMixin):
    """Applies the activation inside the first matrix multiplication.

    Attributes:
        recompute: Whether the intermediate activations are recomputed for the backward pass instead of saved.
    """

    module_names: tuple[str, ...] = ("fc1", "activation_fn", "fc2")
    recompute = False

    def forward(self, hidden_states: Tensor) -> Tensor:
        first, activation_module, *others = (getattr(self, name) for name in self.module_names)
        activation, scale = _ACTIVATIONS.get(type(activation_module).__name__, (None, 1.0))
        if activation is not None and not activation_module._forward_hooks and supports_tensor(hidden_states):
            layers = [layer for layer in (first, *others) if not isinstance(layer, nn.Dropout)]
            if all(map(is_unwrapped_linear, layers)):
                return self._run_layers(hidden_states, activation, scale, first, *others)
        return super().forward(hidden_states)

    def _run_layers(self, states: Tensor, activation: Activation, scale: float, up: Any, *others: Any) -> Tensor:
        (down,) = others
        if scale == 1:
            return down(self._compute_intermediate(lambda: apply_linear(up, states, up.weight, up.bias, activation)))
        # Scaling the input and output saves two passes over the larger intermediate activations.
        up_bias, down_bias = (None if layer.bias is None else layer.bias * scale for layer in (up, down))
        scaled = self._compute_intermediate(lambda: apply_linear(up, states * scale, up.weight, up_bias, activation))
        return apply_linear(down, scaled, down.weight, down_bias) * (1 / scale)

    def _compute_intermediate(self, compute: Callable[[], Tensor]) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(compute, use_reentrant=False, preserve_rng_state=False)
        return compute()


class FusedGatedMLP(FusedMLP):
    module_names: tuple[str, ...] = ("gate_proj", "act_fn", "up_proj", "down_proj")

    def _run_layers(self, states: Tensor, activation: Activation, scale: float, gate: Any, *others: Any) -> Tensor:
        up, *output_layers = others
        if scale != 1 or output_layers[-1].weight.dtype != states.dtype:
            return super(FusedMLP, self).forward(states)
        gated = self._compute_intermediate(
            lambda: apply_linear(gate, states, gate.weight, gate.bias, activation) * up(states)
        )
        return functools.reduce(lambda intermediate, layer: layer(intermediate), output_layers, gated)


class FusedT5MLP(FusedGatedMLP):
    module_names = ("wi_0", "act", "wi_1", "dropout", "wo")


_TOWER_MLPS = ("Blip", "Blip2", "CLIP", "Dinov2", "Idefics3Vision", "InstructBlip", "Siglip", "SmolVLMVision", "ViT")

# By class name, so that no model's code is imported here.
_KERNELS: dict[str, type[ModuleMixin]] = {
    "Linear": OneDNNLinear,
    "Dropout": FastDropout,
    **{f"{name}MLP": FusedMLP for name in _TOWER_MLPS},
    **dict.fromkeys(("LlamaMLP", "Qwen2MLP", "Qwen2_5_VLMLP"), FusedGatedMLP),
    "T5DenseGatedActDense": FusedT5MLP,
    "T5Attention": FastT5Attention,
}


def remove_kernels(model: nn.Module) -> None:
    """Restore the stock classes, and free the packed weights."""
    kernel_classes = tuple(_KERNELS.values())
    for module in model.modules():
        if isinstance(module, kernel_classes):
            vars(module).pop("_packed", None)
            remove_mixin(module)


def install_kernels(
    model: nn.Module, *, cpu: bool, int8_layers: Collection[nn.Module], packed_bytes: float, recompute_mlp: bool
) -> None:
    """Give the stock modules of `model` their kernels.

    Args:
        cpu: Whether to install the CPU kernels. T5's attention is installed on any device.
        int8_layers: The linear layers that multiply in int8 for inference.
        packed_bytes: The budget for packed weights. Layers get their share in the model's order.
        recompute_mlp: See `FusedMLP.recompute`.
    """
    has_fast_onednn = cpu and any(map(onednn_is_faster, (torch.float32, torch.bfloat16)))
    if cpu:
        _raise_allocator_threshold()
    for module in model.modules():
        kernel = _KERNELS.get(type(module).__name__)
        if kernel is None or not type(module).__module__.startswith(("torch.nn.", "transformers.")):
            continue
        if kernel is OneDNNLinear:
            is_installed = has_fast_onednn or module in int8_layers
        else:
            is_installed = cpu or kernel is FastT5Attention
        if not is_installed:
            continue
        add_mixin(module, kernel)
        if isinstance(module, OneDNNLinear):
            module.int8 = module in int8_layers
            byte_count = module.weight.numel() if module.int8 else module.weight.nbytes
            module.keeps_packed_weight = byte_count <= packed_bytes
            packed_bytes -= byte_count * module.keeps_packed_weight
        elif isinstance(module, FusedMLP):
            module.recompute = recompute_mlp
        elif isinstance(module, FastT5Attention):
            module.use_cpu_kernel = cpu


@functools.cache
def _raise_allocator_threshold() -> None:
    """glibc retains freed memory in proportion to the largest block freed so far, up to 32 MiB. Below that threshold,
    it returns each layer's activations to the system, and the next layer page-faults them in again.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
