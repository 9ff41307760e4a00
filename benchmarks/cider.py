"""Time our CIDEr against pycocoevalcap's, tokenizing included, and compare their scores.

    python benchmarks/cider.py CAPTIONS.jsonl [--reference-python PYTHON]

The file has rows of {prediction, references}. PYTHON needs pycocoevalcap, and Java on the path.
Every timing is a first call in a fresh process, so no cache is warm.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median


def time_ours(rows: list[dict]) -> dict:
    from qavit_hf.metrics import cider

    start = time.perf_counter()
    scores = cider([row["prediction"] for row in rows], [row["references"] for row in rows])
    return {"seconds": time.perf_counter() - start, "rows": scores.rows}


def time_pycocoevalcap(rows: list[dict]) -> dict:
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    start = time.perf_counter()
    tokenize = PTBTokenizer().tokenize
    references = tokenize({i: [{"caption": text} for text in row["references"]] for i, row in enumerate(rows)})
    predictions = tokenize({i: [{"caption": row["prediction"]}] for i, row in enumerate(rows)})
    _, scores = Cider().compute_score(references, predictions)
    return {"seconds": time.perf_counter() - start, "rows": scores.tolist()}


SCORERS = {"qavit-hf": time_ours, "pycocoevalcap": time_pycocoevalcap}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--reference-python", default=sys.executable)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=SCORERS, help="time one scorer once, and print JSON")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(SCORERS[args.only](list(map(json.loads, Path(args.file).read_bytes().splitlines())))))
        return

    seconds, scores = [], []
    for name, python in zip(SCORERS, (sys.executable, args.reference_python), strict=True):
        command = [python, __file__, args.file, "--only", name]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(args.repeats)]
        seconds.append(median(run["seconds"] for run in runs))
        scores.append(runs[0]["rows"])
        print(f"{name}: CIDEr {sum(scores[-1]) / len(scores[-1]):.6f} on {len(scores[-1])} images, {seconds[-1]:.3f} s")
    gap = max(abs(ours - theirs) for ours, theirs in zip(*scores, strict=True))
    print(f"{seconds[1] / seconds[0]:.1f} times as fast; the largest difference in a row is {gap:.1e}")


if __name__ == "__main__":
    main()
