"""Train one model on questions and captions together, and score each task with its own metric.

    python examples/task_mix.py --questions train.csv test.csv --captions train.jsonl test.jsonl --out out

A row of captions has no question: {"image": "street.jpg", "captions": ["A stop sign on a corner."]}
"""

import argparse

import qavit_hf
from qavit_hf import QAViTTrainer, QAViTTrainingArguments, load_examples


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train on a mix of questions and captions.")
    parser.add_argument("--questions", nargs=2, required=True, metavar=("TRAIN", "TEST"))
    parser.add_argument("--captions", nargs=2, required=True, metavar=("TRAIN", "TEST"))
    parser.add_argument("--host", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--out", required=True)
    parser.add_argument("--max-steps", type=int, default=1000)
    args = parser.parse_args(arguments)

    files = {"questions": args.questions, "captions": args.captions}
    train = {task: load_examples(file) for task, (file, _) in files.items()}
    test = {task: load_examples(file) for task, (_, file) in files.items()}
    model, processor = qavit_hf.retrofit(args.host)
    # Without weights, each task is drawn in proportion to its size.
    settings = QAViTTrainingArguments(args.out, max_steps=args.max_steps, task_weights={"questions": 3, "captions": 1})
    trainer = QAViTTrainer(model=model, args=settings, train_dataset=train, processing_class=processor)
    trainer.train()  # logs each task's loss and share

    for task, examples in test.items():
        result = trainer.predict(examples)
        print(f"{task}: {result.metric} {result.score:.3f}")


if __name__ == "__main__":
    main()
