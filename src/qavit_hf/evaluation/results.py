"""An evaluation's results, and the folder that holds them."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ..data.replacing import remove_leftovers, replacing
from ..metrics import get_metric
from .intervals import CONFIDENCE, confidence_interval
from .selection import select
from .submissions import build_submission

PREDICTIONS_FILE = "predictions.jsonl"
SCORES_FILE = "scores.json"
SUBMISSION_FILE = "submission.json"


@dataclass(frozen=True, slots=True)
class Prediction:
    """One question's answer: a line of `predictions.jsonl`.

    Attributes:
        question: As asked; for a captioning example, the prompt that was drawn.
        probability: The model's probability of the answer's tokens.
        image: The image's path or URL, or `None` if it has neither.
        image_index: Equal for the questions that share an image.
        score: By the evaluation's metric; `None` without references.
        cues: Those of the image, before any were cut to fit. A model that reads none has no such field in the file.
        truncated: Whether the prediction reached the generation limit; `None` if that was not recorded.
    """

    id: str | int
    question: str
    prediction: str
    references: tuple[str, ...]
    probability: float
    image: str | None
    image_index: int
    type: str | None = None
    score: float | None = None
    cues: dict[str, list[str]] | None = field(default=None, hash=False)
    truncated: bool | None = None


@dataclass(frozen=True)
class SubsetScore:
    """The mean score of some questions and its 95% interval, with how many were scored."""

    score: float | None
    interval: tuple[float, float] | None
    questions: int

    def __str__(self) -> str:
        if self.score is None or self.interval is None:
            return "no score, since the questions have no reference answers"
        return f"{self.score:.4f} (95% interval {self.interval[0]:.4f} to {self.interval[1]:.4f}, n = {self.questions})"


@dataclass(frozen=True)
class Evaluation:
    """A model's answers to one data set, and their scores.

    Attributes:
        score: On 0..1, or unscaled CIDEr; `None` if no question has references.
        interval: The score's 95% confidence interval.
        by_type: The score of each question type that the data names.
        subsets: The score of each subset that `evaluate` was given.
        settings: The model, data, prompt and decoding that gave the answers.
        predictions: One per question, in the data's order.
        submission_ids: The ids that the server requires. Those without a prediction are submitted with an empty one.
    """

    metric: str
    score: float | None
    interval: tuple[float, float] | None
    benchmark: str | None
    by_type: dict[str, SubsetScore] = field(repr=False)
    subsets: dict[str, SubsetScore] = field(repr=False)
    settings: dict[str, Any] = field(repr=False)
    predictions: list[Prediction] = field(repr=False)
    submission_ids: Sequence[str | int] = field(default=(), repr=False, compare=False)

    @property
    def truncated_count(self) -> int | None:
        """The number of predictions that reached the generation limit; `None` if that was not recorded."""
        flags = [row.truncated for row in self.predictions]
        return None if None in flags else flags.count(True)

    @classmethod
    def of(
        cls,
        predictions: Sequence[Prediction],
        metric: str,
        *,
        benchmark: str | None = None,
        subsets: Mapping[str, Collection[str | int]] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> "Evaluation":
        """Score the predictions that have references."""
        rows = list(predictions)
        if labelled := [index for index, row in enumerate(rows) if row.references]:
            scores = get_metric(metric)([rows[i].prediction for i in labelled], [rows[i].references for i in labelled])
            for index, score in zip(labelled, scores.rows, strict=True):
                rows[index] = replace(rows[index], score=score)
        types = defaultdict(list)
        for index in labelled:
            if (kind := rows[index].type) is not None:
                types[kind].append(rows[index])
        overall = _summarize(rows, metric)
        return cls(
            metric=metric,
            score=overall.score,
            interval=overall.interval,
            benchmark=benchmark,
            by_type={kind: _summarize(types[kind], metric) for kind in sorted(types)},
            subsets={name: _summarize(select(rows, ids=ids), metric) for name, ids in (subsets or {}).items()},
            settings=dict(settings or {}),
            predictions=rows,
        )

    def subset(self, *, ids: Collection[str | int] | None = None, types: Collection[str] | None = None) -> SubsetScore:
        """Score the questions with these ids and types. CIDEr keeps the whole evaluation's n-gram weights."""
        return _summarize(select(self.predictions, ids=ids, types=types), self.metric)

    def __str__(self) -> str:
        overall = f"{self.metric}: {SubsetScore(self.score, self.interval, len(self._scored))}"
        return "\n".join([overall, *(f"  {name}: {subset}" for name, subset in self.subsets.items())])

    @property
    def _scored(self) -> list[Prediction]:
        return [row for row in self.predictions if row.score is not None]

    def to_dict(self) -> dict[str, Any]:
        """Give what `scores.json` holds: everything but the predictions."""
        return {
            "metric": self.metric,
            "score": self.score,
            "interval": self.interval,
            "confidence": CONFIDENCE,
            "scorer": get_metric(self.metric).scorer,
            "benchmark": self.benchmark,
            "questions": len(self.predictions),
            "scored": len(self._scored),
            "truncated": self.truncated_count,
            "images": len({row.image_index for row in self.predictions}),
            "by_type": {name: asdict(subset) for name, subset in self.by_type.items()},
            "subsets": {name: asdict(subset) for name, subset in self.subsets.items()},
            "settings": self.settings,
        }

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the predictions, the scores, and the submission file if the benchmark has a server."""
        folder = Path(folder)
        if (folder / SCORES_FILE).exists():
            raise FileExistsError(f"{folder} already holds an evaluation. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        rows = ({k: v for k, v in asdict(row).items() if k != "cues" or v} for row in self.predictions)
        write_whole(folder / PREDICTIONS_FILE, (json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        self.save_submission(folder)
        # Last, since its presence marks the evaluation as finished.
        write_whole(folder / SCORES_FILE, [json.dumps(self.to_dict(), indent=2, ensure_ascii=False), "\n"])

    def save_submission(self, directory: Path) -> None:
        """Write `submission.json`, if the benchmark has a server."""
        if entries := build_submission(self.benchmark, self.predictions, self.submission_ids):
            write_whole(directory / SUBMISSION_FILE, [json.dumps(entries)])

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Evaluation":
        """Read a finished evaluation."""
        folder = Path(folder)
        if not (folder / SCORES_FILE).is_file():
            raise FileNotFoundError(f"{folder} holds no finished evaluation: it has no {SCORES_FILE}.")
        try:
            saved = json.loads((folder / SCORES_FILE).read_bytes())
            if "data_sets" in saved:
                raise ValueError(f"it holds several data sets, in the folders {', '.join(saved['data_sets'])}")
            rows = map(json.loads, (folder / PREDICTIONS_FILE).read_bytes().splitlines())
            predictions = [Prediction(**row | {"references": tuple(row["references"])}) for row in rows]
            if len(predictions) != saved["questions"]:
                raise ValueError(f"{PREDICTIONS_FILE} has {len(predictions)} of {saved['questions']} questions")
            return cls(
                metric=saved["metric"],
                score=saved["score"],
                interval=saved["interval"] and tuple(saved["interval"]),
                benchmark=saved["benchmark"],
                by_type=_read_subsets(saved["by_type"]),
                subsets=_read_subsets(saved["subsets"]),
                settings=saved["settings"],
                predictions=predictions,
            )
        except KeyError as error:
            raise ValueError(f"Cannot read {folder} as an evaluation: {error} is missing.") from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot read {folder} as an evaluation: {error}.") from error


def write_whole(path: Path, pieces: Iterable[str]) -> None:
    """Write a text file so that an interruption leaves all of it or none."""
    with replacing(path) as unfinished, unfinished.open("w", encoding="utf-8") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
    remove_leftovers(path)


def _summarize(predictions: Sequence[Prediction], metric: str) -> SubsetScore:
    scores = [row.score for row in predictions if row.score is not None]
    if not scores:
        return SubsetScore(None, None, 0)
    images = [row.image_index for row in predictions if row.score is not None]
    return SubsetScore(fmean(scores), confidence_interval(scores, images, (0, get_metric(metric).maximum)), len(scores))


def _read_subsets(saved: dict[str, dict[str, Any]]) -> dict[str, SubsetScore]:
    return {
        name: SubsetScore(row["score"], row["interval"] and tuple(row["interval"]), row["questions"])
        for name, row in saved.items()
    }
