"""The file that each benchmark's server takes: one JSON list, with an entry per question."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..data import Examples, ExampleStream
from ..metrics.vqa_accuracy import normalize_official
from .id_files import read_ids

if TYPE_CHECKING:
    from .results import Prediction


def _integer(value: str | int) -> str | int:
    return int(value) if str(value).isdecimal() else value


def _file_name(value: str | int) -> str:
    # Copies of VizWiz on the Hub leave the extension out.
    return str(value).removesuffix(".jpg") + ".jpg"


@dataclass(frozen=True)
class _Server:
    id_key: str
    answer_key: str = "answer"
    id: Callable[[str | int], str | int] = _integer
    answer: Callable[[str], str] = str


_SERVERS = {
    # This server normalizes nothing when the annotators agree, so it would give "Two." no credit for "2".
    "vqav2": _Server("question_id", answer=normalize_official),
    "textvqa": _Server("question_id"),
    "stvqa": _Server("question_id"),
    "docvqa": _Server("questionId"),
    "infographicvqa": _Server("questionId"),
    "vizwiz": _Server("image", id=_file_name),
    "coco_captions": _Server("image_id", "caption"),
    "textcaps": _Server("image_id", "caption", id=str),
}
BENCHMARKS = (*_SERVERS, "chartqa", "ocr_vqa", "visual_genome")

_VQAV2_TEST_FILE = "v2_OpenEnded_mscoco_test2015_questions.json"
_VQAV2_TEST_DEV_SIZE = 107_394


def build_submission(
    benchmark: str | None, predictions: Sequence["Prediction"], required_ids: Sequence[str | int] = ()
) -> list[dict[str, str | int]] | None:
    """Return the entries to upload, or `None` if `benchmark` has no server. Other `required_ids` get empty answers."""
    if benchmark not in _SERVERS:
        return None
    server = _SERVERS[benchmark]
    answers = {server.id(row.id): server.answer(row.prediction) for row in predictions}
    for required_id in required_ids:
        answers.setdefault(server.id(required_id), "")
    return [{server.id_key: key, server.answer_key: answer} for key, answer in answers.items()]


def find_submission_ids(source: Examples | ExampleStream, location: object, required: bool) -> list[str]:
    """Return every test2015 id if `source` is VQAv2's test-dev or test split. The server requires them for both.

    They are read from the official questions file, next to `location` if that is a path, or next to the images.

    Raises:
        ValueError: `required` is true, `source` is test-dev, and the file is not found.
    """
    if not isinstance(source, Examples) or not source or source[0].answers:
        return []
    label = source.where(0)
    is_test_dev = bool(re.search("test.?dev", label)) or len(source) == _VQAV2_TEST_DEV_SIZE
    if not is_test_dev and "test2015" not in label:
        return []
    for path in (location, source[0].image):
        if isinstance(path, str | os.PathLike):
            for directory in Path(path).expanduser().absolute().parents[:3]:
                if os.path.isfile(directory / _VQAV2_TEST_FILE):
                    return read_ids(directory / _VQAV2_TEST_FILE)
    if required and is_test_dev:
        raise ValueError(
            f"The VQAv2 server rejects a test-dev submission that lacks any test2015 id. Put {_VQAV2_TEST_FILE}, "
            "from v2_Questions_Test_mscoco.zip, next to the data, or name it with --submission-ids (submission_ids=)."
        )
    return []
