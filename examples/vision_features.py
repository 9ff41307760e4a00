"""Encode one image under several questions with the tower alone, and print how far each question moves its features.

    python examples/vision_features.py out street.jpg "What does the sign say?" "What colour is the car?"

The model is a trained checkpoint's folder or Hub id. An untrained `residual` fusion moves nothing.
"""

import argparse

import torch
from transformers import AutoProcessor

from qavit_hf import QAViTVisionModel


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Show how questions change an image's features.")
    parser.add_argument("model")
    parser.add_argument("image")
    parser.add_argument("questions", nargs="+")
    args = parser.parse_args(arguments)

    tower = QAViTVisionModel.from_pretrained(args.model)
    inputs = AutoProcessor.from_pretrained(args.model)(images=args.image, text=args.questions)
    with torch.no_grad():
        aware = tower(**inputs).last_hidden_state.float()  # (questions, tokens, width)
        blind = tower(**inputs, question_strength=0).last_hidden_state.float()

    print(f"{aware.shape[1]} tokens of width {aware.shape[2]}")
    for question, with_question, without in zip(args.questions, aware, blind, strict=True):
        print(f"{(with_question - without).norm() / without.norm():.1%}\t{question}")


if __name__ == "__main__":
    main()
