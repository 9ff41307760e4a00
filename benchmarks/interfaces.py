"""Whole commands from a cold start, at a usual size and at ten times that, with SmolVLM-256M.

    python benchmarks/interfaces.py

Each runs once, in a new process, on images that no cache has seen. `cues` needs the `ocr` and `objects` extras.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from workers import QUESTIONS, new_photos

HOST = "HuggingFaceTB/SmolVLM-256M-Instruct"
QAVIT = str(Path(sys.executable).with_name("qavit"))
LOAD_AND_SAVE = """
import sys, time, qavit_hf, transformers
started = time.perf_counter()
model = transformers.AutoModel.from_pretrained(sys.argv[1])
loaded = time.perf_counter()
model.save_pretrained(sys.argv[2])
print(f"; loading {loaded - started:.1f} s, saving {time.perf_counter() - loaded:.1f} s", end="")
"""


def data_file(folder: Path, images: int, seed: int) -> Path:
    rows = [
        {"image": image, "question": question, "answers": ["two"]}
        for image in new_photos(folder, images, seed=seed)
        for question in QUESTIONS
    ]
    (file := folder / f"{seed}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def commands(folder: Path) -> Iterator[tuple[str, list]]:
    model, large = folder / "model", folder / "large"
    asking = ["--model", model, "--max-new-tokens", 4]
    (photo,), (large_photo,) = new_photos(folder, 1), new_photos(folder, 1, (4032, 3024), seed=1)
    ten = [f"{start}{question}" for start in ("", "Look. ") for question in QUESTIONS]
    yield "`from transformers import pipeline`", [sys.executable, "-c", "from transformers import pipeline"]
    yield "`import qavit_hf`", [sys.executable, "-c", "import qavit_hf"]
    yield "`qavit --help`", [QAVIT, "--help"]
    yield "`qavit new`", [QAVIT, "new", "--host", HOST, "--out", model]
    yield "`qavit ask`, 1 question", [QAVIT, "ask", photo, ten[0], *asking]
    yield "`qavit ask`, 10 questions", [QAVIT, "ask", photo, *ten, *asking]
    yield "`qavit ask`, a 12-megapixel photo (5 tiles)", [QAVIT, "ask", large_photo, ten[0], *asking]
    for count in (1, 10):
        drawing = ["--out", folder / f"{count}.png"]
        yield f"`qavit explain`, {count} of them", [QAVIT, "explain", photo, *ten[:count], *asking, *drawing]
    for images in (3, 30):
        data = ["--data", data_file(folder, images, images)]
        yield f"`qavit eval`, {5 * images} questions", [QAVIT, "eval", *data, *asking, "--out", folder / f"{images}"]
        cues = [QAVIT, "cues", *data, "--cue", "ocr", "--cue", "objects", "--out"]
        yield f"`qavit cues`, OCR and objects, {images} images", [*cues, folder / f"cues-{images}.jsonl"]
    yield "`qavit cues` again, from its cache", [*cues, folder / "again.jsonl"]
    parts = ["--vision", "google/siglip-base-patch16-224", "--language", "google/flan-t5-base", "--dtype", "float32"]
    yield "`qavit new`, SigLIP + Flan-T5-base in float32", [QAVIT, "new", *parts, "--out", large]
    for path in (model, large):
        size = sum(file.stat().st_size for file in path.glob("*.safetensors")) / 1e9
        yield f"Load and save {size:.1f} GB", [sys.executable, "-c", LOAD_AND_SAVE, path, path.with_suffix(".copy")]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Work | Seconds | Peak memory, GB |\n|---|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"QAVIT_CUE_CACHE": folder}
        for name, command in commands(Path(folder)):
            with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
                started = time.perf_counter()
                process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, env=environment)
                _, status, usage = os.wait4(process.pid, 0)
                seconds = time.perf_counter() - started
                output.seek(0), errors.seek(0)
                if status:
                    raise SystemExit(errors.read())
                detail = output.read() if LOAD_AND_SAVE in command else ""
            print(f"| {name}{detail} | {seconds:.1f} | {usage.ru_maxrss * 1024 / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    main()
