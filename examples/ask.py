"""Ask questions about an image through the `visual-question-answering` pipeline.

    python examples/ask.py out street.jpg "What does the sign say?" "What colour is the car?"

The model is a checkpoint's folder or Hub id. A stock host, such as HuggingFaceTB/SmolVLM-256M-Instruct, answers too.
"""

import argparse

from transformers import pipeline

import qavit_hf


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Ask questions about an image.")
    parser.add_argument("model")
    parser.add_argument("image", help="a file or URL")
    parser.add_argument("questions", nargs="+")
    args = parser.parse_args(arguments)

    image = qavit_hf.load_image(args.image)
    vqa = pipeline("visual-question-answering", model=args.model)  # importing qavit_hf registered this task
    for question, (best,) in zip(args.questions, vqa(image, args.questions), strict=True):
        print(f"{question}\t{best['answer']}\t{best['score']:.2f}")


if __name__ == "__main__":
    main()
