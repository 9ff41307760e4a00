"""Dropout on a CPU, where torch takes longer to draw a mask than to multiply the layer's matrices."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qavit_hf.kernels.linear import require_first_order, supports_tensor
from qavit_hf.subclassing import ModuleMixin

_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32}


def draw_seed() -> int:
    """From torch's generator, so that seeding and resuming work as they do for torch's own dropout."""
    return int(torch.randint(2**62, ()))


class MaskGenerator:
    """A repeatable series of masks. The backward pass draws them again, and so none is kept."""

    def __init__(self, rate: float, seed: int) -> None:
        self._rate, self._generator = rate, np.random.SFC64(seed)
        self._numbers: Tensor | None = None

    def draw(self, like: Tensor) -> Tensor:
        """Ones and zeros, as integers of `like`'s shape and width. None is larger than the first."""
        if self._numbers is None:
            self._numbers = self._draw_integers(like.nbytes, like)
        else:
            # A random odd multiple plus a random offset is as uniform, and all threads can work on it.
            factor, offset = self._draw_integers(8, like)[:2].tolist()
            self._numbers.mul_(factor | 1).add_(offset)
        numbers, least = self._numbers[: like.numel()].view(like.shape), (self._rate - 0.5) * 256**like.itemsize
        return torch.ge(numbers, int(least), out=torch.empty_like(numbers))

    def _draw_integers(self, size: int, like: Tensor) -> Tensor:
        return torch.from_numpy(self._generator.random_raw(-(-size // 8)).view(np.int64)).view(
            _INTEGER_DTYPES[like.itemsize]
        )


def apply_mask(values: Tensor, mask: Tensor, out: Tensor) -> Tensor:
    """Multiplying a float's bits by one or zero keeps it or clears it, and needs no conversion."""
    torch.mul(values.view(mask.dtype), mask, out=out.view(mask.dtype))
    return out


class _DropoutFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, rate: float) -> Tensor:
        context.rate, context.seed = rate, draw_seed()
        return _apply_dropout(states, context.rate, context.seed)

    @staticmethod
    @require_first_order
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _apply_dropout(gradient, context.rate, context.seed), None


def _apply_dropout(values: Tensor, rate: float, seed: int) -> Tensor:
    scaled = values / (1 - rate)
    return apply_mask(scaled, MaskGenerator(rate, seed).draw(scaled), out=scaled)


class FastDropout(ModuleMixin):
    p: float

    def forward(self, input: Tensor) -> Tensor:
        if self.training and 0 < self.p < 1 and supports_tensor(input):
            return _DropoutFunction.apply(input, self.p)
        return super().forward(input)
