"""Saving a checkpoint: full, with LoRA merged, or trained-only, which names its pretrained components."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from torch import Tensor
from transformers import GenerationConfig

from qavit_hf.checkpoints.weights import can_save_trained_only, get_trained_weights, write_trained_weights
from qavit_hf.integrations.bitsandbytes import dequantize_state_dict, hide_quantization_config
from qavit_hf.integrations.peft import merge_lora_state_dict

if TYPE_CHECKING:
    from qavit_hf.model.checkpoints import CheckpointModel
    from qavit_hf.model.configuration import QAViTConfig


@dataclass
class TrainedOnlyCheckpoint:
    """The content of a trained-only checkpoint. `weights` are references to the model's, not copies."""

    config: "QAViTConfig"
    generation_config: GenerationConfig
    weights: dict[str, Tensor]

    @classmethod
    def from_model(cls, model: "CheckpointModel", state: Mapping[str, Tensor] | None = None) -> Self:
        config = copy.deepcopy(model.config)
        config.update({"trained_only": True, "dtype": model.dtype, "architectures": [type(model).__name__]})
        return cls(config, model.generation_config, get_trained_weights(model, state))

    def write(self, directory: Path) -> None:
        write_trained_weights(self.weights, directory)
        self.config.save_pretrained(directory)
        self.generation_config.save_pretrained(directory)


def save_trained_only(model: "CheckpointModel", directory: Path, state: Mapping[str, Tensor] | None) -> None:
    if not can_save_trained_only(model):
        raise ValueError(
            "`trained_only=True` needs frozen weights that equal those of a named host. This model was made from a "
            "loaded host, or its frozen weights have been edited or unfrozen. Save it in full."
        )
    TrainedOnlyCheckpoint.from_model(model, state).write(directory)


def build_full_state_dict(
    model: "CheckpointModel", state: dict[str, Tensor] | None, resumable: bool
) -> dict[str, Tensor] | None:
    """Dequantize `state`, by default the model's, and merge its LoRA. Returns `state` if neither applies."""
    if getattr(model, "is_quantized", False):
        if model.quantization_method != "bitsandbytes":
            raise ValueError("This quantised host cannot be saved in full. Save with `trained_only=True`.")
        state = dequantize_state_dict(model, state or model.state_dict(), model.dtype)
    if model.config.lora:
        state = merge_lora_state_dict(model, state or model.state_dict(), resumable)
    return state


@contextmanager
def use_full_config(model: "CheckpointModel") -> Iterator[None]:
    """Make the config describe the result of `build_full_state_dict` while transformers saves it."""
    config = model.config
    lora, matches_base = config.lora, config.matches_base
    is_altered = lora or config.train_tower or getattr(model, "is_quantized", False)
    config.update({"matches_base": not is_altered and can_save_trained_only(model), "lora": None})
    try:
        with hide_quantization_config(model):
            yield
    finally:
        config.update({"matches_base": matches_base, "lora": lora})
