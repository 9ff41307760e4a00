"""Does question awareness pay? The same fine-tune with each fusion and without, and the paired differences.

    QAVIT_TEST_DATA=... python benchmarks/fusion_study.py photos --out out/photos   # SigLIP + Flan-T5-small, DAQUAR
    QAVIT_TEST_DATA=... python benchmarks/fusion_study.py host --out out/host       # SmolVLM-256M, VQA-RAD
    python benchmarks/fusion_study.py labels --out out/labels                       # synthetic: see labels.py

Every arm gets the same data and steps. To fit two cores, `photos` and `host` keep 16 visual tokens and train briefly;
`--full` does neither. Choose settings with `--validation`, which holds out training images and reads no test split.
An interrupted study resumes. Once one has begun, processes with other `--arms` or `--seeds` can share its `--out`.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import labels
import shrunk
from studies import data_folder, read_splits, report
from transformers import set_seed

import qavit_hf
from qavit_hf import QAViTTrainer, QAViTTrainingArguments
from qavit_hf.evaluation import Evaluation, evaluate
from qavit_hf.training.recipes import RECIPES

ARMS = {
    "none": {"fusion": "none"},
    "paper": {"fusion": "paper"},
    "residual": {},
    "fixed-prompt": {"fixed_prompt": "Short answer:"},
    "early": {"fusion_layers": "early"},
    "sparse": {"fusion_layers": "sparse"},
    "all": {"fusion_layers": "all"},
    "encoder": {"question_encoder": "encoder"},
    "separate-encoder": {"question_encoder": "sentence-transformers/all-MiniLM-L6-v2"},
}


@dataclass(frozen=True)
class Study:
    build: Callable[..., tuple]
    data: Path
    arms: list[str]
    training: dict = field(default_factory=dict)


def photos(out: Path, full: bool) -> Study:
    recipe = RECIPES["daquar"]
    build = qavit_hf.assemble if full else partial(shrunk.assemble_pooled, out / "trunks")
    training = recipe.training | ({} if full else {"num_train_epochs": 1})
    return Study(partial(build, **recipe.model), data_folder("daquar"), list(ARMS)[:4], training)


def host(out: Path, full: bool) -> Study:
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = None if full else shrunk.smolvlm_processor(name, 256)
    build = partial(qavit_hf.retrofit, name, processor, max_tiles=1)
    return Study(build, data_folder("vqa_rad"), ["none", "residual"], {} if full else {"max_steps": 100})


def synthetic(out: Path, full: bool) -> Study:
    for split, pictures in {"train": 2000, "test": 250}.items():
        labels.write_split(out / "data", split, pictures)
    build = partial(qavit_hf.retrofit, labels.pretrain(out / "host"))
    steps = {"per_device_train_batch_size": 16, "num_train_epochs": 3, "save_steps": 500}
    return Study(build, out / "data", list(ARMS), steps)


STUDIES = {"photos": photos, "host": host, "labels": synthetic}


def run_arm(study: Study, arm: str, seed: int, splits: tuple, changes: dict, folder: Path) -> Evaluation:
    if (folder / "scores" / "scores.json").exists():
        return Evaluation.load(folder / "scores")
    set_seed(seed)
    model, processor = study.build(**ARMS[arm], seed=seed)
    small = model.config.matches_base
    settings = QAViTTrainingArguments(folder / "model", seed=seed, save_trained_only=small, **study.training | changes)
    QAViTTrainer(model, settings, train_dataset=splits[0], processing_class=processor).train(True)
    return evaluate(model, processor, splits[1], out=folder / "scores", batch_size=32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--full", action="store_true", help="photos and host: the stock host, for two epochs")
    parser.add_argument("--arms", nargs="+", choices=ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--training", type=json.loads, default={}, help="training arguments to change, as JSON")
    args = parser.parse_args()
    study = STUDIES[args.study](args.out, args.full)
    splits = read_splits(study.data, args.validation)
    changes = (f"{name}={value}" for name, value in sorted(args.training.items()))
    root = args.out / ",".join(["validation" if args.validation else "test", *["full"] * args.full, *changes])
    runs = {
        arm: [run_arm(study, arm, seed, splits, args.training, root / f"{arm}-{seed}") for seed in args.seeds]
        for arm in args.arms or study.arms
    }
    print("| Arm | Accuracy (range over seeds) | Gain over `none` |\n|---|---|---|")
    for arm, results in runs.items():
        report(arm, results, runs.get("none"))


if __name__ == "__main__":
    main()
