"""The forms in which a pipeline's caller passes images and questions, and gets the results back."""

import itertools
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any, Literal

from qavit_hf.examples import Example
from qavit_hf.images import load_image
from qavit_hf.processing.chat import is_chat
from qavit_hf.processing.padding import as_list, each, is_many


@dataclass(frozen=True)
class Row:
    """A question as the caller gave it. A chat holds its own images. `cues` are those known of the image."""

    question: Any
    image: Any = None
    cues: Any = None


@dataclass(frozen=True)
class Rows:
    """The inputs of one call.

    Attributes:
        items: A list if they are in memory already, so that they can be checked before the first is answered.
        container: Whether the caller gets `"one"` result, a `"list"` or a `"stream"`.
    """

    items: list[Row] | Iterator[Row]
    container: Literal["one", "list", "stream"]
    count: int | None = None

    def collect_results(self, results: Iterator[Any]) -> Any:
        if self.container == "stream":
            return results if self.count is None else CountedResults(results, self.count)
        return list(results) if self.container == "list" else next(results)

    def attach_cues(self, cues: Any) -> "Rows":
        """Return these rows with `cues`: one dict for all of them, or a list with an entry for each."""
        if not is_many(cues):
            items = (replace(row, cues=cues) for row in self.items)
            return replace(self, items=list(items) if isinstance(self.items, list) else items)
        rows, cues = list(self.items), as_list(cues)
        if len(cues) != len(rows):
            raise ValueError(f"Got {len(cues)} entries of `cues` for {len(rows)} questions.")
        return replace(self, items=[replace(row, cues=entry) for row, entry in zip(rows, cues, strict=True)])


class CountedResults(Iterator[Any]):
    """The results for a data set, computed on demand. A progress bar can read their number."""

    def __init__(self, results: Iterator[Any], count: int) -> None:
        self._results, self._count = results, count

    def __next__(self) -> Any:
        return next(self._results)

    def __len__(self) -> int:
        return self._count


def read_rows(rows: Any, key: str) -> Rows:
    """A dict with an image and `key`, an `Example` or a chat, or a collection or stream of them."""
    if is_chat(rows) or not is_many(rows):
        return Rows([_read_row(rows, key)], "one")
    items = (_read_row(row, key) for row in each(rows))
    if isinstance(rows, list | tuple):
        return Rows(list(items), "list")
    return Rows(items, "stream", len(rows) if isinstance(rows, Sized) else None)


def read_pairs(images: Any, questions: Any, timeout: float) -> Rows:
    """One image or one question serves all of the other, and two collections pair up."""
    many = [value for value in (images, questions) if is_many(value)]
    if not many:
        return Rows([Row(questions, images)], "one")
    sized = all(isinstance(value, Sized) for value in many)
    if len(many) == 2 and sized and len(images) != len(questions):
        raise _create_length_error(f"{len(images)} images and {len(questions)} questions")
    if len(many) == 2:
        items = _zip_equal(each(questions), each(images))
    elif is_many(images):
        items = (Row(questions, image) for image in each(images))
    else:
        # Read once, however many batches its questions fill.
        image = None if images is None else load_image(images, timeout=timeout)
        items = (Row(question, image) for question in each(questions))
    in_memory = all(isinstance(value, list | tuple) for value in many)
    return Rows(list(items) if in_memory else items, "list" if sized else "stream")


def _zip_equal(questions: Iterator[Any], images: Iterator[Any]) -> Iterator[Row]:
    end = object()
    for question, image in itertools.zip_longest(questions, images, fillvalue=end):
        if question is end or image is end:
            raise _create_length_error(
                "more images than questions" if question is end else "more questions than images"
            )
        yield Row(question, image)


def _create_length_error(counts: str) -> ValueError:
    return ValueError(
        f"Got {counts}. Two lists pair up, so they must be equally long. To ask several questions of one image, or "
        "one question of several, pass the single one outside a list."
    )


def _read_row(row: Any, key: str) -> Row:
    if is_chat(row):
        return Row(row)
    if isinstance(row, Example):
        return Row(row.question, row.image, row.cues)
    if not isinstance(row, Mapping) or key not in row:
        raise ValueError(f"The question is missing. Pass an image and `{key}`, or dicts with 'image' and {key!r}.")
    return Row(row[key], row["image"] if "image" in row else row.get("images"), row.get("cues"))
