"""The `qavit` command line. Each command is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from qavit_hf import __version__
from qavit_hf.cli.flags import check_flags

COMMANDS = {
    "new": "make an untrained question-aware model",
    "ask": "answer questions about an image",
    "caption": "describe images",
    "train": "fine-tune a model",
    "eval": "answer a data set's questions and score the answers",
    "compare": "give the paired difference between two evaluations",
    "score": "score a file of predictions and references",
    "data": "print a data file's examples as they are read",
    "cues": "copy a data file's rows, each with its OCR tokens, object tags or reference answers",
    "convert": "import a checkpoint of the QA-ViT authors' code",
    "push": "publish a model on the Hub, with a card",
    "explain": "draw where the tower looks",
    "demo": "start a web page on this machine",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Results go to standard output, the rest to standard error."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="qavit", description="Question-aware vision-language models.")
    parser.add_argument("--version", action="version", version=f"qavit-hf {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        if argv[:1] == [name]:
            module = importlib.import_module(f"qavit_hf.cli.{name}")
            module.add_arguments(command)
            command.allow_abbrev = False
            forwarded_flags = module.list_forwarded_flags() if hasattr(module, "list_forwarded_flags") else []
            check_flags(command, argv[1:], forwarded_flags)
    args, others = parser.parse_known_args(argv)
    if others and not forwarded_flags:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    args.other_options = others
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"qavit: note: {message}", file=sys.stderr)
            module.run(args)
    except BrokenPipeError:
        # The reader has had enough, as in `qavit data FILE | head`; the final flush must not complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        print(f"qavit: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
