"""`qavit data`: print examples as they are read."""

import argparse
import io
import json
import sys
from itertools import islice

from qavit_hf.cli.data_options import add_data_options, read_tasks
from qavit_hf.data.copying import example_cells


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="FILE", help="a data file, a folder, or a Hub id")
    parser.add_argument("--limit", type=int, metavar="N", help="print only the first N examples")
    add_data_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.limit is not None and args.limit < 0:
        raise ValueError(f"--limit must be 0 or more, not {args.limit}.")
    ((name, examples),) = read_tasks([args.data], args).items()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # JSON is UTF-8 whatever the locale, and its escape for half an emoji is the same as Python's.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    count = 0
    for example in islice(examples, args.limit):
        print(json.dumps(example_cells(example), ensure_ascii=False))
        count += 1
    print(f"{name}: {count:,} example{'s' * (count != 1)}", file=sys.stderr)
