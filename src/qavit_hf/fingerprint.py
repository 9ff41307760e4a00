"""Digests of everything that determines a result: weights, settings, tokenizers, chat templates and images.

Digests depend on content alone, so moving a file changes none. They detect accidental changes, and are not
cryptographic.
"""

import hashlib
import json
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from xxhash import xxh3_64, xxh3_64_hexdigest

from qavit_hf.images import image_key, load_image, read_source

# These record where a config came from, and change no output.
ORIGIN_KEYS = frozenset(
    {"_name_or_path", "_commit_hash", "_from_model_config", "architectures", "transformers_version"}
)
_CHUNK_ELEMENTS = 2**24
_READER_THREADS = 8
# A chunk of this size stays in the CPU cache between the passes over it.
_CPU_CHECKSUM_ELEMENTS = 2**17
_FILE_SAMPLE_COUNT, _FILE_SAMPLE_BYTES = 1024, 1024


def hash_tensors(named_tensors: Iterable[tuple[str, Tensor]], float_dtype: torch.dtype | None = None) -> str:
    """Hash the name, dtype, shape and every value of each tensor. Order, device and memory layout have no effect.

    Args:
        named_tensors: Such as `state_dict.items()`. A `DTensor` is gathered, so all of its ranks must make the call.
        float_dtype: Floating-point tensors are cast to it first. With `torch.bfloat16`, a checkpoint has the same
            digest whether it was loaded in float32 or in bfloat16.
    """
    digests = {}
    for name, tensor in named_tensors:
        if tensor.is_meta:
            raise ValueError(f"The tensor {name!r} is on the meta device. Read it through `load_offloaded_tensors`.")
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        dtype = float_dtype if float_dtype and tensor.is_floating_point() else tensor.dtype
        digest = xxh3_64(f"{dtype} {tuple(tensor.shape)}".encode())
        # Chunks bound the memory of the cast and of the copy to the CPU.
        for chunk in tensor.detach().reshape(-1).split(_CHUNK_ELEMENTS):
            if chunk.numel():
                digest.update(chunk.to("cpu", dtype).contiguous().view(torch.uint8).numpy().data)
        digests[name] = digest.hexdigest()
    return hash_settings(digests)


def checksum_weights(named_weights: Iterable[tuple[str, Tensor]]) -> str:
    """Checksum every value of floating-point weights, without copying them from their device.

    Each weight is reduced to integer sums of its rows and of its columns, which are exact on any device. The sums are
    over float32 bit patterns, so casting a weight to a higher precision has no effect.
    """
    sums = []
    for name, weight in named_weights:
        matrix = torch.atleast_2d(weight.detach()).flatten(1)
        chunk_elements = _CPU_CHECKSUM_ELEMENTS if matrix.is_cpu else _CHUNK_ELEMENTS
        row_sums, column_sums = [], matrix.new_zeros(matrix.shape[1], dtype=torch.int32)
        for chunk in matrix.split(chunk_elements // max(matrix.shape[1], 1) + 1):
            bits = chunk.float().view(torch.int32)
            # Without the shift, equal changes to many signs or exponents could add up to a multiple of 2**32.
            bits = (bits >> 19).add_(bits)
            row_sums.append(bits.sum(1, dtype=torch.int32))
            column_sums += bits.sum(0, dtype=torch.int32)
        sums.append((name, torch.cat([*row_sums, column_sums])))
    return hash_tensors(sums)


def hash_weight_file_samples(directory: Path, include_adapters: bool = False) -> str:
    """Hash samples of the weight files in `directory`. Trained-only checkpoints store this, so it must never change."""
    digest = hashlib.sha256()
    files = [file for file in directory.glob("*.safetensors") if include_adapters or "adapter_" not in file.name]
    for file in sorted(files) or sorted(directory.glob("pytorch_model*.bin")):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in range(0, size, max(_FILE_SAMPLE_BYTES, size // _FILE_SAMPLE_COUNT)):
                stream.seek(offset)
                digest.update(stream.read(_FILE_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def load_offloaded_tensors(
    model: nn.Module, named_tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Yield `named_tensors` of `model`, loading those that accelerate has offloaded one at a time."""
    for name, tensor in named_tensors:
        if tensor.is_meta:
            module_name, _, attribute = name.rpartition(".")
            module = model.get_submodule(module_name)
            with align_module_device(module, "cpu"):
                tensor = getattr(module, attribute).detach()
        yield name, tensor


def to_json_value(value: object) -> Any:
    """Convert settings to JSON types. An object such as a `GenerationConfig` is converted through `to_dict`."""
    return json.loads(json.dumps(value, default=lambda item: item.to_dict() if hasattr(item, "to_dict") else str(item)))


def remove_keys(settings: Any, keys: Collection[str]) -> Any:
    """Copy nested dicts without `keys`, at any depth."""
    if not isinstance(settings, dict):
        return settings
    return {key: remove_keys(value, keys) for key, value in settings.items() if key not in keys}


def hash_settings(settings: object) -> str:
    """Hash whatever `to_json_value` converts. The order of a dict's keys has no effect."""
    return xxh3_64_hexdigest(json.dumps(to_json_value(settings), sort_keys=True).encode())


def fingerprint_processor(processor: Any) -> dict[str, Any]:
    """Describe, in JSON types, all that determines the tensors that a processor makes of an image and a question."""
    parts: list[ProcessorMixin] = [processor, getattr(processor, "host_processor", processor)]
    tokenizers = {
        name: value
        for part in parts
        for name, value in vars(part).items()
        if isinstance(value, PreTrainedTokenizerBase)
    }
    templates = [getattr(part, "chat_template", None) for part in (processor, processor.tokenizer)]
    image_settings = to_json_value(getattr(processor, "image_processor", None))
    return {
        "prompt settings": to_json_value(processor.settings() | {"cues": processor.cues}),
        "chat template": hash_settings(templates),
        "tokenizer": {name: _hash_tokenizer(tokenizer) for name, tokenizer in tokenizers.items()}
        | {"stop_token_id": getattr(processor, "stop_token_id", None)},
        "image settings": remove_keys(image_settings, {"processor_class", "auto_map"}),
    }


def _hash_tokenizer(tokenizer: PreTrainedTokenizerBase) -> str:
    state = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {"vocab": tokenizer.get_vocab()}
    # The backend keeps the padding and truncation of its last call.
    return hash_settings([state | {"padding": None, "truncation": None}, tokenizer.special_tokens_map])


def hash_image(source: object) -> str:
    """Hash the encoded bytes of a file, a URL or an embedded image, or the pixels of an image in memory."""
    content = read_source(source)
    if isinstance(content, dict):
        return xxh3_64_hexdigest(content["bytes"])
    image = load_image(content)
    return hash_settings([image.size, xxh3_64_hexdigest(image.tobytes())])


def hash_images(sources: Sequence[object]) -> list[str]:
    """Apply `hash_image` to each source in a thread pool. Equal sources are read once."""
    keys = [image_key(source) for source in sources]
    digests: dict[Hashable, str] = {}
    with ThreadPoolExecutor(_READER_THREADS) as pool:
        # Chunks bound the number of pending futures, and the reads that follow a failure.
        for chunk in batched(dict(zip(keys, sources, strict=True)).items(), 32 * _READER_THREADS):
            chunk_keys, chunk_sources = zip(*chunk, strict=True)
            digests.update(zip(chunk_keys, pool.map(hash_image, chunk_sources), strict=True))
    return [digests[key] for key in keys]


def find_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Map the dotted name of each entry of `saved` that `current` does not repeat to its saved and current values.

    Entries that only `current` has are ignored, so that a setting added by a later release invalidates nothing.
    """
    differences: dict[str, tuple[Any, Any]] = {}
    for name, saved_value in saved.items():
        value = current.get(name)
        if isinstance(saved_value, Mapping) and isinstance(value, Mapping):
            differences |= {f"{name}.{key}": pair for key, pair in find_differences(saved_value, value).items()}
        elif saved_value != value:
            differences[name] = saved_value, value
    return differences
