"""A model's settings for its fast paths."""

from dataclasses import dataclass
from typing import Any

import torch

from qavit_hf.fusion.trunk import TrunkCache
from qavit_hf.hardware import cpu_has_int8, default_dtype, memory_bytes

_MIB = 2**20
# Inference returns to an image for a short time, and a training run in every epoch.
_INFERENCE_CACHE_BYTES, _INFERENCE_CACHE_IMAGES = 256 * _MIB, 256


@dataclass(frozen=True)
class Speedups:
    """The arguments of `set_speedups`."""

    kernels: bool | None = None
    int8: bool = False
    packed_weights: int | None = None
    trunk_cache: int | None = None

    def __post_init__(self) -> None:
        for name in ("packed_weights", "trunk_cache"):
            if not (isinstance(size := getattr(self, name), int | float) and size >= 0) and size is not None:
                raise ValueError(f"`{name}` must be a number of bytes, or None for the default, got {size!r}.")
        if self.int8 and self.kernels is False:
            raise ValueError("`int8=True` requires `kernels=True` or `None`, got `kernels=False`.")

    def get_packed_bytes(self) -> int:
        return min(2560 * _MIB, memory_bytes() // 6) if self.packed_weights is None else self.packed_weights

    def create_trunk_cache(self, device: torch.device, training: bool = False) -> TrunkCache:
        """Return an empty cache of the configured size, for a model on `device`."""
        if self.trunk_cache is not None:
            return TrunkCache(self.trunk_cache)
        if not training:
            return TrunkCache(_INFERENCE_CACHE_BYTES, _INFERENCE_CACHE_IMAGES)
        return TrunkCache(min(2048 * _MIB, memory_bytes() // 8) if device.type == "cpu" else _INFERENCE_CACHE_BYTES)


def check_int8(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cpu" or not cpu_has_int8():
        raise ValueError("int8 needs a model on an x86 CPU with AVX2. On a GPU, use a `quantization_config`.")
    if dtype not in (torch.float32, default_dtype(device)):
        raise ValueError(f"On this CPU, int8 needs a model in {default_dtype(device)}, and this one is in {dtype}.")


def use_int8(model: Any, enabled: bool) -> None:
    """For the pipelines and commands, which also take models that have no such setting."""
    if hasattr(model, "set_speedups"):
        model.set_speedups(int8=enabled)
    elif enabled:
        raise ValueError(f"int8 applies to a question-aware model, and not to a {type(model).__name__}.")
