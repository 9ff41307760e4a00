"""What the accuracy studies share: their data, the validation split, and paired differences between runs."""

import os
from pathlib import Path
from statistics import fmean

import qavit_hf
from qavit_hf.evaluation import Evaluation, confidence_interval


def data_folder(name: str) -> Path:
    if "QAVIT_TEST_DATA" not in os.environ:
        raise SystemExit(f"Set QAVIT_TEST_DATA to a folder with {name}/train.jsonl and test.jsonl.")
    return Path(os.environ["QAVIT_TEST_DATA"], name)


def read_splits(folder: Path, validation: bool) -> tuple:
    """The examples to train on and to score. For `validation`, the latter are a fifth of the training images."""
    train = qavit_hf.load_examples(folder / "train.jsonl")
    if not validation:
        return train, qavit_hf.load_examples(folder / "test.jsonl")
    # Neighbouring photos often show one room, so whole runs of them are held out.
    images = sorted({example.image for example in train}, key=lambda path: (len(str(path)), str(path)))
    held = {image for index, image in enumerate(images) if index // 20 % 5 == 0}
    parts = ([index for index, one in enumerate(train) if (one.image in held) == side] for side in (False, True))
    return tuple(map(train.take, parts))


def paired_gain(runs: list[Evaluation], base: list[Evaluation]) -> tuple[float, float, float]:
    """The difference and its interval in points, as `compare` gives them, but between means over several runs."""
    gains = [a - b for a, b in zip(_question_scores(runs), _question_scores(base), strict=True)]
    low, high = confidence_interval(gains, [row.image_index for row in runs[0].predictions], (-1, 1))
    return 100 * fmean(gains), 100 * low, 100 * high


def gain(runs: list[Evaluation], base: list[Evaluation]) -> str:
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*paired_gain(runs, base))


def report(name: str, runs: list[Evaluation], base: list[Evaluation] | None) -> None:
    """Print a table's row: the mean score of the runs, their range, and their gain over `base`."""
    scores = [100 * run.score for run in runs]
    spread = f" ({min(scores):.1f} to {max(scores):.1f})" if len(runs) > 1 else ""
    difference = "" if base is None or runs is base else gain(runs, base)
    print(f"| {name} | {fmean(scores):.1f}{spread} | {difference} |", flush=True)


def _question_scores(runs: list[Evaluation]) -> list[float]:
    return [fmean(row.score for row in rows) for rows in zip(*(run.predictions for run in runs), strict=True)]
