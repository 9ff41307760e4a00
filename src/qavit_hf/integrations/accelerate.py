"""Working with hosts whose weights accelerate has offloaded, which leaves placeholders on the meta device."""

from typing import Any

import torch
from torch import nn


def get_execution_device(model: nn.Module) -> torch.device:
    """Where the model's inputs belong."""
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if not weight.is_meta:
                return weight.device
            if hook := _get_offload_hook(module):
                return torch.device(hook.execution_device)
    return torch.device("meta")


def keep_in_memory(module: nn.Module) -> None:
    """Bring back the module's own weights. Offloaded, they exist only during its `forward`, and never train."""
    if hook := _get_offload_hook(module):
        hook.pre_forward(module)
        hook.offload = False


def _get_offload_hook(module: nn.Module) -> Any:
    hook = getattr(module, "_hf_hook", None)
    return hook if getattr(hook, "offload", False) else None
