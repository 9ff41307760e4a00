"""Evaluate a model on one data set."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from .results import Evaluation
from .task import prepare_task


def evaluate(
    model: Any,
    processor: Any,
    data: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    metric: str | None = None,
    benchmark: str | None = None,
    ids: Collection[str | int] | None = None,
    types: Collection[str] | None = None,
    subsets: Mapping[str, Collection[str | int]] | None = None,
    submission_ids: Collection[str | int] | None = None,
    limit: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
    **generate_kwargs: Any,
) -> Evaluation:
    """Answer each question once and score the answers.

    Under torch.distributed, call this on every process with the same model and the whole data. The processes share
    the work and all get the result. The model's train or eval mode and torch's random state are left as found.

    Args:
        data: Anything that `load_examples` takes. A stream is read into memory, up to `limit`.
        out: A directory for `predictions.jsonl`, `scores.json` and the benchmark's `submission.json`. The same call
            resumes an interrupted run there, or returns a finished one. A directory that another run is writing, or
            that has results of other weights, settings or data, is refused. With `None`, nothing is written.
        metric: A name in `METRICS`. By default, the one that suits the data.
        benchmark: The benchmark that the data comes from, if its layout does not tell.
        ids: Answer only the questions with these ids.
        types: Answer only the questions of these types.
        subsets: Named collections of ids, each of which also gets a score of its own.
        submission_ids: All ids that the server requires. For VQAv2, by default those of the official test2015 file.
        limit: Answer only the first questions.
        seed: Fixes the caption prompts and any sampling.
        overwrite: Discard the results in `out` and start again.
        **generate_kwargs: For `generate`, such as `num_beams`; also `question_strength`. By default,
            `max_new_tokens` fits the longest reference.
    """
    from .processes import Processes
    from .runner import check_options, run_task

    check_options(batch_size, generate_kwargs)
    task = prepare_task(
        processor,
        data,
        metric=metric,
        benchmark=benchmark,
        ids=ids,
        types=types,
        subsets=subsets,
        limit=limit,
        seed=seed,
        submission_ids=() if out is None else submission_ids,
    )
    directory = None if out is None else Path(out)
    with Processes().lock_directories([directory] if directory else [], "an evaluation"):
        return run_task(
            model,
            processor,
            task,
            out=directory,
            overwrite=overwrite,
            batch_size=batch_size,
            progress=progress,
            generation=generate_kwargs,
        )
