"""The annotation files of the data sets in the QA-ViT paper, as their makers publish them."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from sys import intern
from typing import Any

from qavit_hf.data.carried_cues import carried_cues
from qavit_hf.data.cells import as_answers, as_id, as_text
from qavit_hf.data.columns import has_role
from qavit_hf.data.json_files import Member, first_record, list_records, members
from qavit_hf.data.source import DataError, Draft, Fault, Origin, Record, Source
from qavit_hf.data.text_files import TextFile

# The authors' code weights Visual Genome's single answers so, beside VQAv2's ten.
VISUAL_GENOME_WEIGHT = 0.2

COCO_FOLDERS = ("train2014", "val2014", "test2014", "test2015", "train2017", "val2017", "test2017")
_OCR_VQA_SPLITS = {1: "train", 2: "validation", 3: "test"}

Drafts = Iterator[Draft | Fault]


def _convert(records: Iterable[Record], convert: Callable[[int, Any], Iterable[Draft]]) -> Drafts:
    for row, record in records:
        try:
            yield from list(convert(row, record))
        except KeyError as error:
            yield Fault(row, f"it has no {error}")
        except (ValueError, TypeError, AttributeError) as error:
            yield Fault(row, str(error))


def _each_record(convert: Callable[[int, Any], Iterable[Draft]], text: TextFile, key: str | None) -> Drafts:
    return _convert(list_records(text, key), convert)


def _official_id(value: Any) -> str | int:
    """The servers want numbers, which a file that has been through another tool may spell as `"7"` or `7.0`."""
    value = as_id(value)
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _question(row: int, record: Any, image: Any, question_id: Any, kind: Any = None) -> Draft:
    kind = ", ".join(kind) if isinstance(kind, list) else kind
    question = as_text(record["question"], "question")
    answers, cues = as_answers(record.get("answers")), carried_cues(record, "cues", "ocr_tokens")
    return Draft(row, image, question, answers, _official_id(question_id), type=kind or None, cues=cues)


def _vqav2(text: TextFile, key: str | None) -> Drafts:
    """Join the questions file and the annotations file, given either."""
    other = "annotations" if key == "questions" else "questions"
    partner = _partner(text, str(key), other)
    header, _ = first_record(text)
    named = re.search(r"(train|val|test)(?:-dev)?(20\d\d)", f"{header.get('data_subtype')} {text.path.name}")
    if partner is None and key == "annotations":
        raise DataError(f"{text.path.name} has only VQAv2's answers. Put its questions file beside it.")
    if partner is None and not (named and named[1] == "test"):
        warnings.warn(f"{text.path.name} has no annotations file beside it, so it is unlabelled.", stacklevel=2)
    questions, annotations = (text, partner) if key == "questions" else (partner, text)
    assert questions is not None
    labels: dict[str | int | None, tuple[tuple[str, ...], str | None]] = {}

    def label(row: int, record: Any) -> tuple[()]:
        answers = tuple(map(intern, as_answers(record["answers"])))
        labels[_official_id(record["question_id"])] = answers, intern(record.get("answer_type") or "")
        return ()

    if annotations is not None:
        for fault in _each_record(label, annotations, "annotations"):
            assert isinstance(fault, Fault)
            raise DataError(f"{annotations.path.name} record {fault.row}: {fault.reason}.")
    folders = ("".join(named.groups()),) if named else COCO_FOLDERS[:4]

    def convert(row: int, record: Any) -> Iterator[Draft]:
        number = f"{int(record['image_id']):012d}.jpg"
        names = (*(f"COCO_{folder}_{number}" for folder in folders), number)
        draft = _question(row, record, names, record["question_id"])
        if annotations is not None:
            if draft.id not in labels:
                raise ValueError(f"question {draft.id} is not in {annotations.path.name}")
            draft.answers, draft.type = labels[draft.id]
        yield draft

    yield from _each_record(convert, questions, "questions")


def _partner(text: TextFile, own: str, other: str) -> TextFile | None:
    # The official names differ in more than that word: v2_OpenEnded_mscoco_..._questions, v2_mscoco_..._annotations.
    wanted = text.path.name.lower().replace("openended_", "").replace(own, other)
    for folder in (text.path.parent, text.path.parent.parent / other.capitalize(), text.path.parent.parent / other):
        for path in sorted(folder.glob("*.json")):
            if path != text.path and path.name.lower().replace("openended_", "") == wanted:
                return TextFile.detect(path, text.requested_encoding)
    return None


def _visual_genome(row: int, record: Any) -> Iterator[Draft]:
    for qa in record["qas"]:
        question, answers = as_text(qa["question"], "question"), as_answers(qa["answer"])
        yield Draft(row, f"{qa['image_id']}.jpg", question, answers, qa["qa_id"], VISUAL_GENOME_WEIGHT)


def _textvqa(row: int, record: Any) -> Iterator[Draft]:
    yield _question(row, record, f"{record['image_id']}.jpg", record["question_id"])


def _stvqa(row: int, record: Any) -> Iterator[Draft]:
    yield _question(row, record, record["file_path"], record["question_id"])


def _docvqa(row: int, record: Any) -> Iterator[Draft]:
    # Later releases keep the `documents/` in the name, but unpack the pages into one folder.
    names = (record["image"], os.path.basename(record["image"]))
    yield _question(row, record, names, record["questionId"], record.get("question_types"))


def _infographicvqa(row: int, record: Any) -> Iterator[Draft]:
    yield _question(row, record, record["image_local_name"], record["questionId"], record.get("answer_type"))


def _vizwiz(row: int, record: Any) -> Iterator[Draft]:
    yield _question(row, record, record["image"], record["image"], record.get("answer_type"))


def _chartqa(text: TextFile, key: str | None) -> Drafts:
    kind = next((kind for kind in ("human", "augmented") if kind in text.path.stem.lower()), None)

    def convert(row: int, record: Any) -> Iterator[Draft]:
        question, answers = as_text(record["query"], "question"), as_answers(record.get("label"))
        question_id, cues = f"{kind}_{row - 1}" if kind else None, carried_cues(record, "cues", "ocr_tokens")
        yield Draft(row, record["imgname"], question, answers, question_id, type=kind, cues=cues)

    return _each_record(convert, text, key)


def _ocr_vqa(text: TextFile, key: str | None) -> Drafts:
    def convert(row: int, member: Member) -> Iterator[Draft]:
        book, record = member.key, member.value
        names = (f"{book}{os.path.splitext(record['imageURL'])[1]}", f"{book}.jpg")
        if len(record["questions"]) != len(record["answers"]):
            raise ValueError(f"book {book} has {len(record['questions'])} questions, {len(record['answers'])} answers")
        split = _OCR_VQA_SPLITS.get(record["split"], "")
        for number, (question, answer) in enumerate(zip(record["questions"], record["answers"], strict=True)):
            yield Draft(row, names, as_text(question, "question"), as_answers(answer), f"{book}-{number}", split=split)

    return _convert(enumerate(members(text), 1), convert)


def _coco_captions(text: TextFile, key: str | None) -> Drafts:
    captions: dict[int, tuple[str, ...]] = {}

    def collect(row: int, record: Any) -> tuple[()]:
        captions[record["image_id"]] = captions.get(record["image_id"], ()) + as_answers(record["caption"])
        return ()

    def convert(row: int, record: Any) -> Iterator[Draft]:
        yield Draft(row, record["file_name"], None, captions.pop(record["id"], ()), record["id"])

    for fault in _each_record(collect, text, "annotations"):
        assert isinstance(fault, Fault)
        raise DataError(f"{text.path.name} annotation {fault.row}: {fault.reason}. Is it a captions file?")
    yield from _each_record(convert, text, "images")
    if captions:
        raise DataError(f"{text.path.name} has captions of images that it does not list: {list(captions)[:10]}.")


def _karpathy(row: int, record: Any) -> Iterator[Draft]:
    names = (f"{record['filepath']}/{record['filename']}", record["filename"])
    yield Draft(row, names, None, as_answers(record["sentences"]), record["cocoid"], split=record["split"])


def _blip_karpathy(row: int, record: Any) -> Iterator[Draft]:
    image = record["image"]
    image_id = int(os.path.splitext(image)[0].rpartition("_")[2])
    yield Draft(row, (image, os.path.basename(image)), None, as_answers(record["caption"]), image_id)


def _textcaps(row: int, record: Any) -> Iterator[Draft]:
    names = (f"{record['image_id']}.jpg", record["image_path"])
    captions = as_answers(record.get("reference_strs") or record.get("caption_str"))
    yield Draft(row, names, None, captions, record["image_id"], cues=carried_cues(record, "cues", "ocr_tokens"))


@dataclass(frozen=True)
class _Format:
    """How to recognise and read one kind of file.

    Attributes:
        keys: The names that its list of records may have; `None` for a top-level list. Empty if keyed by id.
        fields: Names that its first record has.
        subfolders: Where the official archives unpack the images.
        mark: A pattern that the record's image or the file's `dataset_name` must hold, where `fields` are common.
        may_have: For a layout that people imitate, its other image, question and answer fields. A file with any
            more is a user's own, and reading it as official would drop them.
    """

    benchmark: str
    keys: tuple[str | None, ...]
    fields: str
    read: Callable[[TextFile, str | None], Drafts]
    subfolders: tuple[str, ...] = ()
    mark: str = ""
    may_have: str | None = None
    has_splits: bool = False

    def matches(self, header: dict[str, Any], first: Member) -> bool:
        names, fields = first.value.keys(), set(self.fields.split())
        is_placed = first.in_list and first.key in self.keys if self.keys else not first.in_list
        others = () if self.may_have is None else names - fields - set(self.may_have.split())
        is_own = any(has_role(name, role) for name in others for role in ("image", "question", "answer", "caption"))
        is_marked = re.search(self.mark, f"{header.get('dataset_name')} {first.value.get('image')}") is not None
        return is_placed and names >= fields and is_marked and not is_own


def _records(convert: Callable[[int, Any], Iterable[Draft]]) -> Callable[[TextFile, str | None], Drafts]:
    return partial(_each_record, convert)


_OPEN_IMAGES = ("train_images", "test_images", "train_val_images", "train_val_images/train_images")
_INFOGRAPHICS = ("infographicsvqa_images", *(f"infographicVQA_{part}_v1.0_images" for part in ("train", "val", "test")))
_FORMATS = (
    _Format("vqav2", ("questions",), "image_id question question_id", _vqav2, COCO_FOLDERS, may_have=""),
    _Format("vqav2", ("annotations",), "question_id answers", _vqav2, COCO_FOLDERS,
            may_have="image_id multiple_choice_answer"),
    _Format("visual_genome", (None,), "id qas", _records(_visual_genome), ("VG_100K", "VG_100K_2"), may_have=""),
    _Format("textcaps", ("data",), "image_id image_path image_name", _records(_textcaps), _OPEN_IMAGES,
            may_have="caption_str reference_strs"),
    _Format("textvqa", ("data",), "question_id image_id question_tokens", _records(_textvqa), _OPEN_IMAGES),
    _Format("textvqa", ("data",), "question_id image_id", _records(_textvqa), _OPEN_IMAGES, mark="(?i)^textvqa"),
    _Format("stvqa", ("data",), "question_id question file_path", _records(_stvqa), ("ST-VQA", "test_task3_imgs"),
            may_have="answers file_name"),
    _Format("infographicvqa", ("data",), "questionId image_local_name", _records(_infographicvqa), _INFOGRAPHICS),
    _Format("docvqa", ("data",), "questionId question image", _records(_docvqa), ("documents", "spdocvqa_images"),
            may_have="answers"),
    _Format("chartqa", (None,), "imgname query", _chartqa, ("png",), may_have="label"),
    _Format("vizwiz", (None,), "image question", _records(_vizwiz), ("train", "val", "test"), " VizWiz_", "answers"),
    _Format("ocr_vqa", (), "imageURL questions answers", _ocr_vqa, has_splits=True),
    _Format("coco_captions", ("images",), "cocoid sentences", _records(_karpathy), COCO_FOLDERS, has_splits=True),
    _Format("coco_captions", ("images",), "id file_name", _coco_captions, COCO_FOLDERS, may_have="url"),
    _Format("coco_captions", ("annotations",), "image_id caption", _coco_captions, COCO_FOLDERS, may_have=""),
    _Format("coco_captions", (None,), "image caption", _records(_blip_karpathy), COCO_FOLDERS,
            mark=r"COCO_\w+_\d+\.jpg$", may_have="image_id"),
)  # fmt: skip


def official_source(text: TextFile) -> Source | None:
    """Describe an official annotation file, known by its content, or return `None` for any other JSON."""
    header, first = first_record(text)
    known = next((known for known in _FORMATS if first is not None and known.matches(header, first)), None)
    if known is None or first is None:
        return None
    origin = Origin(known.benchmark, text.path.name, "record", known.benchmark)
    # Annotations are often unpacked into a folder of their own, beside those of the images.
    folders = (text.path.parent, text.path.parent.parent)
    subfolders = (*known.subfolders, "images", *(f"images/{name}" for name in known.subfolders))
    return Source(origin, partial(known.read, text, first.key), folders, subfolders, known.has_splits)
