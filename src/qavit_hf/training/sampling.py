"""The order of a run's examples. It depends on the seed and the tasks alone, not on how steps are split up."""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from qavit_hf.data import DataError, Examples, ExampleStream
from qavit_hf.data.tasks import Tasks
from qavit_hf.examples import Example
from qavit_hf.images import StoredImage, image_key, is_url, read_source
from qavit_hf.training.history import hash_examples
from qavit_hf.training.tasks import TextCheck

# About as many trunk outputs as stay cached for an image's next question. Narrower windows cost accuracy.
WINDOW_IMAGES = 1024


@dataclass(frozen=True)
class Draw:
    """A reference to an example, as the sampler sends it to a data loader worker.

    Attributes:
        task: The index of the task.
        index: The example's index in its task, or its position among a stream's draws.
        turn: The position among the draws of all tasks, from 1.
        example: Set only for a stream, which a worker cannot index.
    """

    task: int
    index: int
    turn: int
    example: Example | None


def generate_draws(
    tasks: Tasks, shares: Mapping[str, float], seed: int, text: TextCheck, image_groups: Mapping[str, np.ndarray]
) -> Iterator[Draw]:
    """Draw without end. Each draw goes to the task furthest behind its share, so that every batch holds the mix."""
    sources: list[Iterator[tuple[int, Example | None]]] = [
        zip(_repeat_indices(name, image_groups[name], seed), itertools.repeat(None))
        if isinstance(task, Examples)
        else enumerate(repeat_stream(name, task, seed, text))
        for name, task in tasks.items()
    ]
    drawn = {index: 0 for index, name in enumerate(tasks) if shares[name] > 0}
    expected = [shares[name] for name in tasks]
    for turn in itertools.count(1):
        task = max(drawn, key=lambda index: expected[index] * turn - drawn[index])
        drawn[task] += 1
        index, example = next(sources[task])
        yield Draw(task, index, turn, example)


def _create_generators(name: str, seed: int) -> Iterator[np.random.Generator]:
    """Yield the random generator of each pass over the task `name`."""
    return (np.random.default_rng([seed, zlib.crc32(name.encode()), number]) for number in itertools.count())


def _repeat_indices(name: str, image_groups: np.ndarray, seed: int) -> Iterator[int]:
    for generator in _create_generators(name, seed):
        yield from map(int, _shuffled(image_groups, generator))


def repeat_stream(name: str, stream: ExampleStream, seed: int, text: TextCheck) -> Iterator[Example]:
    """Yield every example once, then again in another order."""
    for generator in _create_generators(name, seed):
        example = None
        for example in stream.shuffled(int(generator.integers(2**32))):
            if fault := text.fault(example):
                raise DataError(f"{name}, id {example.id}: {fault}")
            yield example
        if example is None:
            raise DataError(f"The stream {name!r} has no examples.")


def group_by_image(task: Examples) -> np.ndarray:
    """Number the examples' images in the order of their first appearance."""
    numbers: dict[Hashable, int] = {}
    images = (example.image for example in task)
    # Telling embedded images apart for certain would take reading them all.
    keys = (image.rough_key() if isinstance(image, StoredImage) else image_key(image) for image in images)
    return np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.int64)


def _shuffled(images: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """The examples' positions in a random order, in which an image's questions all fall in one window of images."""
    order, count = generator.permutation(len(images)), images.max() + 1
    windows = generator.permutation(count) * math.ceil(count / WINDOW_IMAGES) // count
    return order[windows[images[order]].argsort(kind="stable")]


class StepSampler:
    """One process's batches for the epoch that a run is in.

    It reads the epoch from the run's step count. A `set_epoch` call does not reach a sampler through the wrapper
    that skips batches on resuming.
    """

    def __init__(self, start: Callable[[], Iterator[Draw]], size: int | None, trainer: Any) -> None:
        args = trainer.args
        self._start, self._trainer = start, trainer
        self._batch, self._accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
        self._rank, self._processes = args.process_index, args.world_size
        self.step_size = self._batch * self._accumulation * self._processes
        self.epoch_steps = args.max_steps if size is None else math.ceil(size / self.step_size)
        self._draws, self._position = start(), 0

    def __len__(self) -> int:
        return self.epoch_steps * self._accumulation

    def __iter__(self) -> Iterator[list[Draw]]:
        state = self._trainer.state
        first = state.global_step - state.global_step % self.epoch_steps
        if self._position > first:
            self._draws, self._position = self._start(), 0
        # Resumed at its last step, a Trainer would take one more if it were given the data.
        while self._position < min(first + self.epoch_steps, state.max_steps):
            step = list(itertools.islice(self._draws, self.step_size))
            self._position += 1
            if self._position > first:
                batches = [step[i : i + self._batch] for i in range(0, self.step_size, self._batch)]
                yield from batches[self._rank :: self._processes]


class DrawnBatches(torch.utils.data.Dataset):
    """Collates the sampler's draws. A data loader worker receives the examples once, when it starts.

    Each batch also has `draws`, of shape `(batch_size, 3)`: the task, index and digest of each example.
    """

    def __init__(
        self, tasks: Tasks, collator: Callable[[list[Example]], dict[str, Any]], cues: Sequence[str], size: int
    ) -> None:
        self._tasks = {index: list(task) for index, task in enumerate(tasks.values()) if isinstance(task, Examples)}
        self._collator, self._cues, self._size = collator, cues, size

    def __len__(self) -> int:
        return self._size

    def __getitems__(self, batch: list[Draw]) -> dict[str, Any]:
        # One download serves both the digest and the collator.
        download = functools.cache(read_source)
        examples = []
        for draw in batch:
            example = draw.example or self._tasks[draw.task][draw.index]
            if isinstance(example.image, str) and is_url(example.image):
                example = replace(example, image=download(example.image))
            # The id chooses a caption's prompt, which should differ from one pass to the next.
            examples.append(replace(example, id=f"{example.id}/{draw.turn}") if example.question is None else example)
        tensors = self._collator(examples)
        digests = hash_examples(examples, self._cues)
        rows = [(draw.task, draw.index, digest) for draw, digest in zip(batch, digests, strict=True)]
        return {**tensors, "draws": torch.tensor(rows)}
