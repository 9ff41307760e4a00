"""The training mixes of the QA-ViT paper's Table 4."""

import os
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

from qavit_hf.data.containers import Examples
from qavit_hf.data.loading import load_examples
from qavit_hf.data.source import DataError

_VQA = ("vqav2", "visual_genome", "textvqa", "stvqa", "ocr_vqa")
_CAP = ("coco_captions", "textcaps")
_DOC = ("docvqa", "infographicvqa", "chartqa")

MIXES = {"vqa": _VQA, "vqa+cap": _VQA + _CAP, "vqa+cap+doc": _VQA + _CAP + _DOC}

# Each inner tuple is one needed file, under any of the names that its releases have had. As in the authors' code,
# VQAv2 includes its validation split, and ChartQA is the questions that people wrote.
_TRAINING_FILES = {
    "vqav2": (("v2_OpenEnded_mscoco_train2014_questions.json",), ("v2_OpenEnded_mscoco_val2014_questions.json",)),
    "visual_genome": (("question_answers.json",),),
    "textvqa": (("TextVQA_0.5.1_train.json",),),
    "stvqa": (("train_task_3.json",),),
    "ocr_vqa": (("dataset.json",),),
    "coco_captions": (("dataset_coco.json", "coco_karpathy_train.json"),),
    "textcaps": (("TextCaps_0.1_train.json",),),
    "docvqa": (("train_v1.0_withQT.json", "train_v1.0.json"),),
    "infographicvqa": (("infographicsVQA_train_v1.0.json", "infographicVQA_train_v1.0.json"),),
    "chartqa": (("train_human.json",),),
}
_SHARED_IMAGES = {"vqav2": "coco", "coco_captions": "coco", "textcaps": "textvqa"}
_HOLDS_EVERY_SPLIT = ("dataset.json", "dataset_coco.json")


def load_mix(name: str, root: str | os.PathLike[str], **options: Any) -> dict[str, Examples]:
    """Read the training split of each data set in a mix.

    Args:
        name: One of `MIXES`.
        root: Has a folder for each data set, named as in `MIXES`, with its official files in it or one folder down.
            COCO's images may be in `root/coco`, and TextCaps may use those in `root/textvqa`.
        options: For `load_examples`, such as `skip_bad_rows`.

    Raises:
        DataError: Lists every missing file, or else the bad rows of every data set.
    """
    if name not in MIXES:
        raise ValueError(f"There is no mix {name!r}. The mixes are {list(MIXES)}.")
    root = Path(root).expanduser()
    files: dict[str, list[Path]] = {}
    missing = []
    for benchmark in MIXES[name]:
        for names in _TRAINING_FILES[benchmark]:
            folder = root / benchmark
            found = [path for file in names for pattern in (file, f"*/{file}") for path in sorted(folder.glob(pattern))]
            files.setdefault(benchmark, []).extend(found[:1])
            if not found:
                missing.append(f"{benchmark}: {folder / names[0]}")
    if missing:
        raise DataError(f"The mix {name!r} needs files that are missing:\n  " + "\n  ".join(missing), missing)

    tasks, errors = {}, []
    for benchmark, paths in files.items():
        try:
            tasks[benchmark] = reduce(add, [_training_part(benchmark, path, root, options) for path in paths])
        except DataError as error:
            errors.append(error)
    if errors:
        raise DataError("\n".join(map(str, errors)), [problem for error in errors for problem in error.problems])
    return tasks


def _training_part(benchmark: str, path: Path, root: Path, options: dict[str, Any]) -> Examples:
    shared = root / _SHARED_IMAGES.get(benchmark, benchmark)
    has_own = any((root / benchmark / name).is_dir() for name in ("images", "train2014", "train_images"))
    images = shared if benchmark in _SHARED_IMAGES and shared.is_dir() and not has_own else None
    split = "train" if path.name in _HOLDS_EVERY_SPLIT else None
    examples = load_examples(path, images=images, split=split, streaming=False, **options)
    assert isinstance(examples, Examples)
    if not examples[0].answers:
        raise DataError(f"{path} has no answers to train on. Is its annotations file beside it?")
    return examples
