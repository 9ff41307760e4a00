"""What a run must share with a checkpoint to resume from it. Images are checked apart, by `DataHistory`."""

import inspect
import json
from collections.abc import Mapping
from itertools import batched
from pathlib import Path
from typing import Any

import torch

from qavit_hf.checkpoints.weights import get_frozen_weights
from qavit_hf.data import Examples, ExampleStream
from qavit_hf.data.tasks import Tasks
from qavit_hf.fingerprint import (
    ORIGIN_KEYS,
    find_differences,
    fingerprint_processor,
    hash_settings,
    hash_tensors,
    load_offloaded_tensors,
    remove_keys,
    to_json_value,
)
from qavit_hf.model.configuration import FusionConfig
from qavit_hf.training import format_1, runs
from qavit_hf.training.history import get_text_fields

# These change what the trained weights mean, and leave the frozen ones as they are.
_FEATURE_SETTINGS = ("feature_layer", "keep_class_token")
_FUSION_SETTINGS = sorted(
    inspect.signature(FusionConfig).parameters.keys() - {"parts", "kwargs", "format_version", "fusion", "train_tower"}
)
# Loading or the Trainer sets these in a config.
_RUNTIME_KEYS = ORIGIN_KEYS | {"dtype", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"}


def compute_identity(trainer: Any) -> dict[str, Any]:
    """Return the content of `run.json` for a `QAViTTrainer` whose model is prepared for training."""
    args, model, processor = trainer.args, trainer.model, trainer.processing_class
    config = model.config
    identity = {
        "format": 2,
        "data": {name: _describe_task(task, processor.cues) for name, task in trainer.tasks.items()},
        "mix": trainer.shares,
        "seed": [args.seed, args.data_seed],
        "total batch size": args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size,
        # In bfloat16, so that a run can continue on a device that loads the host in the other precision.
        "model": hash_tensors(load_offloaded_tensors(model, get_frozen_weights(model).items()), torch.bfloat16),
    }
    if processor.generative:
        identity |= {"fusion": config.fusion, "LoRA": config.lora}
        identity |= {name: getattr(config.host_config, name, None) for name in _FEATURE_SETTINGS}
        identity |= {name: getattr(config, name) for name in _FUSION_SETTINGS if config.fusion != "none"}
    else:
        identity["ensemble"] = config.members
        identity["answer pool"] = f"{config.num_labels} answers with digest {hash_settings(config.answers)}"
    base_config = config.host_config if processor.generative else config.text_config
    identity["model settings"] = remove_keys(base_config.to_dict(), _RUNTIME_KEYS)
    identity["processor"] = fingerprint_processor(processor)
    if "reference" in processor.cues:
        index = processor.cue_extractor.index
        identity["reference index"] = f"{len(index)} images with checksum {index.checksum():08x}"
    return to_json_value(identity)


def check_same_run(checkpoint: Path, identity: Mapping[str, Any], model: Any, processor: Any, tasks: Tasks) -> None:
    """Raise a `ValueError` if an entry of `identity` differs from that in `checkpoint`."""
    saved = runs.read_identity(checkpoint)
    if "format" not in saved:
        entries = format_1.compute_entries(model, get_frozen_weights(model).values(), processor, tasks)
        identity = {**identity, **to_json_value(entries)}
        # The earliest checkpoints have the fusion's settings in their config alone.
        if (config_path := checkpoint / "config.json").is_file():
            saved = json.loads(config_path.read_bytes()) | saved
    differences = find_differences({name: saved[name] for name in identity if name in saved}, identity)
    if differences:
        name, (saved_value, value) = next(iter(differences.items()))
        entry, _, key = name.partition(".")
        prefix = f"{key}=" if key else ""
        raise ValueError(
            f"Cannot resume from {checkpoint}: its {entry} was {prefix}{saved_value!r}, and is now {prefix}{value!r}. "
            "Give the model, data and settings that the run began with."
        )


def _describe_task(task: Examples | ExampleStream, cues: list[str]) -> str:
    if not isinstance(task, Examples):
        return "a stream"
    chunks = [hash_settings([get_text_fields(row, cues) for row in rows]) for rows in batched(task, 4096)]
    return f"{len(task)} examples with digest {hash_settings(chunks)}"
