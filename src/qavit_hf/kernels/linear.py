"""Linear layers through oneDNN. Only this module calls torch's private `mkldnn` and `onednn` operators."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

from qavit_hf.hardware import largest_int8_weight, onednn_is_faster
from qavit_hf.subclassing import ModuleMixin

# The layout for this many rows performs well for any number.
_TYPICAL_ROW_COUNT = 512
_FINGERPRINT_SAMPLE_COUNT = 24


def is_dense_float_tensor(weight: object) -> bool:
    """Return whether `weight` is a floating-point tensor in memory: not quantized, sharded or offloaded."""
    is_plain = isinstance(weight, Tensor) and type(weight) in (Tensor, nn.Parameter)
    return is_plain and weight.is_floating_point() and not weight.is_meta  # type: ignore[attr-defined]


def is_unwrapped_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Return whether using the layer's weights is equivalent to calling it: it has no adapter and no hook."""
    if type(module) is not nn.Linear and not isinstance(module, OneDNNLinear):
        return False
    has_hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return not has_hooks and is_dense_float_tensor(module.weight) and not hasattr(module, "_hf_hook")


def supports_tensor(states: Tensor) -> bool:
    """Return whether the CPU kernels take `states`, in a dtype that autocast leaves unchanged."""
    if torch.compiler.is_compiling() or not states.is_cpu or states.dtype not in (torch.float32, torch.bfloat16):
        return False
    return states.numel() > 0 and (
        not torch.is_autocast_enabled("cpu") or torch.get_autocast_dtype("cpu") == states.dtype
    )


@dataclass(frozen=True)
class Activation:
    """An activation as torch computes it, and by the names under which oneDNN fuses it into a matrix multiplication."""

    function: Callable[[Tensor], Tensor]
    name: str
    algorithm: str = ""


IDENTITY = Activation(lambda states: states, "none")
RELU = Activation(functional.relu, "relu")
SILU = Activation(functional.silu, "swish")
GELU = Activation(functional.gelu, "gelu", "none")
TANH_GELU = Activation(lambda states: functional.gelu(states, approximate="tanh"), "gelu", "tanh")


def multiply(states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = IDENTITY) -> Tensor:
    """`activation(linear(states, weight, bias))`, with no gradient. `weight` may be packed."""
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        # For a strided weight, oneDNN has only a reference kernel, which is a thousand times slower.
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, activation.name, [], activation.algorithm)


def require_first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Raise under `create_graph`. With torch's `once_differentiable`, a second derivative can silently lack a term."""

    @functools.wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("The CPU kernels have no second derivative. Call `model.set_speedups(kernels=False)`.")
        return backward(*arguments)

    return checked


class FrozenLinearFunction(torch.autograd.Function):
    """`multiply` with a gradient for its input alone."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        # oneDNN returns a view, which autograd would not let the caller change in place.
        return multiply(states, weight, bias).detach()

    @staticmethod
    @require_first_order
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return multiply(gradient, context.saved_tensors[0].T), None, None


class Packed:
    """A copy of a weight in the layout that oneDNN would otherwise make on every call."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROW_COUNT)

    def __call__(self, states: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        return multiply(states, self._weight, bias, activation)


class PackedInt8:
    """A weight in int8, with a scale for each output. Its input is rounded likewise, with a scale for each token."""

    def __init__(self, weight: Tensor) -> None:
        rounded, scales = _quantize_rows(weight.float(), largest_int8_weight())
        self._weight = torch.ops.onednn.qlinear_prepack(rounded, [_TYPICAL_ROW_COUNT, weight.shape[1]])
        self._scales, self._zeros = scales.flatten(), torch.zeros(len(weight), dtype=torch.long)
        # The fast kernels take unsigned inputs. This bias cancels the 128 that is added to them.
        self._offsets = -128 * rounded.sum(1) * self._scales

    def __call__(self, states: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        rounded, scales = _quantize_rows(states)
        unsigned, weight = rounded.view(torch.uint8).bitwise_xor_(128), (self._weight, self._scales, self._zeros)
        output = torch.ops.onednn.qlinear_pointwise.default(
            unsigned, 1.0, 0, *weight, self._offsets, 1.0, 0, states.dtype, "none", [], ""
        )
        output = output.mul_(scales) if bias is None else torch.addcmul(bias, output, scales, out=output)
        # The two differ by far less than int8 rounds, and torch's exact one is six times as fast.
        return (GELU if activation is TANH_GELU else activation).function(output)


def _quantize_rows(rows: Tensor, largest: int = 127) -> tuple[Tensor, Tensor]:
    # With this margin, a rounded scale cannot push the largest value past `largest`.
    peaks = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))
    scales = peaks.clamp_(min=1e-20).div_(largest - 0.5)
    return (rows / scales).round_().to(torch.int8), scales


class OneDNNLinear(ModuleMixin):
    """A linear layer that multiplies through oneDNN and, for inference, keeps its weight in oneDNN's layout.

    Attributes:
        int8: Whether inference multiplies in int8.
        keeps_packed_weight: Whether the layer has a share of the model's `packed_weights` budget.
    """

    weight: Tensor
    bias: Tensor | None
    int8 = False
    keeps_packed_weight = False
    _packed: tuple[Hashable, Packed | PackedInt8] | None = None

    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(self, input, self.weight, self.bias)

    def find_packed_weight(
        self, sources: Sequence[Tensor], build_weight: Callable[[], Tensor], dtype: torch.dtype
    ) -> Packed | PackedInt8 | None:
        """Return the packed weight that `build_weight` derives from `sources`, or `None` if it is not to be packed."""
        packed_class = PackedInt8 if self.int8 else Packed
        if not self.keeps_packed_weight:
            # A result must not depend on the budget, so an int8 weight is packed for each call.
            return packed_class(build_weight().detach()) if self.int8 else None
        fingerprint, entry = (packed_class, dtype, *map(_compute_weight_fingerprint, sources)), self._packed
        if entry is None or entry[0] != fingerprint:
            entry = self._packed = fingerprint, packed_class(build_weight().detach())
        return entry[1]

    def train(self, mode: bool = True) -> Self:
        if mode:
            # An evaluation during training would otherwise add its packed weights to every later step's memory.
            self._packed = None
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": None}


def apply_linear(
    layer: nn.Module, states: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation = IDENTITY
) -> Tensor:
    """Return `activation(linear(states, weight, bias))`, through oneDNN if `layer` is an `OneDNNLinear`."""
    if _uses_onednn(layer, states) and weight.dtype == states.dtype and is_dense_float_tensor(weight):
        if not torch.is_grad_enabled():
            packed = layer.find_packed_weight([weight], lambda: weight, states.dtype)
            return multiply(states, weight, bias, activation) if packed is None else packed(states, bias, activation)
        if not weight.requires_grad and (bias is None or not bias.requires_grad):
            if not states.requires_grad:
                return multiply(states, weight, bias, activation)
            if states.dtype == torch.float32:
                return activation.function(FrozenLinearFunction.apply(states, weight, bias))
    return activation.function(functional.linear(states, weight, bias))


def apply_derived_linear(
    layer: nn.Module,
    states: Tensor,
    sources: Sequence[Tensor],
    build_weight: Callable[[], Tensor],
    bias: Tensor | None,
) -> Tensor:
    """Like `apply_linear`, for a weight that `build_weight` derives from `sources`. Inference derives it once."""
    if _uses_onednn(layer, states) and not torch.is_grad_enabled() and all(map(is_dense_float_tensor, sources)):
        packed = layer.find_packed_weight(sources, build_weight, states.dtype)
        if packed is not None:
            return packed(states, bias, IDENTITY)
    return functional.linear(states, build_weight(), bias)


def _uses_onednn(layer: nn.Module, states: Tensor) -> TypeGuard[OneDNNLinear]:
    if not isinstance(layer, OneDNNLinear) or not supports_tensor(states):
        return False
    return onednn_is_faster(states.dtype) or (
        layer.int8 and states.dtype == torch.float32 and not torch.is_grad_enabled()
    )


def _compute_weight_fingerprint(weight: Tensor) -> Hashable:
    """torch does not version writes through `.data`, such as peft's merge. The samples catch those of a whole weight.

    Reading every value would cost as much as a decoding step's multiplication.
    """
    samples = weight.detach().reshape(-1)[:: weight.numel() // _FINGERPRINT_SAMPLE_COUNT | 1]
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version, *samples.tolist()
