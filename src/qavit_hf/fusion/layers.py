"""The trainable modules that bring a question into the tower's attention."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import initialization

from qavit_hf.kernels.attention import compute_attention
from qavit_hf.kernels.linear import apply_derived_linear, is_unwrapped_linear


@dataclass(frozen=True)
class Question:
    """Encoded questions, one for each image or tile."""

    hidden_states: Tensor  # (batch_size, question_length, question_size)
    attention_mask: Tensor  # (batch_size, question_length), False at padding
    strength: float = 1.0

    def select(self, rows: Tensor | slice) -> "Question":
        rows = rows.to(self.hidden_states.device) if isinstance(rows, Tensor) else rows
        return Question(self.hidden_states[rows], self.attention_mask[rows], self.strength)

    def to(self, device: torch.device) -> "Question":
        return Question(self.hidden_states.to(device), self.attention_mask.to(device), self.strength)


@dataclass(frozen=True)
class FrozenAttention:
    """One call of a tower layer's attention module. Tensors are `(batch_size, token_count, size)`.

    Attributes:
        hidden_states: The module's input.
        attention_mask: `(batch_size, token_count)`, False at padding, or `None` without padding.
        projected_query: The output of `projections[0]`.
        base_output: The module's own output. `paper` fusion has it only at a strength other than 1.
        projections: The query, key and value projections, or one joint projection.
        output_projection: The paper's P.
    """

    hidden_states: Tensor
    attention_mask: Tensor | None
    projected_query: Tensor
    base_output: Tensor
    projections: Sequence[nn.Module]
    output_projection: nn.Module
    head_count: int
    use_kernels: bool

    def get_query(self) -> Tensor:
        """Return the patches' `(batch_size, head_count, token_count, head_size)` queries."""
        is_joint = len(self.projections) == 1
        return self._split_heads(self.projected_query.chunk(3, dim=-1)[0] if is_joint else self.projected_query)

    def project_key_value(self, states: Tensor | None = None) -> list[Tensor]:
        """Return the keys and values of `states`, or else of the patches, in the layout of `get_query`."""
        if len(self.projections) == 1:
            parts = (self.projected_query if states is None else self.projections[0](states)).chunk(3, dim=-1)[1:]
        else:
            parts = tuple(layer(self.hidden_states if states is None else states) for layer in self.projections[1:])
        return [self._split_heads(part) for part in parts]

    def _split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (self.head_count, -1)).transpose(1, 2)


class LayerFusion(nn.Module):
    """The fusion of one layer. `forward` returns the `(batch_size, token_count, hidden_size)` attention output."""

    shares_softmax = False  # whether the question and the patches are keys of one softmax
    question_gain = 1.0  # on the initial output of the question's MLP

    def __init__(self, question_size: int, hidden_size: int) -> None:
        super().__init__()
        self.question_mlp = nn.Sequential(
            nn.LayerNorm(question_size),
            nn.Linear(question_size, hidden_size, bias=False),
            nn.GELU(),
            nn.Linear(hidden_size, hidden_size, bias=False),
        )
        self.projection = nn.Linear(hidden_size, hidden_size)

    def reset_parameters(self) -> None:
        """Initialize the weights that were not loaded from a checkpoint."""
        norm, first, _, last = cast(Any, self.question_mlp)
        initialization.ones_(norm.weight)
        initialization.zeros_(norm.bias)
        for linear, gain in ((first, 1.0), (last, self.question_gain)):
            bound = gain * linear.in_features**-0.5
            initialization.uniform_(linear.weight, -bound, bound)
        initialization.zeros_(self.projection.weight)
        initialization.zeros_(self.projection.bias)

    def initialize_from(self, output_projection: nn.Linear) -> None:
        """Initialize the weights that derive from the layer's pretrained output projection."""

    def is_untrained(self) -> bool:
        """Return whether the weights that start at zero are still zero."""
        return not self.projection.weight.any()

    def build_keys(self, attention: FrozenAttention, question: Question) -> tuple[Tensor, Tensor, Tensor]:
        """Return the keys, values and key mask: Eq. 2, then the layer's frozen projections.

        As in the authors' code, the question skips the layer's norm.
        """
        states = self.question_mlp(question.hidden_states.to(self.projection.weight))
        key, value = attention.project_key_value(states.to(attention.projected_query))
        if not self.shares_softmax:
            return key, value, question.attention_mask
        patch_key, patch_value = attention.project_key_value()
        patch_mask = attention.attention_mask
        if patch_mask is None:
            patch_mask = question.attention_mask.new_ones(attention.hidden_states.shape[:2])
        # Unmasked padding would make the output depend on the other rows of the batch.
        mask = torch.cat([patch_mask.bool(), question.attention_mask], dim=1)
        return torch.cat([patch_key, key], dim=2), torch.cat([patch_value, value], dim=2), mask

    def attend(self, attention: FrozenAttention, question: Question) -> Tensor:
        key, value, mask = self.build_keys(attention, question)
        return compute_attention(attention.get_query(), key, value, mask, use_kernel=attention.use_kernels)

    @torch.no_grad()
    def compute_question_attention(self, attention: FrozenAttention, question: Question) -> Tensor:
        """Return the `(batch_size, token_count, question_length)` probabilities, averaged over heads."""
        key, _, mask = self.build_keys(attention, question)
        query, length = attention.get_query().float(), question.attention_mask.shape[1]
        heads = zip((query * query.shape[-1] ** -0.5).unbind(1), key.float().unbind(1), strict=True)
        probabilities = ((q @ k.mT).masked_fill(~mask[:, None], -torch.inf).softmax(-1) for q, k in heads)
        return torch.stack([head[..., -length:].clone() for head in probabilities]).mean(0)

    def project(self, attended: Tensor, gate: Tensor | None = None, frozen: nn.Linear | None = None) -> Tensor:
        """Return `tanh(gate) * projection(attended) + frozen(attended)`, with one matrix multiplication."""

        def merge(trained: Tensor, frozen_part: Tensor | None) -> Tensor:
            trained = trained if gate is None else trained * gate.tanh()
            # The weights stay in float32 for the optimizer, and the multiplication runs in the tower's dtype.
            return (trained if frozen_part is None else trained + frozen_part.to(trained.device)).to(attended)

        layer = self.projection
        frozen_weight, frozen_bias = (None, None) if frozen is None else (frozen.weight, frozen.bias)
        sources = [tensor for tensor in (layer.weight, gate, frozen_weight) if tensor is not None]
        bias = merge(layer.bias, frozen_bias)
        return apply_derived_linear(layer, attended, sources, lambda: merge(layer.weight, frozen_weight), bias)


class ResidualFusion(LayerFusion):
    """The host's attention, plus a zero-initialized projection of the patches' attention over the question."""

    # This gives the question the unit scale of the patches. At a smaller scale, all patches attend to it uniformly.
    question_gain = 5.0

    def forward(self, attention: FrozenAttention, question: Question) -> Tensor:
        return attention.base_output.add(self.project(self.attend(attention, question)), alpha=question.strength)


class PaperFusion(LayerFusion):
    """Patches attend over patches and question in one softmax (Eq. 3), through a second, gated head (Eq. 4)."""

    shares_softmax = True

    def __init__(self, question_size: int, hidden_size: int) -> None:
        super().__init__(question_size, hidden_size)
        self.gate = nn.Parameter(torch.zeros(1))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        # With a zero gate and a zero head, neither would get a gradient.
        initialization.kaiming_uniform_(self.projection.weight, a=5**0.5)
        initialization.zeros_(self.gate)

    def is_untrained(self) -> bool:
        return not self.gate.any()

    @torch.no_grad()
    def initialize_from(self, output_projection: nn.Linear) -> None:
        weight, bias = output_projection.weight, output_projection.bias
        # A quantized or offloaded weight cannot be copied, and leaves the random head.
        if weight.shape == self.projection.weight.shape and weight.is_floating_point() and not weight.is_meta:
            self.projection.weight.copy_(weight)
            if bias is not None:
                self.projection.bias.copy_(bias)

    def forward(self, attention: FrozenAttention, question: Question) -> Tensor:
        attended, frozen = self.attend(attention, question), attention.output_projection
        if is_unwrapped_linear(frozen):
            fused = self.project(attended, self.gate, frozen)
        else:
            fused = frozen(attended) + self.project(attended, self.gate)
        return fused if question.strength == 1 else torch.lerp(attention.base_output, fused, question.strength)


class EmbeddingUpdate(nn.Module):
    """A low-rank update to the token embeddings that only the tower's copy of the question sees."""

    def __init__(self, vocab_size: int, hidden_size: int, rank: int, alpha: float) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(vocab_size, rank))
        self.up = nn.Parameter(torch.empty(rank, hidden_size))
        self.scale = alpha / rank

    def reset_parameters(self) -> None:
        initialization.zeros_(self.down)
        initialization.normal_(self.up)

    def resize(self, vocab_size: int) -> None:
        """Change the number of rows. New tokens get no update."""
        self.down = nn.Parameter(functional.pad(self.down.detach(), (0, 0, 0, vocab_size - len(self.down))))

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids.to(self.down.device), self.down) @ self.up * self.scale


FUSIONS: dict[str, type[LayerFusion] | None] = {"residual": ResidualFusion, "paper": PaperFusion, "none": None}


class Fusion(nn.Module):
    """Every fusion weight of a model, under one name that peft's `modules_to_save` can take."""

    def __init__(
        self, kind: str, layers: Iterable[int], question_size: int, hidden_size: int, update: EmbeddingUpdate | None
    ) -> None:
        super().__init__()
        layer_class = FUSIONS[kind]
        modules = {str(index): layer_class(question_size, hidden_size) for index in layers} if layer_class else {}
        self.layers = nn.ModuleDict(modules)
        self.embedding_update = update

    def reset_parameters(self) -> None:
        for module in self.modules():
            if isinstance(module, LayerFusion | EmbeddingUpdate):
                module.reset_parameters()

    def gates(self) -> dict[int, float]:
        """Return `tanh(β)` for each layer of `paper` fusion."""
        layers = self.layers.items()
        return {int(index): layer.gate.tanh().item() for index, layer in layers if isinstance(layer, PaperFusion)}
