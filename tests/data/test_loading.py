import argparse
import json
import os
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from qavit_hf.cli import main
from qavit_hf.cli.data_options import add_data_options, read_tasks
from qavit_hf.data import DataError, Examples, load_examples
from qavit_hf.data.captions import CAPTION_PROMPTS, caption_prompt
from qavit_hf.examples import Example


def table(*images):
    return "image,question,answer\n" + "".join(f"{image},Q{i},A\n" for i, image in enumerate(images))


def test_examples_are_a_sequence(write):
    examples = load_examples(write("shelves.csv", table("a.png", "b.png", "a.png")))
    assert (examples.name, examples.benchmark, examples.hub_id) == ("shelves", None, None)
    assert load_examples(examples) is examples
    tail = pickle.loads(pickle.dumps(examples[1:]))
    assert isinstance(tail, Examples) and list(tail) == [examples[1], examples[-1]]
    assert tail.where(0) == "shelves.csv row 3"


def test_objects_in_memory_are_kept():
    images = [Image.new("RGB", (2, 2)), np.zeros((2, 2, 3), np.uint8)]
    examples = load_examples({"image": image, "question": "Q", "answers": [2, "x"]} for image in images)
    assert all(example.image is image for example, image in zip(examples, images, strict=True))
    assert examples[0].answers == ("2", "x")
    made = [Example("a", images[0], None, ("one",), 0.5, "kind"), Example("b", images[0], None, ("two",))]
    assert list(load_examples(made)) == made


def test_a_data_frame(write, tmp_path):
    frame = pd.DataFrame({"image": ["a.png", "b.png"], "question": ["Q", "R"], "answer": [2, None]})
    with pytest.raises(DataError, match="item 1: it has no answer"):
        load_examples(frame, images=tmp_path)
    assert load_examples(frame[:1], images=tmp_path)[0].answers == ("2",)


@pytest.mark.parametrize("source", [None, 3, {"image": "a.png"}, []])
def test_other_objects_are_refused(source):
    with pytest.raises(DataError):
        load_examples(source)


@pytest.mark.parametrize("buffer_size", [1, 7, 1000])
def test_shuffling_a_stream_keeps_every_example_and_follows_the_seed(write, buffer_size):
    stream = load_examples(write("t.csv", table(*["a.png"] * 40)), streaming=True)
    first, again, other = ([e.id for e in stream.shuffled(seed, buffer_size)] for seed in (0, 0, 1))
    assert sorted(first) == sorted(other) == list(range(40))
    assert first == again and (first != other) == (buffer_size > 1)


@pytest.mark.parametrize(("rows", "bad"), [("a.png,Q,A\na.png,Q,", 3), ("a.png,Q,\na.png,Q,A", 2)])
def test_a_stream_notices_a_missing_answer(write, rows, bad):
    with pytest.raises(DataError, match=f"row {bad}: it has no answer"):
        list(load_examples(write("t.csv", table() + rows), streaming=True))


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("c.png", "set/images/c.png"),
        (r"Photos\c.PNG", "set/photos/c.png"),
        ("set/photos/c.png", "set/photos/c.png"),
        ("../c.png", "c.png"),
        (r"D:\work\photos\c.png", "set/photos/c.png"),
        ("caf\u00e9.png", "set/cafe\u0301.png"),
    ],
)
def test_images_are_found(write, put_images, tmp_path, typed, stored):
    put_images(stored)
    assert os.path.samefile(load_examples(write("set/t.csv", table(typed)))[0].image, tmp_path / stored)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [([r"C:\one\a.png", r"C:\two\a.png"], "both lead to"), (["a"], "could be any of"), (["other/a.png"], "not found")],
)
def test_an_image_is_never_guessed(write, put_images, typed, cause):
    put_images("a.jpg")
    with pytest.raises(DataError, match=cause):
        load_examples(write("t.csv", table(*typed)))


def test_the_images_folder(write, put_images, tmp_path):
    put_images("elsewhere/c.png")
    path = write("t.csv", table("c.png", "/old/machine/c.png"))
    with pytest.raises(DataError, match="--images"):
        load_examples(path)
    assert {e.image for e in load_examples(path, images=tmp_path / "elsewhere")} == {str(tmp_path / "elsewhere/c.png")}
    with pytest.raises(FileNotFoundError, match="nowhere"):
        load_examples(path, images=tmp_path / "nowhere")


def test_a_long_report_is_cut_but_kept(write):
    with pytest.raises(DataError, match="and 10 more") as caught:
        load_examples(write("t.csv", table(*["gone.png"] * 60)))
    assert len(pickle.loads(pickle.dumps(caught.value)).problems) == 60


def test_a_split_column(write):
    path = write("t.csv", "image,question,answer,split\na.png,Q,A,Train\na.png,R,B,val\nb.png,S,,test\n")
    assert [e.question for e in load_examples(path, split="validation")] == ["R"]
    with pytest.warns(UserWarning, match="'train' is used"):
        assert [e.question for e in load_examples(path, prefer_split="train")] == ["Q"]
    with pytest.raises(DataError, match="several splits"):
        load_examples(path)
    assert len(load_examples(path, split="all")) == 3


def test_spellings_of_a_split_name_select_the_same_split(write):
    rows = "".join(f"a.png,Q,A,{name}\n" for name in ("train", "Train.", "\uff54rain", "test"))
    assert len(load_examples(write("t.csv", "image,question,answer,split\n" + rows), split="train")) == 3


def test_training_never_defaults_to_test_rows(write):
    path = write("t.csv", "image,question,answer,split\na.png,Q,A,test\n")
    with pytest.raises(DataError, match="only the held-out split 'test'"):
        load_examples(path, prefer_split="train")
    assert len(load_examples(path, split="test", prefer_split="train")) == 1
    row = {"image": "a.png", "question": "Q", "answer": "A"}
    with pytest.raises(DataError, match="record 2: it names the split 'test'"):
        load_examples(write("t.json", [row, row | {"split": "test"}]), prefer_split="train")


@pytest.mark.parametrize("command", [["ask"], ["explain", "--out", "figure.png"]])
@pytest.mark.parametrize("second_image", ["b.png", "missing.jpg", "https://example.invalid/image"])
def test_a_second_image_is_not_a_question(write, tmp_path, monkeypatch, capsys, command, second_image):
    monkeypatch.chdir(tmp_path)
    assert main([*command, "a.png", second_image, "What is it?"]) != 0
    assert f"got the file or URL {second_image!r}" in capsys.readouterr().err


def test_folders(write, put_images, tmp_path):
    put_images("set/train/blood test 1.png", "set/test/d.png")
    write("set/train/Metadata.csv", table("blood test 1.png"))
    write("set/test/metadata.csv", table("d.png", "d.png"))
    examples = load_examples(tmp_path / "set", split="test")
    assert (examples.name, len(examples)) == ("set", 2)
    assert len(load_examples(tmp_path / "set" / "train")) == 1
    with pytest.raises(DataError, match="several splits"):
        load_examples(tmp_path / "set")


def test_caption_prompts_are_uniform_and_fixed():
    counts = Counter(caption_prompt(0, key) for key in range(13_000))
    assert set(counts) == set(CAPTION_PROMPTS) and len(counts) == 13
    assert min(counts.values()) > 880 and max(counts.values()) < 1120
    assert [caption_prompt(0, key) for key in range(9)] != [caption_prompt(1, key) for key in range(9)]
    assert [CAPTION_PROMPTS.index(caption_prompt(0, key)) for key in (0, 1, "a")] == [5, 7, 3]


def parse(*arguments):
    parser = argparse.ArgumentParser()
    add_data_options(parser)
    return parser.parse_args(arguments)


def test_tasks_get_names_of_their_own(write):
    path, odd = str(write("t.csv", table("a.png"))), str(write("lr=3.csv", table("a.png")))
    assert list(read_tasks([path, path, f"t={path}", odd], parse())) == ["t_2", "t_3", "t", "lr=3"]
    with pytest.raises(ValueError, match="more than one"):
        read_tasks([f"x={path}", f"x={path}"], parse())


def test_the_faults_of_all_tasks_come_together(write):
    with pytest.raises(DataError, match=r"(?s)one\.csv row 2.*two\.csv row 2"):
        read_tasks([str(write(name, table("gone.png"))) for name in ("one.csv", "two.csv")], parse())


def test_the_command_prints_rows_that_read_back(write, capsys):
    rows = [
        {"image": "a.png", "question": "Où?", "answers": ["1.50"], "type": "price", "sample_weight": 0.5},
        {"image": "b.png", "captions": ["one", "two"]},
    ]
    path = write("t.json", rows)
    assert main(["data", str(path)]) == 0
    printed = capsys.readouterr().out
    assert [json.loads(line)["question"] for line in printed.splitlines()] == ["Où?", None]
    assert list(load_examples(write("again.jsonl", printed))) == list(load_examples(path))


def test_the_command_reports_bad_rows(write, capsys):
    path = str(write("t.csv", table("a.png", "gone.png")))
    assert main(["data", path]) == 1
    assert "t.csv row 3" in capsys.readouterr().err
    assert main(["data", path, "--check-images", "none", "--limit", "1"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1


def test_the_command_needs_no_heavy_import_and_no_locale(write):
    script = "import sys, _qavit_command; _qavit_command.main(); assert not {'torch', 'datasets'} & set(sys.modules)"
    command = [sys.executable, "-c", script, "data", write("t.csv", table("a.png").replace(",A", ",é"))]
    result = subprocess.run(command, capture_output=True, check=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert '["é"]'.encode() in result.stdout
