"""A loaded host trains in place. These functions keep one model's training out of another model of the same host."""

import copy
from collections.abc import Iterable

import torch
from torch import nn
from transformers import PreTrainedModel

from qavit_hf.fingerprint import hash_tensors
from qavit_hf.fusion.towers import find_module
from qavit_hf.hosts import get_host
from qavit_hf.integrations.peft import MergeableLora, find_lora_layers

_DIGEST_ATTRIBUTE, _RETROFITTED_ATTRIBUTE = "_qavit_initial_digest", "_qavit_is_retrofitted"


def mark_host(host: PreTrainedModel, trained_modules: Iterable[nn.Module]) -> None:
    """Record that a model wraps `host`, and the current weights of the modules that it trains."""
    # `assemble` puts the same tower and language model in a new host.
    for module in (host, *host.children()):
        vars(module)[_RETROFITTED_ATTRIBUTE] = True
    for module in trained_modules:
        vars(module)[_DIGEST_ATTRIBUTE] = _hash_module(module)


def check_host_untrained(host: PreTrainedModel, fusion: str) -> None:
    """Raise a `ValueError` for a host that an earlier model trained. Another LoRA is allowed with no fusion."""
    layers = find_lora_layers(host).values()
    marked_modules = (module for module in host.modules() if _DIGEST_ATTRIBUTE in vars(module))
    if any(isinstance(layer, MergeableLora) for layer in layers) or any(
        vars(module)[_DIGEST_ATTRIBUTE] != _hash_module(module) for module in marked_modules
    ):
        raise ValueError("`host` was trained in place by an earlier model. Reload it with `from_pretrained()`.")
    if layers and fusion != "none":
        raise ValueError("`host` has LoRA layers, which could not be saved. Merge them first: `merge_and_unload()`.")


def copy_if_retrofitted(host: PreTrainedModel, train_tower: bool) -> PreTrainedModel:
    """Return `host` or, if another model wraps it, a copy that shares only the weights which neither model trains."""
    if not any(_RETROFITTED_ATTRIBUTE in vars(module) for module in (host, *host.children())):
        return host
    modules = [module for module in host.modules() if _DIGEST_ATTRIBUTE in vars(module)]
    modules += [find_module(host, get_host(host.config.model_type).tower)] if train_tower else []
    trained_ids = {id(weight) for module in modules for weight in module.parameters()}
    # New parameters over the same memory, so that a cast or a move of one model leaves the other as it is.
    copies: dict[int, object] = {
        id(weight): nn.Parameter(weight.data, weight.requires_grad) if type(weight) is nn.Parameter else weight
        for weight in host.parameters()
        if id(weight) not in trained_ids
    }
    # accelerate's store of offloaded weights.
    stores = (getattr(vars(module).get("_hf_hook"), "weights_map", None) for module in host.modules())
    return copy.deepcopy(host, copies | {id(store): store for store in stores})


def _hash_module(module: nn.Module) -> str:
    weights = ((name, weight) for name, weight in module.named_parameters() if not weight.is_meta)
    return hash_tensors(weights, torch.bfloat16)
