"""Metrics whose references are alternatives: a prediction is scored against the one that suits it best."""

import re
import unicodedata
from collections.abc import Callable, Iterable

from rapidfuzz.distance import Levenshtein

from .scores import References, Scores, paired_rows

_ANLS_THRESHOLD = 0.5
_RELATIVE_TOLERANCE = 0.05

_NUMBERS = """zero one two three four five six seven eight nine ten
    eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty"""
_DIGITS = {word: str(value) for value, word in enumerate(_NUMBERS.split())}
_PLAIN_MARKS = str.maketrans("‘’“”−–—_", "''\"\"--- ")
_QUOTED = re.compile(r"""^(["'])(.+)\1$""")
_FINAL_MARKS = ".!?。！？ "
_GROUPED_NUMBER = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_MARK_IN_WORD = re.compile(r"(?<=[^\W\d])['.](?=[^\W\d])")
_SEPARATOR = re.compile(r"[,;()]|(?<=[^\W\d])-(?=\w)|(?<=\d)-(?=[^\W\d])|(?<=[^\W\d])\.(?=\s)")
# Only at the start of the answer or of a list's item, and before a word: "vitamin A" and "A, B" keep their letter.
_ARTICLE = re.compile(r"(?:^|(?<=[,;]))\s*(?:an?|the)\s+(?!(?:and|or)\b)(?=\w)")


def _best(match: Callable[[str, str], float], predictions: Iterable[str], references: References) -> Scores:
    return Scores.of(
        max(match(prediction, answer) for answer in answers)
        for prediction, answers in paired_rows(predictions, references)
    )


def _similarity(prediction: str, answer: str) -> float:
    distance = Levenshtein.distance(" ".join(prediction.lower().split()), " ".join(answer.lower().split()))
    # The official script measures the strings before it tidies their spaces, and in upper case, where "ß" is "SS".
    length = max(len(prediction.upper()), len(answer.upper()), 1)
    similarity = 1 - distance / length
    return similarity if similarity >= _ANLS_THRESHOLD else 0.0


def anls(predictions: Iterable[str], references: References) -> Scores:
    """Average normalised Levenshtein similarity (Biten et al., 2019), as the Robust Reading Competition scores it.

    Case is ignored. A similarity below 0.5 counts as 0; exactly 0.5 is kept.
    """
    return _best(_similarity, predictions, references)


def _number(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def _is_close(prediction: str, answer: str) -> bool:
    predicted, expected = _number(prediction), _number(answer)
    # No relative error exists for a reference of zero, so the official scorer compares it as text.
    if predicted is None or not expected:
        return prediction.lower() == answer.lower()
    return abs(predicted - expected) / abs(expected) <= _RELATIVE_TOLERANCE


def relaxed_accuracy(predictions: Iterable[str], references: References) -> Scores:
    """ChartQA's accuracy (Masry et al., 2022), as Pix2Struct scores it.

    A number may be 5% off the reference, and "12%" is 0.12. Other text must match exactly but for case.
    """
    return _best(_is_close, predictions, references)


def _canonical(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).casefold().translate(_PLAIN_MARKS).split())
    bare = _QUOTED.sub(r"\2", text.rstrip(_FINAL_MARKS)).rstrip(_FINAL_MARKS)
    bare = _GROUPED_NUMBER.sub(lambda number: number[0].replace(",", ""), bare)
    bare = _SEPARATOR.sub(" ", _MARK_IN_WORD.sub("", _ARTICLE.sub("", bare)))
    # An answer made of marks alone, such as "?", must not equal every other such answer.
    return " ".join(_DIGITS.get(word, word) for word in bare.split()) or text


def exact_match(predictions: Iterable[str], references: References) -> Scores:
    """The share of predictions that equal a reference, once spelling that carries no meaning is set aside.

    Case, spacing, a leading article, a final full stop, enclosing quotes, commas, hyphens in words and number words up
    to twenty make no difference. Signs, decimal points, symbols, leading zeros and the order of words do.
    """
    return _best(lambda prediction, answer: _canonical(prediction) == _canonical(answer), predictions, references)
