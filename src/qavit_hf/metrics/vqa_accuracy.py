"""VQA accuracy (Antol et al., 2015), as its two common scorers compute it.

Their normalisers have quirks, such as turning "-2" into "2". We keep them, since published scores include them.
"""

import re
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache

from .scores import References, Scores, paired_rows

# Three votes earn full marks, and one annotator is always left out.
MIN_ANNOTATORS = 4

_MARKS = frozenset(';/[]"{}()=+\\_-><@`,?!')
_COMMA_IN_NUMBER = re.compile(r"\d,\d")
_FULL_STOP = re.compile(r"\.(?!\d)")
# The official scorers pass `re.UNICODE`, which is 32, in the place of the count.
_MAX_FULL_STOPS = 32
_ARTICLES = frozenset({"a", "an", "the"})
_NUMBERS = "zero one two three four five six seven eight nine ten"
_CONTRACTIONS = """
    ain't aren't can't couldn't didn't doesn't don't hadn't hasn't haven't isn't mightn't mustn't needn't oughtn't
    shan't shouldn't wasn't weren't won't wouldn't couldn't've hadn't've mightn't've shouldn't've wouldn't've
    could've might've must've not've should've they've we've what've where've who've would've you've
    he'd how'd it'd someone'd something'd there'd they'd where'd who'd you'd
    he'd've it'd've she'd've somebody'd've someone'd've something'd've there'd've they'd've we'd've who'd've you'd've
    how'll it'll somebody'll someone'll something'll they'll what'll who'll why'll you'll
    he's how's somebody's someone's that's there's what's when's where's who's why's
    there're they're what're why're you're ma'am o'clock 'ow's'at 'twas y'all y'all'll y'all'd've
"""


def _respellings() -> dict[str, str]:
    """Map number words to digits, and contractions that lack one apostrophe to their full spelling."""
    table = {word: str(value) for value, word in enumerate(_NUMBERS.split())}
    for word in _CONTRACTIONS.split():
        table |= {word[:at] + word[at + 1 :]: word for at, letter in enumerate(word) if letter == "'"}
    # The official table has this one contraction the wrong way round.
    return table | {"none": "0", "somebody'd": "somebodyd"}


_RESPELLINGS = _respellings()


def _one_line(text: str) -> str:
    return text.replace("\n", " ").replace("\t", " ").strip()


@lru_cache(maxsize=65536)
def _normalize(text: str) -> str:
    # A mark is deleted if it touches a space anywhere, or the text has a comma in a number. Otherwise it splits words.
    delete_all = _COMMA_IN_NUMBER.search(text)
    replacements = {
        ord(mark): "" if delete_all or f"{mark} " in text or f" {mark}" in text else " "
        for mark in _MARKS.intersection(text)
    }
    text = _FULL_STOP.sub("", text.translate(replacements), count=_MAX_FULL_STOPS)
    return " ".join(_RESPELLINGS.get(word, word) for word in text.lower().split() if word not in _ARTICLES)


def normalize_official(text: str) -> str:
    """Normalize an answer as the VQAv2 authors' script does when the annotators disagree."""
    return _normalize(_one_line(text))


def _normalize_evalai(text: str) -> str:
    return _normalize(_one_line(text.lower().replace(",", "").replace("?", "").replace("'s", " 's")))


def _leave_one_out(prediction: str, answers: Sequence[str]) -> float:
    """Average `min(votes / 3, 1)` over the ways to leave one annotator out."""
    votes, total = answers.count(prediction), len(answers)
    return (votes * min(votes - 1, 3) + (total - votes) * min(votes, 3)) / (3 * total)


def _voted_rows(predictions: Iterable[str], references: References) -> list[tuple[str, tuple[str, ...]]]:
    rows = paired_rows(predictions, references)
    counts = [len(answers) for _, answers in rows]
    if 1 in counts:
        raise ValueError(
            f"VQA accuracy counts annotators' votes, usually ten, but row {counts.index(1) + 1} has one reference and "
            "would score 0 whatever the prediction. Use exact_match or anls."
        )
    if few := sum(count < MIN_ANNOTATORS for count in counts):
        warnings.warn(
            f"{few} of {len(rows)} rows have fewer than {MIN_ANNOTATORS} references, so they cannot reach full VQA "
            "accuracy. exact_match or anls may suit this data better.",
            stacklevel=3,
        )
    return rows


def vqa(predictions: Iterable[str], references: References) -> Scores:
    """VQA accuracy with the EvalAI normaliser on every answer, as TextVQA is scored.

    Of ten annotators, 0, 1, 2, 3 and 4 or more who gave the prediction earn it 0, 0.3, 0.6, 0.9 and 1.
    """
    return Scores.of(
        _leave_one_out(_normalize_evalai(prediction), [_normalize_evalai(answer) for answer in answers])
        for prediction, answers in _voted_rows(predictions, references)
    )


def vqa_official(predictions: Iterable[str], references: References) -> Scores:
    """VQA accuracy as the VQAv2 authors' script has it, which normalises nothing when the annotators all agree.

    "Black." against ten times "black" therefore scores 0 here and 1 in `vqa`.
    """

    def score(prediction: str, answers: Sequence[str]) -> float:
        prediction, answers = _one_line(prediction), [_one_line(answer) for answer in answers]
        if len(set(answers)) > 1:
            prediction, answers = _normalize(prediction), [_normalize(answer) for answer in answers]
        return _leave_one_out(prediction, answers)

    return Scores.of(score(*row) for row in _voted_rows(predictions, references))
