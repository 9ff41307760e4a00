"""Accuracy and time of SmolVLM's tilings, on photos and on charts.

    QAVIT_TEST_DATA=... python benchmarks/tiling.py --out out/tiling

It is the host that is measured, so the model has no fusion. An interrupted run resumes.
"""

import argparse
import json
import os
import time
from pathlib import Path

import qavit_hf
from qavit_hf.evaluation import evaluate
from qavit_hf.metrics import relaxed_accuracy

TILINGS = {
    "1 tile": {"max_tiles": 1},
    "up to 5 tiles": {"max_tiles": 5},
    "up to 17 tiles (stock)": {"max_tiles": 17},
}


def states_the_answer(prediction: str, references: tuple[str, ...]) -> bool:
    """SmolVLM often answers a chart in a sentence, which a strict metric scores 0 however well it has read."""
    words = [word.strip("$%.,()").replace(",", "") for word in prediction.split()]
    named = references[0].casefold() in prediction.casefold() and not references[0][0].isdigit()
    return named or references[0] in words


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--photo-questions", type=int, default=150)
    parser.add_argument("--chart-questions", type=int, default=50)
    args = parser.parse_args()
    if "QAVIT_TEST_DATA" not in os.environ:
        parser.exit(message="Skipped: set QAVIT_TEST_DATA to a folder with vqav2/val.jsonl and chartqa/test.jsonl.\n")
    root = Path(os.environ["QAVIT_TEST_DATA"])
    sets = {
        "photos": qavit_hf.load_examples(root / "vqav2/val.jsonl")[: args.photo_questions],
        "charts": qavit_hf.load_examples(root / "chartqa/test.jsonl")[: args.chart_questions],
    }
    model, processor = qavit_hf.retrofit("HuggingFaceTB/SmolVLM-256M-Instruct", fusion="none")
    for tiling, settings in TILINGS.items():
        processor.update(**settings, upscale=True)
        for name, examples in sets.items():
            file = args.out / f"{name}-{settings['max_tiles']}.json"
            if not file.exists():
                started = time.process_time()
                result = evaluate(model, processor, examples, batch_size=4, max_new_tokens=32)
                row = {"data": name, "tiling": tiling, "questions": len(examples), result.metric: result.score}
                row |= {"interval": result.interval, "cpu_seconds": (time.process_time() - started) / len(examples)}
                if name == "charts":
                    pairs = [(one.prediction, one.references) for one in result.predictions]
                    row["relaxed_accuracy"] = relaxed_accuracy(
                        [prediction.removesuffix(".") for prediction, _ in pairs], [wanted for _, wanted in pairs]
                    ).score
                    row["states_the_answer"] = sum(states_the_answer(*pair) for pair in pairs) / len(pairs)
                result.save(file.with_suffix(""))
                file.write_text(json.dumps(row))
            print(file.read_text(), flush=True)


if __name__ == "__main__":
    main()
