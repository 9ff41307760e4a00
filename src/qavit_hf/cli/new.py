"""`qavit new`: make an untrained model."""

import argparse
import sys
from pathlib import Path
from typing import Any

from qavit_hf.cli.model_options import DTYPES, FUSION_NAMES, add_processor_options, given, processor_options
from qavit_hf.hub.files import is_empty_directory
from qavit_hf.training.recipes import RECIPES, get_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", metavar="ID", help="a vision-language model to retrofit")
    parser.add_argument("--vision", metavar="ID", help="with --language: the tower of a new ViT+T5")
    parser.add_argument("--language", metavar="ID", help="with --vision: its T5")
    parser.add_argument("--recipe", choices=RECIPES, help="a recipe's model; other options override its settings")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--revision", help="the host's Hub branch, tag or commit")
    parser.add_argument("--dtype", choices=DTYPES, help="default: what suits the hardware")
    parser.add_argument("--seed", type=int, help="fixes the new weights (default: 0)")
    group = parser.add_argument_group("fusion")
    group.add_argument("--fusion", choices=FUSION_NAMES, help="default: residual")
    group.add_argument(
        "--fusion-layers", "--placement", type=_layers, help="late (default), early, sparse, all, or a list: 8,10,11"
    )
    group.add_argument("--question-encoder", metavar="WHICH", help="encoder, embeddings, or a text model's id")
    group.add_argument("--fixed-prompt", metavar="TEXT", help="give the tower this text in place of every question")
    group.add_argument("--train-tower", action="store_true", default=None, help="unfreeze the tower")
    add_processor_options(parser.add_argument_group("processor"))


def run(args: argparse.Namespace) -> None:
    options = dict(get_recipe(args.recipe).model) if args.recipe else {}
    options |= given(args, "host", "vision", "language", "revision", "dtype", "seed") | processor_options(args)
    options |= given(args, "fusion", "fusion_layers", "question_encoder", "fixed_prompt", "train_tower")
    if options.keys() & {"host", "vision", "language"} not in ({"host"}, {"vision", "language"}):
        kind = f" The recipe {args.recipe} names its own kind of model." if args.recipe else ""
        raise ValueError(f"Name either --host, or both --vision and --language.{kind}")
    out = Path(args.out)
    if not is_empty_directory(out):
        raise FileExistsError(f"{out} is not an empty folder. Choose another.")

    import qavit_hf.registration

    model, processor = (qavit_hf.retrofit if "host" in options else qavit_hf.assemble)(**options)
    model.save_pretrained(out, processor=processor)
    print(f"Saved an untrained model with {model.config.fusion} fusion in {out}.", file=sys.stderr)


def _layers(text: str) -> Any:
    return text if text.isalpha() else [int(index) for index in text.replace(",", " ").split()]
