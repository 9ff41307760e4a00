"""Several data sets, each under a name."""

from collections.abc import Mapping
from typing import Any

from qavit_hf.data.containers import Examples, ExampleStream
from qavit_hf.data.loading import load_examples

Tasks = dict[str, Examples | ExampleStream]


def load_tasks(data: Any, prefer_split: str) -> Tasks:
    """`data` is one source for `load_examples`, or a dict of them by task name."""
    # A DatasetDict is a dict too, but of splits.
    if isinstance(data, Mapping) and not type(data).__module__.startswith("datasets."):
        if not data:
            raise ValueError("The dict of tasks is empty.")
        return {str(name): load_examples(source, prefer_split=prefer_split) for name, source in data.items()}
    examples = load_examples(data, prefer_split=prefer_split)
    return {examples.name: examples}
