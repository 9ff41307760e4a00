"""The training tasks: checked, and given their shares."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from qavit_hf.data import DataError, Examples, ExampleStream
from qavit_hf.data.captions import caption_prompt
from qavit_hf.data.source import list_problems
from qavit_hf.data.tasks import Tasks
from qavit_hf.examples import Example


def task_shares(tasks: Tasks, exponent: float, weights: Mapping[str, float] | None) -> dict[str, float]:
    """The share of the draws that each task gets."""
    if weights is None:
        if streams := [name for name, task in tasks.items() if isinstance(task, ExampleStream)]:
            if len(tasks) > 1:
                raise ValueError(f"The stream {streams[0]!r} has no size to sample by. Set `task_weights`.")
            return {streams[0]: 1.0}
        weights = {name: len(task) ** exponent for name, task in tasks.items() if isinstance(task, Examples)}
    if weights.keys() != tasks.keys():
        raise ValueError(f"task_weights names {sorted(weights)}, but the tasks are {sorted(tasks)}.")
    if not all(0 <= weight < math.inf for weight in weights.values()) or not any(weights.values()):
        raise ValueError(f"Task weights must be 0 or more, and one must be above 0: {dict(weights)}.")
    return {name: weights[name] / sum(weights.values()) for name in tasks}


@dataclass
class TextCheck:
    """Finds what the processor would refuse, and keeps the length of the longest answer in tokens."""

    processor: Any
    longest_answer: int = 0

    def __post_init__(self) -> None:
        self._question = _remembering(self.processor.check_question)
        self._caption_prompt = _remembering(lambda _: self.processor.check_question(caption_prompt(0, 0), False))
        self._answer = _remembering(self.processor.check_answer)

    def question_fault(self, example: Example) -> str | None:
        result = self._caption_prompt("") if example.question is None else self._question(example.question)
        prefix = "It is a caption. " if example.question is None else ""
        return f"{prefix}{result}" if isinstance(result, ValueError) else None

    def fault(self, example: Example) -> str | None:
        if not example.answers:
            return "It has no answer to train on."
        results = [self._answer(answer) for answer in dict.fromkeys(example.answers)]
        self.longest_answer = max([self.longest_answer, *(size for size in results if isinstance(size, int))])
        faults = (str(result) for result in results if isinstance(result, ValueError))
        return self.question_fault(example) or next(faults, None)

    def check(self, tasks: Tasks) -> None:
        """Report the bad rows of every task together. A stream's are met when it is read."""
        problems = []
        for name, task in tasks.items():
            if isinstance(task, Examples):
                if not task:
                    raise ValueError(f"The task {name!r} has no examples.")
                faults = enumerate(map(self.fault, task))
                problems += [f"{task.where(index)}: {fault}" for index, fault in faults if fault]
        if problems:
            raise DataError(f"{len(problems):,} rows cannot be trained on:\n{list_problems(problems)}", problems)


def _remembering(check: Callable[[str], Any]) -> Callable[[str], Any]:
    @functools.lru_cache(maxsize=2**17)
    def result(text: str) -> Any:
        try:
            return check(text)
        except ValueError as error:
            return error.with_traceback(None)

    return result
