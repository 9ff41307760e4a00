"""Answer a data set's questions, score the answers, and compare runs.

Importing this package does not import torch: reading and comparing results needs no model.
"""

from .comparison import Comparison, compare
from .comparison_page import write_comparison_page
from .evaluator import evaluate
from .intervals import confidence_interval
from .results import Evaluation, Prediction, SubsetScore
from .suite import Suite, evaluate_all, paper_averages

__all__ = [
    "Comparison",
    "Evaluation",
    "Prediction",
    "SubsetScore",
    "Suite",
    "compare",
    "confidence_interval",
    "evaluate",
    "evaluate_all",
    "paper_averages",
    "write_comparison_page",
]
