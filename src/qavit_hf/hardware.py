"""What the machine is good at, so that defaults suit it."""

import functools
import sys
from pathlib import Path

import psutil
import torch

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@functools.cache
def _cpu_has(*features: str) -> bool:
    """Whether oneDNN can use any of these."""
    return torch.backends.mkldnn.is_available() and any(map(torch.cpu.get_capabilities().get, features))


def cpu_has_bf16() -> bool:
    """Whether the CPU multiplies bfloat16 natively. Emulated, it is several times slower than float32."""
    return _cpu_has("avx512_bf16", "amx_bf16")


def cpu_has_int8() -> bool:
    """Whether oneDNN has fast int8 products for the CPU."""
    return _cpu_has("avx2")


def largest_int8_weight() -> int:
    """Without VNNI, each pair of products is summed in 16 bits, which larger weights would overflow."""
    return 127 if _cpu_has("avx512_vnni", "avx_vnni", "amx_int8") else 63


@functools.cache
def onednn_is_faster(dtype: torch.dtype) -> bool:
    """Whether calling oneDNN beats `F.linear`.

    In bfloat16, torch calls it too, but lays the weight out anew each time. In float32 it calls MKL, which leaves
    AVX-512 unused on AMD's processors.
    """
    if dtype == torch.bfloat16:
        return cpu_has_bf16()
    return _cpu_has("avx512_f") and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def cpu_attention_is_slow(dtype: torch.dtype) -> bool:
    """Whether torch's fused attention multiplies far more slowly than oneDNN does. With AMX, it uses oneDNN."""
    return onednn_is_faster(dtype) and not _cpu_has("amx_bf16")


def memory_bytes() -> int:
    """The machine's memory, or the container's where that is less."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdecimal() else sys.maxsize)


def default_device() -> torch.device:
    """The accelerator, if there is one."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def checked_device(name: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot use the device {name!r}: {error}") from error


def default_dtype(device: torch.device | str | None = None) -> torch.dtype:
    """bfloat16 where `device` runs it natively, else float32. Never float16, in which T5 overflows."""
    kind = torch.device(device or default_device()).type
    if kind == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = kind == "cpu" and cpu_has_bf16()
    return torch.bfloat16 if native else torch.float32


def check_tensor(condition: torch.Tensor, message: str) -> None:
    """Raise a `ValueError` unless `condition` holds. An accelerator, which is not waited for, asserts it instead."""
    if not condition.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
