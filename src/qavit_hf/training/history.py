"""The digests of the examples that a run has trained on, which resuming checks.

They are computed as batches are loaded. A new run therefore reads no image at start-up, and a resumed one only those
that it has trained on. Any other image, such as a corrupt one that stopped the run, may be replaced.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from qavit_hf.examples import Example
from qavit_hf.fingerprint import hash_images, hash_settings
from qavit_hf.images import image_name

HISTORY_FILE = "data_history.bin"


def get_text_fields(example: Example, cues: Sequence[str]) -> list[object]:
    """Return what training reads of `example` besides its image, given the processor's `cues`."""
    return [example.question, example.answers, float(example.weight), *map((example.cues or {}).get, cues)]


def hash_examples(examples: Sequence[Example], cues: Sequence[str]) -> list[int]:
    """Return a positive int64 digest of each example's text and image content."""
    images = hash_images([example.image for example in examples])
    digests = (hash_settings([image, *get_text_fields(row, cues)]) for image, row in zip(images, examples, strict=True))
    return [int(digest, 16) >> 1 or 1 for digest in digests]


@dataclass
class DataHistory:
    """Arrays by task name.

    Attributes:
        digests: From `hash_examples`, by an example's index, or by its position in a stream; 0 if not trained on.
        image_groups: The sampler's image number for each example. It is saved because repairing an embedded image
            can renumber the images, which would change the order of the remaining steps.
    """

    digests: dict[str, np.ndarray] = field(default_factory=dict)
    image_groups: dict[str, np.ndarray] = field(default_factory=dict)

    def record(self, task_name: str, index: int, digest: int) -> None:
        digests = self.digests.get(task_name, np.zeros(0, np.int64))
        if index >= len(digests):
            digests = self.digests[task_name] = np.pad(digests, (0, max(index + 1 - len(digests), len(digests) // 2)))
        digests[index] = digest

    def check(self, task_name: str, examples: Iterable[Example], cues: Sequence[str], rank: int, count: int) -> None:
        """Raise a `ValueError` if an example that was trained on has changed. Process `rank` of `count` takes a share.

        Args:
            examples: The task's examples, in the order of `digests`.
        """
        digests = np.trim_zeros(self.digests.get(task_name, np.zeros(0, np.int64)), "b")
        trained = (pair for pair in zip(digests, examples, strict=False) if pair[0])
        for number, chunk in enumerate(batched(trained, 256)):
            if number % count != rank:
                continue
            for (saved, example), digest in zip(chunk, hash_examples([row for _, row in chunk], cues), strict=True):
                if saved != digest:
                    raise ValueError(
                        f"Cannot resume: its data has changed. The run has trained on id {example.id!r} of "
                        f"{task_name!r}, whose image {image_name(example.image)} or text now has other content. "
                        "Restore it, or start a new run."
                    )

    def save(self, checkpoint: Path) -> None:
        arrays = {f"{kind}/{name}": array for kind, arrays in vars(self).items() for name, array in arrays.items()}
        save_file(arrays, checkpoint / HISTORY_FILE)

    @classmethod
    def load(cls, checkpoint: Path | None) -> "DataHistory":
        """Return an empty history for a new run, and for a checkpoint of release 0.1, which has none."""
        history = cls()
        if checkpoint is not None and (checkpoint / HISTORY_FILE).is_file():
            for key, array in load_file(checkpoint / HISTORY_FILE).items():
                kind, _, name = key.partition("/")
                vars(history)[kind][name] = array.copy()
        return history
