"""An evaluation's inputs, described for the reader of its results and fingerprinted for resuming."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

from torch import Tensor

from .. import __version__
from ..fingerprint import (
    ORIGIN_KEYS,
    fingerprint_processor,
    hash_images,
    hash_settings,
    hash_tensors,
    load_offloaded_tensors,
    remove_keys,
    to_json_value,
)
from ..integrations.peft import get_merged_weights
from ..model.generation import derive_token_limit, get_token_limit
from .journal import AnswerKey
from .processes import Processes
from .task import Task

# The entries of a fingerprint that cover the whole data set. A journal has an `AnswerKey` for each answer instead.
DATA_ENTRIES = ("questions", "images", "cues")


@dataclass(frozen=True)
class Run:
    """A model, a task, and the caller's options for `generate`."""

    model: Any
    processor: Any
    task: Task
    generation: Mapping[str, Any]

    @cached_property
    def token_limits(self) -> dict[str, int | None]:
        """`max_new_tokens` for `"questions"` and for `"captions"`: the caller's, or one that fits the references."""
        if not self.processor.generative:
            return {}
        references: dict[str, set[str]] = {}
        for index, example in enumerate(self.task.examples):
            references.setdefault(self._get_kind(index), set()).update(example.answers)
        limits = {}
        for kind, texts in references.items():
            longest = max(self.count_tokens(list(texts)), default=0)
            limits[kind] = derive_token_limit(self.model, self.processor, kind == "questions", self.generation, longest)
        return limits

    def get_token_limit(self, index: int) -> int | None:
        return self.token_limits.get(self._get_kind(index))

    def get_base_token_limit(self, index: int) -> int | None:
        """The limit of question `index` before the references raise it."""
        brief = self._get_kind(index) == "questions"
        return get_token_limit(self.model, brief, self.generation) if self.processor.generative else None

    def count_tokens(self, texts: list[str]) -> list[int]:
        encoded = self.processor.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        return [len(token_ids) for token_ids in encoded]

    def _get_kind(self, index: int) -> str:
        return "captions" if self.task.examples[index].question is None else "questions"

    @property
    def uses_int8(self) -> bool:
        return hasattr(self.model, "speedups") and self.model.speedups.int8 and self.model.device.type == "cpu"

    def get_state_dict(self) -> dict[str, Tensor]:
        """Return the weights that `forward` uses. Merging LoRA changes the outputs by rounding."""
        return self.model.state_dict() | get_merged_weights(self.model)

    def get_adapter_states(self) -> list[list[Any]]:
        """The same weights answer differently when peft switches to another adapter, or to none."""
        modules = (part for part in self.model.modules() if isinstance(getattr(part, "disable_adapters", None), bool))
        return [[module.disable_adapters, module.active_adapters] for module in modules]


@dataclass(frozen=True)
class Fingerprint:
    """`digests` identifies the whole run, and `keys` each question's inputs."""

    digests: dict[str, str]
    keys: list[AnswerKey]


def describe_run(run: Run, batch_size: int) -> dict[str, Any]:
    """Return the `settings` of `scores.json`."""
    model, processor = run.model, run.processor
    return to_json_value(
        {
            "model": model.name_or_path,
            **({"fusion": model.config.fusion} if processor.generative else {"members": model.config.members}),
            "dtype": str(model.dtype).removeprefix("torch."),
            **({"int8": True} if run.uses_int8 else {}),
            "device": model.device.type,
            "data": run.task.name,
            "processor": processor.settings(),
            "generation": run.generation,
            "max_new_tokens": run.token_limits,
            "batch_size": batch_size,
            "seed": run.task.seed,
            "versions": {"qavit-hf": __version__} | {name: version(name) for name in ("transformers", "torch")},
        }
    )


def fingerprint_run(run: Run, processes: Processes) -> Fingerprint:
    """Hash each input that determines the answers. Call this on every process: they share the reading of images."""
    task = run.task
    sources = list(dict(zip(task.image_indices, (example.image for example in task.examples), strict=True)).values())
    shares = processes.gather(lambda: hash_images(sources[processes.rank :: processes.count]))
    images = [shares[index % processes.count][index // processes.count] for index in range(len(sources))]
    keys = [
        AnswerKey(hash_settings([question, example.question is None, example.cues]), images[image_index])
        for question, example, image_index in zip(task.questions, task.examples, task.image_indices, strict=True)
    ]
    rows = [(example.id, example.question, example.answers, example.type) for example in task.examples]
    digests = processes.gather(lambda: _fingerprint_model(run))[0] | {
        "questions": hash_settings([rows, task.image_indices]),
        "images": hash_settings(images),
        "cues": hash_settings([example.cues for example in task.examples]),
    }
    return Fingerprint({"format": "2", **digests}, keys)


def _fingerprint_model(run: Run) -> dict[str, str]:
    model = run.model
    configs = [model.config, *([model.generation_config] if run.processor.generative else [])]
    weights = hash_tensors(load_offloaded_tensors(model, run.get_state_dict().items()))
    entries = {
        "model weights": [weights, run.get_adapter_states()],
        "model settings": [remove_keys(config.to_dict(), ORIGIN_KEYS) for config in configs],
        **fingerprint_processor(run.processor),
        "generation settings": [run.generation, run.task.seed],
        "int8": run.uses_int8,
    }
    return {name: hash_settings(value) for name, value in entries.items()}
