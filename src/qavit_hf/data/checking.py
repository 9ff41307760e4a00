"""Check drafts and make examples of them, all at once or as a stream."""

import os
import warnings
from array import array
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from qavit_hf.data.containers import Examples, ExampleStream
from qavit_hf.data.image_files import ImageFinder
from qavit_hf.data.source import DataError, Draft, Fault, Source, list_problems
from qavit_hf.examples import Example
from qavit_hf.images import image_key, load_image

ImageCheck = Literal["exists", "decode", "none"]

_NO_ANSWER = "it has no answer, though other rows do"
_SHARED_TEXTS = 500_000


@dataclass(frozen=True)
class Checks:
    """Where the images are, how closely to check them, and what to do with a bad row."""

    images: Path | None = None
    check_images: ImageCheck = "exists"
    skip_bad_rows: bool = False


class _RowsById:
    """The row of each id. Until a repeated id asks for one, the rows stay packed, at a quarter of the memory."""

    def __init__(self) -> None:
        self._ids: dict[str | int, int] = {}
        self._packed: array[int] | None = array("q")

    def __contains__(self, example_id: str | int) -> bool:
        return example_id in self._ids

    def __setitem__(self, example_id: str | int, row: int) -> None:
        self._ids[example_id] = row if self._packed is None else 0
        if self._packed is not None:
            self._packed.append(row)

    def __getitem__(self, example_id: str | int) -> int:
        if self._packed is not None:
            self._ids, self._packed = dict(zip(self._ids, self._packed, strict=True)), None
        return self._ids[example_id]


class _Checker:
    """Holds what one pass has seen."""

    def __init__(self, source: Source, checks: Checks) -> None:
        folders = (checks.images,) if checks.images else source.folders or (Path(),)
        self._finder = ImageFinder(folders, source.subfolders, relocate=checks.images is not None)
        self._check_images = checks.check_images
        self._origin = source.origin
        self._decoded: dict[Hashable, str | None] = {}
        self._rows_by_id = _RowsById()
        self._repeats: dict[str | int, int] = {}
        self._texts: dict[str, str] = {}
        self._count = 0
        self.misses_images = False

    def check(self, draft: Draft) -> Example | Fault:
        image, image_problem = self._image(draft.image)
        example_id, id_problem = self._id(draft)
        question_problem = (
            "the question is empty" if draft.question is not None and not draft.question.strip() else None
        )
        if image_problem or question_problem or id_problem:
            return Fault(draft.row, "; ".join(filter(None, (image_problem, question_problem, id_problem))))
        # Most answers are one of a few thousand words, so sharing the strings saves most of the memory.
        if len(self._texts) > _SHARED_TEXTS:
            self._texts.clear()
        share = self._texts.setdefault
        answers = tuple(map(share, draft.answers, draft.answers))
        kind = draft.type and share(draft.type, draft.type)
        cues = draft.cues and {name: tuple(map(share, cue, cue)) for name, cue in draft.cues.items()}
        return Example(example_id, image, draft.question, answers, draft.weight, kind, cues)

    def _image(self, image: Any) -> tuple[Any, str | None]:
        if isinstance(image, str | os.PathLike):
            image = os.fspath(image).strip() or None
        if image is None:
            return None, "it has no image"
        problem = None
        if isinstance(image, str | tuple):
            image, problem = self._finder.find(image)
        if self._check_images == "none":
            return image, None
        self.misses_images |= problem is not None
        if problem is None and self._check_images == "decode":
            # An object's key is its address, which a stream reuses for a later image.
            if (key := image_key(image)) not in self._decoded or isinstance(key, int):
                self._decoded[key] = _decoding_problem(image)
            problem = self._decoded[key]
        return image, problem

    def _id(self, draft: Draft) -> tuple[str | int, str | None]:
        self._count += 1
        if draft.id is None or (draft.id == "" and draft.id_may_repeat):
            example_id: str | int = self._count - 1
        elif draft.id == "":
            return "", "the id is empty"
        else:
            example_id = draft.id
        if example_id in self._rows_by_id:
            if draft.id is not None and not draft.id_may_repeat:
                return "", f"the id {example_id!r} is also that of {self._origin.unit} {self._rows_by_id[example_id]}"
            if not self._repeats:
                message = f"{self._origin.label} repeats ids, such as {example_id!r}; repeats get #2, #3 and so on."
                warnings.warn(message, stacklevel=2)
            repeated = example_id
            while example_id in self._rows_by_id:
                self._repeats[repeated] = self._repeats.get(repeated, 1) + 1
                example_id = f"{repeated}#{self._repeats[repeated]}"
        self._rows_by_id[example_id] = draft.row
        return example_id, None


def _decoding_problem(image: Any) -> str | None:
    try:
        load_image(image)
    except (ValueError, OSError) as error:
        return str(error)
    return None


def _gather_captions(items: Iterable[Draft | Fault], adjacent_only: bool) -> Iterator[Draft | Fault]:
    """Make one draft of all the captions of an image, since a scorer wants one prediction for each image."""
    held: dict[Hashable, Draft] = {}
    for item in items:
        key = None
        if isinstance(item, Draft) and item.question is None and item.image is not None:
            is_named = isinstance(item.image, str | tuple)
            key = item.image if is_named else image_key(item.image) if item.id is None else item.id
        if adjacent_only and key not in held:
            yield from held.values()
            held.clear()
        if key is None or isinstance(item, Fault):
            yield item
        elif (first := held.setdefault(key, item)) is not item:
            if not item.answers and first.answers:
                yield Fault(item.row, "the caption is empty")
            # TextCaps repeats an image's whole list beside each caption.
            elif len(item.answers) == 1 or item.answers != first.answers:
                first.answers += item.answers
    yield from held.values()


def index_examples(source: Source, checks: Checks, gather: bool = True) -> Examples:
    """Read and check every row. With `gather`, captions of one image become one example.

    Raises:
        DataError: Lists every bad row, or says that there are no rows.
    """
    origin, checker = source.origin, _Checker(source, checks)
    examples: list[Example] = []
    rows = array("q")
    faults: list[Fault] = []
    # A table may hold a labelled split beside an unlabelled one.
    unanswered: list[tuple[int, str | None]] = []
    labelled: set[str | None] = set()
    for item in _gather_captions(source.read(), adjacent_only=False) if gather else source.read():
        if isinstance(item, Fault):
            faults.append(item)
        elif isinstance(result := checker.check(item), Fault):
            faults.append(result)
        else:
            if item.answers:
                labelled.add(item.split)
            else:
                unanswered.append((len(examples), item.split))
            examples.append(result)
            rows.append(item.row)
    if bad := {index for index, split in unanswered if split in labelled}:
        faults += [Fault(rows[index], _NO_ANSWER) for index in bad]
        examples = [example for index, example in enumerate(examples) if index not in bad]
        rows = array("q", (row for index, row in enumerate(rows) if index not in bad))

    if faults:
        ordered = sorted(dict.fromkeys(faults), key=lambda fault: fault.row)
        problems = [f"{origin.where(fault.row)}: {fault.reason}" for fault in ordered]
        report = f"{origin.label} has {len(problems):,} bad {origin.unit}{'s' * (len(problems) > 1)}"
        if not (checks.skip_bad_rows and examples):
            hint = "\nIf the images are elsewhere, give their folder with --images (images= in Python)."
            raise DataError(f"{report}:\n{list_problems(problems)}{hint * checker.misses_images}", problems)
        warnings.warn(f"{report}, left out:\n{list_problems(problems)}", stacklevel=3)
    if not examples:
        raise DataError(f"{origin.label} has no examples.")
    return Examples(examples, rows, [origin] * len(rows), origin)


def stream_examples(source: Source, checks: Checks) -> ExampleStream:
    """Check each row when it is reached."""
    if checks.images is None and not source.folders:
        source = replace(source, folders=(Path.cwd(),))
    return ExampleStream(partial(_stream, source, checks), source.origin)


def _stream(source: Source, checks: Checks) -> Iterator[Example]:
    checker = _Checker(source, checks)
    labelled: set[str | None] = set()
    unanswered: dict[str | None, int] = {}
    is_empty = True
    for item in _gather_captions(source.read(), adjacent_only=True):
        result = item if isinstance(item, Fault) else checker.check(item)
        if isinstance(item, Draft) and isinstance(result, Example):
            if item.answers:
                labelled.add(item.split)
            else:
                unanswered.setdefault(item.split, item.row)
            # A first row with no answer is known to be bad only when a later one has an answer.
            if item.split in labelled and item.split in unanswered:
                fault = Fault(unanswered.pop(item.split), _NO_ANSWER)
                result = result if item.answers and checks.skip_bad_rows else fault
        if isinstance(result, Example):
            is_empty = False
            yield result
            continue
        problem = f"{source.origin.where(result.row)}: {result.reason}"
        if not checks.skip_bad_rows:
            raise DataError(problem, [problem])
        warnings.warn(f"{problem}. It is left out.", stacklevel=2)
    if is_empty:
        raise DataError(f"{source.origin.label} has no examples.")
