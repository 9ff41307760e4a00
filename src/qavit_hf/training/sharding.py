"""Evaluating a model that FSDP has sharded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def gathered(model: Any, reshard_after_forward: bool) -> Iterator[None]:
    """Hold all of the weights on each process.

    Processes generate different numbers of tokens, so a gather in each forward pass would leave some waiting for ever.
    """
    units = [module for module in model.modules() if hasattr(module, "unshard")]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    try:
        yield
    finally:
        for unit in units:
            unit.reshard()
            unit.set_reshard_after_forward(reshard_after_forward, recurse=False)
