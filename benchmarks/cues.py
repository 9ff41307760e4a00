"""Measure the choices behind the cue extractors' defaults. The data sets are found through QAVIT_TEST_DATA.

python benchmarks/cues.py ocr|objects|copies|search [--count N]

Times are CPU seconds of this process, so run `ocr` and `objects` with OMP_NUM_THREADS=1.
"""

import argparse
import io
import random
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from studies import data_folder

from qavit_hf import load_examples, load_image
from qavit_hf.cues import CUES, ReferenceIndex
from qavit_hf.cues.copies import THUMBNAIL_BYTES, differences, thumbnail


def answers_by_image(name, splits=("test",)):
    answers = defaultdict(list)
    for split in splits:
        for example in load_examples(data_folder(name) / f"{split}.jsonl"):
            answers[example.image].append(example.answers[0])
    return answers


def spread(items, count):
    items = list(items)
    return items[:: max(len(items) // count, 1)][:count]


def timed(read, images):
    """Each image's result, and the CPU seconds for one, after a warm-up."""
    read(images[0])
    start = time.process_time()
    return [read(image) for image in images], (time.process_time() - start) / len(images)


def reader(name, settings):
    cue = CUES[name](settings, "cpu")
    return lambda image: cue.read(cue.analyse([image])[0])


def agreement(found, expected):
    """F1 over the bags of words of all images."""
    shared = sum((Counter(a) & Counter(b)).total() for a, b in zip(found, expected, strict=True))
    return 2 * shared / max(sum(map(len, found)) + sum(map(len, expected)), 1)


def drawn_chart(seed, scale):
    """A picture of short labels and an axis title that runs upwards, and the words that are in it."""
    rng, font = random.Random(seed), ImageFont.load_default(16)
    nouns = ["Germany", "revenue", "share", "million", "Other", "number", "of", "stores", "Female", "average", "price"]
    title = " ".join(rng.sample(nouns, 4))
    image = Image.new("RGB", (560, 800), "white")
    ImageDraw.Draw(image).text((150, 15), title, "black", font)
    image, words = image.transpose(Image.Transpose.ROTATE_90), title.split()
    for cell in range(30):
        number = rng.choice([rng.randrange(10), rng.randrange(1990, 2025), f"{rng.uniform(0, 99):.1f}%"])
        words.append(str(number) if cell % 3 else rng.choice(nouns))
        ImageDraw.Draw(image).text((90 + 140 * (cell % 5), 40 + 85 * (cell // 5)), words[-1], "#444", font)
    return saved(image, scale=scale, quality=85), words


def ocr(count):
    import torch
    from rapidocr import RapidOCR

    threads = {"EngineConfig.onnxruntime.intra_op_num_threads": torch.get_num_threads()}
    stock = RapidOCR(params={"Global.log_level": "error"} | threads)
    readers = {
        "RapidOCR's defaults": lambda image: " ".join(stock(image, use_cls=True).txts or ()).split(),
        "those, without the angle classifier": lambda image: " ".join(stock(image, use_cls=False).txts or ()).split(),
        "ours": reader("ocr", {}),
        "ours, not enlarged": reader("ocr", {"min_side": 0}),
    }
    for scale in (1, 0.5):
        images, expected = zip(*(drawn_chart(seed, scale) for seed in range(count // 2)), strict=True)
        for label, read in readers.items():
            found, seconds = timed(read, images)
            print(f"drawn at {images[0].width} px, {label}: {seconds:.2f} s, F1 {agreement(found, expected):.3f}")
    del readers["those, without the angle classifier"], readers["ours, not enlarged"]
    for name in ("chartqa", "daquar"):
        answers = answers_by_image(name)
        paths = spread(answers, count)
        images, expected = [load_image(path) for path in paths], None
        for label, read in readers.items():
            found, seconds = timed(read, images)
            expected = expected or found
            texts = ["".join(words).lower() for words in found]
            seen = [a.lower().replace(" ", "") in t for p, t in zip(paths, texts, strict=True) for a in answers[p]]
            print(
                f"{name}, {label}: {seconds:.2f} s, {sum(map(len, found))} words, agreement "
                f"{agreement(found, expected):.3f}, {sum(seen)} of {len(seen)} answers in the text"
            )


def objects(count):
    images, expected = [load_image(path) for path in spread(answers_by_image("daquar"), count)], None
    for size, dtype in [
        (800, "float32"),
        *((s, "float32") for s in (480, 384)),
        *((s, "bfloat16") for s in (800, 480)),
    ]:
        found, seconds = timed(reader("objects", {"size": size, "dtype": dtype}), images)
        expected = expected or found
        tags = sum(map(len, found))
        print(f"{size} px, {dtype}: {seconds:.2f} s, {tags} tags, agreement {agreement(found, expected):.3f}")


def saved(image, kind="JPEG", scale=1.0, resample=Image.Resampling.LANCZOS, **options):
    file = io.BytesIO()
    image.resize([round(side * scale) for side in image.size], resample).save(file, kind, **options)
    return load_image(file.getvalue())


COPIES = {
    "JPEG 75": lambda image: saved(image, quality=75),
    "JPEG 30": lambda image: saved(image, quality=30),
    "JPEG 10": lambda image: saved(image, quality=10),
    "WebP 50": lambda image: saved(image, "WEBP", quality=50, method=0),
    "GIF": lambda image: saved(image, "GIF"),
    "double size": lambda image: saved(image, scale=2),
    "half size": lambda image: saved(image, scale=0.5),
    "quarter size": lambda image: saved(image, scale=0.25),
    "half size, nearest pixel": lambda image: saved(image, scale=0.5, resample=Image.Resampling.NEAREST),
    "224 x 224": lambda image: saved(image.resize((224, 224))),
    "on its side": lambda image: saved(image.transpose(Image.Transpose.ROTATE_90)),
}


def copies(count):
    tolerance = CUES["reference"].defaults["copy_tolerance"]
    for name in ("daquar", "chartqa"):
        paths = list(answers_by_image(name, ("train", "test")))
        thumbnails = np.stack([thumbnail(load_image(path)) for path in paths])
        originals = [load_image(path) for path in spread(paths, count)]
        for label, copy in COPIES.items():
            gaps = np.array([differences(thumbnail(copy(image)), thumbnail(image)[None])[0] for image in originals])
            print(f"{name}, {label}: {(gaps <= tolerance).sum()} of {len(gaps)} caught, the furthest at {gaps.max()}")
        pairs = []
        for position in range(1, len(paths)):
            gaps = differences(thumbnails[position], thumbnails[:position])
            pairs.append((int(gaps.min()), Path(paths[position]).name, Path(paths[gaps.argmin()]).name))
        merged = sum(gap <= tolerance for gap, *_ in pairs)
        print(f"{name}: {merged} of {len(paths)} files are taken for an earlier one. The nearest: {sorted(pairs)[:20]}")


def search(count, size=100_000):
    """Blend real features into `size` images, so that each query has thousands of near neighbours."""
    cue, rng = CUES["reference"]({}, "cpu"), np.random.default_rng(0)
    for name in ("daquar", "chartqa"):
        paths = spread(answers_by_image(name, ("train", "test")), 2 * count)
        real = np.stack([cue.analyse([load_image(path)])[0]["features"] for path in paths]).astype(np.float32)
        queries, others = real[::2], real[1::2]
        weights = rng.dirichlet(np.full(len(others), 1 / len(others)), size).astype(np.float32)
        features = weights @ others * rng.uniform(0.5, 1.5, (size, real.shape[1])).astype(np.float32)
        features /= np.linalg.norm(features, axis=1, keepdims=True)
        thumbnails = rng.integers(0, 256, (size + 1, THUMBNAIL_BYTES), np.uint8)
        index, start = ReferenceIndex("benchmark", 0), time.process_time()
        for row in range(size):
            index.add(features[row], thumbnails[row], {"question": "answer"})
        built, times, found = time.process_time() - start, [], []
        for query in queries:
            start = time.process_time()
            found.append(index.nearest(query, thumbnails[-1], -1))
            times.append(1000 * (time.process_time() - start))
        best = (queries / np.linalg.norm(queries, axis=1, keepdims=True) @ features.T).max(axis=1)
        lost = best - [neighbour.similarity for neighbour in found]
        print(
            f"{name}: built in {built:.0f} s; a query takes {np.median(times):.1f} ms, {max(times):.1f} at most; "
            f"{(lost < 1e-4).sum()} of {len(lost)} find the nearest; the most similarity lost is {lost.max():.4f}"
        )


if __name__ == "__main__":
    studies = {"ocr": (ocr, 16), "objects": (objects, 16), "copies": (copies, 200), "search": (search, 100)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--count", type=int, help="images from each data set")
    args = parser.parse_args()
    study, count = studies[args.study]
    study(args.count or count)
