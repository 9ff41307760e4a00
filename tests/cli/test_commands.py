import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoProcessor, HfArgumentParser, pipeline

import qavit_hf
from qavit_hf.cli import COMMANDS
from qavit_hf.cli.train import list_forwarded_flags
from qavit_hf.data.captions import CAPTION_PROMPTS


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(qavit, capsys, command):
    with pytest.raises(SystemExit) as stop:
        qavit(command, "--help")
    assert stop.value.code == 0
    assert f"qavit {command}" in capsys.readouterr().out


def test_help_version_and_flag_errors_do_not_import_torch():
    script = """
import sys
from _qavit_command import main
from qavit_hf.cli import COMMANDS

cases = [(["--version"], 0), *(([name, flag], code) for name in COMMANDS for flag, code in (("-h", 0), ("--modle", 2)))]
for arguments, expected_code in cases:
    try:
        main(arguments)
    except SystemExit as stop:
        assert stop.code == expected_code, arguments
    else:
        raise AssertionError(arguments)
    assert "torch" not in sys.modules, arguments
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"qavit-hf {qavit_hf.__version__}\n")


@pytest.mark.parametrize(
    ("flag", "suggestion"),
    [("--lora-rnak", "--lora-rank"), ("--warmup-step=3", "--warmup-steps"), ("--epoch", "--epochs")],
)
def test_misspelled_flag_is_reported_before_data_is_read(qavit, capsys, flag, suggestion):
    with pytest.raises(SystemExit):
        qavit("train", "--model", "missing", "--data", "missing.csv", "--out", "unused", flag)
    assert f"Did you mean {suggestion}?" in capsys.readouterr().err


def test_every_training_flag_passes_the_early_check():
    parser = HfArgumentParser(qavit_hf.QAViTTrainingArguments, add_help=False)
    assert set(parser._option_string_actions) <= set(list_forwarded_flags())


def test_load_best_model_requires_evaluation_data(qavit, files, tmp_path):
    arguments = ["--model", files / "host", "--data", files / "signs.jsonl", "--out", tmp_path]
    assert "--eval-data" in qavit("train", *arguments, "--load-best-model-at-end", status=1).err


def test_new_saves_its_options(qavit, files, tmp_path):
    options = [
        "--fusion",
        "paper",
        "--fusion-layers",
        "1,3",
        "--max-tiles",
        3,
        "--fixed-prompt",
        "look",
        "--train-tower",
    ]
    qavit("new", "--host", files / "host", "--out", tmp_path, *options)
    config = AutoModel.from_pretrained(tmp_path).config
    assert (config.fusion, config.fusion_layers, config.train_tower) == ("paper", [1, 3], True)
    processor = AutoProcessor.from_pretrained(tmp_path)
    assert (processor.max_tiles, processor.decode(config.fixed_prompt_ids)) == (3, "look")
    assert "not an empty folder" in qavit("new", "--host", files / "host", "--out", tmp_path, status=1).err


def test_new_assembles_a_recipe_from_other_parts(qavit, files, tmp_path):
    parts = ["--vision", files / "vision", "--language", files / "language"]
    qavit("new", *parts, "--recipe", "vit-t5-base", "--question-encoder", "embeddings", "--out", tmp_path / "a")
    config = AutoModel.from_pretrained(tmp_path / "a").config
    assert (config.fusion, config.embedding_update_rank, config.question_encoder) == ("paper", 16, "embeddings")
    assert "both --vision and --language" in qavit("new", *parts[:2], "--out", tmp_path / "b", status=1).err


def test_ask_prints_a_line_for_each_question(qavit, files):
    ask = ["ask", files / "0.png", "what?", "how many?", "--model", files / "host", "--max-new-tokens", 4]
    output = qavit(*ask)
    assert len(output.out.split("\n")) == 3
    assert "untrained" in output.err
    rows = [json.loads(line) for line in qavit(*ask, "--json", "--top-k", 2).out.split("\n")[:-1]]
    assert [(row["question"], len(row["answers"])) for row in rows] == [("what?", 2), ("how many?", 2)]


@pytest.mark.parametrize(
    ("image", "question", "model", "cause"),
    [("0.png", " ", "host", "empty"), ("none.png", "what?", "host", "none.png"), ("0.png", "what?", "gone", "neither")],
)
def test_ask_names_what_is_wrong(qavit, files, image, question, model, cause):
    output = qavit("ask", files / image, question, "--model", files / model, status=1)
    assert cause in output.err
    assert not output.out


def test_caption_uses_the_papers_prompts(qavit, files):
    caption = ["caption", files / "0.png", files / "1.png", "--model", files / "host", "--max-new-tokens", 2, "--json"]
    output = qavit(*caption).out
    rows = [json.loads(line) for line in output.split("\n")[:-1]]
    assert [row["prompt"] in CAPTION_PROMPTS for row in rows] == [True, True]
    assert qavit(*caption).out == output


def test_train_gives_a_folder_that_loads_and_is_not_overwritten(qavit, files, tmp_path):
    data = ["--data", files / "signs.jsonl", "--data", files / "shelves.csv", "--eval-data", files / "signs.jsonl"]
    train = ["train", "--model", files / "host", *data, "--out", tmp_path, "--batch-size", 2, "--lora-rank", 4]
    result = json.loads(qavit(*train, "--max-steps", 2, "--task-weights", "signs=1,shelves=1").out)
    assert (result["steps"], result["eval_exact_match"]) == (2, 0)
    assert json.loads((tmp_path / "checkpoint-2/config.json").read_text())["lora"]["rank"] == 4
    assert 0 < pipeline("vqa", model=str(tmp_path))(files / "0.png", "what?", max_new_tokens=1)[0]["score"] < 1
    assert "--resume" in qavit(*train, status=1).err
    resumed = qavit(*train, "--max-steps", 3, "--task-weights", "signs=1,shelves=1", "--resume")
    assert json.loads(resumed.out)["steps"] == 3


def test_train_takes_a_recipe_and_keeps_the_best(qavit, files, tmp_path):
    data = ["--data", files / "signs.jsonl", "--eval-data", files / "signs.jsonl", "--load-best-model-at-end"]
    output = qavit("train", "--model", files / "host", *data, "--out", tmp_path, "--recipe", "llava-1.5")
    state = json.loads((tmp_path / "checkpoint-1/trainer_state.json").read_text())
    assert json.loads(output.out)["selected_step"] == state["best_global_step"] == 1
    config = json.loads((tmp_path / "checkpoint-1/config.json").read_text())
    assert (config["fusion"], config["lora"]["targets"]) == ("paper", ["q", "k"])


@pytest.mark.slow
def test_the_demo_runs_from_start_to_finish(files, tmp_path):
    demo = Path(__file__).parents[2] / "examples/demo.py"
    options = ["--host", files / "host", "--out", tmp_path, "--steps", "2", "--test-pictures", "1"]
    done = subprocess.run([sys.executable, demo, *options], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Held-out accuracy on 4 questions" in done.stdout


def test_skip_bad_rows_covers_what_the_model_cannot_take(qavit, files, tmp_path):
    (tmp_path / "long.csv").write_text(f"image,question,answer\n0.png,what?,red\n0.png,{'x' * 400},red\n")
    common = ["--model", files / "host", "--data", tmp_path / "long.csv", "--images", files]
    for command, option in (("train", "--max-steps"), ("eval", "--max-new-tokens")):
        arguments = [command, *common, "--out", tmp_path / command, option, 1]
        assert "over the limit" in qavit(*arguments, status=1).err
        assert "long.csv row 3" in qavit(*arguments, "--skip-bad-rows").err


def test_the_chosen_device_decides_whether_bfloat16_is_widened(qavit, files, tmp_path, monkeypatch):
    qavit("new", "--host", files / "host", "--dtype", "bfloat16", "--out", tmp_path / "model")
    monkeypatch.setattr("qavit_hf.hardware.default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda **_: True)
    for native, expected in ((True, "bfloat16"), (False, "float32")):
        monkeypatch.setattr("qavit_hf.hardware.cpu_has_bf16", lambda native=native: native)
        options = ("--data", files / "signs.jsonl", "--out", tmp_path / expected, "--max-new-tokens", 1)
        qavit("eval", "--model", tmp_path / "model", "--device", "cpu", *options)
        assert json.loads((tmp_path / expected / "scores.json").read_text())["settings"]["dtype"] == expected
