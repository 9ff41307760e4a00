"""T5's attention over an image's many tokens: in the encoder, and from each of a prompt's answers or beams."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qavit_hf.kernels.attention import compute_attention
from qavit_hf.kernels.linear import supports_tensor
from qavit_hf.subclassing import ModuleMixin


@dataclass
class _SharedPrompts:
    """Which decoder rows read the same prompt, and each layer's keys and values for the prompts."""

    prompt_count: int
    prompt_indices: Tensor | None
    layout: tuple[Tensor, Tensor, int] | None = None
    projected: dict[nn.Module, list[Tensor]] = field(default_factory=dict)

    def arrange_rows(self, states: Tensor) -> tuple[Tensor, Tensor, int]:
        """Return one row for each prompt, each row's slot in a table of prompts by answers, and its column count."""
        if self.layout is None:
            repeated = torch.arange(len(states)) * self.prompt_count // len(states)
            prompts = (repeated if self.prompt_indices is None else self.prompt_indices).tolist()
            first_rows: dict[int, tuple[int, int]] = {}
            column_count, counts, slots = max(Counter(prompts).values()), Counter[int](), []
            for row, prompt in enumerate(prompts):
                slots.append(first_rows.setdefault(prompt, (len(first_rows), row))[0] * column_count + counts[prompt])
                counts[prompt] += 1
            self.layout = torch.tensor([row for _, row in first_rows.values()]), torch.tensor(slots), column_count
        self.layout = self.layout[0].to(states.device), self.layout[1].to(states.device), self.layout[2]
        return self.layout


_thread_state = threading.local()


def run_with_shared_prompts(
    function: Callable[[], Any], prompt_count: int | None, prompt_indices: Tensor | None = None
) -> Any:
    """Return the result of `function`, in which a T5 decoder projects each prompt's keys and values once.

    Args:
        prompt_count: The number of prompts. `None` shares nothing, even inside a call that does.
        prompt_indices: Each decoder row's prompt. By default the prompts repeat in order, as for beams.
    """
    if torch.compiler.is_compiling():
        return function()
    previous = getattr(_thread_state, "shared", None)
    _thread_state.shared = None if prompt_count is None else _SharedPrompts(prompt_count, prompt_indices)
    try:
        return function()
    finally:
        _thread_state.shared = previous


class FastT5Attention(ModuleMixin):
    """`T5Attention` under SDPA. It returns the output, the position bias for the next layer, and no weights."""

    use_cpu_kernel = False

    def forward(
        self,
        hidden_states: Tensor,
        mask: Tensor | None = None,
        key_value_states: Tensor | None = None,
        position_bias: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, None]:
        is_sdpa = self.config._attn_implementation == "sdpa" and (mask is None or mask.dtype == torch.bool)
        if is_sdpa and not torch.compiler.is_compiling() and (key_value_states is not None or not self.is_decoder):
            # Neither kind of attention here is causal, so the mask is the same for every query.
            key_mask = None if mask is None else mask[:, 0, 0].expand(len(hidden_states), -1)
            use_kernel = self.use_cpu_kernel and supports_tensor(hidden_states)
            dropout = self.dropout if self.training else 0.0
            options: dict[str, Any] = {"use_kernel": use_kernel, "scale": 1.0, "dropout": dropout}
            shared = getattr(_thread_state, "shared", None)
            if key_value_states is not None:
                if shared is not None and (use_kernel or len(hidden_states) > shared.prompt_count):
                    attended = self._attend_prompts(shared, hidden_states, key_value_states, key_mask, options)
                    return self.o(attended), None, None
            elif use_kernel and (position_bias is not None or self.has_relative_attention_bias):
                bias = self._compute_position_bias(hidden_states.shape[1]) if position_bias is None else position_bias
                query, key, value = (self._split_heads(layer(hidden_states)) for layer in (self.q, self.k, self.v))
                return self.o(compute_attention(query, key, value, key_mask, bias=bias[0], **options)), bias, None
        return super().forward(hidden_states, mask, key_value_states, position_bias, *args, **kwargs)

    def _attend_prompts(
        self, shared: _SharedPrompts, states: Tensor, encoded: Tensor, key_mask: Tensor | None, options: dict[str, Any]
    ) -> Tensor:
        """Concatenate the queries of a prompt's answers into one row. Cross-attention treats queries independently."""
        first_rows, slots, column_count = shared.arrange_rows(states)
        if self not in shared.projected:
            encoded = encoded[first_rows]
            shared.projected[self] = [self._split_heads(layer(encoded)).contiguous() for layer in (self.k, self.v)]
        (key, value), query = shared.projected[self], self.q(states)
        table = query.new_zeros(len(first_rows) * column_count, *query.shape[1:]).index_copy_(0, slots, query)
        query = self._split_heads(table.view(len(first_rows), -1, table.shape[-1]))
        attended = compute_attention(query, key, value, None if key_mask is None else key_mask[first_rows], **options)
        return attended.reshape(table.shape)[slots]

    def _split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (-1, self.key_value_proj_dim)).transpose(1, 2)

    def _compute_position_bias(self, token_count: int) -> Tensor:
        """The bias depends on the distance alone, so its first column and first row determine it."""
        column, row = self.compute_bias(token_count, 1)[..., 1:, 0], self.compute_bias(1, token_count)[..., 0, :]
        windows = torch.cat([column.flip(-1), row], dim=-1).unfold(-1, token_count, 1)
        return torch.stack(windows.unbind(-2)[::-1], dim=-2)
