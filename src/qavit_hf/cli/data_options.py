"""The options that every command with data shares."""

import argparse
import os
import re
import warnings
from collections.abc import Callable

from qavit_hf.data import DataError, Examples, ExampleStream, load_examples
from qavit_hf.data.source import list_problems
from qavit_hf.examples import Example

_NAMED = re.compile(r"([\w.+-]+)=(.+)")
_OPTIONS = (
    "images",
    "split",
    "image_column",
    "question_column",
    "answer_column",
    "id_column",
    "sheet",
    "encoding",
    "streaming",
    "check_images",
    "skip_bad_rows",
)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how to read data. The command adds `--data` itself."""
    group = parser.add_argument_group("reading data")
    group.add_argument("--images", metavar="DIR", help="the folder of the images (default: beside the data file)")
    group.add_argument("--split", metavar="NAME", help="the split to read; `all` for every row of a split column")
    for role in ("image", "question", "answer", "id"):
        group.add_argument(f"--{role}-column", metavar="NAME", help=f"the {role} column, if it has no usual name")
    group.add_argument("--sheet", metavar="NAME", help="the sheet of a workbook with several tables")
    group.add_argument("--encoding", metavar="NAME", help="a text file's encoding (default: detected)")
    group.add_argument("--streaming", action="store_true", help="read rows as they are needed")
    group.add_argument(
        "--check-images",
        choices=("exists", "decode", "none"),
        default="exists",
        help="look for each image file, decode every image too, or do neither (default: exists)",
    )
    group.add_argument("--skip-bad-rows", action="store_true", help="list bad rows and go on without them")


def read_tasks(
    specs: list[str], args: argparse.Namespace, *, split: str | None = None
) -> dict[str, Examples | ExampleStream]:
    """Read each `FILE`, `HUB_ID` or `NAME=FILE` under a name of its own.

    Args:
        specs: The sources, as typed.
        args: Parsed with `add_data_options`.
        split: The split to prefer where a source has several and `--split` is not given.

    Raises:
        DataError: Lists the bad rows of all the sources.
    """
    options = {name: getattr(args, name) for name in _OPTIONS if hasattr(args, name)}
    tasks: dict[str, Examples | ExampleStream] = {}
    errors: list[Exception] = []
    named = [None if os.path.exists(spec) else _NAMED.fullmatch(spec) for spec in specs]
    given = [match[1] for match in named if match]
    if repeated := sorted({name for name in given if given.count(name) > 1}):
        raise ValueError(f"The name {repeated[0]!r} is given to more than one data set.")
    for spec, match in zip(specs, named, strict=True):
        try:
            examples = load_examples(match[2] if match else spec, prefer_split=split, **options)
        except (DataError, FileNotFoundError) as error:
            errors.append(error)
            continue
        name, number = match[1] if match else examples.name, 1
        while not match and (name in tasks or name in given):
            number += 1
            name = f"{examples.name}_{number}"
        tasks[name] = examples
    if len(errors) == 1:
        raise errors[0]
    if errors:
        problems = [problem for error in errors for problem in getattr(error, "problems", ())]
        raise DataError("\n".join(map(str, errors)), problems)
    return tasks


def skip_refused(tasks: dict[str, Examples | ExampleStream], fault: Callable[[Example], str | None]) -> None:
    """For `--skip-bad-rows`: list and drop the rows that are well formed, but that the model cannot take."""
    for name, task in tasks.items():
        if isinstance(task, Examples):
            faults = {index: reason for index, example in enumerate(task) if (reason := fault(example))}
            if 0 < len(faults) < len(task):
                problems = list_problems([f"{task.where(index)}: {reason}" for index, reason in faults.items()])
                warnings.warn(f"The model cannot take {len(faults):,} of {name}, left out:\n{problems}", stacklevel=2)
                tasks[name] = task.take([index for index in range(len(task)) if index not in faults])
