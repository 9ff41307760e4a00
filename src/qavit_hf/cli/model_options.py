"""The options with which commands name a model and steer its decoding."""

import argparse
import json
import sys
from typing import Any

# Spelt out, since the table in `fusion` would import torch for `--help`.
FUSION_NAMES = ("residual", "paper", "none")
DTYPES = ("bfloat16", "float32", "float16")


def add_model_options(parser: argparse.ArgumentParser, required: bool = True) -> None:
    group = parser.add_argument_group("model")
    default = "" if required else " (default: HuggingFaceTB/SmolVLM-256M-Instruct)"
    group.add_argument(
        "--model",
        required=required,
        help=f"a model or adapter: a directory or Hub id; a stock host is retrofitted{default}",
    )
    group.add_argument("--revision", help="the Hub branch, tag or commit")
    group.add_argument("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    group.add_argument("--dtype", choices=DTYPES, help="default: as saved; for a stock host, what suits the hardware")
    group.add_argument(
        "--member", action="append", metavar="N|CUE", help="of an ensemble, use only this member or this cue's; repeats"
    )
    group.add_argument("--index", metavar="DIR", help="the reference cue's index, in place of the model's own")
    add_processor_options(group)


def add_processor_options(group: Any) -> None:
    group.add_argument("--max-tiles", type=int, metavar="N", help="cut each image into up to N tiles (SmolVLM)")
    group.add_argument("--prompt", help="the text around {question}, in place of the request for a short answer")
    group.add_argument("--max-question-tokens", type=int, metavar="N", help="the limit on a question (default: 256)")
    group.add_argument("--max-answer-tokens", type=int, metavar="N", help="the limit on an answer (default: 256)")
    group.add_argument(
        "--allow-unknown-tokens", action="store_true", default=None, help="accept characters that the tokenizer lacks"
    )
    group.add_argument(
        "--cue",
        action="append",
        dest="cues",
        metavar="NAME",
        help="ocr, objects, reference or none: text about the image to read too; repeats (default: as saved, or none)",
    )
    group.add_argument("--max-cue-tokens", type=int, metavar="N", help="the cues' budget (default: 256; cue model: 64)")
    group.add_argument(
        "--cue-settings", type=json.loads, metavar="JSON", help="""such as '{"objects": {"threshold": 0.5}}'"""
    )


def processor_options(args: argparse.Namespace) -> dict[str, Any]:
    limits = ("max_tiles", "max_question_tokens", "max_answer_tokens", "max_cue_tokens", "max_regions")
    options = given(args, *limits, "prompt", "allow_unknown_tokens", "cues", "cue_settings")
    return options | ({"cues": [name for name in args.cues if name != "none"]} if "cues" in options else {})


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the named options that the user set."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def model_type(args: argparse.Namespace) -> str:
    """The `model_type` of what `--model` names."""
    from transformers import AutoConfig

    import qavit_hf.registration  # noqa: F401
    from qavit_hf.checkpoints.adapters import SavedAdapter
    from qavit_hf.checkpoints.pretrained import check_model_name

    check_model_name(name := _model_name(args))
    hub = given(args, "revision")
    if (adapter := SavedAdapter.find(name, hub)) and not adapter.config:
        name, hub = adapter.get_base_source()["name"], {}
    return AutoConfig.from_pretrained(name, **hub).model_type


def load_model(args: argparse.Namespace, **retrofit_options: Any) -> tuple[Any, Any]:
    """The model that `--model` names, on its device, and its processor."""
    import torch
    from accelerate import PartialState

    from qavit_hf import CueVQAConfig, QAViTConfig, QAViTForConditionalGeneration, QAViTProcessor, retrofit
    from qavit_hf.checkpoints.adapters import SavedAdapter
    from qavit_hf.checkpoints.options import read_saved_dtype, resolve_loading_dtype
    from qavit_hf.hardware import checked_device, default_dtype
    from qavit_hf.model.speedups import use_int8

    name, hub, settings, kind = _model_name(args), given(args, "revision"), processor_options(args), model_type(args)
    device = checked_device(args.device or PartialState(cpu=not torch.accelerator.is_available()).device)
    if kind == CueVQAConfig.model_type:
        model, processor = _load_cue_model(args)
    elif given(args, "member", "max_regions"):
        raise ValueError(f"--member and --max-regions apply to a cue model, and {name} is not one.")
    elif kind == QAViTConfig.model_type:
        adapter = SavedAdapter.find(name, hub)
        # An adapter from release 0.1 has no config, and may have no processor.
        base = (name, hub) if adapter is None or adapter.config else (adapter.get_base_source()["name"], {})
        processor_name, processor_hub = (name, hub) if adapter and adapter.has_processor else base
        processor = QAViTProcessor.from_pretrained(processor_name, **processor_hub, **settings)
        dtype = args.dtype or resolve_loading_dtype(read_saved_dtype(*base), {"device_map": device.type})
        model = QAViTForConditionalGeneration.from_pretrained(name, dtype=dtype, merge_adapter=True, **hub)
    else:
        dtype = args.dtype or default_dtype(device)
        model, processor = retrofit(name, dtype=dtype, **hub, **settings, **retrofit_options)
        print(f"qavit: note: {name} is a stock host. It was retrofitted, and its fusion is untrained.", file=sys.stderr)
    use_int8(model.to(device), getattr(args, "int8", False))
    set_up_extractor(processor, args)
    return model, processor


def set_up_extractor(processor: Any, args: argparse.Namespace) -> None:
    """Apply `--device` and `--index` to the processor's cues."""
    options = given(args, "device")
    if given(args, "index"):
        from qavit_hf.cues import ReferenceIndex

        if "reference" not in processor.cues:
            raise ValueError("--index is for the reference cue, which this model does not read.")
        options["index"] = ReferenceIndex.load(args.index)
    if processor.extracts:
        processor.cue_extractor = processor.cue_extractor.changed(processor.cues, **options)


def _model_name(args: argparse.Namespace) -> str:
    from qavit_hf.pipelines.visual_question_answering import DEFAULT_HOST

    return args.model or DEFAULT_HOST


def cue_model_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The processor's options besides `--cue`, once it is clear that they apply to a cue model."""
    if refused := given(args, "max_tiles", "prompt", "max_answer_tokens", "fusion", "recipe"):
        raise ValueError(f"--{min(refused).replace('_', '-')} does not apply to a cue model.")
    return {name: value for name, value in processor_options(args).items() if name != "cues"}


def _load_cue_model(args: argparse.Namespace) -> tuple[Any, Any]:
    from qavit_hf import CueVQAForQuestionAnswering, CueVQAProcessor, take_members

    hub = given(args, "revision")
    processor = CueVQAProcessor.from_pretrained(args.model, **hub, **cue_model_settings(args))
    if given(args, "cues"):
        raise ValueError(f"Each member of {args.model} has its cue already. Choose among them with --member.")
    model = CueVQAForQuestionAnswering.from_pretrained(args.model, **given(args, "dtype"), **hub)
    members = [int(name) if name.isdecimal() else name for name in getattr(args, "member", None) or ()]
    return take_members(model, processor, members) if members else (model, processor)


def add_generation_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("decoding")
    group.add_argument("--max-new-tokens", type=int, metavar="N", help="the longest answer")
    group.add_argument("--num-beams", type=int, metavar="N", help="search with N beams (default: greedy)")
    group.add_argument("--int8", action="store_true", help="on a CPU, run the tower in int8: faster, and less exact")
    group.add_argument("--question-strength", type=float, metavar="S", help="0 hides the question from the tower")


def generation_options(args: argparse.Namespace) -> dict[str, Any]:
    return given(args, "max_new_tokens", "num_beams", "question_strength")
