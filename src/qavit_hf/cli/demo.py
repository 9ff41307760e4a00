"""`qavit demo`: a web page on this machine."""

import argparse
import sys

from qavit_hf.cli.model_options import add_generation_options, add_model_options, generation_options, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, metavar="N", help="default: the first free one from 7860")
    parser.add_argument("--open", action="store_true", help="open the page in a browser")
    add_model_options(parser, required=False)
    add_generation_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.port is not None and not 1 <= args.port <= 65535:
        raise ValueError(f"--port must be from 1 to 65535, not {args.port}.")

    from qavit_hf.page import build_page, import_gradio, serve

    # This check comes before the wait for the model.
    import_gradio()
    page = build_page(*load_model(args), **generation_options(args))
    print(serve(page, port=args.port, open_browser=args.open), flush=True)
    print("qavit: the page is open to this machine only. Press Ctrl+C to stop.", file=sys.stderr)
    page.block_thread()
