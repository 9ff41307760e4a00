"""The options and classes with which pretrained weights are loaded, and the check of what was loaded."""

from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

from qavit_hf.hardware import default_dtype

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

# Text encoders for which `AutoModel` would build more than the encoder, or nothing.
_ENCODER_CLASSES = {
    "blip_text_model": ("BlipTextModel", {"add_pooling_layer": False}),
    "bert": ("BertModel", {"add_pooling_layer": False}),
    "clip_text_model": ("CLIPTextModel", {}),
    "mt5": ("MT5EncoderModel", {}),
    "roberta": ("RobertaModel", {"add_pooling_layer": False}),
    "siglip_text_model": ("SiglipTextModel", {}),
    "t5": ("T5EncoderModel", {}),
}


def get_text_encoder_class(config: Any) -> tuple[Any, dict[str, Any]]:
    """The class that encodes text for this config, and its constructor's arguments."""
    if config.model_type not in _ENCODER_CLASSES:
        return transformers.MODEL_MAPPING[type(config)], {}
    name, kwargs = _ENCODER_CLASSES[config.model_type]
    return getattr(transformers, name), kwargs


def build_text_encoder(config: Any) -> Any:
    model_class, kwargs = get_text_encoder_class(config)
    return model_class._from_config(config, **kwargs)


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in HUB_OPTIONS if options.get(name) is not None}


def resolve_loading_dtype(saved: Any, options: dict[str, Any]) -> Any:
    """The precision for weights saved in `saved`: bfloat16 widens, at no loss, where it would be emulated."""
    if saved not in (torch.bfloat16, "bfloat16"):
        return saved
    return default_dtype("cpu" if options.get("device_map") == "cpu" else None)


def read_saved_dtype(name: Any, options: dict[str, Any]) -> str | None:
    return PreTrainedConfig.get_config_dict(name, **hub_options(options))[0].get("dtype")


def check_weights(name: Any, missing: Any, unexpected: Any) -> None:
    """Reject a checkpoint that would leave weights at their initial values, or hold some that go unused."""
    for keys, problem in ((missing, "lacks {} weights of the model"), (unexpected, "has {} unexpected weights")):
        if keys:
            raise ValueError(f"The checkpoint {name} {problem.format(len(keys))}: {', '.join(sorted(keys)[:5])}.")
