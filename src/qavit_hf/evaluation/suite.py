"""Evaluate a model on several data sets, with the paper's averages."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from .journal import START_AGAIN, discard_results
from .results import SCORES_FILE, Evaluation, write_whole
from .task import prepare_task

# Each average is a mean of means: Table 1 weighs answering and captioning equally. Documents is Table 7's.
_AVERAGES = {
    "general": [["vqav2"], ["coco_captions"]],
    "scene_text": [["textvqa", "stvqa"], ["textcaps"]],
    "documents": [["docvqa", "infographicvqa"]],
}


def paper_averages(scores: Mapping[str, float]) -> dict[str, float]:
    """Give the paper's `general`, `scene_text` and `documents` averages, each only if all its benchmarks have a score.

    >>> paper_averages({"vqav2": 0.7, "coco_captions": 1.1, "textvqa": 0.4})
    {'general': 0.9}
    """
    return {
        name: fmean(fmean(scores[benchmark] for benchmark in group) for group in groups)
        for name, groups in _AVERAGES.items()
        if all(benchmark in scores for group in groups for benchmark in group)
    }


@dataclass(frozen=True)
class Suite(Mapping[str, Evaluation]):
    """Evaluations by the name of their data set."""

    evaluations: dict[str, Evaluation]

    def __getitem__(self, name: str) -> Evaluation:
        return self.evaluations[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.evaluations)

    def __len__(self) -> int:
        return len(self.evaluations)

    @property
    def averages(self) -> dict[str, float]:
        """The paper's averages that these data sets complete. A benchmark scored twice counts as missing."""
        scored = [(run.benchmark, run.score) for run in self.values() if run.benchmark and run.score is not None]
        counts = Counter(benchmark for benchmark, _ in scored)
        return paper_averages({benchmark: score for benchmark, score in scored if counts[benchmark] == 1})

    def __str__(self) -> str:
        averages = [f"{name} average: {score:.4f}" for name, score in self.averages.items()]
        return "\n".join([f"{name} {evaluation}" for name, evaluation in self.items()] + averages)

    def to_dict(self) -> dict[str, Any]:
        """Give what the top `scores.json` holds, with each data set under its folder's name."""
        return {
            "averages": self.averages,
            "data_sets": {_get_directory_name(name): run.to_dict() for name, run in self.items()},
        }


def evaluate_all(
    model: Any,
    processor: Any,
    data: Mapping[str, Any],
    *,
    out: str | os.PathLike[str] | None = None,
    metric: str | Mapping[str, str] | None = None,
    submission_ids: Mapping[str, Collection[str | int]] | None = None,
    limit: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
    **generate_kwargs: Any,
) -> Suite:
    """Evaluate on each named data set, as `evaluate` does. All the data is checked before any is answered.

    `metric` is one name for all, or names by data set; `submission_ids` is by data set. `out` gets a directory per
    data set, and a `scores.json` with every score and the averages.
    """
    from .processes import Processes
    from .runner import check_options, run_task

    check_options(batch_size, generate_kwargs)
    metrics = metric if isinstance(metric, Mapping) else dict.fromkeys(data, metric)
    if not data:
        raise ValueError("There are no data sets to evaluate.")
    if unknown := [name for name in metrics if name not in data]:
        raise ValueError(f"A metric is named for {unknown}, but the data sets are {list(data)}.")
    if out is not None and len({_get_directory_name(name).casefold() for name in data}) < len(data):
        raise ValueError(f"The data sets {list(data)} need names that give different folder names.")
    tasks = {}
    for name, source in data.items():
        try:
            ids = () if out is None else (submission_ids or {}).get(name)
            task = prepare_task(processor, source, metric=metrics.get(name), limit=limit, seed=seed, submission_ids=ids)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
        tasks[name] = replace(task, name=name)

    processes, suite = Processes(), Suite({})
    directories = {} if out is None else {name: Path(out, _get_directory_name(name)) for name in data}
    options: dict[str, Any] = {"overwrite": overwrite, "batch_size": batch_size, "progress": progress}
    with ExitStack() as locks:
        if out is not None:
            locks.enter_context(processes.lock_directories([Path(out)], "an evaluation"))
            processes.on_first(
                lambda: _check_summary(Path(out), {_get_directory_name(name) for name in data}, overwrite)
            )
            locks.enter_context(processes.lock_directories(directories.values(), "an evaluation"))
            if overwrite:
                # All at once, so that no older results prevent resuming this run after an interruption.
                processes.on_first(lambda: list(map(discard_results, [Path(out), *directories.values()])))
        for name, task in tasks.items():
            suite.evaluations[name] = run_task(
                model, processor, task, out=directories.get(name), generation=generate_kwargs, **options
            )
        if out is not None:
            text = json.dumps(suite.to_dict(), indent=2, ensure_ascii=False)
            processes.on_first(lambda: write_whole(Path(out, SCORES_FILE), [text, "\n"]))
    return suite


def _get_directory_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip(".") or "_"


def _check_summary(out: Path, names: set[str], overwrite: bool) -> None:
    """Reject a directory whose scores the new summary would not repeat. Adding a data set to a suite is allowed."""
    if not overwrite and (out / SCORES_FILE).exists():
        saved = json.loads((out / SCORES_FILE).read_bytes())
        if "data_sets" not in saved or not names >= set(saved["data_sets"]):
            raise FileExistsError(f"{out} holds a finished evaluation of other data sets. {START_AGAIN}")
