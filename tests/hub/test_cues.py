"""Publishing models that read cues. The reference index holds training answers."""

import subprocess
import sys

import pytest
import transformers as hf

from qavit_hf import QAViTCollator
from qavit_hf.cli import main
from qavit_hf.hub.files import CUE_CONFIG, REFERENCE_INDEX
from tests import tiny
from tests.hub.checks import assert_loads_as, assert_never_held, run_snippet
from tests.hub.stand_in import card_metadata
from tests.tiny_cue_models import examples, save_bert, tiny_cue_model
from tests.tiny_cues import cue_cache, tiny_settings  # noqa: F401
from tests.training.runs import make_trainer

REPO = "me/signs"


@pytest.fixture
def settings(hub, tmp_path):
    """The tiny extractors, with their models on the stand-in."""
    settings = tiny_settings(tmp_path)
    for name, of_cue in settings.items():
        hub.add(f"makers/{name}", tmp_path / of_cue["model"])
        of_cue["model"] = f"makers/{name}"
    return settings


def push_command(model, processor, folder, publish_reference_index=None):
    model.save_pretrained(folder)
    flags = {None: [], True: ["--publish-reference-index"], False: ["--no-publish-reference-index"]}
    if main(["push", str(folder), REPO, *flags[publish_reference_index]]):
        raise ValueError("publish-reference-index")


def push_trainer(model, processor, folder, **flag):
    make_trainer(folder, data=examples(), model=(model, processor), hub_model_id=REPO).push_to_hub(**flag)


def push_while_training(model, processor, folder, **flag):
    run = {"hub_model_id": REPO, "push_to_hub": True, "max_steps": 1}
    make_trainer(folder, data=examples(), model=(model, processor), **run, **flag).train()


ROUTES = {
    "model": lambda model, _, folder, **flag: model.push_to_hub(REPO, **flag),
    "save": lambda model, _, folder, **flag: model.save_pretrained(folder, push_to_hub=True, repo_id=REPO, **flag),
    "processor": lambda _, processor, folder, **flag: processor.push_to_hub(REPO, **flag),
    "processor_save": lambda _, own, path, **flag: own.save_pretrained(path, push_to_hub=True, repo_id=REPO, **flag),
    "pipeline": lambda model, own, _, **flag: hf.pipeline("vqa", model=model, processor=own).push_to_hub(REPO, **flag),
    "command": push_command,
    "trainer": push_trainer,
    "training": push_while_training,
}


@pytest.mark.parametrize("route", ROUTES)
def test_the_reference_index_is_published_only_on_request(hub, settings, tmp_path, route):
    model, processor = tiny.tiny_model("llava", cues="reference", cue_settings=settings)
    processor.cue_extractor.build_index(examples())
    with pytest.raises(ValueError, match="publish-reference-index"):
        ROUTES[route](model, processor, tmp_path / "a")
    assert REPO not in hub.repos and not list(tmp_path.glob("a/checkpoint-*"))

    ROUTES[route](model, processor, tmp_path / "b", publish_reference_index=False)
    assert CUE_CONFIG in hub.repos[REPO].files()
    assert_never_held(hub.repos[REPO], examples()[0].question, tmp_path)
    with pytest.raises(ValueError, match="has no index"):
        hf.AutoProcessor.from_pretrained(REPO)(tiny.picture(), "what?")

    ROUTES[route](model, processor, tmp_path / "c", publish_reference_index=True)
    assert REFERENCE_INDEX in hub.repos[REPO].files()
    tiny.assert_same(dict(tiny.tiny_batch(hf.AutoProcessor.from_pretrained(REPO))), dict(tiny.tiny_batch(processor)))


@pytest.mark.parametrize("hub_strategy", ["every_save", "checkpoint", "all_checkpoints"])
def test_a_plain_trainer_uploads_no_index_or_cue_model_path(hub, tmp_path, hub_strategy):
    output_directory, cue_settings = tmp_path / "out", tiny_settings(tmp_path / "cue-models")
    model, processor = tiny.tiny_model("llava", cues="reference", cue_settings=cue_settings)
    processor.cue_extractor.build_index(examples())
    # The layout of earlier releases.
    processor.cue_extractor.save_pretrained(output_directory)
    options = {"push_to_hub": True, "hub_model_id": REPO, "hub_strategy": hub_strategy, "remove_unused_columns": False}
    args = hf.TrainingArguments(str(output_directory), max_steps=1, save_steps=1, disable_tqdm=True, **options)
    rows = [{"image": tiny.picture(), "question": "what?", "answer": "red"}]
    trainer = hf.Trainer(model, args, QAViTCollator(processor), rows, processing_class=processor)
    trainer.train()
    trainer.save_model(str(output_directory / "final"))
    assert {CUE_CONFIG, f"final/{CUE_CONFIG}", "model.safetensors"} <= set(hub.repos[REPO].files())
    assert_never_held(hub.repos[REPO], examples()[0].question, "cue-models")
    for directory in (output_directory, output_directory / "checkpoint-1", output_directory / "final"):
        loaded = hf.AutoProcessor.from_pretrained(directory)
        assert loaded.find_cues([tiny.picture()]) == processor.find_cues([tiny.picture()]) != [{"reference": ()}]
    assert_loads_as(output_directory, model.eval(), processor)
    with pytest.raises(FileNotFoundError, match="cue_settings"):
        hf.AutoProcessor.from_pretrained(REPO).cue_extractor.build_index(examples())


def test_a_cue_whose_model_is_a_local_folder_is_not_published(hub, tmp_path):
    model, _ = tiny.tiny_model("llava", cues="objects", cue_settings=tiny_settings(tmp_path))
    with pytest.raises(ValueError, match="objects cue takes its model from a local directory"):
        model.push_to_hub(REPO)
    assert REPO not in hub.repos


def test_an_ensemble_is_published_with_a_card_that_runs(hub, settings, tmp_path, monkeypatch, capsys):
    hub.add("makers/bert", save_bert(tmp_path), README="---\nlicense: mit\n---\nA BERT.")
    pair = tiny_cue_model(tmp_path, ["none", "objects"], bert="makers/bert", cue_settings=settings)
    trainer = make_trainer(tmp_path / "out", data=examples(), model=pair, max_steps=1, hub_model_id=REPO)
    trainer.train()
    trainer.evaluate(examples())
    trainer.push_to_hub()
    assert_loads_as(REPO, *pair)
    assert_never_held(hub.repos[REPO], tmp_path)
    card = hub.repos[REPO].files()["README.md"].decode()
    metadata = card_metadata(card)
    assert (metadata["base_model"], metadata["license"]) == (["makers/bert"], "mit") and metadata["model-index"]
    assert "ensemble of 6" in card and "pool of 4 answers" in card and "question-aware" not in card.lower()
    capsys.readouterr()
    run_snippet(card, tmp_path, monkeypatch)
    # A process that has not imported the package reaches it through the repository's shim.
    code = f"print(__import__('transformers').pipeline('vqa', {REPO!r}, trust_remote_code=True)('photo.jpg', %r))"
    command = [sys.executable, "-c", code % "What is in the picture?"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == capsys.readouterr().out
