"""Hosts quantised by bitsandbytes: what trains stays in floating point, and full checkpoints are dequantized."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qavit_hf.hosts import get_host

_QUANTIZED_CLASSES = ("Params4bit", "Int8Params")


def add_skip_modules(quantization: Any, host_config: Any) -> Any:
    """Return a copy of a bitsandbytes config that skips the tower, the projector and the fusion."""
    if not hasattr(quantization, "llm_int8_skip_modules"):
        return quantization
    host_spec = get_host(host_config.model_type)
    skip_modules = quantization.llm_int8_skip_modules
    # T5's `wo` loses too much in any low precision.
    names = ["fusion", host_spec.tower, host_spec.projector, *(("lm_head", "wo") if skip_modules is None else ())]
    quantization = copy.deepcopy(quantization)
    quantization.llm_int8_skip_modules = [*(skip_modules or ()), *(rf"(.*\.)?{name}\b" for name in names if name)]
    return quantization


def keep_differentiable(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights for CPU inference, after which they pass no gradient."""
    for module in model.modules():
        if _is_quantized(module) and getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
            # Asking for the state undoes a repacking that has already happened.
            module.state_dict()


def dequantize(root: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Return `root` with `nn.Linear` layers replacing the quantized ones, so that it can train."""
    if _is_quantized(root):
        linear = nn.Linear(root.in_features, root.out_features, bias=False, device="meta")  # type: ignore[arg-type]
        linear.weight = nn.Parameter(_dequantize_weight(root).to(dtype))
        linear.register_parameter("bias", root.bias)  # type: ignore[arg-type]
        return linear
    for name, child in root.named_children():
        setattr(root, name, dequantize(child, dtype))
    return root


def dequantize_state_dict(model: nn.Module, state: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Return `state` with each quantized weight dequantized on the CPU, and without its scales."""
    layers = {name: module for name, module in model.named_modules() if _is_quantized(module)}
    extras = tuple(f"{name}.{part}" for name in layers for part in ("weight", "SCB"))
    state = {name: tensor for name, tensor in state.items() if not name.startswith(extras)}
    return state | {f"{name}.weight": _dequantize_weight(layer).to("cpu", dtype) for name, layer in layers.items()}


@contextmanager
def hide_quantization_config(model: Any) -> Iterator[None]:
    """Hide from transformers that `model` is quantised, while it saves dequantized weights."""
    quantizer = vars(model).pop("hf_quantizer", None)
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    hidden = [(config, vars(config).pop("quantization_config", None)) for config in configs]
    try:
        yield
    finally:
        for config, settings in hidden:
            if settings is not None:
                config.quantization_config = settings
        if quantizer is not None:
            model.hf_quantizer = quantizer


def _is_quantized(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module.weight).__name__ in _QUANTIZED_CLASSES


def _dequantize_weight(layer: Any) -> Tensor:
    from peft.utils.integrations import dequantize_module_weight

    return dequantize_module_weight(layer).detach()
