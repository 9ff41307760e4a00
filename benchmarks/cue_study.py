"""The shape of Table 1 of the textual cues paper, on DAQUAR: no cue, each cue, and the ensemble.

    QAVIT_TEST_DATA=... python benchmarks/cue_study.py --out out/cues

One run trains every member. As many members read no cue as read any, and their ensemble is the control that tells
the gain of the cues from that of ensembling. `--validation` holds out training images to choose settings on, and
leaves the test split unread. An interrupted study resumes.
"""

import argparse
from pathlib import Path

from studies import data_folder, gain, read_splits, report

import qavit_hf
from qavit_hf import QAViTTrainer, QAViTTrainingArguments
from qavit_hf.evaluation import Evaluation, evaluate
from qavit_hf.hardware import default_dtype

CUES = ["objects", "ocr", "reference"]


def train_members(train, args: argparse.Namespace) -> tuple:
    shape = {name: getattr(args, name) for name in ("bert", "layers", "members", "max_regions", "max_cue_tokens")}
    shape["cue_settings"] = {"objects": {"size": args.detector_size, "dtype": "float32"}}
    model, processor = qavit_hf.build_cue_model(train, ["none"] * max(1, len(args.cues)) + args.cues, **shape)
    settings = QAViTTrainingArguments(
        str(args.out / "model"),
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.learning_rate,
        bf16="bfloat16" in str(default_dtype()),
        logging_steps=50,
        save_steps=200,
        save_total_limit=1,
    )
    QAViTTrainer(model, settings, train_dataset=train, processing_class=processor).train(resume_from_checkpoint=True)
    return model, processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--cues", nargs="*", choices=CUES, default=CUES)
    parser.add_argument("--bert", default="sentence-transformers/all-MiniLM-L6-v2")
    sizes = {"layers": 2, "members": 3, "max-regions": 12, "max-cue-tokens": 32, "epochs": 4, "batch-size": 32}
    for name, default in (sizes | {"detector-size": 400, "learning-rate": 1e-4}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()
    train, test = read_splits(data_folder("daquar"), args.validation)
    model, processor = train_members(train, args)

    def score(name: str, members) -> Evaluation:
        return evaluate(*qavit_hf.take_members(model, processor, members), test, out=args.out / name, batch_size=64)

    alone: dict[str, list[Evaluation]] = {}
    for index, cue in enumerate(model.config.members):
        alone.setdefault(cue, []).append(score(f"member-{index}", index))
    print("| Model | Exact match (range over members) | Gain over one member with no cue |\n|---|---|---|")
    for cue, runs in alone.items():
        report(f"One member, {cue}", runs, alone["none"])
    if args.cues:
        control, ensemble = score("control", "none"), score("ensemble", args.cues)
        report(f"Ensemble of {len(alone['none'])}, no cue", [control], alone["none"])
        report(f"Ensemble of {len(alone['none'])}, with cues", [ensemble], alone["none"])
        print(f"\nThe ensemble with cues over that without: {gain([ensemble], [control])}")


if __name__ == "__main__":
    main()
