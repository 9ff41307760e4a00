"""One writer for each output directory."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

# The owner is described in a file of its own, because Windows denies reads of a locked file.
LOCK_FILE, OWNER_FILE = ".qavit.lock", ".qavit.lock.owner"


@contextmanager
def lock_directory(directory: Path, activity: str) -> Iterator[None]:
    """Create `directory` and hold its lock, which the operating system releases if the process is killed.

    Args:
        activity: Describes this writer in the error that a second one gets, such as `"a training run"`.

    Raises:
        FileExistsError: Another writer holds the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock, owner_path = FileLock(directory / LOCK_FILE), directory / OWNER_FILE
    try:
        lock.acquire(blocking=False)
    except Timeout:
        owner = "another run"
        with suppress(FileNotFoundError):
            owner = owner_path.read_text(encoding="utf-8") or owner
        raise FileExistsError(
            f"The output directory {directory} is in use by {owner}. Wait for it to finish, or choose another."
        ) from None
    try:
        # The command's arguments are omitted: they may contain a token.
        process = f"{Path(sys.argv[0]).name}, PID {os.getpid()} on {socket.gethostname()}"
        owner_path.write_text(f"{activity} ({process}, since {datetime.now():%Y-%m-%d %H:%M:%S})", encoding="utf-8")
        yield
    finally:
        owner_path.unlink(missing_ok=True)
        # Windows cannot unlink an open file; there, `release` removes it.
        with suppress(OSError):
            (directory / LOCK_FILE).unlink()
        lock.release()


def check_unlocked(directory: Path) -> None:
    """Raise the error of `lock_directory` early, before data or a model is loaded. Only rank 0 of a launch checks."""
    if os.environ.get("RANK", "0") == "0" and (directory / LOCK_FILE).exists():
        with lock_directory(directory, "a run that is starting"):
            pass
