"""Importing the ViT+T5 checkpoints of the QA-ViT authors' code, github.com/amazon-science/QA-ViT."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig

from qavit_hf.checkpoints.options import check_weights
from qavit_hf.checkpoints.pretrained import check_model_name
from qavit_hf.hub.files import is_empty_directory
from qavit_hf.model.building import assemble
from qavit_hf.model.conversion_archive import Archive, StoredTensor
from qavit_hf.model.modeling import QAViTForConditionalGeneration
from qavit_hf.processing.processor import QAViTProcessor

# What distributed training, torch.compile and peft add to a name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+|base_layer\.|\.default(?=\.|$)")
_TOWER = r"vision\.vision_tower\.vision_model\."
_LAYER = _TOWER + r"encoder\.layers\.(\d+)\."
# Their name to ours, by the first pattern that matches. `None` is for a tensor that their model never reads.
_NAMES = {
    _LAYER + r"self_attn\.instruction_gate$": None,
    _TOWER + r"embeddings\.position_ids$": None,
    r"translation_mlp\.dummy$": None,
    _LAYER + r"self_attn\.instruction_proj_gate$": r"fusion.layers.\1.gate",
    _LAYER + r"self_attn\.instruction_out_proj\.": r"fusion.layers.\1.projection.",
    _LAYER + r"instruct_dim_reduce\.": r"fusion.layers.\1.question_mlp.",
    _TOWER: "host.tower.",
    r"translation_mlp\.layers\.0\.": "host.projector.0.",
    r"translation_mlp\.layers\.1\.": "host.projector.2.",
    # Their LoRA on the embeddings reaches only the tower's copy of the question, so it must not be merged.
    r"(shared|instruction_embedder)\.lora_embedding_A$": "fusion.embedding_update.down",
    r"(shared|instruction_embedder)\.lora_embedding_B$": "fusion.embedding_update.up",
    r"(shared|instruction_embedder|(en|de)coder\.embed_tokens)\.weight$": "host.language_model.shared.weight",
    r"(?=(encoder|decoder|lm_head)\.)": "host.language_model.",
}
_AUTHORS_ALPHA = 32


def convert_checkpoint(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    vision: str | os.PathLike[str] | None = None,
    language: str | os.PathLike[str] | None = None,
) -> tuple[QAViTForConditionalGeneration, QAViTProcessor]:
    """Turn a `.pth` file of the authors' code into a float32 model, with LoRA merged, and its processor.

    Nothing in the file is executed. A tensor with no place in the model is an error, and so is a missing one.

    Args:
        out: A new or empty folder to save both in.
        vision: The Hub id or folder of the CLIP model; by default the one that the checkpoint's config names.
        language: Likewise, the T5.
    """
    if out is not None and not is_empty_directory(Path(out)):
        raise FileExistsError(f"{out} exists and is not an empty folder. Choose another.")
    with open(checkpoint, "rb") as file:
        archive = Archive(file, os.fspath(checkpoint))
        config, state = _unpack(archive, checkpoint)
        weights = _rename(archive, state, checkpoint)
        vision = _backbone(vision, config.get("vit_model"), Path(checkpoint), "vision")
        language = _backbone(language, config.get("llm"), Path(checkpoint), "language")
        lora = _lora_settings(config, weights)
        settings = _model_settings(config, weights, vision)
        if settings["fusion"] != "none" and "shared" in lora["targets"]:
            settings |= {"embedding_update_rank": lora["rank"], "embedding_update_alpha": lora["alpha"]}
        model, processor = assemble(vision, language, question_cleanup="authors", dtype=torch.float32, **settings)
        _load(model, archive, _without_unread(weights, settings), lora, checkpoint)
    # With LoRA merged, the frozen weights are no longer the pretrained ones.
    model.config.matches_base = False
    model.config.converted = True  # for the card
    if out is not None:
        model.save_pretrained(out, processor=processor)
    return model, processor


def _unpack(archive: Archive, name: Any) -> tuple[Mapping[str, Any], Mapping[str, StoredTensor]]:
    """The config and the weights, of a whole checkpoint or of a bare state dict."""
    if archive.foreign:
        warnings.warn(f"{name} refers to code, which was not run: {', '.join(sorted(archive.foreign))}.", stacklevel=3)
    content = archive.content if isinstance(archive.content, dict) else {}
    state, config = content.get("model", content), content.get("config")
    tensors = isinstance(state, dict) and all(isinstance(value, StoredTensor) for value in state.values())
    if not tensors or not any("translation_mlp." in str(key) for key in state):
        raise ValueError(f"{name} is not a ViT+T5 checkpoint of the QA-ViT authors' code.")
    return config if isinstance(config, dict) else {}, state


def _rename(archive: Archive, state: Mapping[str, StoredTensor], name: Any) -> dict[str, StoredTensor]:
    """The weights under our names. Their model holds some under several, which must agree."""
    weights: dict[str, StoredTensor] = {}
    for key, stored in state.items():
        bare = _WRAPPERS.sub("", key)
        pattern = next((pattern for pattern in _NAMES if re.match(pattern, bare)), None)
        if pattern is None:
            weights[key] = stored
        elif (replacement := _NAMES[pattern]) is not None:
            first = weights.setdefault(re.sub(pattern, replacement, bare, count=1), stored)
            if not archive.same(first, stored):
                raise ValueError(f"In {name}, {key} differs from the weight that it is tied to.")
    return weights


def _backbone(given: Any, named: Any, checkpoint: Path, role: str) -> str:
    if given is not None:
        return os.fspath(given)
    if not isinstance(named, str):
        raise ValueError(f"{checkpoint} has no config that names its {role} model. Name it with `--{role}`.")
    if (checkpoint.parent / named).is_dir():
        return str(checkpoint.parent / named)
    try:
        check_model_name(named)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error} {checkpoint} names it as its {role} model; use `--{role}`.") from None
    return named


def _lora_settings(config: Mapping[str, Any], weights: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """LoRA's `rank`, `alpha` and `targets`. The config is asked first, so that a missing weight is noticed."""
    downs = {name.split(".")[-3]: stored for name, stored in weights.items() if name.endswith(".lora_A.weight")}
    if "fusion.embedding_update.down" in weights:
        downs["shared"] = weights["fusion.embedding_update.down"]
    if not config.get("use_lora", bool(downs)):
        return {"targets": ()}
    if "lora_alpha" not in config:
        warnings.warn(f"The checkpoint does not give LoRA's alpha; taking the authors' {_AUTHORS_ALPHA}.", stacklevel=3)
    return {
        "rank": int(config.get("lora_r") or next((stored.shape[0] for stored in downs.values()), 1)),
        "alpha": float(config.get("lora_alpha", _AUTHORS_ALPHA)),
        "targets": tuple(config.get("lora_target_modules", downs)),
    }


def _model_settings(config: Mapping[str, Any], weights: Mapping[str, StoredTensor], vision: str) -> dict[str, Any]:
    """The arguments of `assemble` that say which tower layers are fused and read."""
    if config.get("hidden_translation_layers", 2) != 2:
        raise ValueError(f"The checkpoint's projector has {config['hidden_translation_layers']} layers; ours has 2.")
    check_model_name(vision)
    tower = AutoConfig.from_pretrained(vision)
    tower = getattr(tower, "vision_config", tower)
    if tower.model_type != "clip_vision_model":
        raise ValueError(f"The authors' code uses a CLIP tower, and {vision} is a {tower.model_type!r} model.")
    depth, state = tower.num_hidden_layers, int(config.get("vit_layer", -1))
    if not 0 < abs(state) <= depth:
        raise ValueError(f"The checkpoint reads hidden state {state}, which no layer of {vision} gives.")
    # Hidden state 0 is the embedding, so state `i` leaves layer `i - 1`.
    read = state % (depth + 1) - 1
    points = {
        "all": range(depth),
        "early": range(depth // 2),
        "late": range(depth // 2, depth),
        "late2": range(3 * depth // 4, depth),
        "late3": range(depth // 4, depth),
        "sparse": range(0, depth, 2),
    }
    point = config.get("integration_point")
    if config.get("vit_type", "qavit") != "qavit":
        fused = []
    elif point is None:
        fused = sorted({int(name.split(".")[2]) for name in weights if name.startswith("fusion.layers.")})
    elif point in points:
        fused = list(points[point])
    else:
        raise ValueError(f"Unknown integration_point {point!r}. The authors' are {', '.join(points)}.")
    layers = [layer for layer in fused if layer <= read]
    return {"feature_layer": read} | ({"fusion": "paper", "fusion_layers": layers} if layers else {"fusion": "none"})


def _without_unread(weights: dict[str, StoredTensor], settings: Mapping[str, Any]) -> dict[str, StoredTensor]:
    """Leave out what cannot reach the output: fusion above the layer that is read, or a question that none takes."""

    def unread(name: str) -> bool:
        if name.startswith("fusion.layers."):
            return int(name.split(".")[2]) > settings["feature_layer"]
        return name.startswith("fusion.") and settings["fusion"] == "none"

    return {name: stored for name, stored in weights.items() if not unread(name)}


@torch.no_grad()
def _load(model: Any, archive: Archive, weights: dict[str, StoredTensor], lora: Mapping[str, Any], name: Any) -> None:
    targets = dict(model.named_parameters())
    if model.fusion.embedding_update is not None:
        targets |= {key: weight.T for key, weight in targets.items() if key.startswith("fusion.embedding_update.")}
    shapes = {key: tuple(weight.shape) for key, weight in targets.items()}
    language = model.host.language_model
    # peft matches a target against the end of a module's name.
    adapted = {
        key: module
        for key, module in language.named_modules(prefix="host.language_model")
        if isinstance(module, nn.Linear) and key.endswith(lora["targets"])
    }
    for key, module in adapted.items():
        shapes[f"{key}.lora_A.weight"] = (lora["rank"], module.in_features)
        shapes[f"{key}.lora_B.weight"] = (module.out_features, lora["rank"])
    head, table = (weights.get(f"host.language_model.{key}.weight") for key in ("lm_head", "shared"))
    if language.lm_head.weight is language.shared.weight and head and table and archive.same(head, table):
        del weights["host.language_model.lm_head.weight"]

    for key in sorted(weights.keys() & shapes.keys()):
        if weights[key].shape != shapes[key]:
            raise ValueError(
                f"In {name}, {key} has shape {weights[key].shape}, where the model has {shapes[key]}. "
                "Check that the vision and language models are those that it was trained with."
            )
    missing = shapes.keys() - weights.keys()
    backbones = {"host.tower.": "vision", "host.language_model.": "language"}
    for prefix in backbones:
        # A file stripped of a whole frozen part takes it from the pretrained model, as in the authors' code.
        frozen = {key for key in targets if key.startswith(prefix)}
        missing -= frozen if frozen <= missing else set()
    check_weights(name, missing, weights.keys() - shapes.keys())

    changed = set()
    for key in weights.keys() & targets.keys():
        tensor = archive.read(weights[key])
        if not torch.equal(targets[key].to(tensor.dtype), tensor):
            changed |= {role for prefix, role in backbones.items() if key.startswith(prefix)}
        targets[key].copy_(tensor)
    for role in sorted(changed):
        warnings.warn(f"The {role} weights in {name} are not the pretrained model's. Using the file's.", stacklevel=4)
    for key, module in adapted.items():
        down, up = (archive.read(weights[f"{key}.lora_{part}.weight"]).float() for part in "AB")
        module.weight += up @ down * (lora["alpha"] / lora["rank"])
