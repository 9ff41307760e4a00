"""A run's directory: which checkpoints are complete, and what may be resumed or replaced."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qavit_hf.hub.files import find_reference_index
from qavit_hf.locking import check_unlocked

# The pending marker is a checkpoint's first file, and is renamed after its last. This distinguishes an interrupted
# checkpoint from a complete one, and both from one that another program wrote.
_COMPLETE_MARKER, _PENDING_MARKER = "run.json", "run.json.part"
_DISCARDED = ".discarded-checkpoint"
_MODEL_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json", "trained.safetensors")


def _parse_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def list_checkpoints(directory: Path) -> list[Path]:
    """The directory's checkpoints, complete or not, oldest first."""
    paths = [path for path in directory.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdecimal()]
    return sorted(filter(Path.is_dir, paths), key=_parse_step)


def list_complete_checkpoints(directory: Path) -> list[Path]:
    return [path for path in list_checkpoints(directory) if (path / _COMPLETE_MARKER).is_file()]


def _is_incomplete(checkpoint: Path) -> bool:
    return not (checkpoint / _COMPLETE_MARKER).exists() and (
        (checkpoint / _PENDING_MARKER).exists() or not any(checkpoint.iterdir())
    )


def begin_checkpoint(checkpoint: Path, identity: Mapping[str, Any]) -> None:
    """Mark a checkpoint as being written, and record what a run must share with this one to resume from it."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / _PENDING_MARKER).write_text(json.dumps(identity, indent=2) + "\n", encoding="utf-8")
    (checkpoint / _COMPLETE_MARKER).unlink(missing_ok=True)


def mark_checkpoint_complete(checkpoint: Path) -> None:
    os.replace(checkpoint / _PENDING_MARKER, checkpoint / _COMPLETE_MARKER)


def _remove_checkpoint(checkpoint: Path) -> None:
    """Rename first, so that a kill cannot leave half a checkpoint under its name."""
    discarded = checkpoint.with_name(_DISCARDED)
    shutil.rmtree(discarded, ignore_errors=True)
    shutil.rmtree(checkpoint.rename(discarded))


def prune_checkpoints(newest: Path, keep: int | None, best: str | None) -> None:
    """Of the complete checkpoints up to `newest`, keep the last `keep` and the best."""
    earlier = [path for path in list_complete_checkpoints(newest.parent) if _parse_step(path) <= _parse_step(newest)]
    for checkpoint in earlier[:-keep] if keep and keep > 0 else []:
        if best is None or checkpoint.name != Path(best).name:
            _remove_checkpoint(checkpoint)


def continues_run(directory: Path, checkpoint: Path | None) -> bool:
    """Whether starting from `checkpoint` goes on with the run in `directory`."""
    return checkpoint is not None and checkpoint.resolve().parent == directory.resolve()


def starting_point(directory: Path, resume: bool | str | os.PathLike[str] | None, overwrite: bool) -> Path | None:
    """As `find_checkpoint`, for a caller that does not hold the lock of `directory` yet."""
    check_unlocked(directory)
    return find_checkpoint(directory, resume, overwrite)


def find_checkpoint(directory: Path, resume: bool | str | os.PathLike[str] | None, overwrite: bool) -> Path | None:
    """The checkpoint to go on from, or `None` to start. Raises if that would replace earlier work unasked."""
    complete = list_complete_checkpoints(directory)
    checkpoint = complete[-1] if resume and complete else None
    if resume and resume is not True:
        checkpoint = Path(resume)
        if not (checkpoint / _COMPLETE_MARKER).is_file():
            raise ValueError(f"{resume} is not a whole checkpoint of a QAViTTrainer run.")
    if overwrite or continues_run(directory, checkpoint):
        return checkpoint
    others = [path for path in list_checkpoints(directory) if not _is_incomplete(path)]
    if others or any(_list_model_files(directory)):
        content = "a training run" if complete else f"{others[0].name} of another program" if others else "a model"
        resume_advice = "go on with it (--resume, or `train(resume_from_checkpoint=True)`), " if complete else ""
        raise FileExistsError(
            f"{directory} holds {content} already. Choose another directory, {resume_advice}"
            "or replace it (--overwrite-output-dir, or `overwrite_output_dir=True`)."
        )
    if find_reference_index(directory):
        raise FileExistsError(
            f"{directory} holds a reference index, which the run would replace. Choose another directory, and "
            "give this one as --index to use it."
        )
    return checkpoint


def clear_directory(directory: Path, checkpoint: Path | None) -> None:
    """Delete the files that would conflict with a run from `checkpoint`, once `find_checkpoint` has allowed it."""
    is_same_run = continues_run(directory, checkpoint)
    for file in [] if is_same_run else _list_model_files(directory):
        file.unlink()
    for path in list_checkpoints(directory):
        if not is_same_run or _is_incomplete(path):
            _remove_checkpoint(path)


def _list_model_files(directory: Path) -> list[Path]:
    return [file for pattern in _MODEL_FILES for file in directory.glob(pattern)]


def read_identity(checkpoint: Path) -> dict[str, Any]:
    """Return the `identity` that `begin_checkpoint` recorded in a complete checkpoint."""
    return json.loads((checkpoint / _COMPLETE_MARKER).read_bytes())
