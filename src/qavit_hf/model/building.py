"""Making a question-aware model from pretrained parts."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoImageProcessor, AutoTokenizer

from qavit_hf.checkpoints import pretrained
from qavit_hf.checkpoints.loading import wrap_host
from qavit_hf.checkpoints.options import HUB_OPTIONS
from qavit_hf.hardware import default_dtype
from qavit_hf.hosts import get_host
from qavit_hf.hosts.vit_t5 import ViTT5Processor
from qavit_hf.model.configuration import QAViTConfig
from qavit_hf.model.host_reuse import check_host_untrained, copy_if_retrofitted, mark_host
from qavit_hf.model.modeling import QAViTForConditionalGeneration
from qavit_hf.processing.processor import QAViTProcessor
from qavit_hf.processing.settings import SETTINGS, with_tiling
from qavit_hf.processing.tokenization import TextEncoder

# Tile an image only as far as it has pixels for. docs/measurements.md has the measurements behind this.
DEFAULT_TILING = {"max_tiles": 5, "upscale": False}

_CONFIG_OPTIONS = ("train_tower", "question_strength", "embedding_update_rank", "embedding_update_alpha")
_OPTIONS = {*_CONFIG_OPTIONS, *SETTINGS, *pretrained.LOADING_OPTIONS, *HUB_OPTIONS}


def retrofit(
    host: Any,
    processor: Any = None,
    *,
    fusion: str = "residual",
    fusion_layers: str | Sequence[int] = "late",
    question_encoder: Any = None,
    fixed_prompt: str | None = None,
    seed: int = 0,
    **options: Any,
) -> tuple[QAViTForConditionalGeneration, QAViTProcessor]:
    """Make a pretrained vision-language model question-aware.

    Args:
        host: A Hub id or folder, or a loaded model, which is wrapped without a copy and has its weights frozen.
        processor: The stock processor of a loaded model.
        fusion: `"residual"` starts as exactly the host; `"paper"` is the paper's; `"none"` is the blind baseline.
        fusion_layers: `"late"` (the top half), `"early"`, `"sparse"`, `"all"`, or layer indices.
        question_encoder: `"encoder"` or `"embeddings"` of the language model, or the Hub id or folder of a separate
            text model. By default it is the embeddings, but for `paper` fusion the encoder, where there is one.
        fixed_prompt: Text that the tower gets in place of every question: the paper's control.
        seed: Fixes the new weights' initial values.
        options: `train_tower` and `QAViTConfig`'s other settings; `cues`, `max_tiles`, `prompt` and the processor's
            others; `dtype`, `device_map`, `attn_implementation`, `quantization_config`, `revision` and other loading
            options. The default precision is bfloat16 where the hardware runs it natively, else float32.
    """
    check_options(options, _OPTIONS)
    sources = {}
    if isinstance(host, str | os.PathLike):
        source = sources["host"] = pretrained.resolve_source(host, options)
        config = pretrained.read_source_config(source, options)
        host_spec = get_host(_get_host_type(config))
        QAViTConfig(config, fusion=fusion, fusion_layers=fusion_layers)  # refuses bad settings before the download
        processor = processor or host_spec.load_processor(
            source["name"], **pretrained.get_source_options(source, options)
        )
        host = pretrained.load_host(source, _add_default_dtype(options))
    else:
        host_spec = get_host(_get_host_type(host.config))
        if not isinstance(host, host_spec.get_model_class()):
            raise ValueError(f"Expected a {host_spec.get_model_class().__name__}, not a {type(host).__name__}.")
        if processor is None:
            raise ValueError("A loaded model needs its processor: `retrofit(model, processor)`.")
        if given := [name for name in pretrained.LOADING_OPTIONS if options.get(name) is not None]:
            raise ValueError(f"`{given[0]}` applies when a model is loaded, and this one is loaded already.")
    if host_spec.tiled and "max_tiles" not in options:
        options = DEFAULT_TILING | ({} if processor.image_processor.do_image_splitting else {"max_tiles": 1}) | options
    settings = {"fusion": fusion, "fusion_layers": fusion_layers}
    with seeded(seed):
        return _build_model_and_processor(
            host, processor, sources, question_encoder, fixed_prompt, settings, with_tiling(options)
        )


def assemble(
    vision: Any,
    language: Any,
    *,
    image_processor: Any = None,
    tokenizer: Any = None,
    feature_layer: int | None = None,
    keep_class_token: bool = True,
    fusion: str = "residual",
    fusion_layers: str | Sequence[int] = "late",
    question_encoder: Any = None,
    fixed_prompt: str | None = None,
    seed: int = 0,
    **options: Any,
) -> tuple[QAViTForConditionalGeneration, QAViTProcessor]:
    """Build the paper's ViT+T5. Its projector is new, so it must be trained before it can answer.

    Args:
        vision: A CLIP, SigLIP, ViT or DINOv2 model: a Hub id or folder, or a loaded tower with `image_processor`.
        language: A T5: a Hub id or folder, or a loaded model with `tokenizer`.
        feature_layer: The tower layer whose raw output is read; by default the stock tower's output.
        keep_class_token: Whether the language model sees the tower's class token.

    The other arguments are those of `retrofit`.
    """
    check_options(options, _OPTIONS)
    parts = {"vision": vision, "language": language}
    sources = {
        role: pretrained.resolve_source(part, options)
        for role, part in parts.items()
        if isinstance(part, str | os.PathLike)
    }

    def preprocessor(given: Any, loader: Any, role: str, argument: str) -> Any:
        if given is None and role not in sources:
            raise ValueError(f"A loaded {role} model needs `{argument}`.")
        if given is not None:
            return given
        return loader.from_pretrained(sources[role]["name"], **pretrained.get_source_options(sources[role], options))

    processor = ViTT5Processor(
        preprocessor(image_processor, AutoImageProcessor, "vision", "image_processor"),
        preprocessor(tokenizer, AutoTokenizer, "language", "tokenizer"),
    )
    loading = _add_default_dtype(
        options if "vision" in sources else options | {"dtype": options.get("dtype") or vision.dtype}
    )
    features = {"feature_layer": feature_layer, "keep_class_token": keep_class_token}
    settings = {"fusion": fusion, "fusion_layers": fusion_layers}
    with seeded(seed):
        host = pretrained.load_vit_t5(
            sources.get("vision", vision), sources.get("language", language), loading, **features
        )
        named = sources if len(sources) == len(parts) else {}
        return _build_model_and_processor(host, processor, named, question_encoder, fixed_prompt, settings, options)


def _build_model_and_processor(
    host: Any,
    host_processor: Any,
    sources: dict[str, Any],
    question_encoder: Any,
    fixed_prompt: str | None,
    settings: dict[str, Any],
    options: dict[str, Any],
) -> tuple[QAViTForConditionalGeneration, QAViTProcessor]:
    check_host_untrained(host, settings["fusion"])
    host = copy_if_retrofitted(host, options.get("train_tower", False))
    settings |= {name: options[name] for name in _CONFIG_OPTIONS if name in options} | {"matches_base": bool(sources)}
    limits = {}
    question_model = tokenizer = None
    if question_encoder in (None, "encoder", "embeddings"):
        settings["question_encoder"] = question_encoder
    else:
        source = pretrained.resolve_source(question_encoder, options | {"revision": None, "subfolder": None})
        sources = sources | {"question_encoder": source}
        question_model = pretrained.load_text_encoder(source, options, host)
        tokenizer = AutoTokenizer.from_pretrained(source["name"], **pretrained.get_source_options(source, options))
        settings["question_encoder_config"] = question_model.config
        # RoBERTa's positions start at 2, and two more hold the start and end tokens.
        limits["max_question_tokens"] = min(256, getattr(question_model.config, "max_position_embeddings", 260) - 4)

    host_spec = get_host(host.config.model_type)
    host_spec.prepare(host)
    generator = host_spec.get_generator(host)
    own_head = generator.get_output_embeddings().weight is not generator.get_input_embeddings().weight
    separate_head = own_head and hasattr(host.config.text_config, "scale_decoder_outputs")
    config = QAViTConfig(host.config, base_models=sources, separate_head=separate_head, **settings)
    processor = QAViTProcessor(
        host_processor,
        host.config.model_type,
        config.is_encoder_decoder,
        _resolve_stop_token(generator.generation_config, host_processor.tokenizer),
        tokenizer,
        getattr(host.config.text_config, "max_position_embeddings", None),
        **limits | {name: options[name] for name in SETTINGS if name in options},
    )
    if fixed_prompt is not None:
        text = TextEncoder(tokenizer or processor.tokenizer)
        config.fixed_prompt_ids = text.encode(text.protect(processor.check_question(fixed_prompt)), framed=True)
    model = wrap_host(QAViTForConditionalGeneration, config, host, question_model)
    model.processor = processor
    projectors = [module for module in model.trained_modules() if module is not model.fusion]
    mark_host(host, [*projectors, *([model.get_tower()] if config.train_tower else [])])
    return model, processor


def _resolve_stop_token(generation: Any, tokenizer: Any) -> int:
    """The token that ends a training answer. Generation must stop at it."""
    if generation.eos_token_id is None:
        generation.eos_token_id = tokenizer.eos_token_id
    stops = [generation.eos_token_id] if isinstance(generation.eos_token_id, int) else generation.eos_token_id
    # InstructBLIP-Vicuna's config gives the id of `<s>`, which its language model never generates. Its tokenizer's
    # `bos_token` can be `</s>`, so both spellings are checked. Other stop tokens, such as BLIP-2 OPT's newline, stay.
    has_only_start_tokens = set(tokenizer.convert_ids_to_tokens(list(stops))) <= {"<s>", tokenizer.bos_token}
    if has_only_start_tokens and tokenizer.eos_token_id not in (None, *stops):
        generation.eos_token_id = tokenizer.eos_token_id
        stops = [tokenizer.eos_token_id]
    # InstructBLIP's configs pad with an id that is not its tokenizer's, or not a token at all.
    if tokenizer.pad_token_id is not None:
        generation.pad_token_id = tokenizer.pad_token_id
    return tokenizer.eos_token_id if tokenizer.eos_token_id in stops else stops[0]


def _get_host_type(config: Any) -> str:
    if isinstance(config, QAViTConfig):
        raise ValueError("This model is question-aware already. Load it with `AutoModel.from_pretrained`.")
    return config.model_type


def check_options(options: dict[str, Any], known: set[str]) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"Unknown option {min(unknown)!r}. The options are {', '.join(sorted(known))}.")


def _add_default_dtype(options: dict[str, Any]) -> dict[str, Any]:
    device = "cpu" if options.get("device_map") == "cpu" else None
    return options | {"dtype": options.get("dtype") or default_dtype(device)}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
