"""ViT+T5 on ChartQA, trained and scored with the OCR cue and without.

    QAVIT_TEST_DATA=... python benchmarks/ocr_study.py --out out/ocr

The two runs differ in nothing else. An interrupted study resumes.
"""

import argparse
from pathlib import Path

from studies import data_folder

import qavit_hf
from qavit_hf import QAViTTrainer, QAViTTrainingArguments
from qavit_hf.evaluation import Evaluation, compare, evaluate

ARMS = {"off": [], "on": ["ocr"]}


def run_arm(name: str, data: Path, args: argparse.Namespace) -> Evaluation:
    scores = args.out / f"{name}-test"
    if (scores / "scores.json").exists():
        return Evaluation.load(scores)
    # A few questions and answers have characters that T5 lacks.
    model, processor = qavit_hf.assemble(args.vision, args.language, cues=ARMS[name], allow_unknown_tokens=True)
    settings = QAViTTrainingArguments(
        str(args.out / name),
        num_train_epochs=args.epochs,
        per_device_train_batch_size=4,
        save_steps=25,
        save_trained_only=True,
    )
    trainer = QAViTTrainer(model, settings, train_dataset=data / "train.jsonl", processing_class=processor)
    trainer.train(resume_from_checkpoint=True)
    return evaluate(model, processor, data / "test.jsonl", out=scores, metric="relaxed_accuracy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--vision", default="google/siglip-base-patch16-224")
    parser.add_argument("--language", default="google/flan-t5-base")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--arm", choices=ARMS, help="run only this one")
    args = parser.parse_args()
    data = data_folder("chartqa")
    if args.arm:
        return print(run_arm(args.arm, data, args))
    off, on = (run_arm(name, data, args) for name in ARMS)
    print(compare(args.out / "off-test", args.out / "on-test"))
    read = {row.id for row in on.predictions if row.references[0].casefold() in " ".join(row.cues["ocr"]).casefold()}
    for name, ids in {"in": read, "not in": {row.id for row in on.predictions} - read}.items():
        print(f"\nThe answer is {name} the OCR text:\n  off {off.subset(ids=ids)}\n  on  {on.subset(ids=ids)}")


if __name__ == "__main__":
    main()
