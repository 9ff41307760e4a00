"""`qavit ask`: answer questions about an image."""

import argparse
import json
import mimetypes
import os
from typing import Any

from qavit_hf.cli.model_options import add_generation_options, add_model_options, generation_options, load_model
from qavit_hf.images import is_url, load_image


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", metavar="IMAGE", help="a file or URL")
    parser.add_argument("questions", nargs="+", metavar="QUESTION")
    parser.add_argument("--top-k", type=int, default=1, metavar="K", help="give K answers, separated by tabs")
    parser.add_argument("--json", action="store_true", help="print JSON Lines, with each answer's score")
    parser.add_argument("--long", action="store_true", help="do not ask for a short answer")
    add_model_options(parser, required=False)
    add_generation_options(parser)


def run(args: argparse.Namespace) -> None:
    image = checked_image(args)
    results = load_pipeline(args)(image, args.questions, top_k=args.top_k, brief=not args.long)
    for question, answers in zip(args.questions, results, strict=True):
        if args.json:
            print(json.dumps({"question": question, **answers[0], "answers": answers}, ensure_ascii=False))
        else:
            print(*(one_line(answer["answer"]) for answer in answers), sep="\t")


def checked_image(args: argparse.Namespace) -> Any:
    """Load the image. An invalid image or question is rejected before the model is loaded."""
    image = load_image(args.image)
    for question in args.questions:
        if not question.strip():
            raise ValueError("The question is empty.")
        if _is_image_reference(question):
            raise ValueError(
                f"QUESTION must be text, got the file or URL {question!r:.200}. The command takes one IMAGE and then "
                "its questions; run it once for each image."
            )
    return image


def _is_image_reference(argument: str) -> bool:
    """Whether `argument` is an existing file, or a single word that is a URL or has an image file's extension."""
    has_image_type = (mimetypes.guess_type(argument)[0] or "").startswith("image/")
    is_single_word = len(argument.split()) == 1
    return os.path.isfile(os.path.expanduser(argument)) or (is_single_word and (has_image_type or is_url(argument)))


def load_pipeline(args: argparse.Namespace) -> Any:
    from qavit_hf.pipelines.visual_question_answering import VisualQuestionAnsweringPipeline

    model, processor = load_model(args)
    return VisualQuestionAnsweringPipeline(model, processor, device=model.device, **generation_options(args))


def one_line(text: str) -> str:
    return " ".join(text.split())
