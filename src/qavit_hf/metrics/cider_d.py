"""CIDEr-D (Vedantam et al., 2015), which the COCO scorer reports as CIDEr."""

import warnings
from collections.abc import Iterable, Iterator

import numpy as np

from .ptb_tokenizer import tokenize_caption
from .scores import References, Scores, paired_rows

_MAX_ORDER = 4
_LENGTH_SIGMA = 6.0
CIDER_SCALE = 10.0


def _ngram_counts(captions: list[list[str]]) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield, for each order, a sparse count matrix as `(caption, ngram, count)`, sorted by caption and n-gram."""
    vocabulary: dict[str, int] = {}
    words = np.array([vocabulary.setdefault(word, len(vocabulary)) for text in captions for word in text], np.int64)
    owner = np.repeat(np.arange(len(captions)), [len(text) for text in captions])
    starts, ngrams = np.arange(len(words)), np.zeros_like(words)
    for offset in range(_MAX_ORDER):
        fits = np.append(owner, [-1] * offset)[starts + offset] == owner[starts]
        starts = starts[fits]
        if not len(starts):
            return
        # Renumbering at each order keeps the keys small, whatever the vocabulary.
        distinct, ngrams = np.unique(ngrams[fits] * len(vocabulary) + words[starts + offset], return_inverse=True)
        cells, counts = np.unique(owner[starts] * len(distinct) + ngrams, return_counts=True)
        yield cells // len(distinct), cells % len(distinct), counts


def _cosines(caption: np.ndarray, ngram: np.ndarray, count: np.ndarray, row_of: np.ndarray, rows: int) -> np.ndarray:
    """Give each reference its clipped TF-IDF cosine with its row's prediction. Predictions are the first captions."""
    width = ngram.max() + 1
    cell = row_of[caption] * width + ngram
    split = np.searchsorted(caption, rows)

    cells, cell_index = np.unique(cell, return_inverse=True)
    referenced = np.bincount(cell_index[split:], minlength=len(cells)) > 0
    rows_with_ngram = np.bincount(cells[referenced] % width, minlength=width)
    weight = count * np.log(rows / np.maximum(rows_with_ngram, 1))[ngram]

    predicted = np.bincount(cell_index[:split], weight[:split], minlength=len(cells))[cell_index]
    products = np.bincount(caption, np.minimum(predicted, weight) * weight, minlength=len(row_of))
    norms = np.sqrt(np.bincount(caption, weight**2, minlength=len(row_of)))
    scale = norms * norms[row_of]
    return (products / np.where(scale > 0, scale, 1))[rows:]


def cider(predictions: Iterable[str], references: References) -> Scores:
    """CIDEr-D of one caption per image, as pycocoevalcap scores it. Papers print this figure times 100.

    N-grams are weighted by their rarity among all the references given, so a row's score depends on the other rows.
    Score a whole split in one call.
    """
    rows = paired_rows(predictions, references)
    if len(rows) == 1:
        warnings.warn("CIDEr weighs words by their rarity across images, so one image always scores 0.", stacklevel=2)
    captions = [tokenize_caption(prediction) for prediction, _ in rows]
    captions += [tokenize_caption(answer) for _, answers in rows for answer in answers]
    reference_counts = np.array([len(answers) for _, answers in rows])
    reference_row = np.repeat(np.arange(len(rows)), reference_counts)
    row_of = np.concatenate([np.arange(len(rows)), reference_row])

    similarity = sum(_cosines(*counts, row_of, len(rows)) for counts in _ngram_counts(captions)) / _MAX_ORDER
    # The official scorer measures length in bigrams.
    lengths = np.array([max(len(tokens) - 1, 0) for tokens in captions])
    penalty = np.exp(-((lengths[len(rows) :] - lengths[reference_row]) ** 2) / (2 * _LENGTH_SIGMA**2))
    return Scores.of(CIDER_SCALE * np.bincount(reference_row, similarity * penalty) / reference_counts)
