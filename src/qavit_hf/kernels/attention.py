"""Attention, on the kernel that is fastest for the hardware."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from qavit_hf.hardware import cpu_attention_is_slow
from qavit_hf.kernels.dropout import MaskGenerator, apply_mask, draw_seed
from qavit_hf.kernels.linear import multiply, require_first_order, supports_tensor

TOWER_ATTENTION = "qavit_cpu"
"""The name under which transformers finds `run_tower_attention`."""

# Scores held at once on the CPU. This many stay in cache between the two multiplications.
_CHUNK_SCORES = 2**21
# In float32, oneDNN is called head by head, which pays only for heads with this many scores.
_MIN_FLOAT32_SCORES = 2**16


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_mask: Tensor | None = None,
    *,
    use_kernel: bool,
    scale: float | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Softmax attention over `(batch, heads, tokens, head_size)` inputs; returns `(batch, tokens, width)`.

    Args:
        key_mask: A boolean `(batch, keys)` mask.
        use_kernel: Whether the CPU kernel may run, where it is faster than torch's.
        scale: Of the scores; by default one over the root of the head's width.
        bias: `(heads, tokens, keys)`, added to every row's scores.
    """
    if use_kernel and _should_use_chunked_attention(query, key, bias, dropout):
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        scoring = _Scoring(key_mask, scale, bias, dropout, draw_seed() if dropout else 0)
        return _ChunkedAttention.apply(query, key, value, scoring).flatten(2)
    mask = None if key_mask is None else key_mask[:, None, None, :]
    if bias is not None:
        mask = bias[None] if mask is None else torch.where(mask, bias, -torch.inf)
    attended = functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
    return attended.transpose(1, 2).flatten(2)


def run_tower_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers' SDPA function for a vision tower, whose mask is the same for every query."""
    is_padding_mask = attention_mask is None or attention_mask.dtype == torch.bool
    if not is_padding_mask or kwargs.get("dropout") or not _should_use_chunked_attention(query, key, None, 0.0):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    mask = None if attention_mask is None else attention_mask[:, 0, 0]
    attended = compute_attention(query, key, value, mask, use_kernel=True, scale=kwargs.get("scaling"))
    return attended.unflatten(2, (query.shape[1], -1)), None


AttentionInterface.register(TOWER_ATTENTION, run_tower_attention)
AttentionMaskInterface.register(TOWER_ATTENTION, sdpa_mask)


def _should_use_chunked_attention(query: Tensor, key: Tensor, bias: Tensor | None, dropout: float) -> bool:
    if not supports_tensor(query):
        return False
    if key.dtype != query.dtype or not dropout < 1 or (bias is not None and bias.requires_grad):
        return False
    # With dropout, torch has no fused kernel for any CPU, and keeps every weight for the backward pass.
    large = query.dtype == torch.bfloat16 or query.shape[2] * key.shape[2] >= _MIN_FLOAT32_SCORES
    return dropout > 0 or (large and cpu_attention_is_slow(query.dtype))


@dataclass(frozen=True)
class _Scoring:
    key_mask: Tensor | None
    scale: float
    bias: Tensor | None
    dropout: float
    seed: int


@dataclass(frozen=True)
class _Chunk:
    """A few heads of one row. `weights` and `scratch` are `(heads, tokens, keys)`, and the next chunk reuses them."""

    index: tuple[int, slice]
    query: Tensor  # scaled
    weights: Tensor
    scratch: Tensor
    dropout_mask: Tensor | None

    def apply_dropout(self, values: Tensor) -> Tensor:
        return values if self.dropout_mask is None else apply_mask(values, self.dropout_mask, out=self.scratch)


class _ChunkedAttention(torch.autograd.Function):
    """Attention a few heads at a time, through oneDNN, which is several times faster than torch's fused CPU kernel.

    The weights are computed again for the backward pass. Kept, they would be most of a training step's memory.
    """

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, scoring: _Scoring) -> Tensor:
        context.save_for_backward(query, key, value)
        context.scoring = scoring
        attended = _allocate_token_major(query)
        for chunk in _iterate_chunks(query, key, scoring):
            attended[chunk.index] = _multiply_heads(chunk.apply_dropout(chunk.weights), value[chunk.index])
        return (attended.div_(1 - scoring.dropout) if scoring.dropout else attended).transpose(1, 2)

    @staticmethod
    @require_first_order
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (query, key, value), scoring = context.saved_tensors, context.scoring
        query_gradient, key_gradient, value_gradient = map(_allocate_token_major, (query, key, value))
        for chunk in _iterate_chunks(query, key, scoring):
            index, scratch = chunk.index, chunk.scratch
            incoming = gradient.transpose(1, 2)[index] / (1 - scoring.dropout)
            # Transposing the small factor is far cheaper than transposing the weights.
            value_gradient[index] = _multiply_heads(incoming.mT, chunk.apply_dropout(chunk.weights)).mT
            weights_gradient = chunk.apply_dropout(_multiply_heads(incoming, value[index].mT, scratch))
            torch.ops.aten._softmax_backward_data.out(
                weights_gradient, chunk.weights, -1, scratch.dtype, grad_input=scratch
            )
            query_gradient[index] = _multiply_heads(scratch, key[index])
            key_gradient[index] = _multiply_heads(chunk.query.mT, scratch).mT
        return query_gradient.mul_(scoring.scale), key_gradient, value_gradient, None


def _allocate_token_major(like: Tensor) -> Tensor:
    """Allocate `(batch, heads, tokens, head_size)` values, laid out as the projections on either side have them."""
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


def _multiply_heads(left: Tensor, right: Tensor, buffer: Tensor | None = None) -> Tensor:
    if left.dtype == torch.float32 and len(left) == 1 and cpu_attention_is_slow(left.dtype):
        return multiply(left, right[0].T)
    return torch.bmm(left, right, out=buffer)


def _choose_chunk_heads(heads: int, scores: int) -> int:
    """A power of two, which every step splits among the threads alike, so that scores stay in one core's cache."""
    return min(heads, max(torch.get_num_threads(), 2 ** (_CHUNK_SCORES // scores).bit_length() // 2))


def _iterate_chunks(query: Tensor, key: Tensor, scoring: _Scoring) -> Iterator[_Chunk]:
    (batch, heads, tokens, _), keys = query.shape, key.shape[2]
    step = _choose_chunk_heads(heads, tokens * keys)
    if query.dtype == torch.float32 and tokens * keys >= _MIN_FLOAT32_SCORES:
        step = 1
    buffers = query.new_empty((2, step, tokens, keys))
    masks = MaskGenerator(scoring.dropout, scoring.seed) if scoring.dropout else None
    for row in range(batch):
        # Padding comes last, so only the last few columns need the mask.
        padding_indices = [] if scoring.key_mask is None else (~scoring.key_mask[row]).nonzero().flatten().tolist()
        if padding_indices and scoring.key_mask is not None:
            padding = torch.where(scoring.key_mask[row, padding_indices[0] :], 0.0, -torch.inf).to(query.dtype)
        for first in range(0, heads, step):
            index = (row, slice(first, first + step))
            buffer, scratch = buffers[:, : heads - first]
            scaled = torch.mul(query[index], scoring.scale, out=query.new_empty(query[index].shape))
            scores = _multiply_heads(scaled, key[index].contiguous().mT, buffer)
            if scoring.bias is not None:
                scores.add_(scoring.bias[index[1]])
            if padding_indices:
                scores[..., padding_indices[0] :].add_(padding)
            weights = torch.softmax(scores, -1, out=scores)
            yield _Chunk(index, scaled, weights, scratch, None if masks is None else masks.draw(weights))
