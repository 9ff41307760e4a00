"""`qavit explain`: draw where the tower looks."""

import argparse
import sys
from pathlib import Path

from qavit_hf.cli.ask import checked_image, one_line
from qavit_hf.cli.model_options import add_generation_options, add_model_options, generation_options, load_model

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", metavar="IMAGE", help="a file or URL")
    parser.add_argument("questions", nargs="+", metavar="QUESTION", help="each gets a row of the figure")
    parser.add_argument("--out", type=Path, required=True, metavar="PNG", help=f"the figure: {', '.join(_SUFFIXES)}")
    parser.add_argument(
        "--answer", action="append", metavar="TEXT", help="explain this answer, not the model's; once for each question"
    )
    parser.add_argument(
        "--words", action="append", metavar="TEXT", help="map the attention to these words; once for each question"
    )
    parser.add_argument("--grad-cam", choices=("elementwise", "pooled"), default="elementwise", help="its form")
    parser.add_argument("--no-question-off", action="store_true", help="skip the pass with the question switched off")
    parser.add_argument("--panel-size", type=int, default=224, metavar="PIXELS", help="default: 224")
    parser.add_argument("--font", type=Path, metavar="FILE", help="a TrueType font for the labels")
    parser.add_argument("--long", action="store_true", help="do not ask for a short answer")
    add_model_options(parser, required=False)
    add_generation_options(parser)


def run(args: argparse.Namespace) -> None:
    # These checks come before the wait for the model.
    image = checked_image(args)
    if args.out.suffix.lower() not in _SUFFIXES or args.out.is_dir():
        raise ValueError(f"--out must be a file ending in {', '.join(_SUFFIXES)}, not {args.out}.")
    if args.out.exists() and Path(args.image).exists() and args.out.samefile(args.image):
        raise ValueError("--out is the image itself. Give the figure another name.")

    from qavit_hf.explain import explain_answers
    from qavit_hf.explain.drawing import label_fonts

    label_fonts(args.panel_size, args.font)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    explanation = explain_answers(
        *load_model(args),
        image,
        args.questions,
        answers=args.answer,
        words=args.words,
        question_off=not args.no_question_off,
        grad_cam=args.grad_cam,
        brief=not args.long,
        **generation_options(args),
    )
    explanation.figure(args.panel_size, args.font).save(args.out)
    for maps in explanation.answers:
        print(one_line(maps.answer))
    print(f"qavit: wrote {args.out}", file=sys.stderr)
