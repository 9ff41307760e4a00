"""`qavit score`: score a file of predictions and references."""

import argparse
import json
import sys
from pathlib import Path

from ..evaluation import SubsetScore, confidence_interval
from ..metrics import METRICS
from ..metrics.prediction_files import read_predictions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="JSON Lines or a JSON list of {prediction, references}; - for standard input")
    parser.add_argument("--metric", required=True, choices=METRICS)
    parser.add_argument("--encoding", metavar="NAME", help="the file's encoding (default: detected)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--per-row", action="store_true", help="print JSON that also has each row's score")


def run(args: argparse.Namespace) -> None:
    content = sys.stdin.buffer.read() if args.file == "-" else Path(args.file).read_bytes()
    rows = read_predictions(content, "standard input" if args.file == "-" else args.file, args.encoding)
    metric = METRICS[args.metric]
    scores = metric([row.prediction for row in rows], [row.references for row in rows])
    images = [number if row.image is None else row.image for number, row in enumerate(rows)]
    interval = confidence_interval(scores.rows, images, (0, metric.maximum))
    if args.json or args.per_row:
        result = {"metric": args.metric, "score": scores.score, "interval": interval, "questions": len(rows)}
        print(json.dumps(result | {"scorer": metric.scorer} | ({"rows": scores.rows} if args.per_row else {})))
    else:
        print(f"{args.metric}: {SubsetScore(scores.score, interval, len(rows))}")
