"""Reuse the results in an output directory, if they come from the same inputs."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..fingerprint import find_differences
from . import format_1
from .journal import START_AGAIN, Answers, match_entries, read_journal, write_journal
from .provenance import DATA_ENTRIES, Fingerprint, Run
from .results import SCORES_FILE, Evaluation


def load_finished_evaluation(directory: Path, run: Run, fingerprint: Fingerprint) -> Evaluation | None:
    """Return the finished evaluation in `directory`, if any. Raises a `FileExistsError` if it is not that of `run`."""
    if not (directory / SCORES_FILE).exists():
        return None
    try:
        saved = Evaluation.load(directory)
    except (ValueError, FileNotFoundError) as error:
        raise FileExistsError(f"{directory} already has a {SCORES_FILE}. {START_AGAIN}") from error
    task, saved_digests = run.task, saved.settings.get("fingerprint", {})
    if "format" in saved_digests:
        changes = list(find_differences(saved_digests, fingerprint.digests))
    else:
        changes = format_1.find_changes(saved_digests, run, finished=True)
    if not changes:
        again = Evaluation.of(saved.predictions, task.metric, benchmark=task.benchmark, subsets=task.subsets)
        changes = [name for name in ("metric", "benchmark", "subsets") if getattr(again, name) != getattr(saved, name)]
    _check_unchanged(directory, "a finished", changes)
    warnings.warn(f"{directory} already holds this evaluation, so nothing was answered again.", stacklevel=2)
    saved = replace(saved, submission_ids=task.submission_ids)
    # The submission also depends on `submission_ids`, which no answer does.
    saved.save_submission(directory)
    return saved


def open_journal(directory: Path, run: Run, fingerprint: Fingerprint) -> Answers:
    """Start or continue the journal in `directory`, and return the stored answers that `run` can use.

    Questions without a stored answer may have changed. If a stored answer's inputs have, the journal is another
    evaluation's, and a `FileExistsError` protects it.
    """
    saved_digests, entries = read_journal(directory)
    digests: Mapping[str, str] = {key: value for key, value in fingerprint.digests.items() if key not in DATA_ENTRIES}
    answers: Answers = {}
    if entries and "format" in saved_digests:
        answers, changes = match_entries(entries, fingerprint.keys)
        _check_unchanged(directory, "an interrupted", [*find_differences(saved_digests, digests), *changes])
    elif entries:
        _check_unchanged(directory, "an interrupted", format_1.find_changes(saved_digests, run, finished=False))
        answers = format_1.convert_entries(entries, run)
    answers = {index: answer for index, answer in answers.items() if answer.is_valid_for(run.get_token_limit(index))}
    write_journal(directory, digests, fingerprint.keys, answers)
    return answers


def _check_unchanged(directory: Path, state: str, changes: list[str]) -> None:
    if changes:
        raise FileExistsError(f"{directory} holds {state} evaluation with other {', '.join(changes)}. {START_AGAIN}")
