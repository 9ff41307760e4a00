"""One answer's pass through the model, keeping the tower's states and their gradients. No weight gets a gradient."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qavit_hf.fusion.hooks import Recording


@dataclass(frozen=True)
class Trace:
    """By layer index, a tensor for each tile, in float32 on the CPU.

    Attributes:
        states: `(tokens, width)`, as they enter the layer.
        gradients: Those of the answer's log probability, with respect to `states`.
        attention: `(tokens, question tokens)`, the mean over heads. Empty where the question does not reach the tower.
    """

    log_probability: float
    states: dict[int, list[Tensor]]
    gradients: dict[int, list[Tensor]]
    attention: dict[int, list[Tensor]]


def trace(
    model: Any,
    inputs: Mapping[str, Tensor],
    answer_ids: Sequence[int],
    strength: float | None,
    state_layers: Collection[int],
    attention_layers: Collection[int],
) -> Trace:
    """Score `answer_ids` after the processor's `inputs` for one question about one image. Needs gradients enabled."""
    with torch.no_grad():
        question = model.encode_question(inputs["question_input_ids"], inputs["question_attention_mask"], strength)
    recording, image_inputs = Recording(state_layers, attention_layers), model.select_image_inputs(inputs)
    # A question-blind model's trunk includes the layers that are recorded.
    skips_trunk = model.get_tower_depths()[0] <= min(state_layers)
    trunk_hidden_states = inputs.get("trunk_hidden_states") if skips_trunk else None
    image_outputs = model.encode_images(image_inputs, question, trunk_hidden_states, recording)
    del image_inputs["pixel_values"]
    prompt = {"input_ids": inputs["input_ids"], "mm_encoder_outputs": {"image": image_outputs}, **image_inputs}
    log_probability = _compute_log_probability(model, prompt, answer_ids)

    states = recording.hidden_states
    gradients = dict(zip(states, torch.autograd.grad(log_probability, list(states.values())), strict=True))
    if not all(gradient.isfinite().all() for gradient in gradients.values()):
        raise FloatingPointError("The answer's gradient overflowed. Load the model in bfloat16 or float32.")
    attentions = {index: torch.cat(chunks) for index, chunks in recording.attentions.items()}
    return Trace(log_probability.item(), *map(_split_tiles, (states, gradients, attentions)))


def _split_tiles(tensors: Mapping[int, Tensor]) -> dict[int, list[Tensor]]:
    """A packed tower's hidden states have no batch axis: they are one tile."""
    return {index: list(x.detach().float().cpu().reshape(-1, *x.shape[-2:])) for index, x in tensors.items()}


def _compute_log_probability(model: Any, prompt: Mapping[str, Any], answer_ids: Sequence[int]) -> Tensor:
    answer = torch.tensor([answer_ids])
    if model.config.is_encoder_decoder:
        logits = model(**prompt, labels=answer).logits
    else:
        # In a second call, as in `generate`, an image token in the answer is not taken for a placeholder.
        outputs = model(**prompt, use_cache=True, logits_to_keep=1)
        logits = outputs.logits
        if len(answer_ids) > 1:
            logits = torch.cat([logits, model(answer[:, :-1], cache=outputs.cache).logits], dim=1)
    return logits[0].float().log_softmax(-1).gather(1, answer.T.to(logits.device)).sum()
