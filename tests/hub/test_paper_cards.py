"""The cards in `model_cards/` agree with the recipes and the command line."""

import argparse
import importlib
import re
import shlex
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from qavit_hf.training.recipes import PAPER_RECIPES
from tests import tiny
from tests.hub.checks import run_snippet

CARDS = Path(__file__).parents[2] / "model_cards"


@pytest.mark.parametrize("name", PAPER_RECIPES)
def test_each_recipe_has_a_card_that_agrees_with_it(name):
    card, recipe = ModelCard.load(CARDS / f"{name}.md"), PAPER_RECIPES[name]
    assert card.data.base_model == [recipe.model[key] for key in ("host", "vision", "language") if key in recipe.model]
    # A `model-index` would show the authors' numbers on the Hub as this model's.
    assert not card.data.eval_results and "These are the authors' numbers" in card.text
    assert float(re.search(r"Learning rate \| ([\de-]+)", card.text)[1]) == recipe.training["learning_rate"]
    assert f"| Epochs | {recipe.training['num_train_epochs']} |" in card.text
    assert f"| Batch | {recipe.training['per_device_train_batch_size']} for" in card.text
    commands = re.findall(r"^(?:torchrun .*?)?qavit (\w+) (.*)", card.text.replace("\\\n", ""), re.MULTILINE)
    assert [command for command, _ in commands][:4] == ["new", "train", "eval", "push"]
    for command, arguments in commands:
        importlib.import_module(f"qavit_hf.cli.{command}").add_arguments(parser := argparse.ArgumentParser())
        assert getattr(parser.parse_args(shlex.split(arguments)), "recipe", name) == name


def test_the_snippet_runs(tmp_path, monkeypatch, capsys):
    model, processor = tiny.tiny_model("clip_t5", fusion="paper")
    model.save_pretrained(tmp_path / "vit-t5-base", processor=processor)
    run_snippet((CARDS / "vit-t5-base.md").read_text(), tmp_path, monkeypatch)
    assert "'answer'" in capsys.readouterr().out
