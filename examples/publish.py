"""Publish a saved model in a private Hub repository, then ask the published copy a question.

    python examples/publish.py out your-name/shelf-vqa street.jpg "What does the sign say?" --small

Log in first with `hf auth login`, or set HF_TOKEN. `--small` sends only the trained weights.
"""

import argparse

from transformers import pipeline

from qavit_hf.hub import push_folder


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Publish a model, and check that it answers from the Hub.")
    for name in ("folder", "repo", "image", "question"):
        parser.add_argument(name)
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args(arguments)

    commit = push_folder(args.folder, args.repo, trained_only=args.small)
    print(commit.repo_url)

    # Importing any part of qavit_hf has registered this pipeline.
    vqa = pipeline("visual-question-answering", model=commit.repo_url.repo_id, revision=commit.oid)
    print(vqa(image=args.image, question=args.question))


if __name__ == "__main__":
    main()
