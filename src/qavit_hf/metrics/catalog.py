"""The metrics by name, and which one suits a data set."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..examples import Example
from .answer_matching import anls, exact_match, relaxed_accuracy
from .cider_d import CIDER_SCALE, cider
from .scores import References, Scores
from .vqa_accuracy import MIN_ANNOTATORS, vqa, vqa_official

if TYPE_CHECKING:
    import evaluate

EVALUATE_SCRIPT = str(Path(__file__).with_name("qavit_metric.py"))


@dataclass(frozen=True)
class Metric:
    """A metric function, callable as it is, with the rules that it follows and the highest score that it gives."""

    function: Callable[[Iterable[str], References], Scores]
    scorer: str
    maximum: float = 1.0

    def __call__(self, predictions: Iterable[str], references: References) -> Scores:
        return self.function(predictions, references)


METRICS = {
    "vqa": Metric(vqa, "VQA accuracy with the EvalAI normaliser, as in facebookresearch/mmf"),
    "vqa_official": Metric(vqa_official, "VQA accuracy as in GT-Vision-Lab/VQA since 2021"),
    "anls": Metric(anls, "ANLS at threshold 0.5, as in the Robust Reading Competition's script"),
    "relaxed_accuracy": Metric(relaxed_accuracy, "Accuracy within 5% for numbers, as in google-research/pix2struct"),
    "cider": Metric(cider, "CIDEr-D on Penn Treebank tokens, as in pycocoevalcap 1.2", CIDER_SCALE),
    "exact_match": Metric(exact_match, "Exact match after qavit-hf's normalisation"),
}

# Benchmarks scored by votes are absent: some copies of them keep one answer per question, so the answers decide.
_BENCHMARK_METRICS = {
    "stvqa": "anls",
    "docvqa": "anls",
    "infographicvqa": "anls",
    "chartqa": "relaxed_accuracy",
    "coco_captions": "cider",
    "textcaps": "cider",
}
_USUAL_ANNOTATORS = 10


def get_metric(name: str) -> Metric:
    """Look a metric up in `METRICS`; the error for an unknown name lists the known ones."""
    if name not in METRICS:
        raise ValueError(f"Unknown metric {name!r}. Choose from {', '.join(METRICS)}.")
    return METRICS[name]


def default_metric(examples: Sequence[Example], benchmark: str | None = None) -> str:
    """Name the metric that suits the data.

    That is the benchmark's own, else `cider` for captions, `vqa` where the answers are annotators' votes, and
    `exact_match` otherwise. Answers count as votes when every question has ten, or has at least four and some repeat.
    """
    if benchmark in _BENCHMARK_METRICS:
        return _BENCHMARK_METRICS[benchmark]
    captions = sum(example.question is None for example in examples)
    if captions == len(examples):
        return "cider"
    if captions:
        raise ValueError(
            f"The data mixes {captions} captioning examples with {len(examples) - captions} questions, and no metric "
            "suits both. Evaluate them as two data sets, or name a metric."
        )
    labelled = [example.answers for example in examples if example.answers]
    fewest = min(map(len, labelled), default=0)
    repeats = any(len(set(answers)) < len(answers) for answers in labelled)
    if fewest >= (MIN_ANNOTATORS if repeats else _USUAL_ANNOTATORS):
        return "vqa"
    return "vqa" if not labelled and benchmark in {"vqav2", "textvqa", "vizwiz"} else "exact_match"


def load_metric(name: str, **options: Any) -> "evaluate.Metric":
    """Get a metric as an `evaluate` module, offline. `options` go to `evaluate.Metric`.

    >>> load_metric("anls").compute(predictions=["helo"], references=[["hello"]])
    {'anls': 0.8}
    """
    from .qavit_metric import QAViTMetric

    return QAViTMetric(config_name=name, **options)
