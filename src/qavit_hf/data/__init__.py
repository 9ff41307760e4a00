"""Read questions, answers and captions from files, the Hub and `datasets` objects."""

from qavit_hf.data.containers import Examples, ExampleStream
from qavit_hf.data.loading import load_examples
from qavit_hf.data.source import DataError

__all__ = ["DataError", "ExampleStream", "Examples", "load_examples"]
