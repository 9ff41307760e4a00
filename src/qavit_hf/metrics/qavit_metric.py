"""The metrics as one `evaluate` module, whose configuration name picks the metric.

`evaluate.load` copies this file elsewhere and scans it, so its imports are absolute and one to a line.
"""

from typing import Any

import datasets
import evaluate

from qavit_hf.metrics.catalog import get_metric


class QAViTMetric(evaluate.Metric):
    """`compute(predictions=..., references=...)` returns `{name: score}`; `per_row=True` adds `{name}_rows`."""

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description=get_metric(self.config_name).scorer,
            citation="",
            inputs_description="predictions: one string per row. references: a list of strings, or one, per row.",
            features=[
                datasets.Features(predictions=text, references=datasets.List(text)),
                datasets.Features(predictions=text, references=text),
            ],
        )

    def _compute(self, predictions: list[str], references: list[Any], per_row: bool = False) -> dict[str, Any]:
        scores = get_metric(self.config_name)(predictions, references)
        rows = {f"{self.config_name}_rows": list(scores.rows)} if per_row else {}
        return {self.config_name: scores.score, **rows}
