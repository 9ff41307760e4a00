"""`qavit caption`: describe images, with the paper's caption prompts."""

import argparse
import json
from pathlib import PurePath

from qavit_hf.cli.ask import load_pipeline, one_line
from qavit_hf.cli.model_options import add_generation_options, add_model_options
from qavit_hf.data.captions import caption_prompt
from qavit_hf.images import load_image


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="files or URLs")
    parser.add_argument("--seed", type=int, default=0, help="with its file name, fixes each image's prompt")
    parser.add_argument("--json", action="store_true", help="print JSON Lines, with each prompt and score")
    add_model_options(parser, required=False)
    add_generation_options(parser)


def run(args: argparse.Namespace) -> None:
    load_image(args.images[0])  # a mistyped path fails before the wait for the model
    rows = [{"image": image, "question": caption_prompt(args.seed, PurePath(image).name)} for image in args.images]
    for row, (best,) in zip(rows, load_pipeline(args)(iter(rows), brief=False), strict=True):
        record = {"image": row["image"], "prompt": row["question"], "caption": best["answer"], "score": best["score"]}
        print(json.dumps(record, ensure_ascii=False) if args.json else one_line(best["answer"]), flush=True)
