"""The entries of `run.json` that release 0.1 computed differently. These digests must never change."""

import hashlib
import itertools
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qavit_hf.data import Examples, ExampleStream
from qavit_hf.data.tasks import Tasks


def compute_entries(model: Any, frozen_weights: Iterable[Tensor], processor: Any, tasks: Tasks) -> dict[str, Any]:
    digest = hashlib.sha256()
    for weight in frozen_weights:
        if weight.is_floating_point() and not weight.is_meta:
            sample = weight.detach().reshape(-1)[:: weight.numel() // 64 | 1]
            digest.update(sample.to("cpu", torch.bfloat16).contiguous().view(torch.uint8).numpy().data)
    entries: dict[str, Any] = {
        "data": {name: _describe_task(task, processor.cues) for name, task in tasks.items()},
        "model": digest.hexdigest()[:16],
        "processor": processor.settings(),
    }
    if not model.can_generate():
        config = model.config
        checksum = zlib.crc32(repr(config.answers).encode())
        entries["model"] = [entries["model"], config.text_config.num_hidden_layers]
        entries["answer pool"] = f"{config.num_labels} answers with checksum {checksum:08x}"
    return entries


def _describe_task(task: Examples | ExampleStream, cues: list[str]) -> str:
    checksum = 0
    for example in task if isinstance(task, Examples) else itertools.islice(task, 16):
        image = os.path.basename(example.image) if isinstance(example.image, str | Path) else None
        checksum = zlib.crc32(repr((image, example.question, example.answers, example.weight)).encode(), checksum)
        for name in cues:
            checksum = zlib.crc32(repr((example.cues or {}).get(name)).encode(), checksum)
    return f"{f'{len(task)} examples' if isinstance(task, Examples) else 'a stream'} with checksum {checksum:08x}"
