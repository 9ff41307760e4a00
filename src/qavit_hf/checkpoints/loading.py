"""Building a model around pretrained components, and loading a trained-only checkpoint onto them."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import cached_file

from qavit_hf.checkpoints.options import hub_options, resolve_loading_dtype
from qavit_hf.checkpoints.pretrained import check_unchanged, get_host_dtype, load_host, load_text_encoder, load_vit_t5
from qavit_hf.checkpoints.weights import checksum_frozen_weights, load_trained_weights
from qavit_hf.fusion.towers import find_module
from qavit_hf.hosts import get_host
from qavit_hf.hub.files import TRAINED_WEIGHTS_NAME
from qavit_hf.integrations.accelerate import get_execution_device
from qavit_hf.integrations.bitsandbytes import dequantize, keep_differentiable

if TYPE_CHECKING:
    from qavit_hf.model.checkpoints import CheckpointModel
    from qavit_hf.model.configuration import QAViTConfig


def load_trained_only[Model: "CheckpointModel"](
    model_class: type[Model], name: str | Path, config: "QAViTConfig", options: dict[str, Any]
) -> Model:
    """Load the components in `config.base_models`, and then the trained weights of the checkpoint `name`."""
    weights_file = cached_file(name, TRAINED_WEIGHTS_NAME, **hub_options(options))
    generation_config = GenerationConfig.from_pretrained(name, **hub_options(options))
    config = copy.deepcopy(config)
    config.update({key: options[key] for key in ("question_strength",) if key in options})
    loading = {"attn_implementation": config.host_config._attn_implementation} | options
    if loading.get("dtype") in (None, "auto"):
        loading["dtype"] = options.get("torch_dtype") or resolve_loading_dtype(config.dtype, options)
    sources = config.base_models
    for source in sources.values():
        check_unchanged(source)
    if "host" in sources:
        host = load_host(sources["host"], loading)
    else:
        settings = {key: getattr(config.host_config, key) for key in ("feature_layer", "keep_class_token")}
        host = load_vit_t5(sources["vision"], sources["language"], loading, **settings)
    encoder_source = sources.get("question_encoder")
    question_model = load_text_encoder(encoder_source, loading, host) if encoder_source else None
    if question_model is not None:
        config.question_encoder_config = question_model.config
    config.update({"host_config": host.config, "trained_only": False, "name_or_path": str(name)})
    model = wrap_host(model_class, config, host, question_model)
    if config.lora:
        model.add_lora(**config.lora)
    load_trained_weights(model, weights_file)
    model.generation_config = generation_config
    model.prepare_for_inference()
    return model


def wrap_host[Model: "CheckpointModel"](
    model_class: type[Model], config: "QAViTConfig", host: PreTrainedModel, question_model: PreTrainedModel | None
) -> Model:
    """Build the model around loaded components, which stay on their devices."""
    keep_differentiable(host)
    if (path := get_host(host.config.model_type).projector) and getattr(host, "is_quantized", False):
        host.set_submodule(path, dequantize(find_module(host, path), get_host_dtype(host)))
    model = model_class(config, host, question_model)
    model.fusion.to(get_execution_device(model.get_tower()))
    model.keep_in_memory()
    model.freeze()
    model.set_speedups()
    model.loaded_checksum = checksum_frozen_weights(model) if config.matches_base else None
    # The Trainer and the pipeline read these to know that they may not move or cast the model.
    for component in (host, model.host_spec.get_generator(host)):
        for attribute in ("hf_device_map", "hf_quantizer", "is_quantized", "quantization_method"):
            if hasattr(component, attribute):
                setattr(model, attribute, getattr(component, attribute))
    return model.eval()
