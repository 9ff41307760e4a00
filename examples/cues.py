"""Train the textual cues paper's ensemble, and see what each cue's members score alone.

python examples/cues.py train.csv test.csv --out out
"""

import argparse

import qavit_hf
from qavit_hf import QAViTTrainer, QAViTTrainingArguments
from qavit_hf.evaluation import evaluate


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train and score an ensemble of cue models.")
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--out", required=True)
    parser.add_argument("--cues", nargs="+", default=["ocr", "objects", "reference"])
    parser.add_argument("--bert", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=float, default=5)
    args = parser.parse_args(arguments)

    model, processor = qavit_hf.build_cue_model(args.train, args.cues, bert=args.bert)
    settings = QAViTTrainingArguments(args.out, num_train_epochs=args.epochs, per_device_train_batch_size=32)
    # This indexes the training images for the reference cue, and extracts every image's cues.
    trainer = QAViTTrainer(model=model, args=settings, train_dataset=args.train, processing_class=processor)
    trainer.train(resume_from_checkpoint=True)

    for cue in args.cues:
        print(f"{cue}: {evaluate(*qavit_hf.take_members(model, processor, cue), args.test)}")
    print(f"ensemble: {evaluate(model, processor, args.test)}")


if __name__ == "__main__":
    main()
