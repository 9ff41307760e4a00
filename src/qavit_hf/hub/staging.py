"""Atomic saves: write files into a staging directory, then move them into the output directory."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from qavit_hf.hub import files

# A loader fails without its entry file. These are removed first, in reverse order, and installed last.
_ENTRY_FILES = (files.CUE_CONFIG, files.PROCESSOR_CONFIG, files.ADAPTER_CONFIG, files.CONFIG)
# These are never absent: a README can hold the user's text, and without `processor_config.json`, `AutoProcessor` falls
# back to the host's processor class.
_REPLACED_IN_ONE_STEP = (files.README, files.PROCESSOR_CONFIG)
# The leading underscore excludes it from a concurrent `Trainer` upload.
_LOCK_NAME = "_saving.lock"
_BACKUP_DIRECTORY = f"{files.PRIVATE_DIRECTORY}/old"


@contextmanager
def stage_files(output_directory: Path) -> Iterator[Path]:
    """Yield an empty directory whose files replace those of `output_directory` when the block succeeds.

    An exception leaves the previous files. A killed process leaves those, the new ones, or a directory that fails to
    load. Files are renamed and never rewritten, so memory maps of the previous ones stay valid. Concurrent saves into
    one directory run in sequence.
    """
    if output_directory.is_file():
        raise NotADirectoryError(f"Cannot save into {output_directory}, which is a file.")
    output_directory.mkdir(parents=True, exist_ok=True)
    staging_directory = output_directory / files.PRIVATE_DIRECTORY / "new"
    backup_directory = output_directory / _BACKUP_DIRECTORY
    with FileLock(output_directory / _LOCK_NAME):
        try:
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir(parents=True)
            yield staging_directory
            _commit_files(staging_directory, backup_directory, output_directory)
            # Windows cannot delete a memory-mapped file. The next save does.
            shutil.rmtree(backup_directory, ignore_errors=True)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
            with suppress(OSError):
                (output_directory / _LOCK_NAME).unlink()
            with suppress(OSError):
                for directory in (Path(files.PRIVATE_DIRECTORY), *Path(files.PRIVATE_DIRECTORY).parents[:-1]):
                    (output_directory / directory).rmdir()


def has_interrupted_save(directory: Path) -> bool:
    """Whether a process was killed while it replaced the files of `directory`."""
    return (directory / _BACKUP_DIRECTORY).is_dir()


def _commit_files(staging_directory: Path, backup_directory: Path, output_directory: Path) -> None:
    paths = filter(Path.is_file, staging_directory.rglob("*"))
    new_names = sorted((path.relative_to(staging_directory).as_posix() for path in paths), key=_get_install_order)
    replaced_names = {*new_names, *files.list_superseded_files(output_directory, new_names)}
    old_names = sorted((name for name in replaced_names if (output_directory / name).is_file()), key=_get_install_order)
    shutil.rmtree(backup_directory, ignore_errors=True)
    backup_directory.mkdir(exist_ok=True)
    backed_up: list[str] = []
    installed: list[str] = []
    try:
        for name in reversed(old_names):
            (shutil.copyfile if name in _REPLACED_IN_ONE_STEP else _move_file)(
                output_directory / name, backup_directory / name
            )
            backed_up.insert(0, name)
            if name == files.PROCESSOR_CONFIG and name in new_names:
                _invalidate_processor(staging_directory, output_directory)
        if files.PROCESSOR_CONFIG in new_names and files.PROCESSOR_CONFIG not in old_names:
            installed.append(files.PROCESSOR_CONFIG)
            _invalidate_processor(staging_directory, output_directory)
        for name in new_names:
            _move_file(staging_directory / name, output_directory / name)
            installed.insert(0, name)
    except BaseException:
        for name in installed:
            if name not in backed_up or name not in _REPLACED_IN_ONE_STEP:
                (output_directory / name).unlink(missing_ok=True)
        for name in backed_up:
            _move_file(backup_directory / name, output_directory / name)
        shutil.rmtree(backup_directory)
        raise


def _invalidate_processor(staging_directory: Path, output_directory: Path) -> None:
    """Install a `processor_config.json` that selects the processor class, which then fails to load it."""
    config = files.read_json(staging_directory / files.PROCESSOR_CONFIG)
    config.pop("qavit", None)
    placeholder = staging_directory / "placeholder.json"
    placeholder.write_text(json.dumps(config), encoding="utf-8")
    placeholder.replace(output_directory / files.PROCESSOR_CONFIG)


def _get_install_order(name: str) -> tuple[int, str]:
    return _ENTRY_FILES.index(name) if name in _ENTRY_FILES else -1, name


def _move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
