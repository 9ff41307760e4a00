"""Loading the pretrained parts of a model, and remembering where they came from."""

import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM
from transformers.utils import CONFIG_NAME, cached_file, logging

from qavit_hf.checkpoints.options import check_weights, get_text_encoder_class, hub_options
from qavit_hf.fingerprint import hash_weight_file_samples
from qavit_hf.fusion.towers import get_tower_spec
from qavit_hf.hosts import get_host
from qavit_hf.hosts.vit_t5 import ViTT5, ViTT5Config
from qavit_hf.hub.files import holds_model
from qavit_hf.integrations.accelerate import get_execution_device
from qavit_hf.integrations.bitsandbytes import add_skip_modules

LOADING_OPTIONS = ("attn_implementation", "device_map", "dtype", "max_memory", "offload_folder", "quantization_config")

Source = dict[str, Any]


def check_model_name(name: Any) -> None:
    """Refuse a path with no model, which transformers would report as a malformed Hub id or config."""
    path = Path(name)
    if path.is_dir():
        if not any(path.glob(f"**/{CONFIG_NAME}")) and not holds_model(path):
            raise FileNotFoundError(f"The directory {name} holds no model: it has no {CONFIG_NAME}.")
    elif path.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name)):
        raise FileNotFoundError(f"{name} is neither a model's directory nor a Hub id.")


def resolve_source(name: Any, options: dict[str, Any]) -> Source:
    """Return a pretrained model's `name`, with its current commit on the Hub or its directory's `fingerprint`."""
    check_model_name(name)
    if Path(name).is_dir():
        directory = Path(name, options.get("subfolder") or "").resolve()
        return {"name": str(directory), "revision": None, "fingerprint": hash_weight_file_samples(directory)}
    source = {"name": str(name), "revision": _read_commit_hash(name, options)}
    return source | ({"subfolder": options["subfolder"]} if options.get("subfolder") else {})


def remember_checkpoint(loaded: Any, name: Any, options: dict[str, Any]) -> Any:
    """Tell the model in `loaded`, a result of `from_pretrained`, where to find its processor when it is saved."""
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if name is None:
        return loaded
    if Path(name).is_dir():
        model._checkpoint = {"pretrained_model_name_or_path": str(Path(name, options.get("subfolder") or "").resolve())}
    else:
        # The branch may have moved on by then.
        origin = {"pretrained_model_name_or_path": str(name), "revision": _read_commit_hash(name, options)}
        model._checkpoint = origin | {key: options[key] for key in ("cache_dir", "subfolder") if options.get(key)}
    return loaded


def _read_commit_hash(name: Any, options: dict[str, Any]) -> str:
    parts = Path(cached_file(str(name), CONFIG_NAME, **hub_options(options))).parts
    return parts[parts.index("snapshots") + 1]


def is_unchanged(source: Source) -> bool:
    """Return whether `source` still holds the weights that `resolve_source` saw. A Hub commit always does."""
    # Fingerprints that earlier versions stored also cover any adapter in the directory.
    fingerprints = (hash_weight_file_samples(Path(source["name"]), adapters) for adapters in (False, True))
    return "fingerprint" not in source or source["fingerprint"] in fingerprints


def check_unchanged(source: Source) -> None:
    """Raise unless `is_unchanged(source)`."""
    if "fingerprint" in source and not Path(source["name"]).is_dir():
        raise FileNotFoundError(f"This checkpoint takes its frozen weights from {source['name']}, which is gone.")
    if not is_unchanged(source):
        raise ValueError(f"The weights in {source['name']} are not those that this small checkpoint was trained on.")


def get_source_options(source: Source, options: dict[str, Any]) -> dict[str, Any]:
    """The Hub options that reach `source`."""
    return hub_options(options | {"revision": source["revision"], "subfolder": source.get("subfolder")})


def read_source_config(source: Source, options: dict[str, Any]) -> Any:
    return AutoConfig.from_pretrained(source["name"], **get_source_options(source, options))


def load_host(source: Source, options: dict[str, Any]) -> Any:
    config = read_source_config(source, options)
    model_class = get_host(config.model_type).get_model_class()
    if options.get("quantization_config") is not None:
        options = options | {"quantization_config": add_skip_modules(options["quantization_config"], config)}
    return _load(model_class, source, options)


def load_vit_t5(vision: Any, language: Any, options: dict[str, Any], **settings: Any) -> ViTT5:
    """Join a tower and a T5, each a source or a loaded model, with a new projector."""
    if isinstance(language, dict):
        if not read_source_config(language, options).is_encoder_decoder:
            raise ValueError(f"{language['name']} is not an encoder-decoder language model such as Flan-T5.")
        language = _load(AutoModelForSeq2SeqLM, language, options)
    if isinstance(vision, dict):
        config = read_source_config(vision, options)
        config = getattr(config, "vision_config", config)
        spec = get_tower_spec(config)
        vision = load_submodel(
            spec.get_model_class(), vision, options, language.dtype, config=config, **spec.model_kwargs
        )
        vision.to(get_execution_device(language))
    get_tower_spec(vision.config)
    host = ViTT5(ViTT5Config(vision.config, language.config, **settings), vision, language)
    host.projector.to(get_execution_device(language), language.dtype)
    return host.eval()


def get_host_dtype(host: Any) -> torch.dtype:
    """The language model's precision. BLIP-2's own `dtype` is that of its queries, which may be wider."""
    return get_host(host.config.model_type).get_embeddings(host).weight.dtype


def load_text_encoder(source: Source, options: dict[str, Any], host: Any) -> Any:
    """A separate question encoder, in the precision and on the device of `host`."""
    config = read_source_config(source, options)
    config = getattr(config, "text_config", config)
    model_class, kwargs = get_text_encoder_class(config)
    return load_submodel(model_class, source, options, get_host_dtype(host), config=config, **kwargs).to(
        get_execution_device(host)
    )


def load_submodel(model_class: Any, source: Source, options: dict[str, Any], dtype: torch.dtype, **kwargs: Any) -> Any:
    """Load the vision or text model of a checkpoint such as CLIP's, without a report on the other's weights."""
    options = hub_options(options) | {"dtype": dtype, "attn_implementation": options.get("attn_implementation")}
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        return _load(model_class, source, options, **kwargs)
    finally:
        logging.set_verbosity(verbosity)


def _load(model_class: Any, source: Source, options: dict[str, Any], **kwargs: Any) -> Any:
    kwargs |= {name: options[name] for name in LOADING_OPTIONS if options.get(name) is not None}
    model, report = model_class.from_pretrained(
        source["name"], output_loading_info=True, **get_source_options(source, options), **kwargs
    )
    check_weights(source["name"], report["missing_keys"], ())
    return model
