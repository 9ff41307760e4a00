"""Select one split of a source, so that held-out rows never reach training by default."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from qavit_hf.data.source import DataError, Draft, Fault, Source, concatenate_sources

# The value of `split` that selects every row of a table, as in `datasets`.
ALL_SPLITS = "all"

# Karpathy's `restval` is the part of COCO's validation images that is trained on.
_KINDS = {
    "train": re.compile(r"train(ing)?\d*|restval"),
    "validation": re.compile(r"(val|valid|validation|dev|eval)\d*"),
    "test": re.compile(r"test(ing|-?dev)?\d*"),
}
_SAMPLE_ROWS = 100
_OPTION = "--split (split= in Python)"


def split_kind(name: str) -> str | None:
    """Return `"train"`, `"validation"` or `"test"` for any usual spelling of one, such as `val2014`."""
    return next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(_fold_name(name))), None)


def choose_split(available: Sequence[str], split: str | None, prefer: str | None, label: str) -> str:
    """Return the split that the user named, or else the only one, or else the preferred one.

    Raises:
        DataError: The named split is absent, the choice is ambiguous, or training would take a held-out split.
    """
    if split is not None:
        requested = [split]
    elif len(available) == 1:
        (name,) = available
        if prefer == "train" and split_kind(name) in ("validation", "test"):
            raise DataError(f"{label} has only the held-out split {name!r}. To train on it, name it with {_OPTION}.")
        # `datasets` names any unsplit data `train`, so this can be a held-out set.
        if prefer not in (None, "train") and split_kind(name) == "train":
            warnings.warn(f"{label} has no {prefer} split; its only split, {name!r}, is used.", stacklevel=2)
        return name
    else:
        requested = [] if prefer is None else [prefer, "test"] if prefer == "validation" else [prefer]
    for name in requested:
        alike = [other for other in available if split_kind(other) == (split_kind(name) or "")]
        for candidates in ([other for other in available if other.lower() == name.lower()], alike):
            if candidates:
                if split is None:
                    warnings.warn(f"{label} has several splits; {candidates[0]!r} is used.", stacklevel=2)
                if split is None or len(candidates) == 1:
                    return candidates[0]
    problem = f"has no split {requested[0]!r}" if requested else "has several splits"
    raise DataError(f"{label} {problem}. Choose one of {list(available)} with {_OPTION}.")


def select_split(
    names: Sequence[str], open_split: Callable[[str], Source], split: str | None, prefer: str | None, label: str
) -> Source:
    """Select among separately stored splits: those of a Hub repository, a `DatasetDict` or a directory."""
    if len(names) == 1:
        source = open_split(names[0])
        # A table with a split column is uploaded as one split, whose name says nothing about its rows.
        sample = islice(source.read(), _SAMPLE_ROWS) if source.has_splits else ()
        if split == ALL_SPLITS or any(isinstance(item, Draft) and split_kind(item.split or "") for item in sample):
            return select_rows(source, split, prefer)
        name = choose_split(names, split, prefer, label)
    else:
        name = choose_split(names, split, prefer, label)
        includes_restval = name != "restval" and "restval" in names and split_kind(name) == "train"
        source = concatenate_sources([open_split(part) for part in ([name, "restval"] if includes_restval else [name])])
    return replace(source, read=partial(_reject_test_rows, source)) if split_kind(name) == "train" else source


def select_rows(source: Source, split: str | None, prefer: str | None) -> Source:
    """Select one split of a source whose rows name theirs. `ALL_SPLITS` selects every row."""
    label = source.origin.label
    if split == ALL_SPLITS:
        return source
    if source.has_splits and source.is_stream:
        if split is None and prefer != "train":
            raise DataError(f"The rows of the stream {label} name their splits. Choose one, or 'all', with {_OPTION}.")
        return replace(source, read=partial(_read_split, source, _normalize_name(split or "train")))
    items = source.read() if source.has_splits else ()
    available = [
        *dict.fromkeys(_normalize_name(item.split) for item in items if isinstance(item, Draft) and item.split)
    ]
    if not available:
        if split is not None:
            warnings.warn(f"{label} has no splits, so all of it is used as {split!r}.", stacklevel=2)
        return replace(source, read=partial(_read_unsplit, source))
    if split is None and prefer is None:
        if len(available) == 1:
            return source
        raise DataError(f"{label} has several splits. Choose one of {available}, or 'all', with {_OPTION}.")
    return replace(source, read=partial(_read_split, source, choose_split(available, split, prefer, label)))


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).lower().strip(". ")


def _normalize_name(name: str) -> str:
    name = _fold_name(name)
    return name if name[-1:].isdigit() or "dev" in name[1:] else split_kind(name) or name


def _read_split(source: Source, split: str) -> Iterator[Draft | Fault]:
    for item in source.read():
        if isinstance(item, Draft) and not item.split:
            yield Fault(item.row, "it names no split, though other rows do")
        elif isinstance(item, Fault) or _normalize_name(item.split or "") == split:
            yield item


def _read_unsplit(source: Source) -> Iterator[Draft | Fault]:
    """JSON records can differ in their keys, so a later one can name a split that the first does not."""
    for item in source.read():
        if isinstance(item, Draft) and item.split:
            yield Fault(item.row, f"it names the split {item.split!r}, though the first row names none")
        else:
            yield item


def _reject_test_rows(source: Source) -> Iterator[Draft | Fault]:
    for item in source.read():
        if isinstance(item, Draft) and item.split and split_kind(item.split) == "test":
            yield Fault(item.row, f"its split column says {item.split!r}, but it is stored in the training split")
        else:
            yield item
