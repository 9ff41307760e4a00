"""The answers of an unfinished evaluation, kept on disk so that it can resume."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .results import PREDICTIONS_FILE, SCORES_FILE, SUBMISSION_FILE, write_whole

JOURNAL_FILE = "unfinished.jsonl"
START_AGAIN = "Choose another output directory, or start again with --overwrite (overwrite=True)."


class AnswerKey(NamedTuple):
    """The digests of an answer's own inputs. Unlike an index, they survive the repair or removal of other rows."""

    question: str
    image: str


class StoredAnswer(NamedTuple):
    """`truncated` is true if generation stopped at the token limit."""

    text: str
    probability: float
    token_count: int
    truncated: bool

    def is_valid_for(self, token_limit: int | None) -> bool:
        """Whether generating with `token_limit` would give this answer too."""
        if token_limit is None:
            return True
        return self.token_count == token_limit if self.truncated else self.token_count <= token_limit


# By the question's index in its task.
Answers = dict[int, StoredAnswer]


def read_journal(directory: Path) -> tuple[dict[str, str], list[list]]:
    """Return the run's fingerprint, which is the first line, and the entries of all further lines."""
    path = directory / JOURNAL_FILE
    if not path.exists():
        for name in (PREDICTIONS_FILE, SUBMISSION_FILE):
            if (directory / name).exists():
                raise FileExistsError(f"{directory} already has a {name}. {START_AGAIN}")
        return {}, []
    # A run killed while writing leaves an incomplete last line.
    complete_lines = path.read_bytes().rpartition(b"\n")[0].splitlines()
    try:
        fingerprint, *batches = map(json.loads, complete_lines)
        return fingerprint, [list(entry) for batch in batches for entry in batch]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt, so the evaluation cannot resume. {START_AGAIN}") from error


def match_entries(entries: list[list], keys: list[AnswerKey]) -> tuple[Answers, list[str]]:
    """Assign each entry to a question with its key.

    Returns:
        The answers, and which of `"questions"` and `"images"` no longer have the inputs of some entry.
    """
    indices: dict[AnswerKey, deque[int]] = defaultdict(deque)
    for index, key in enumerate(keys):
        indices[key].append(index)
    images = {key.image for key in keys}
    questions = {key.question for key in keys}
    answers, changes = {}, set()
    for question, image, *answer in entries:
        if candidates := indices[AnswerKey(question, image)]:
            answers[candidates.popleft()] = StoredAnswer(*answer)
        else:
            changes.add("images" if question in questions and image not in images else "questions")
    return answers, sorted(changes)


def write_journal(directory: Path, fingerprint: Mapping[str, str], keys: list[AnswerKey], answers: Answers) -> None:
    """Replace the journal atomically."""
    write_whole(directory / JOURNAL_FILE, [json.dumps(fingerprint), "\n", _format_entries(keys, answers)])


def extend_journal(directory: Path, keys: list[AnswerKey], answers: Answers) -> None:
    with (directory / JOURNAL_FILE).open("a", encoding="utf-8") as file:
        file.write(_format_entries(keys, answers))


def discard_results(directory: Path) -> None:
    """Remove the files that an evaluation writes, and no others."""
    for name in (SCORES_FILE, PREDICTIONS_FILE, SUBMISSION_FILE, JOURNAL_FILE):
        (directory / name).unlink(missing_ok=True)


def _format_entries(keys: list[AnswerKey], answers: Answers) -> str:
    return json.dumps([(*keys[index], *answer) for index, answer in answers.items()]) + "\n"
