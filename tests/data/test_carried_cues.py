import json
import pickle

import datasets
import pytest

from qavit_hf import Example, load_examples
from qavit_hf.cli import main


@pytest.mark.parametrize(
    ("cells", "cues"),
    [
        ({}, None),
        ({"ocr": ""}, None),
        ({"ocr": None, "cues": {}}, None),
        ({"ocr_tokens": []}, {"ocr": ()}),
        ({"OCR tokens": ["NEW YORK", 7]}, {"ocr": ("NEW YORK", "7")}),
        ({"ocr": "No  entry\n007"}, {"ocr": ("No", "entry", "007")}),
        ({"ocr": "['No', 'entry']"}, {"ocr": ("No", "entry")}),
        ({"ocr": "[EXIT] left"}, {"ocr": ("[EXIT]", "left")}),
        ({"ocr": "old", "cues": {"ocr": ["new"], "objects": None}}, {"ocr": ("new",)}),
        ({"cues": '{"objects": ["stop sign"], "reference": []}'}, {"objects": ("stop sign",), "reference": ()}),
    ],
)
def test_cues_are_read_and_printed(write, capsys, cells, cues):
    path = write("data.jsonl", {"image": "a.png", "question": "Q", "answer": "A"} | cells)
    (example,) = load_examples(path)
    assert example.cues == cues
    assert main(["data", str(path)]) == 0
    assert list(load_examples(write("again.jsonl", capsys.readouterr().out))) == [example]
    assert len({example, pickle.loads(pickle.dumps(example)), *load_examples([example])}) == 1


@pytest.mark.parametrize(
    "cells",
    [
        {"cues": "look left"},
        {"cues": {"ocr": "STOP"}},
        {"ocr": True},
        {"ocr": "pages/a.json"},
        {"ocr": [{"word": "STOP"}]},
        {"ocr": str([json.dumps({"PAGE": []})])},
    ],
)
def test_a_column_of_something_else_is_noted_and_the_file_still_loads(write, cells):
    with pytest.warns(UserWarning, match="not used as a cue"):
        (example,) = load_examples(write("data.jsonl", {"image": "a.png", "question": "Q", "answer": "A"} | cells))
    assert example.cues is None


def test_answers_in_a_column_named_ocr_are_no_cue(write):
    (example,) = load_examples(write("data.csv", "image,question,ocr\na.png,Q,STOP\n"), answer_column="ocr")
    assert (example.answers, example.cues) == (("STOP",), None)


def test_data_sets_carry_their_tokens(write, png):
    record = {"question_id": 1, "question": "Q", "answers": ["A"], "ocr_tokens": ["STOP"]}
    on_the_hub = datasets.Dataset.from_list([record | {"image": {"bytes": png(), "path": None}}])
    official = write("textvqa.json", {"dataset_name": "textvqa", "data": [record | {"image_id": "a"}]})
    made = [Example(0, png(), "Q", cues={"ocr": ["STOP"]})]
    for source in (on_the_hub, on_the_hub.to_iterable_dataset(), official, made):
        assert next(iter(load_examples(source, check_images="none"))).cues == {"ocr": ("STOP",)}
