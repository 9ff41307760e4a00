"""`qavit eval`: answer a data set's questions and score the answers."""

import argparse
import json
import sys
from pathlib import Path

from ..evaluation import Evaluation, Suite, evaluate, evaluate_all
from ..evaluation.id_files import read_ids
from ..evaluation.submissions import BENCHMARKS, find_submission_ids
from ..locking import check_unlocked
from ..metrics import METRICS
from ..training.tasks import TextCheck
from .data_options import add_data_options, read_tasks, skip_refused
from .model_options import add_generation_options, add_model_options, generation_options, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser, required=True)
    parser.add_argument("--data", action="append", required=True, help="a file or a Hub id; repeat it for several")
    parser.add_argument("--out", required=True, metavar="DIR", help="for the results; an interrupted run resumes here")
    parser.add_argument("--overwrite", action="store_true", help="discard the results in DIR and start again")
    parser.add_argument("--metric", choices=METRICS, help="default: the one that suits the data")
    parser.add_argument("--batch-size", type=int, default=8, metavar="N", help="questions at once (default: 8)")
    parser.add_argument("--limit", type=int, metavar="N", help="answer only the first N questions of each data set")
    parser.add_argument("--seed", type=int, default=0, help="fixes caption prompts and sampling (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_argument("--no-progress", action="store_false", dest="progress", help="hide the progress bar")
    parser.add_argument(
        "--submission-ids", metavar="FILE", help="all ids that the server requires (default: VQAv2's test2015 file)"
    )
    single = parser.add_argument_group("with one data set")
    single.add_argument("--ids", metavar="FILE", help="answer only these questions: one id a line, or a .json list")
    single.add_argument("--type", action="append", dest="types", metavar="TYPE", help="answer only this type; repeats")
    single.add_argument(
        "--subset", action="append", type=_named_file, metavar="NAME=FILE", help="also score these ids apart; repeats"
    )
    single.add_argument(
        "--benchmark",
        choices=sorted(BENCHMARKS),
        metavar="NAME",
        help="whose metric and submission file to use, if the data's layout does not tell: %(choices)s",
    )
    add_data_options(parser)
    add_generation_options(parser)


def run(args: argparse.Namespace) -> None:
    check_unlocked(Path(args.out))

    import torch
    from accelerate import PartialState

    single = {
        "ids": read_ids(args.ids) if args.ids else None,
        "types": args.types,
        "subsets": {name: read_ids(file) for name, file in args.subset or ()},
        "benchmark": args.benchmark,
    }
    tasks = read_tasks(args.data, args, split="validation")
    if len(tasks) > 1 and any(single.values()):
        raise ValueError("--ids, --type, --subset and --benchmark apply to one data set. Evaluate each on its own.")
    submission_ids = {}
    for (name, task), source in zip(tasks.items(), args.data, strict=True):
        is_vqav2 = task.benchmark == "vqav2"
        if args.submission_ids and (len(tasks) == 1 or is_vqav2):
            submission_ids[name] = read_ids(args.submission_ids)
        # `evaluate` receives examples, and cannot search next to their file.
        elif is_vqav2 and (found := find_submission_ids(task, source.removeprefix(f"{name}="), required=False)):
            submission_ids[name] = found

    already_joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    model, processor = load_model(args)
    if args.skip_bad_rows:
        skip_refused(tasks, TextCheck(processor).question_fault)
    state = PartialState(cpu=model.device.type == "cpu")
    names = ("out", "metric", "limit", "batch_size", "seed", "overwrite", "progress")
    options = {name: getattr(args, name) for name in names} | generation_options(args)
    result: Evaluation | Suite
    try:
        if len(tasks) == 1:
            [(name, task)] = tasks.items()
            result = evaluate(model, processor, task, submission_ids=submission_ids.get(name), **single, **options)
        else:
            result = evaluate_all(model, processor, tasks, submission_ids=submission_ids, **options)
    finally:
        if not already_joined:
            state.destroy_process_group()
    if state.is_main_process:
        print(f"The results are in {args.out}", file=sys.stderr)
        print(json.dumps(result.to_dict()) if args.json else result)


def _named_file(text: str) -> tuple[str, str]:
    name, _, file = text.partition("=")
    if not name or not file:
        raise argparse.ArgumentTypeError(f"expected NAME=FILE, got {text!r}")
    return name, file
