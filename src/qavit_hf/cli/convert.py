"""`qavit convert`: import a checkpoint of the QA-ViT authors' code."""

import argparse
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "a Hub id or folder (default: the one that the checkpoint names)"
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a ViT+T5 .pth file; nothing in it is executed")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder for the model")
    parser.add_argument("--vision", metavar="ID", help=f"the CLIP model, {default}")
    parser.add_argument("--language", metavar="ID", help=f"the T5 model, {default}")


def run(args: argparse.Namespace) -> None:
    import qavit_hf.registration  # noqa: F401
    from qavit_hf.model.conversion import convert_checkpoint

    model, _ = convert_checkpoint(args.checkpoint, args.out, vision=args.vision, language=args.language)
    if gates := model.fusion.gates():
        listed = ", ".join(f"{layer}: {gate:.4f}" for layer, gate in gates.items())
        print(f"qavit: note: tanh of the gates, by layer: {listed}", file=sys.stderr)
    print(args.out)
