"""The benchmarks' metrics, following their official scorers. Nothing here needs torch, Java or a network.

Each metric takes one prediction and one list of references per row, and returns `Scores`:

    >>> anls(["helo"], [["hello"]]).score
    0.8
"""

from .answer_matching import anls, exact_match, relaxed_accuracy
from .catalog import EVALUATE_SCRIPT, METRICS, Metric, default_metric, get_metric, load_metric
from .cider_d import cider
from .ptb_tokenizer import tokenize_caption
from .scores import Scores
from .vqa_accuracy import vqa, vqa_official

__all__ = [
    "EVALUATE_SCRIPT",
    "METRICS",
    "Metric",
    "Scores",
    "anls",
    "cider",
    "default_metric",
    "exact_match",
    "get_metric",
    "load_metric",
    "relaxed_accuracy",
    "tokenize_caption",
    "vqa",
    "vqa_official",
]
