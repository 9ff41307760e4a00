"""`qavit cues`: copy a data set's rows, each with its cues."""

import argparse
import filecmp
import json
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from qavit_hf.cli.data_options import add_data_options, read_tasks
from qavit_hf.data import Examples, ExampleStream
from qavit_hf.data.carried_cues import cues_object
from qavit_hf.data.copying import Row, image_address, json_line, source_rows
from qavit_hf.data.replacing import remove_leftovers, replacing
from qavit_hf.hub.files import CUE_CONFIG, find_reference_index
from qavit_hf.images import ImageError

if TYPE_CHECKING:
    from qavit_hf.cues import CueExtractor

_BATCH_ROWS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, metavar="FILE", help="a data file, a folder, or a Hub id")
    add("--cue", required=True, nargs="+", action="extend", metavar="NAME", help="any of ocr, objects and reference")
    add("--out", required=True, type=Path, metavar="FILE", help="the JSON Lines file to write")
    add("--overwrite", action="store_true", help="replace --out if it is there")
    add("--refresh", action="store_true", help="extract the cues even of rows that already have them")
    add("--set", action="append", default=[], metavar="CUE.NAME=VALUE", help="a setting: objects.threshold=0.9")
    add("--cache-dir", metavar="DIR", help="default: $QAVIT_CUE_CACHE, or ~/.cache/qavit/cues")
    add("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    add = parser.add_argument_group("the reference cue").add_argument
    add("--reference-data", action="append", default=[], metavar="FILE", help="labelled training data to search")
    add("--reference-split", metavar="NAME", help="its split (default: the training split)")
    add("--reference-images", metavar="DIR", help="the folder of its images (default: as for --data)")
    add("--index", type=Path, metavar="DIR", help="reuse the index in this folder, and save --reference-data into it")
    add_data_options(parser)


def run(args: argparse.Namespace) -> None:
    out = Path(os.path.abspath(args.out.expanduser()))
    _check_out(out, args)
    extractor = _extractor(args)
    (examples,) = read_tasks([args.data], args).values()
    try:
        _grow_index(extractor, args)
        with replacing(out) as scratch:
            # An escape for half an emoji is the same in JSON as in Python.
            with scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
                file.writelines(_lines(examples, extractor, out, args.refresh))
            if out.exists() and not args.overwrite and not filecmp.cmp(scratch, out, shallow=False):
                raise FileExistsError(f"{args.out} holds other rows or cues. Choose another file, or use --overwrite.")
            if args.index and args.reference_data and extractor.index is not None:
                extractor.index.save(args.index)
    except ImageError as error:
        raise ImageError(f"{error} To leave such rows out, add --check-images decode --skip-bad-rows.") from None
    remove_leftovers(out)
    print(args.out)


def _check_out(out: Path, args: argparse.Namespace) -> None:
    if out.is_dir() or out.suffix.lower() not in (".jsonl", ".ndjson"):
        raise ValueError(f"--out must be a JSON Lines file, such as cues.jsonl, not {args.out}.")
    if not out.exists():
        return
    for spec in (args.data, *args.reference_data):
        for path in {Path(spec).expanduser(), Path(spec.split("=", 1)[-1]).expanduser()}:
            # A folder's data is a file in it, or in the folder of a split.
            is_within = path.resolve() in out.resolve().parents[:2]
            if is_within or (path.exists() and out.samefile(path)):
                raise FileExistsError(f"--out {args.out} is an input, which is never replaced. Choose another file.")
    # An earlier result may be this very one, which is known only at the end.
    if not args.overwrite and b'"cues": {' not in _first_line(out).lower():
        raise FileExistsError(f"{args.out} is already there. Choose another file, or use --overwrite.")


def _first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline()


def _extractor(args: argparse.Namespace) -> "CueExtractor":
    from qavit_hf.cues import CueExtractor, ReferenceIndex

    settings: dict[str, dict[str, Any]] = {}
    index = None
    if "reference" not in args.cue and (args.index or args.reference_data):
        raise ValueError("--reference-data and --index are for the reference cue. Add --cue reference.")
    if args.index and find_reference_index(args.index):
        index = ReferenceIndex.load(args.index)
    has_settings = args.index and (args.index / CUE_CONFIG).exists()
    start = CueExtractor.from_pretrained(args.index, index=index) if has_settings else CueExtractor(())
    if "reference" in args.cue and index is None and not args.reference_data:
        raise ValueError(
            "The reference cue needs training data to search. Give --reference-data FILE, which may be the same as "
            "--data, or an --index DIR that holds a saved index."
        )
    for text in args.set:
        key, equals, value = text.partition("=")
        cue, dot, name = key.partition(".")
        if not (equals and dot):
            raise ValueError(f"--set takes CUE.NAME=VALUE, such as objects.threshold=0.9, not {text!r}.")
        settings.setdefault(cue, {})[name] = _setting(cue, name, value)
    return start.changed(args.cue, settings, index=index, cache_dir=args.cache_dir, device=args.device)


def _setting(cue: str, name: str, text: str) -> Any:
    from qavit_hf.cues import CUES

    if cue not in CUES or isinstance(CUES[cue].defaults.get(name, ""), str):
        return text
    try:
        return json.loads(text.lower())
    except ValueError:
        raise ValueError(f"--set {cue}.{name} takes a value like {CUES[cue].defaults[name]}, not {text!r}.") from None


def _grow_index(extractor: "CueExtractor", args: argparse.Namespace) -> None:
    own = {"split": args.reference_split, "images": args.reference_images or args.images}
    for examples in read_tasks(args.reference_data, argparse.Namespace(**vars(args) | own), split="train").values():
        extractor.build_index(examples, progress=True)


def _lines(examples: Examples | ExampleStream, extractor: "CueExtractor", out: Path, refresh: bool) -> Iterator[str]:
    rows = source_rows(examples)
    found: Counter[str] = Counter()
    kept: Counter[str] = Counter()
    count = 0
    with tqdm(total=len(examples.by_row()) if isinstance(examples, Examples) else None, unit="row") as bar:
        while batch := list(islice(rows, _BATCH_ROWS)):
            carried = list(map(_carried, batch))
            extracted = extractor.extract([row.example.image for row in batch], None if refresh else carried)
            for row, old, new in zip(batch, carried, extracted, strict=True):
                found.update(name for name, cue in new.items() if cue)
                kept.update(name for name in new if name in old and not refresh)
                changed = {row.image_column: image_address(row.example.image, out), row.cues_column: old | new}
                yield json_line({**row.cells, **changed})
            count += len(batch)
            bar.update(len(batch))
    for name, number in kept.items():
        warnings.warn(f"{number:,} rows kept their own {name} cue. To extract it, use --refresh.", stacklevel=2)
    shares = ", ".join(f"{name} in {found[name]:,}" for name in extractor.names)
    print(f"{examples.name}: {count:,} row{'s' * (count != 1)}; found {shares}", file=sys.stderr)


def _carried(row: Row) -> dict[str, tuple[str, ...]]:
    try:
        cues_object(row.cells.get(row.cues_column) or {})
    except ValueError:
        raise ValueError(
            f"The column {row.cues_column!r} holds something else, which would be lost. Rename it."
        ) from None
    return dict(row.example.cues or {})
