"""The processes that work together: torch.distributed's default group, or this process alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import torch.distributed as distributed

from ..locking import lock_directory

Result = TypeVar("Result")


class Processes:
    """Runs steps on every process, so that all get the results or all get the error. None is left waiting."""

    def __init__(self) -> None:
        joined = distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if joined else 0
        self.count = distributed.get_world_size() if joined else 1

    def gather(self, step: Callable[[], Result]) -> list[Result]:
        """Run `step` on each process and give every process all the results, by rank."""
        if self.count == 1:
            return [step()]
        result, failure = None, None
        try:
            result = step()
        except Exception as error:
            failure = error
        # Only the message travels, since not every exception survives pickling.
        outcomes: list = [None] * self.count
        distributed.all_gather_object(outcomes, (result, failure and f"{type(failure).__name__}: {failure}"))
        if failure:
            raise failure
        for rank, (_, message) in enumerate(outcomes):
            if message:
                raise ChildProcessError(f"Process {rank} failed with {message}")
        return [result for result, _ in outcomes]

    def on_first(self, step: Callable[[], Result]) -> Result:
        """Run `step` on the first process alone and give every process its result."""
        results: list = self.gather(lambda: step() if self.rank == 0 else None)
        return results[0]

    @contextmanager
    def lock_directories(self, directories: Iterable[Path], activity: str) -> Iterator[None]:
        """Hold `lock_directory` in the first process, for all of them. If it is refused, every process raises."""
        with ExitStack() as stack:
            self.on_first(lambda: [stack.enter_context(lock_directory(path, activity)) for path in directories])
            yield
