"""`qavit compare`: the paired difference between two evaluations."""

import argparse
import json
import sys

from ..evaluation import compare, write_comparison_page
from ..evaluation.id_files import read_ids
from ..metrics import METRICS
from .data_options import add_data_options, read_tasks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="DIR_A", help="a folder written by qavit eval, usually the baseline's")
    parser.add_argument("b", metavar="DIR_B", help="another; a positive difference favours this one")
    parser.add_argument("--metric", choices=METRICS, help="score both again with this metric")
    parser.add_argument("--ids", metavar="FILE", help="compare only these questions: one id a line, or a .json list")
    parser.add_argument("--type", action="append", dest="types", metavar="TYPE", help="compare only this type; repeats")
    parser.add_argument("--common", action="store_true", help="compare the questions that both runs answered")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--html", metavar="FILE", help="write a page with the pictures on which the runs disagree")
    parser.add_argument("--max-shown", type=int, default=200, metavar="N", help="questions on the page (default: 200)")
    parser.add_argument("--data", help="the evaluated data, if the page's images are not files or have moved")
    add_data_options(parser)


def run(args: argparse.Namespace) -> None:
    ids = read_ids(args.ids) if args.ids else None
    comparison = compare(args.a, args.b, metric=args.metric, ids=ids, types=args.types, common=args.common)
    if args.html:
        (data,) = read_tasks([args.data], args, split="validation").values() if args.data else [None]
        write_comparison_page(comparison, args.html, data=data, limit=args.max_shown)
        print(f"Wrote {args.html}", file=sys.stderr)
    print(json.dumps(comparison.to_dict()) if args.json else comparison)
