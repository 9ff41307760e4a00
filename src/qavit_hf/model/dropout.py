"""Switching dropout off for a while: all of it to answer, or the host's to train."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module's mode is as it was. `train()` would also drop the merged LoRA weights."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Set every dropout rate but an adapter's to 0. `eval()` would switch activation checkpointing off as well."""
    rates = [
        (module, name, rate)
        for path, module in model.named_modules()
        for name, rate in vars(module).items()
        # peft keeps an adapter's dropout under its name, as in `lora_dropout.default`.
        if isinstance(rate, float) and "_dropout." not in path and _is_rate(module, name)
    ]
    try:
        for module, name, _ in rates:
            setattr(module, name, 0.0)
        yield
    finally:
        for module, name, rate in rates:
            setattr(module, name, rate)


def _is_rate(module: nn.Module, name: str) -> bool:
    return name == "p" if isinstance(module, nn.Dropout) else name.endswith(("dropout", "layerdrop"))
