"""Which of a model's weights are trained and which are frozen, and whether either set has changed."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from qavit_hf.checkpoints.options import check_weights
from qavit_hf.fingerprint import checksum_weights, hash_settings, hash_tensors
from qavit_hf.hub.files import TRAINED_WEIGHTS_NAME
from qavit_hf.integrations.peft import find_lora_layers
from qavit_hf.kernels.linear import is_dense_float_tensor

if TYPE_CHECKING:
    from qavit_hf.model.checkpoints import CheckpointModel


def get_trained_weights(model: "CheckpointModel", state: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Return the weights that can differ from the pretrained components', with their values in `state` if given."""
    trained_ids = {id(weight) for module in model.trained_modules() for weight in module.parameters()}
    return {
        # Without peft's additions, so that the files do not depend on them.
        name.replace(".base_layer.", ".").replace(".default.", "."): weight if state is None else state[name]
        for name, weight in model.named_parameters()
        if weight.requires_grad or id(weight) in trained_ids or ".lora_" in name
    }


def get_frozen_weights(model: "CheckpointModel") -> dict[str, Tensor]:
    trained_ids = set(map(id, get_trained_weights(model).values()))
    return {name: weight for name, weight in model.named_parameters() if id(weight) not in trained_ids}


def hash_trained_weights(model: "CheckpointModel") -> str:
    """Hash the trained weights in their inference dtypes, so that `prepare_for_inference` changes nothing."""
    weights = (
        (name, weight.detach().to(torch.float32 if name.startswith("fusion.") or ".lora_" in name else model.dtype))
        for name, weight in get_trained_weights(model).items()
        if not weight.is_meta
    )
    return hash_settings([float(model.config.question_strength), hash_tensors(weights)])


def checksum_frozen_weights(model: "CheckpointModel") -> str | None:
    """Checksum every value of the frozen floating-point weights in memory. Returns `None` under FSDP."""
    weights = get_frozen_weights(model)
    if any(hasattr(weight, "to_local") for weight in weights.values()):
        return None
    return checksum_weights(
        (name.replace(".base_layer.", "."), weight)
        for name, weight in weights.items()
        if weight.is_floating_point() and not weight.is_meta
    )


def checksum_all_weights(model: "CheckpointModel") -> str:
    """Checksum the floating-point weights in memory, in bfloat16, so that a cast or a frozen weight changes nothing."""
    weights = ((name, weight) for name, weight in model.named_parameters() if is_dense_float_tensor(weight))
    return checksum_weights((name, weight.detach().bfloat16()) for name, weight in weights)


def can_save_trained_only(model: "CheckpointModel") -> bool:
    """Return whether the frozen weights are still those that were loaded from `config.base_models`."""
    if not model.config.matches_base or _has_unfrozen_weights(model):
        return False
    return checksum_frozen_weights(model) in (None, model.loaded_checksum or "")


def _has_unfrozen_weights(model: "CheckpointModel") -> bool:
    """Return whether weights train that the config would freeze, as after `model.requires_grad_(True)`."""
    flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    model.freeze()
    is_unfrozen = any(requires_grad and not weight.requires_grad for weight, requires_grad in flags)
    for weight, requires_grad in flags:
        weight.requires_grad_(requires_grad)
    return is_unfrozen


def write_trained_weights(weights: Mapping[str, Tensor], directory: Path) -> None:
    tensors = {name: weight.detach().contiguous() for name, weight in weights.items()}
    save_file(tensors, directory / TRAINED_WEIGHTS_NAME, metadata={"format": "pt"})


@torch.no_grad()
def load_trained_weights(model: "CheckpointModel", file: str | Path) -> None:
    """Load a file from `write_trained_weights`, which must hold exactly the weights of `get_trained_weights`."""
    saved, weights = load_file(file), get_trained_weights(model)
    unexpected = [name for name, tensor in saved.items() if name not in weights or weights[name].shape != tensor.shape]
    check_weights(file, weights.keys() - saved.keys(), unexpected)
    for layer in find_lora_layers(model).values():
        layer.merged_weight = None
    for name, tensor in saved.items():
        weights[name].copy_(tensor)
