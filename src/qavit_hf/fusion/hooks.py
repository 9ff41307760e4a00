"""Attaching the fusion to a stock tower, whose own `forward` then runs it.

Nothing that is attached holds state. `run_with_fusion` stores a `TowerCall` for the current thread. A layer's pre-hook
turns it into a keyword argument, which activation checkpointing replays in the backward pass, and the attention
module's hooks apply the fusion. Outside such a call, the tower is the stock one.
"""

import functools
import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from qavit_hf.fusion.layers import FrozenAttention, LayerFusion, Question
from qavit_hf.fusion.towers import TowerSpec, find_module, get_tower_spec
from qavit_hf.subclassing import ModuleMixin, add_mixin

# On a CPU, larger batches gain nothing, and their activations do not fit the cache.
_CPU_CHUNK_TOKENS = 1280
# Training packs no weights, so each matrix multiplication must amortize the weight's reordering.
_CPU_TRAINING_CHUNK_TOKENS = 4096
# Above this many tokens, activations are recomputed for the backward pass. Tiled photos would exhaust memory.
_CPU_MAX_SAVED_TOKENS = 16384
# A packed sequence attends to its questions in blocks of this many tokens, each from one image.
_BLOCK_TOKENS = 256


@dataclass
class Recording:
    """Intermediate values of one tower call, by layer index.

    Attributes:
        hidden_states: The inputs of `state_layers`, which require gradients. The index `depth` is the last output.
        attentions: For `attention_layers`, the `(rows, tokens, question_length)` mean over heads of each chunk of rows.
    """

    state_layers: Collection[int]
    attention_layers: Collection[int]
    hidden_states: dict[int, Tensor] = field(default_factory=dict)
    attentions: dict[int, list[Tensor]] = field(default_factory=dict)


@dataclass(frozen=True)
class TowerCall:
    """One pass of images through a tower.

    Attributes:
        row_counts: For each image, its number of consecutive rows in the hidden states.
        depth: How many layers run. The host reads none of the others.
        trunk_depth: How many layers depend on the image alone.
        is_embedding_frozen: Whether neither the pixels nor the embedding modules need a gradient.
        trunk_hidden_states: The trunk's output. If given, the trunk's layers are skipped.
        stop_after_trunk: Whether the call ends with the trunk, and returns its output.
    """

    spec: TowerSpec
    head_count: int
    fusion_layers: nn.ModuleDict
    question: Question | None
    row_counts: Tensor
    depth: int
    trunk_depth: int
    is_embedding_frozen: bool
    checkpointing: bool
    use_kernels: bool
    trunk_hidden_states: Tensor | None = None
    stop_after_trunk: bool = False
    recording: Recording | None = None


@dataclass(frozen=True)
class _FusionCall:
    """One fused layer's attention over a chunk of rows. `question` has a row for each, unless they are packed."""

    tower_call: TowerCall
    layer: "TowerLayer"
    fusion: LayerFusion
    question: Question
    hidden_states: Tensor | None = None
    attention_mask: Tensor | None = None


class _TrunkCompleted(Exception):
    """Leaves the host's `forward` with the trunk's output."""


# `torch.compile` traces a `threading.local`, but not a `ContextVar`.
_thread_state = threading.local()


def run_with_fusion(call: TowerCall, function: Callable[[], Any]) -> Any:
    """Return the result of `function`, which runs a tower that `attach_fusion` has prepared, under `call`."""
    _thread_state.tower_call = call
    try:
        return function()
    except _TrunkCompleted as completed:
        return completed.args[0]
    finally:
        _thread_state.tower_call = _thread_state.query_outputs = None


def attach_fusion(tower: PreTrainedModel, fusion_layers: Iterable[int], uses_final_norm: bool) -> None:
    """Prepare `tower` for `run_with_fusion`. Idempotent."""
    spec = get_tower_spec(tower.config)
    layers = spec.get_layers(tower)
    for index, layer in enumerate(layers):
        add_mixin(layer, TowerLayer)
        layer.tower_layer_index = index  # type: ignore[assignment]
        register_pre_hook_once(layer, _pass_tower_call)
    for path in (spec.pooler, None if uses_final_norm else spec.final_norm):
        if path and isinstance(module := getattr(tower, path, None), nn.Module):
            add_mixin(module, UnusedModule)
    for index in fusion_layers:
        attention = find_module(layers[index], spec.output.partition(".")[0])
        if register_pre_hook_once(attention, _prepare_attention):
            attention.register_forward_hook(_fuse_attention, with_kwargs=True)
            find_module(layers[index], spec.qkv[0]).register_forward_hook(_capture_query)


def register_pre_hook_once(module: nn.Module, hook: Callable[..., Any]) -> bool:
    """Register a forward pre-hook that takes keyword arguments. Returns whether it was new."""
    is_new = hook not in module._forward_pre_hooks.values()
    if is_new:
        module.register_forward_pre_hook(hook, with_kwargs=True)
    return is_new


class UnusedModule(ModuleMixin):
    """A module after the tower's layers whose output the host discards. Within `run_with_fusion`, it is skipped."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return super().forward(hidden_states) if getattr(_thread_state, "tower_call", None) is None else hidden_states


class TowerLayer(ModuleMixin):
    """Skips, chunks or checkpoints a stock layer's `forward`, and passes the question on to its attention."""

    tower_layer_index: int

    def forward(self, hidden_states: Tensor, *args: Any, tower_call: TowerCall | None = None, **kwargs: Any) -> Tensor:
        call, index = tower_call, self.tower_layer_index
        if call is None:
            return super().forward(hidden_states, *args, **kwargs)
        if index >= call.depth:
            return hidden_states
        if index < call.trunk_depth and call.trunk_hidden_states is not None:
            return _record_states(call, index + 1, call.trunk_hidden_states)
        if index == 0:
            # Embeddings come transposed, and so would every residual sum. transformers' activation checkpointing
            # makes them require gradients, which a frozen trunk would then compute for nothing.
            hidden_states = (hidden_states.detach() if call.is_embedding_frozen else hidden_states).contiguous()
            hidden_states = _record_states(call, 0, hidden_states)
        output = self._run_chunks(call, hidden_states, args, kwargs)
        if call.stop_after_trunk and index + 1 == call.trunk_depth:
            raise _TrunkCompleted(output)
        return _record_states(call, index + 1, output)

    def _run_chunks(self, call: TowerCall, states: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        row_count, token_count, name = len(states), states.shape[:-1].numel(), str(self.tower_layer_index)
        question = call.question if name in call.fusion_layers else None
        if question is not None and states.ndim == 3:
            question = question.select(_find_image_indices(call, states))
        needs_gradient = torch.is_grad_enabled() and (question is not None or states.requires_grad)
        is_cpu_eager = states.is_cpu and not torch.compiler.is_compiling()
        recomputes = needs_gradient and (call.checkpointing or (is_cpu_eager and token_count > _CPU_MAX_SAVED_TOKENS))

        def run(rows: slice | None) -> Tensor:
            def select(value: Any) -> Any:
                is_batched = isinstance(value, Tensor) and value.ndim > 1 and len(value) == row_count
                return value[rows] if rows is not None and is_batched else value

            keywords = {key: select(value) for key, value in kwargs.items()}
            if question is not None:
                selected = question if rows is None else question.select(rows)
                keywords["fusion_call"] = _FusionCall(call, self, call.fusion_layers[name], selected)  # type: ignore[arg-type]
            return super(TowerLayer, self).forward(*map(select, (states, *args)), **keywords)

        # Reentrant checkpointing would lose the gradient of every tensor that is not a positional argument.
        run_chunk = functools.partial(checkpoint, run, use_reentrant=False) if recomputes else run
        max_tokens = _CPU_TRAINING_CHUNK_TOKENS if torch.is_grad_enabled() else _CPU_CHUNK_TOKENS
        if not is_cpu_eager or states.ndim != 3 or row_count == 1 or token_count <= max_tokens:
            return run_chunk(None)
        size = max(1, max_tokens // states.shape[1])
        return torch.cat([run_chunk(slice(start, start + size)) for start in range(0, row_count, size)])


def _find_image_indices(call: TowerCall, states: Tensor) -> Tensor:
    """Return each row's image. With `output_size`, this does not wait for the device."""
    return torch.repeat_interleave(call.row_counts, output_size=len(states))


def _record_states(call: TowerCall, index: int, states: Tensor) -> Tensor:
    if call.recording is not None and index in call.recording.state_layers:
        states = call.recording.hidden_states[index] = (
            states if states.requires_grad else states.detach().requires_grad_()
        )
    return states


def _pass_tower_call(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = getattr(_thread_state, "tower_call", None)
    return None if call is None else (args, {**kwargs, "tower_call": call})


def _prepare_attention(attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call: _FusionCall | None = kwargs.get("fusion_call")
    _thread_state.query_outputs = None
    if call is None:
        return None
    states = args[0] if args else kwargs["hidden_states"]
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    call = replace(call, hidden_states=states, attention_mask=mask)
    if call.fusion.shares_softmax and call.question.strength == 1:
        # A hook cannot skip its module, so the attention whose output the fusion replaces gets a single token.
        return (states[:1, :1],), {"fusion_call": call}
    _thread_state.query_outputs = []
    return args, {**kwargs, "fusion_call": call}


def _capture_query(projection: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
    outputs = getattr(_thread_state, "query_outputs", None)
    if outputs is not None:
        outputs.append((projection, output))


def _fuse_attention(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    call: _FusionCall | None = kwargs.get("fusion_call")
    if call is None or call.hidden_states is None:
        return None
    captured, _thread_state.query_outputs = _thread_state.query_outputs, None
    tower_call, states, question, mask = call.tower_call, call.hidden_states, call.question, call.attention_mask
    projections = [find_module(call.layer, path) for path in tower_call.spec.qkv]
    # If peft has wrapped the projection since, the hook has seen its base layer's output only.
    query = captured[0][1] if captured and captured[0][0] is projections[0] else projections[0](states)
    base_output = output[0] if isinstance(output, tuple) else output
    if states.ndim == 2:
        slots, block_images = _arrange_blocks(tower_call, states)
        query, base_output = (_scatter_blocks(tensor, slots, len(block_images)) for tensor in (query, base_output))
        question = question.select(block_images)
    if mask is not None and mask.ndim == 4:
        mask = mask[:, 0, 0] if mask.dtype == torch.bool else mask[:, 0, 0] == 0
    output_projection = find_module(call.layer, tower_call.spec.output)
    attention = FrozenAttention(
        states, mask, query, base_output, projections, output_projection, tower_call.head_count, tower_call.use_kernels
    )
    question = question.to(query.device)
    fused = call.fusion(attention, question)
    recording, index = tower_call.recording, call.layer.tower_layer_index
    if recording is not None and index in recording.attention_layers:
        probabilities = call.fusion.compute_question_attention(attention, question)
        probabilities = probabilities.flatten(0, 1)[None, slots] if states.ndim == 2 else probabilities
        recording.attentions.setdefault(index, []).append(probabilities)
    fused = fused.flatten(0, 1)[slots] if states.ndim == 2 else fused
    return (fused, *output[1:]) if isinstance(output, tuple) else fused


def _arrange_blocks(call: TowerCall, states: Tensor) -> tuple[Tensor, Tensor]:
    """Pad each image of a packed sequence to whole blocks. Returns each token's padded index, and each block's image.

    The number of blocks is an upper bound that follows from shapes alone, so nothing is read from the device.
    """
    token_counts = call.row_counts.to(states.device)
    block_counts = (token_counts + _BLOCK_TOKENS - 1) // _BLOCK_TOKENS
    padding = block_counts * _BLOCK_TOKENS - token_counts
    offsets = (padding.cumsum(0) - padding).repeat_interleave(token_counts, output_size=len(states))
    blocks = torch.arange(len(states) // _BLOCK_TOKENS + len(token_counts), device=states.device)
    block_images = torch.searchsorted(block_counts.cumsum(0), blocks, right=True).clamp(max=len(token_counts) - 1)
    return torch.arange(len(states), device=states.device) + offsets, block_images


def _scatter_blocks(tokens: Tensor, slots: Tensor, block_count: int) -> Tensor:
    padded = tokens.new_zeros(block_count * _BLOCK_TOKENS, tokens.shape[-1])
    return padded.index_copy(0, slots, tokens).unflatten(0, (block_count, _BLOCK_TOKENS))
