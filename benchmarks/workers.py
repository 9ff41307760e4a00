"""Timing several programs in turns, each in a process of its own, so that a change in the machine reaches them all.

A worker gets its job as JSON in its last argument. It prints a line when it is ready. For each line that it then reads,
it does the next round of the job and prints a line. Anything else that it has to say goes to standard error.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

QUESTIONS = [
    "What is on the table?",
    "How many chairs are there?",
    "What colour is the wall behind the sofa?",
    "Is the lamp on?",
    "What does the sign say?",
]
WARM_UP_ROUNDS = 2


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def cell(self, per: int = 1) -> str:
        return f"{self.median / per:.3f} ({min(self.seconds) / per:.3f}-{max(self.seconds) / per:.3f})"


def new_photos(folder: Path, count: int, size: tuple[int, int] = (560, 425), seed: int = 0) -> list[str]:
    """JPEG files of blurred colour blocks, all different."""
    generator, paths = np.random.default_rng(seed), [str(folder / f"{seed}-{index}.jpg") for index in range(count)]
    for path in paths:
        blocks = generator.integers(0, 256, (24, 32, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC).save(path)
    return paths


def take_turns(workers: dict[str, tuple[list[str], dict]], rounds: int) -> dict[str, Timing]:
    """Time each worker's rounds after the warm-up. `workers` gives a command and a job for each name."""
    timings = {name: Timing() for name in workers}
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        processes = {}
        for name, (command, job) in workers.items():
            processes[name] = subprocess.Popen([*command, json.dumps(job)], **pipes)
            stack.callback(processes[name].kill)
        for name, process in processes.items():
            _await(name, process)
        for turn in range(rounds):
            for name, process in processes.items():
                started = time.perf_counter()
                print(file=process.stdin)
                _await(name, process)
                if turn >= WARM_UP_ROUNDS:
                    timings[name].seconds.append(time.perf_counter() - started)
                timings[name].peak_bytes = memory(process.pid, "VmHWM")
    return timings


def _await(name: str, process: subprocess.Popen) -> None:
    if not process.stdout.readline():
        raise SystemExit(f"The worker {name!r} stopped.")


def turns() -> Iterator[None]:
    """For a worker: report to the timer, and yield when it is this worker's turn."""
    while True:
        print(file=sys.__stdout__, flush=True)
        if not sys.stdin.readline():
            raise SystemExit
        yield


def memory(process: int | str = "self", kind: str = "VmRSS") -> int:
    """A process's resident bytes on Linux; `VmHWM` is their peak."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process}/status").read_text().splitlines())
    return int(status[kind].split()[0]) * 1024
