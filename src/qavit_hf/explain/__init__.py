"""Pictures of where the tower looks: the paper's Figures 1 and 6."""

from qavit_hf.explain.explaining import Explanation, explain_answers
from qavit_hf.explain.maps import AnswerMaps, HeatMap

__all__ = ["AnswerMaps", "Explanation", "HeatMap", "explain_answers"]
