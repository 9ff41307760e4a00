"""The examples on asking, fine-tuning on a CSV, training on a mix, and cues."""

import json
import re
import runpy
from pathlib import Path

import pytest
from transformers import AutoModel, pipeline

from qavit_hf.cues import CUES
from tests import tiny
from tests.tiny_cue_models import save_bert
from tests.tiny_cues import tiny_settings


def run(script, *arguments):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / script))["main"](list(arguments))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A stock host, and files of questions and captions, in the working directory."""
    monkeypatch.chdir(tmp_path)
    tiny.save_host("llava", tmp_path / "host")
    for split, seeds in {"train": (0, 1), "test": (2, 3)}.items():
        for seed in seeds:
            tiny.picture(seed).save(f"{seed}.png")
        Path(f"{split}.csv").write_text("image,question,answer\n" + "".join(f"{n}.png,what?,red\n" for n in seeds))
        captions = [{"image": f"{seed}.png", "captions": ["the red sign", f"sign {seed}"]} for seed in seeds]
        Path(f"{split}.jsonl").write_text("\n".join(map(json.dumps, captions)))


def has_trained_fusion(folder):
    weights = AutoModel.from_pretrained(folder).fusion.state_dict()
    untrained = tiny.tiny_model("llava", opened=False)[0].fusion.state_dict()
    started_at_zero = [name for name, weight in untrained.items() if weight.ndim == 2 and not weight.any()]
    return bool(started_at_zero) and all(weights[name].any() for name in started_at_zero)


def test_ask_prints_the_pipelines_answer_to_each_question(capsys):
    for part in tiny.tiny_model("vit_t5"):
        part.save_pretrained("model")
    run("ask.py", "model", "0.png", *tiny.QUESTIONS)
    printed = [line.split("\t")[:2] for line in capsys.readouterr().out.splitlines()]
    vqa = pipeline("visual-question-answering", model="model")
    assert printed == [[question, vqa("0.png", question)[0]["answer"]] for question in tiny.QUESTIONS]


def test_finetune_csv_scores_and_saves_a_trained_model(capsys):
    run("finetune_csv.py", "train.csv", "test.csv", "--host", "host", "--out", "out", "--max-steps", "3")
    assert re.search(r"2 held-out questions: \d\.\d+ before, \d\.\d+ after", capsys.readouterr().out)
    assert has_trained_fusion("out")


def test_task_mix_scores_each_task_with_its_own_metric(capsys):
    data = ["--questions", "train.csv", "test.csv", "--captions", "train.jsonl", "test.jsonl"]
    run("task_mix.py", *data, "--host", "host", "--out", "out", "--max-steps", "3")
    metrics = dict(re.findall(r"^(questions|captions): (\w+) \d", capsys.readouterr().out, re.MULTILINE))
    assert metrics["captions"] == "cider" != metrics["questions"]
    assert has_trained_fusion("out")


def test_cues_scores_each_cue_and_the_ensemble(tmp_path, monkeypatch, capsys):
    for name, settings in tiny_settings(tmp_path).items():
        monkeypatch.setattr(CUES[name], "defaults", {**CUES[name].defaults, **settings, "revision": None})
    monkeypatch.setenv("QAVIT_CUE_CACHE", str(tmp_path / "cache"))
    Path("train.csv").write_text("image,question,answer\n0.png,what?,red\n1.png,what?,blue\n")
    options = ["--cues", "objects", "reference", "--bert", str(save_bert(tmp_path)), "--epochs", "1"]
    run("cues.py", "train.csv", "test.csv", "--out", "out", *options)
    scored = re.findall(r"^(\w+): exact_match: \d", capsys.readouterr().out, re.MULTILINE)
    assert scored == ["objects", "reference", "ensemble"]
    assert len(AutoModel.from_pretrained("out").members) == 6
