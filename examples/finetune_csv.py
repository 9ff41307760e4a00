"""Fine-tune on your own CSV, and score the model on a held-out one before and after.

    python examples/finetune_csv.py train.csv test.csv --out out

Image paths start from the file's folder. Keep each image in one of the two files, or the score will flatter the model.

    image,question,answer
    shelf1.jpg,What is the price of the milk?,1.50
"""

import argparse

import qavit_hf
from qavit_hf import QAViTTrainer, QAViTTrainingArguments, load_examples


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fine-tune on a CSV of images, questions and answers.")
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--host", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--out", required=True)
    parser.add_argument("--max-steps", type=int, default=-1, help="default: two passes over the data")
    args = parser.parse_args(arguments)

    train, test = load_examples(args.train), load_examples(args.test)  # bad rows show before the wait for the model
    model, processor = qavit_hf.retrofit(args.host)
    trainer = QAViTTrainer(
        model=model,
        args=QAViTTrainingArguments(args.out, max_steps=args.max_steps),
        train_dataset=train,
        eval_dataset=test,
        processing_class=processor,
    )
    before = trainer.evaluate()["eval_score"]
    trainer.train()  # saves the model and its processor in `--out`
    after = trainer.evaluate()["eval_score"]
    print(f"Score on {len(test)} held-out questions: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
