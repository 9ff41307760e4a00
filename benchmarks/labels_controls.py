"""Is the gain on the synthetic labels owed to the question? Run `fusion_study.py labels` first.

    python benchmarks/labels_controls.py --out out/labels

It gives the tower another question about the same picture, while the language model keeps the right one. And it counts
how often Grad-CAM peaks on the label that was asked about.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import numpy as np
from transformers import AutoModel, AutoProcessor

import qavit_hf


def accuracy(model, processor, rows: list[dict], tower_questions: list[str]) -> float:
    inputs = processor(images=[row["image"] for row in rows], text=[row["question"] for row in rows])
    tokens = model.generate(**inputs | processor.encode_questions(tower_questions), max_new_tokens=4)
    answers = processor.batch_decode(tokens, skip_special_tokens=True)
    return fmean(answer == row["answer"] for answer, row in zip(answers, rows, strict=True))


def lands_on_label(model, processor, row: dict) -> bool:
    """For the model's own answer, at the tower's last layer."""
    explanation = qavit_hf.explain_answers(model, processor, row["image"], row["question"], question_off=False)
    (patches,) = explanation.answers[0].grad_cam["last"].patches
    return list(np.unravel_index(patches.argmax(), patches.shape)) == row["cell"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--maps", type=int, default=200, help="how many questions to draw heat maps for")
    args = parser.parse_args()
    rows = [json.loads(line) for line in (args.out / "data/test.jsonl").read_text().splitlines()]
    asked: dict[str, list[str]] = {}
    for row in rows:
        row["image"] = str(args.out / "data" / row["image"])
        asked.setdefault(row["image"], []).append(row["question"])
    own = [row["question"] for row in rows]
    others = [asked[row["image"]][asked[row["image"]].index(row["question"]) - 1] for row in rows]
    print("| Arm | Accuracy | Tower given another question | Grad-CAM peaks on the label |\n|---|---:|---:|---:|")
    for arm in ("none", "paper", "residual"):
        folder = args.out / "test" / f"{arm}-0" / "model"
        model, processor = AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
        shares = [accuracy(model, processor, rows, questions) for questions in (own, others)]
        shares.append(fmean(lands_on_label(model, processor, row) for row in rows[: args.maps]))
        print(f"| {arm} | {' | '.join(f'{100 * share:.1f}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
