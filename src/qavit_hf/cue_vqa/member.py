"""An Oscar-style transformer over a question, a cue and an image's regions."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from qavit_hf.cue_vqa.configuration import CueVQAConfig

# Brings a normalised box to about the size at which the projected features start.
_BOX_SCALE = 0.2


class CueVQAMember(nn.Module):
    """The paper's Figure 1: a BERT reads `[CLS] question [SEP] cue [SEP] regions`, and a head scores the answers.

    Oscar reads out `[CLS]`, which its pretraining has taught to sum up the rest. A plain BERT learns much sooner with
    the mean of the question's tokens in its place, so that is what enters the last layer as its one query.
    """

    def __init__(self, config: CueVQAConfig) -> None:
        super().__init__()
        width, epsilon = config.text_config.hidden_size, config.text_config.layer_norm_eps
        self.bert = transformers.BertModel._from_config(config.text_config, add_pooling_layer=False)
        self.bert.set_input_embeddings(None)
        self.region_projection = nn.Sequential(nn.LayerNorm(config.region_width), nn.Linear(config.region_width, width))
        # With a norm of its own, the box is not drowned out by the hundreds of features beside it.
        self.box_projection = nn.Sequential(nn.Linear(6, width), nn.LayerNorm(width, epsilon))
        self.classifier = nn.Sequential(
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.LayerNorm(2 * width, epsilon),
            nn.Linear(2 * width, config.num_labels),
        )

    def forward(self, words: Tensor, mask: Tensor, question_width: int, features: Tensor, boxes: Tensor) -> Tensor:
        """The `(batch, answers)` logits.

        Args:
            words: `(batch, tokens, width)` embeddings: `question_width` of the question, then the cue's.
            mask: `(batch, tokens + regions)`, false for padding and for an absent cue.
        """
        boxes = torch.cat([boxes, boxes[..., 2:] - boxes[..., :2]], dim=-1)
        regions = self.region_projection(features) + self.box_projection(2 * boxes - 1) * _BOX_SCALE
        states = torch.cat([words, regions.to(words)], dim=1)
        place = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
        # Positions skip padding, or an answer would depend on its batch neighbours. Regions have no order.
        positions = (mask.cumsum(1) - 1) * (mask & (place < words.shape[1]))
        segments = (place >= question_width).long().clamp(max=self.bert.config.type_vocab_size - 1)
        # Each of the three parts was padded to its longest row. Closing the gaps leaves less to compute.
        order = mask.argsort(dim=1, descending=True, stable=True)[:, : int(mask.sum(1).max())]
        states = self.bert.embeddings(
            inputs_embeds=states.take_along_dim(order[..., None], dim=1),
            position_ids=positions.gather(1, order),
            token_type_ids=segments.gather(1, order),
        )
        hidden = ~mask.gather(1, order)[:, None, None]
        bias = states.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
        *layers, last = self.bert.encoder.layer
        for layer in layers:
            states = layer(states, bias)
        asking = (mask & (place < question_width)).gather(1, order)[..., None]
        summary = (states * asking).sum(1, keepdim=True) / asking.sum(1, keepdim=True)
        return self.classifier(_one_query(last, summary, states, bias))


def _one_query(layer: Any, summary: Tensor, states: Tensor, bias: Tensor) -> Tensor:
    """A BERT layer's `(batch, width)` output for one `(batch, 1, width)` state that attends over `states`."""
    attention = layer.attention.self
    projected = attention.query(summary), attention.key(states), attention.value(states)
    query, key, value = (part.unflatten(-1, (attention.num_attention_heads, -1)).transpose(1, 2) for part in projected)
    dropout = attention.dropout.p if layer.training else 0.0
    attended = functional.scaled_dot_product_attention(query, key, value, bias, dropout)
    return layer.feed_forward_chunk(layer.attention.output(attended.transpose(1, 2).flatten(2), summary))[:, 0]
