"""Measure the time and the peak memory of `load_examples` as a data set grows.

    python benchmarks/data_index.py                                # JSON Lines, up to three million examples
    python benchmarks/data_index.py --format vqav2 --sizes 443757  # the official layout, at its training size

Every example has its own question and ten answers, and every five share an image. Each size runs in a new process.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

QUESTIONS_PER_IMAGE = 5
LINKS_PER_FILE = 1000


def image_name(number: int) -> str:
    return f"COCO_train2014_{number // QUESTIONS_PER_IMAGE:012d}.jpg"


def write_images(folder: Path, size: int) -> None:
    """Indexing only looks for the files, so links to a few bytes will do."""
    for number in range(0, size, QUESTIONS_PER_IMAGE):
        if number % LINKS_PER_FILE == 0:
            original = folder / image_name(number)
            original.write_bytes(b"image")
        else:
            os.link(original, folder / image_name(number))


def write_list(path: Path, key: str, records: Iterable[str]) -> None:
    with path.open("w") as file:
        file.write(f'{{"{key}": [')
        file.writelines(f"{',' * bool(number)}{record}" for number, record in enumerate(records))
        file.write("]}")


def write_data(folder: Path, size: int, layout: str) -> Path:
    rng = random.Random(0)
    pool = [[f"answer {rng.randrange(30_000)}" for _ in range(10)] for _ in range(5000)]

    def asked(n: int) -> str:
        return f'"question_id": {n}, "question": "What is written on the sign number {n}?"'

    if layout == "jsonl":
        path, answers = folder / "data.jsonl", [json.dumps(ten) for ten in pool]
        with path.open("w") as file:
            for n in range(size):
                file.write(f'{{{asked(n)}, "image": "{image_name(n)}", "answers": {answers[n % len(pool)]}}}\n')
        return path
    answers = [json.dumps([{"answer": a, "answer_confidence": "yes", "answer_id": 1} for a in ten]) for ten in pool]
    path = folder / "v2_OpenEnded_mscoco_train2014_questions.json"
    write_list(path, "questions", (f'{{{asked(n)}, "image_id": {n // QUESTIONS_PER_IMAGE}}}' for n in range(size)))
    labels = (f'{{"question_id": {n}, "answers": {answers[n % len(pool)]}}}' for n in range(size))
    write_list(folder / "v2_mscoco_train2014_annotations.json", "annotations", labels)
    return path


def measure(path: str) -> None:
    # As in the `qavit` command, this keeps torch's own memory out of the figure.
    import _qavit_command  # noqa: F401
    from qavit_hf.data import load_examples

    start = time.process_time()
    size = len(load_examples(path))
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"| {size:,} | {seconds:.1f} | {seconds / size * 1e6:.1f} | {peak / 1e9:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", choices=("jsonl", "vqav2"), default="jsonl")
    parser.add_argument("--sizes", type=int, nargs="+", default=[300_000, 3_000_000])
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.measure)
        return
    print("| Examples | CPU seconds | Microseconds each | Peak GB |\n|---:|---:|---:|---:|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder), max(args.sizes))
        for size in args.sizes:
            path = write_data(Path(folder), size, args.format)
            subprocess.run([sys.executable, __file__, "--measure", str(path)], check=True)


if __name__ == "__main__":
    main()
