"""Read the fingerprints and journals of release 0.1, which have no `format` entry. These digests must never change."""

import hashlib
import json
from collections.abc import Buffer, Iterable, Iterator, Mapping

import torch

from ..fingerprint import ORIGIN_KEYS, remove_keys, to_json_value
from ..images import image_key, is_url, load_image, read_source
from .journal import Answers, StoredAnswer
from .provenance import Run


def find_changes(saved: Mapping[str, str], run: Run, finished: bool) -> list[str]:
    """Name the inputs of `run` that differ from those of the fingerprint `saved`."""
    model, processor, task = run.model, run.processor, run.task
    images = dict(zip(task.image_indices, (example.image for example in task.examples), strict=True))
    rows = [(row.id, row.question, row.answers, row.type) for row in task.examples]
    configs = [model.config, *([model.generation_config, processor.image_processor] if processor.generative else [])]
    current = {
        "model weights": _hash(_encode_weights(run)),
        "model settings": _hash([_encode([remove_keys(config.to_dict(), ORIGIN_KEYS) for config in configs])]),
        "prompt settings": _hash([_encode(processor.settings())]),
        "generation settings": _hash([_encode([run.generation, task.seed])]),
        "questions": _hash([_encode([rows, task.image_indices])]),
        "images": _hash(map(_encode_image, images.values())),
        "cues": _hash(_encode(row.cues) for row in task.examples) if processor.cues else None,
        "int8": "on" if run.uses_int8 else None,
    }
    changes = [name for name, digest in current.items() if saved.get(name) != digest]
    if finished and any(run.get_token_limit(index) != run.get_base_token_limit(index) for index in range(len(rows))):
        changes.append("max_new_tokens")
    return changes


def convert_entries(entries: list[list], run: Run) -> Answers:
    """Convert `[index, text, probability]` entries. They lack token counts, so the texts are tokenized again."""
    answers = {}
    for (index, text, probability), count in zip(entries, run.count_tokens([row[1] for row in entries]), strict=True):
        limit = run.get_base_token_limit(index)
        truncated = limit is not None and count >= limit
        answers[index] = StoredAnswer(text, probability, min(count, limit or count), truncated)
    return answers


def _encode(value: object) -> bytes:
    return json.dumps(to_json_value(value), sort_keys=True).encode()


def _hash(pieces: Iterable[Buffer]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:16]


def _encode_weights(run: Run) -> Iterator[Buffer]:
    for name, tensor in sorted(run.get_state_dict().items()):
        yield f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode()
        if not tensor.is_meta:
            yield tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    yield from map(_encode, run.get_adapter_states())


def _encode_image(source: object) -> bytes:
    key = image_key(source)
    if isinstance(key, bytes):
        return key
    if isinstance(key, str):
        return key.encode() if is_url(key) else hashlib.sha256(read_source(source)["bytes"]).digest()
    image = load_image(source)
    return f"{image.size} {_hash([image.tobytes()])}".encode()
