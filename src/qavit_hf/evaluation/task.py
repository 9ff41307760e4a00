"""One data set, read and checked, and ready to be answered."""

import warnings
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ..data import ExampleStream, load_examples
from ..data.captions import caption_prompt
from ..data.source import list_problems
from ..examples import Example
from ..images import image_key
from ..metrics import default_metric, get_metric
from .selection import select, some_of
from .submissions import BENCHMARKS, find_submission_ids


@dataclass(frozen=True)
class Task:
    """The examples to answer, with each one's question as it will be asked and the number of its image."""

    name: str | None
    benchmark: str | None
    metric: str
    seed: int
    examples: list[Example]
    questions: list[str]
    image_indices: list[int]
    subsets: dict[str, list[str]]
    submission_ids: Sequence[str | int]


def image_location(source: Any) -> str | None:
    """Give an image's absolute path or its URL, or `None` if it lives in memory or inside a data set."""
    key = image_key(source)
    return key if isinstance(key, str) and not key.lower().startswith("data:") else None


def prepare_task(
    processor: Any,
    data: Any,
    *,
    metric: str | None = None,
    benchmark: str | None = None,
    ids: Collection[str | int] | None = None,
    types: Collection[str] | None = None,
    subsets: Mapping[str, Collection[str | int]] | None = None,
    limit: int | None = None,
    seed: int = 0,
    submission_ids: Collection[str | int] | None = (),
) -> Task:
    """Read the data and raise every error that can be found without the model. `evaluate` describes the arguments."""
    if benchmark is not None and benchmark not in BENCHMARKS:
        raise ValueError(f"Unknown benchmark {benchmark!r}. Choose from {', '.join(sorted(BENCHMARKS))}.")
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be at least 1, got {limit}.")
    source = load_examples(data, prefer_split="validation")
    benchmark = benchmark or source.benchmark
    # Without a selection, a stream need not be read beyond the limit.
    rows = _sharing_images(source) if isinstance(source, ExampleStream) else source
    read = list(islice(rows, limit if ids is None and types is None else None))
    if repeated := [key for key, count in Counter(str(example.id) for example in read).items() if count > 1]:
        raise ValueError(f"Each question needs an id of its own, but these repeat: {some_of(repeated)}.")
    examples = select(read, ids=ids, types=types)[:limit]
    if submission_ids is None and benchmark == "vqav2":
        submission_ids = find_submission_ids(source, data, required=limit is None and ids is None and types is None)

    metric = metric or default_metric(examples, benchmark)
    _check_references(examples, metric)
    questions = [caption_prompt(seed, row.id) if row.question is None else row.question for row in examples]
    _check_questions(processor, examples, questions)
    numbers: dict[Hashable, int] = {}
    return Task(
        name=source.name,
        benchmark=benchmark,
        metric=metric,
        seed=seed,
        examples=examples,
        questions=questions,
        image_indices=[numbers.setdefault(image_key(example.image), len(numbers)) for example in examples],
        subsets={name: [str(row.id) for row in select(examples, ids=keys)] for name, keys in (subsets or {}).items()},
        submission_ids=tuple(submission_ids or ()),
    )


def attach_cues(processor: Any, examples: Sequence[Example], progress: bool) -> list[Example]:
    """Extract all that the processor will need, and give each example just the cues that it reads."""
    given = [example.cues for example in examples] if processor.cues else None
    found = processor.prefetch([example.image for example in examples], given, progress=progress)
    return [replace(example, cues=cues or None) for example, cues in zip(examples, found, strict=True)]


def _sharing_images(stream: Iterable[Example]) -> Iterator[Example]:
    """Keep one copy of each image, where a stream brings one with every question."""
    images: dict[Hashable, Any] = {}
    for example in stream:
        yield replace(example, image=images.setdefault(image_key(example.image), example.image))


def _check_references(examples: Sequence[Example], metric: str) -> None:
    score = get_metric(metric)
    if not (labelled := [example.answers for example in examples if example.answers]):
        return
    if len(labelled) < len(examples):
        warnings.warn(
            f"{len(examples) - len(labelled)} of {len(examples)} questions have no reference answers. They are "
            "answered, but left out of the score.",
            stacklevel=4,
        )
    # A trial run, so that a metric that refuses these references does so before the model's hours are spent.
    with warnings.catch_warnings(action="ignore"):
        score([""] * len(labelled), labelled)


def _check_questions(processor: Any, examples: Sequence[Example], questions: Sequence[str]) -> None:
    faults = {}
    for question, brief in {(text, row.question is not None) for row, text in zip(examples, questions, strict=True)}:
        try:
            processor.check_question(question, brief)
        except ValueError as error:
            faults[question] = error
    asked = zip(examples, questions, strict=True)
    if problems := [f"id {example.id}: {faults[question]}" for example, question in asked if question in faults]:
        raise ValueError(f"{len(problems)} of {len(examples)} questions cannot be asked:\n{list_problems(problems)}")
