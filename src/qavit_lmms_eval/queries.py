"""What a task asks about one document: its prompt, its bare question and its images."""

import hashlib
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from PIL import Image

from qavit_hf.images import StoredImage, image_key, load_image

_QUESTION_FIELDS = ("question", "Question", "query", "problem")
_IMAGE_MARK = re.compile(r"\s*<image(?:[ _]?\d+)?>\s*")


@dataclass(frozen=True)
class DocumentImage(StoredImage):
    """Image `index` of a document, read on demand, since a benchmark's images do not fit in memory together."""

    location: str
    read_images: Callable[[], list[Any]]
    index: int
    content_key: Hashable

    def fetch(self) -> Image.Image:
        try:
            return load_image(_read_cached_images(self.read_images)[self.index])
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"{self.location}: {error}") from error

    def key(self) -> Hashable:
        return self.content_key

    def __str__(self) -> str:
        return self.location


@dataclass(frozen=True)
class Query:
    """One request of a task.

    Attributes:
        location: The task and the document, for messages.
        prompt: The task's whole text, with its instructions, choices and OCR tokens.
        question: The document's own question, if the prompt asks it.
    """

    location: str
    prompt: str
    question: str | None
    images: tuple[DocumentImage, ...]


def read_query(prompt: str, doc_to_visual: Callable[..., Any], docs: Any, doc_id: int, task: str) -> Query:
    """Raises a `ValueError` if the document has no image."""
    location, doc = f"{task} document {doc_id}", docs[doc_id]
    keys = tuple(_key(image) for image in _images(doc_to_visual, doc))
    if not keys:
        raise ValueError(f"{location} has no image, and a question-aware model needs one.")
    # Some tasks mark the image's place for LLaVA. The host's own format does that here.
    prompt = prompt.replace("<image>", "").strip()
    read_images = partial(_read_images, doc_to_visual, docs, doc_id)
    images = tuple(DocumentImage(location, read_images, index, key) for index, key in enumerate(keys))
    return Query(location, prompt, bare_question(doc, prompt), images)


def bare_question(doc: Mapping[str, Any], prompt: str) -> str | None:
    """The document's question, provided that the prompt contains it, case and spacing aside.

    A captioning set may have a `question` that its task never asks, and the tower may not be told more than the task
    tells the model.
    """
    asked = _letters(_plain(prompt))
    questions = (_plain(doc[field]) for field in _QUESTION_FIELDS if isinstance(doc.get(field), str))
    return next((question for question in questions if question and _letters(question) in asked), None)


def _plain(text: str) -> str:
    return _IMAGE_MARK.sub(" ", text).strip()


def _letters(text: str) -> str:
    return "".join(text.casefold().split())


def _images(doc_to_visual: Callable[..., Any], doc: Mapping[str, Any]) -> list[Any]:
    visuals = doc_to_visual(doc)
    return [image for image in (visuals if isinstance(visuals, list | tuple) else [visuals]) if image is not None]


def _read_images(doc_to_visual: Callable[..., Any], docs: Any, doc_id: int) -> list[Any]:
    return _images(doc_to_visual, docs[doc_id])


@lru_cache(maxsize=4)
def _read_cached_images(read_images: Callable[[], list[Any]]) -> list[Any]:
    """Read a document once for all of its images."""
    return read_images()


def _key(image: Any) -> Hashable:
    if isinstance(image, Image.Image):
        # Every row of a benchmark holds its own copy of the image, so only the pixels tell that two are the same.
        return image.mode, image.size, hashlib.sha256(image.tobytes() + bytes(image.getpalette() or ())).digest()
    key = image_key(image)
    # An object's identity does not outlive it, and could pass to another image.
    return object() if isinstance(key, int) else key
