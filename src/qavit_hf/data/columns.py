"""Work out from their names which columns hold the image, the question and the answers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

# Names are compared without case, spaces or punctuation. Earlier names win.
_NAMES = {
    "image": "image images imagepath imagefile imagefilename img imgpath imgfile photo picture filepath filename file "
    "path imagename photofile photoname imgname imagelocalname imageurl imgurl url imageid imgid",
    "question": "question query questions questiontext prompt instruction q",
    "answer": "answers answer label labels references groundtruth gtanswers gtanswer correctanswer expectedanswer "
    "answertext multiplechoiceanswer response target output a",
    "caption": "captions referencestrs sentences caption captionstr description text",
    "turns": "conversations conversation messages texts qas qapairs qa",
    "id": "questionid qid qaid id",
    "image_id": "cocoid imageid imgid id",
    "type": "type answertype questiontype questiontypes category humanormachine",
    "weight": "sampleweight",
    "split": "split",
    "captioning": "captioning",
    "cues": "cues",
    "ocr": "ocrtokens ocrwords ocr ocrtext",
}
_ROLES = {role: tuple(names.split()) for role, names in _NAMES.items()}
_KNOWN = {name for names in _ROLES.values() for name in names}


@dataclass(frozen=True)
class ColumnNames:
    """The columns that the user has named."""

    image: str | None = None
    question: str | None = None
    answer: str | None = None
    id: str | None = None


@dataclass(frozen=True)
class Layout:
    """The column for each part of an example, spelled as in the source.

    Attributes:
        question: `None` in a table of captions or of conversations.
        turns: Holds a conversation, or a list of questions with their answers.
        captioning: Marks the captioning rows of a table that also has questions.
        cues: Holds an object of cues by name.
        ocr: Holds the data set's own OCR tokens.
        unknown: Columns whose names mean nothing here.
    """

    image: str
    question: str | None
    answers: tuple[str, ...]
    turns: str | None
    id: str | None
    id_may_repeat: bool
    type: str | None
    weight: str | None
    split: str | None
    captioning: str | None
    cues: str | None
    ocr: str | None
    unknown: tuple[str, ...]

    @property
    def used(self) -> list[str]:
        single = (self.image, self.question, self.turns, self.id, self.type, self.weight, self.split, self.captioning)
        columns = (*single, *self.answers, self.cues, self.ocr)
        return list(dict.fromkeys(column for column in columns if column is not None))


@lru_cache(maxsize=4096)
def plain(name: object) -> str:
    """Reduce a column's name to lower-case letters and digits."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def has_role(name: object, role: str) -> bool:
    """Tell whether `name` is a usual name for a column such as the `"image"` or the `"question"`."""
    return plain(name) in _ROLES[role]


def find_columns(columns: Iterable[str], role: str, named: str | None = None) -> tuple[str, ...]:
    """Return the column that plays a role, or the numbered columns that do: `answer_1`, `answer_2` and so on.

    Raises:
        ValueError: The column `named` is not there.
    """
    columns = tuple(columns)
    if named in columns:
        return (named,)
    for name in _ROLES[role] if named is None else (plain(named),):
        pattern = re.escape(name)
        if role in ("answer", "caption"):
            pattern = rf"{pattern}|{re.escape(name.removesuffix('s'))}\d+"
        if found := tuple(column for column in columns if re.fullmatch(pattern, plain(column))):
            # `answer` belongs with `answer_2`, which the plural name finds first.
            if named is None and not any(plain(column) == name for column in found):
                found = tuple(c for c in columns if c in found or plain(c) == name.removesuffix("s"))
            return found
    if named is not None:
        raise ValueError(f"there is no column {named!r} among {_listed(columns)}")
    return ()


@lru_cache(maxsize=256)
def find_layout(columns: tuple[str, ...], named: ColumnNames, captions: bool = False) -> Layout:
    """Assign the columns their roles. With `captions`, the source is known to be a captioning set.

    Raises:
        ValueError: A needed column is missing, or two columns claim one role.
    """
    taken = {plain(name) for name in (named.image, named.question, named.answer) if name is not None}
    free = [column for column in columns if plain(column) not in taken]

    def one(role: str, name: str | None = None) -> str | None:
        found = find_columns(free if name is None else columns, role, name)
        if len(found) > 1:
            raise ValueError(f"the columns {_listed(found)} could each be the {role}. Rename all but one")
        return found[0] if found else None

    image = one("image", named.image)
    if image is None:
        raise ValueError(_missing("image", columns))
    question = None if captions else one("question", named.question)
    if question and named.question is None and any(re.fullmatch(r"question\d", plain(name)) for name in free):
        raise ValueError(f"there are several question columns among {_listed(columns)}. Give each question a row")
    turns = one("turns") if question is None and not captions else None
    answers = find_columns(free if named.answer is None else columns, "answer", named.answer)
    id_role = "id"
    if question is None and turns is None:
        described = find_columns(columns, "caption") if named.answer is None else answers
        if named.answer is not None and not (has_role(named.answer, "caption") or "caption" in plain(named.answer)):
            described = ()
        # Beside answers, a column such as `text` is more likely the question than a caption.
        if not captions and (not described or (named.answer is None and answers)):
            raise ValueError(_missing("question", columns))
        answers = described or answers
        id_role = "image_id"
    id_column = one(id_role, named.id)
    return Layout(
        image=image,
        question=question,
        answers=answers,
        turns=turns,
        id=id_column,
        id_may_repeat=named.id is None and (plain(id_column) == "id" or turns is not None),
        type=one("type"),
        weight=one("weight"),
        split=one("split"),
        captioning=one("captioning"),
        cues=next(iter(find_columns(free, "cues")), None),
        ocr=next(iter(find_columns(free, "ocr")), None),
        unknown=tuple(column for column in free if plain(column) and plain(column) not in _KNOWN),
    )


def _missing(role: str, columns: Sequence[str]) -> str:
    return (
        f"there is no {role} column among {_listed(columns)}. "
        f"Call it {role!r}, or name it with --{role}-column ({role}_column= in Python)"
    )


def _listed(columns: Sequence[str]) -> str:
    return ", ".join(f"{column!r:.60}" for column in columns[:30]) or "no columns"
