"""Getting a run's cues ready before its first step."""

import itertools
import warnings
from typing import Any

from qavit_hf.data import Examples
from qavit_hf.data.source import Origin
from qavit_hf.data.tasks import Tasks
from qavit_hf.evaluation.task import attach_cues


def prepare_cues(processor: Any, tasks: Tasks, evaluation: Tasks, progress: bool) -> Tasks:
    """Index `tasks` for the reference cue, extract the cues of both, and return `tasks` with theirs.

    A stream's cues are extracted as it is read.
    """
    if "reference" in processor.cues and tasks:
        _index(processor.cue_extractor, tasks, progress)
    cued = dict(tasks)
    for name, task in tasks.items():
        if isinstance(task, Examples):
            origin, rows = Origin(name, name), list(range(len(task)))
            cued[name] = Examples(attach_cues(processor, task, progress), rows, [origin] * len(task), origin)
    for task in evaluation.values():
        if isinstance(task, Examples):
            attach_cues(processor, task, progress)
    return cued


def _index(extractor: Any, tasks: Tasks, progress: bool) -> None:
    listed = [task for task in tasks.values() if isinstance(task, Examples)]
    if listed:
        extractor.build_index(itertools.chain(*listed), progress=progress)
    if streams := [name for name, task in tasks.items() if not isinstance(task, Examples)]:
        problem = f"The stream {streams[0]!r} is not indexed for the reference cue, since it may be too long to read"
        if extractor.index is None:
            raise ValueError(f"{problem}. Give an index: --index DIR, or `processor.cue_extractor.build_index(data)`.")
        warnings.warn(f"{problem}.", stacklevel=2)
