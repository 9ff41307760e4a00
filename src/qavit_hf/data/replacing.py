"""Write a file so that no reader sees a part of it, even if the writer is killed."""

import glob
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_leftovers(path: Path) -> None:
    """Remove the scratch files that killed writers of `path` have left."""
    for scratch in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 32}.partial"):
        scratch.unlink()
