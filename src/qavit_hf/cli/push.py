"""`qavit push`: publish a saved model on the Hub."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from qavit_hf.hub.files import CONFIG, form_of, has_public_base, read_json
from qavit_hf.hub.upload import Destination, Upload, find_trained_only_directory, push_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Only the model, its processor and its card are sent. Log in with `hf auth login`, or set HF_TOKEN."
    parser.add_argument("folder", metavar="DIR", type=Path, help="a model, adapter, training run or checkpoint")
    parser.add_argument("repo", metavar="REPO", help="such as your-name/shelf-vqa; made if there is none")
    parser.add_argument("--small", action="store_true", help="only the trained weights, naming the host on the Hub")
    parser.add_argument("--public", action="store_true", help="allow a public repository (default: only private)")
    parser.add_argument("--revision", metavar="BRANCH", help="made if there is none (default: main)")
    parser.add_argument("--message", "-m", help="the commit message")
    parser.add_argument("--create-pr", action="store_true", help="open a pull request")
    parser.add_argument(
        "--publish-reference-index",
        action=argparse.BooleanOptionalAction,
        help="send, or leave out, the reference cue's index of training answers; a model that has one needs either",
    )


def run(args: argparse.Namespace) -> None:
    options: dict[str, Any] = {
        "private": False if args.public else None,
        "revision": args.revision,
        "commit_message": args.message,
        "create_pr": args.create_pr,
        "publish_reference_index": args.publish_reference_index,
    }
    if (
        args.small
        and find_trained_only_directory(args.folder) is None
        and read_json(args.folder / CONFIG).get("matches_base")
    ):
        # With no LoRA merged, the trained weights can still be told from the host's.
        import qavit_hf.registration

        model = qavit_hf.QAViTForConditionalGeneration.from_pretrained(args.folder)
        with tempfile.TemporaryDirectory() as weights:
            model.save_pretrained(weights, trained_only=True)
            commit = Upload.of_model(args.folder, Path(weights)).send(Destination(args.repo, **options))
    elif not args.small and form_of(args.folder) == "adapter" and not has_public_base(args.folder):
        import qavit_hf.registration

        model = qavit_hf.QAViTForConditionalGeneration.from_pretrained(args.folder, merge_adapter=True)
        print("qavit: note: the adapter's base is not on the Hub, so the merged model is sent.", file=sys.stderr)
        commit = model.push_to_hub(args.repo, **options)
    else:
        commit = push_folder(args.folder, args.repo, trained_only=args.small, **options)
    print(commit.pr_url or commit.commit_url)
