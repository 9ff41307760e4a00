"""`model.push_to_hub` and `qavit push`, with the real client against a stand-in."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import transformers as hf

from qavit_hf import QAViTVisionModel
from qavit_hf.cli import main
from qavit_hf.hub import push_folder
from tests import tiny
from tests.hub.checks import FULL_FILES, SMALL_FILES, assert_loads_as, assert_never_held, run_snippet
from tests.hub.stand_in import READ_TOKEN, WRITE_TOKEN, card_metadata


def save(folder, name="llava", **options):
    model, processor = tiny.tiny_model(name)
    model.save_pretrained(folder, processor=processor, **options)
    return model, processor


def test_each_form_loads_back_and_replaces_the_other(hub, pair):
    model, processor = pair
    model.add_lora(rank=2)
    tiny.train_steps(model, tiny.tiny_batch(processor), 1)
    model.prepare_for_inference()
    model.push_to_hub("signs", max_shard_size="60KB")
    repo = hub.repos["me/signs"]
    assert repo.private and "model.safetensors.index.json" in repo.files()
    assert_loads_as("me/signs", model, processor)
    model.push_to_hub("me/signs", processor=processor, trained_only=True)
    assert set(repo.files()) == SMALL_FILES
    loaded = assert_loads_as("me/signs", model, processor)
    loaded.push_to_hub("me/signs", tags="signs")
    assert set(repo.files()) == FULL_FILES and len(repo.commits) == 1 + 3
    assert "signs" in card_metadata(repo.files()["README.md"].decode())["tags"]
    assert_loads_as("me/signs", model, processor)
    assert_never_held(repo, WRITE_TOKEN, "hf-home")


def test_a_small_checkpoint_keeps_its_hosts_revision(hub, pair):
    model, processor = pair
    model.push_to_hub("me/signs", processor=processor, trained_only=True)
    hub.repos["makers/tiny-llava"].commit({"README.md": b"Withdrawn."})
    shutil.rmtree(Path(hf.utils.hub.constants.HF_HUB_CACHE))
    assert_loads_as("me/signs", model, processor)


def test_branches_commits_and_pull_requests_stay_apart(hub, tmp_path, monkeypatch, capsys):
    first, second = tiny.tiny_model("llava"), tiny.tiny_model("vit_t5")
    old = first[0].push_to_hub("me/signs", processor=first[1])
    second[0].push_to_hub("me/signs", processor=second[1], revision="next")
    assert second[0].push_to_hub("me/signs", processor=second[1], create_pr=True).pr_revision == "refs/pr/1"
    repo = hub.repos["me/signs"]
    assert repo.refs["main"] == old.oid and "chat_template.jinja" not in repo.files("next")
    assert_loads_as("me/signs", *second, revision="next")
    loaded = assert_loads_as("me/signs", *first)
    run_snippet(card := repo.files("next")["README.md"].decode(), tmp_path, monkeypatch)
    assert 'model="me/signs", revision="next"' in card and "'answer'" in capsys.readouterr().out
    second[0].push_to_hub("me/signs", processor=second[1])
    loaded.save_pretrained(tmp_path / "copy")
    assert_loads_as(tmp_path / "copy", *first)


def test_visibility_is_never_other_than_asked(hub, tmp_path):
    save(tmp_path)
    push_folder(tmp_path, "me/closed")
    assert main(["push", str(tmp_path), "me/open", "--public"]) == 0
    with pytest.raises(OSError, match="private"):
        hf.AutoModel.from_pretrained("me/closed", token=False)
    for name, token in (("me/closed", READ_TOKEN), ("me/open", False)):
        assert hf.AutoConfig.from_pretrained(name, token=token).model_type == "qavit"
    for private in (True, None):
        with pytest.raises(ValueError, match="exists and is public"):
            push_folder(tmp_path, "me/open", private=private)
    assert len(hub.repos["me/open"].commits) == 2
    assert main(["push", str(tmp_path), "me/open", "--public"]) == 0
    with pytest.warns(UserWarning, match="stays private"):
        push_folder(tmp_path, "me/closed", private=False)


@pytest.mark.parametrize("token", ["hf_expired", READ_TOKEN, False])
@pytest.mark.parametrize("repo_id", ["me/new", "makers/signs"])
def test_a_refused_token_is_explained_and_not_shown(hub, token, repo_id, tmp_path):
    save(tmp_path)
    hub.add("makers/signs", tmp_path)
    with pytest.raises(PermissionError, match="hf auth login") as error:
        push_folder(tmp_path, repo_id, token=token)
    assert "hf_" not in str(error.value)
    assert [len(repo.commits) for repo in hub.repos.values()] == [1, 1]


@pytest.mark.parametrize("step", ["put_blob", "commit"])
def test_an_interrupted_upload_leaves_the_repository_as_it_was(hub, step, tmp_path, capsys):
    save(tmp_path / "old")
    new = save(tmp_path / "new", "vit_t5")
    old = push_folder(tmp_path / "old", "me/signs")
    hub.drop = step
    assert main(["push", str(tmp_path / "new"), "me/signs"]) == 1
    assert "Push again" in capsys.readouterr().err and hub.repos["me/signs"].refs["main"] == old.oid
    hub.drop = None
    push_folder(tmp_path / "new", "me/signs")
    assert_loads_as("me/signs", *new)


def test_only_the_model_leaves_its_folder(hub, tmp_path):
    pair = save(tmp_path)
    (tmp_path / "checkpoint-1").mkdir()
    for name in (".env", "data.csv", "predictions.jsonl", "optimizer.pt", "model-old.safetensors", "modeling_qavit.py"):
        (tmp_path / name).write_text("SECRET")
    (tmp_path / "checkpoint-1/tokenizer.json").write_text("SECRET")
    file = tmp_path / "tokenizer_config.json"
    traces = {"name_or_path": "/SECRET", "vocab_file": "/SECRET/vocab.json", "cache_dir": "SECRET", "token": "SECRET"}
    file.write_text(json.dumps(json.loads(file.read_text()) | traces))
    push_folder(tmp_path, "me/signs")
    assert set(hub.repos["me/signs"].files()) == FULL_FILES
    assert_never_held(hub.repos["me/signs"], "SECRET", tmp_path)
    assert_loads_as("me/signs", *pair)


@pytest.mark.parametrize("name", ["instructblip_t5", "idefics3", "blip_vqa", "qwen2_5_vl"])
def test_a_model_made_of_local_parts_publishes_in_full_without_their_paths(hub, name, tmp_path):
    tokenizer = tiny.bert_tokenizer()
    for part in (hf.BertModel(hf.BertConfig(vocab_size=len(tokenizer), **tiny.TOWER)), tokenizer):
        part.save_pretrained(tmp_path / "bert")
    model, processor = tiny.from_saved_host(tiny.save_host(name, tmp_path / "host"), question_encoder=tmp_path / "bert")
    with pytest.raises(ValueError, match=r"local folder.*nobody else"):
        model.push_to_hub("me/signs", processor=processor, trained_only=True)
    assert "me/signs" not in hub.repos
    tiny.open_gates(model).push_to_hub("me/signs", processor=processor)
    assert_never_held(hub.repos["me/signs"], tmp_path.name)
    assert_loads_as("me/signs", model, processor)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda folder: (folder / "config.json").unlink(), "holds no model"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "llava"}'), "not question-aware"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-9]), "cut short"),
        (lambda folder: (folder / "processor_config.json").unlink(), "holds no processor"),
    ],
)
def test_a_folder_that_would_not_load_is_refused(hub, damage, message, tmp_path, capsys):
    save(tmp_path / "model")
    damage(tmp_path / "model")
    assert main(["push", str(tmp_path / "model"), "me/signs"]) == 1
    assert message in capsys.readouterr().err and "me/signs" not in hub.repos


def test_a_push_needs_the_models_processor(hub, tmp_path):
    model, processor = tiny.tiny_model("llava")
    model.processor = None
    model.save_pretrained(tmp_path)
    for bare in (model, hf.AutoModel.from_pretrained(tmp_path)):
        with pytest.raises(ValueError, match="processor=processor"):
            bare.push_to_hub("me/signs")
    for wrong in (processor.host_processor, tiny.tiny_model("vit_t5")[1]):
        with pytest.raises(ValueError, match="its own QAViTProcessor"):
            model.push_to_hub("me/signs", processor=wrong)
    assert "me/signs" not in hub.repos


def test_saving_keeps_a_processor_that_was_saved_first_unless_given_one(tmp_path):
    model, processor = tiny.tiny_model("llava")
    other = tiny.tiny_model("llava", prompt="Q: {question}")[1]
    other.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    assert hf.AutoProcessor.from_pretrained(tmp_path).prompt == other.prompt
    model.save_pretrained(tmp_path, processor=processor)
    assert hf.AutoProcessor.from_pretrained(tmp_path).prompt == processor.prompt


def test_saving_over_a_model_replaces_its_processor_and_says_so(tmp_path, recwarn):
    save(tmp_path)
    model, _ = tiny.tiny_model("llava", prompt="Q: {question}")
    with pytest.warns(UserWarning, match="replaced a different one"):
        model.save_pretrained(tmp_path)
    changed = hf.AutoProcessor.from_pretrained(tmp_path)
    assert changed.prompt == "Q: {question}"
    model.save_pretrained(tmp_path)
    loaded = hf.AutoModel.from_pretrained(tmp_path)
    changed.update(prompt="{question}!")
    changed.save_pretrained(tmp_path)
    loaded.save_pretrained(tmp_path)
    assert hf.AutoProcessor.from_pretrained(tmp_path).prompt == "{question}!"
    assert not [warning for warning in recwarn if "processor=processor" in str(warning.message)]
    save(tmp_path, "vit_t5")
    assert not (tmp_path / "chat_template.jinja").exists()


def test_a_pipeline_saves_and_pushes_its_own_processor(hub, pair, tmp_path):
    vqa = hf.pipeline("vqa", model=pair[0], processor=pair[1], prompt="Q: {question}")
    vqa.save_pretrained(tmp_path / "signs", push_to_hub=True)
    for name in (tmp_path / "signs", "me/signs"):
        assert hf.AutoProcessor.from_pretrained(name).prompt == "Q: {question}"


def test_an_unrelated_model_is_never_replaced(hub, host_folder, tmp_path):
    _, processor = save(tmp_path)
    hub.add("me/stock", host_folder)
    shutil.copytree(host_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("config.json"))
    hub.add("me/bare", tmp_path / "bare")
    for name in ("me/stock", "me/bare"):
        with pytest.raises(FileExistsError, match="would delete"):
            push_folder(tmp_path, name, revision="new")
        with pytest.raises(FileExistsError, match="would delete"):
            processor.push_to_hub(name)
        assert len(hub.repos[name].commits) == 1 and "new" not in hub.repos[name].refs


def test_a_pull_request_can_be_for_a_new_branch(hub, tmp_path):
    save(tmp_path)
    assert main(["push", str(tmp_path), "me/signs", "--revision", "new", "--create-pr"]) == 0
    repo = hub.repos["me/signs"]
    assert set(repo.files("refs/pr/1")) == FULL_FILES and "config.json" not in repo.files("new")


def test_a_small_push_has_the_licence_and_an_edited_card_that_names_the_repository(hub, tmp_path):
    out = tmp_path / "new"
    assert main(["new", "--host", "makers/tiny-llava", "--out", str(out)]) == 0
    (out / "README.md").write_text(edited := (out / "README.md").read_text() + "My notes.")
    (out / "LICENSE").write_text("My terms.")
    assert main(["push", str(out), "me/signs", "--small"]) == 0
    sent = hub.repos["me/signs"].files()
    card = sent["README.md"].decode()
    assert set(sent) == SMALL_FILES | {"LICENSE"} and (out / "README.md").read_text() == edited
    assert all(text in card for text in ("My notes.", 'model="me/signs"', "a small checkpoint", "relation: adapter"))
    assert "this folder" not in card


def test_the_other_ways_to_push_are_private_too(hub, pair, tmp_path):
    model, processor = pair
    model.save_pretrained(tmp_path / "signs", processor=processor, push_to_hub=True)
    processor.update(prompt="Q: {question}")
    processor.push_to_hub("me/signs")
    processor.push_to_hub("me/processor")
    hf.pipeline("vqa", model=model, processor=processor).push_to_hub("me/pipeline")
    assert_loads_as("me/signs", model, processor)
    assert main(["push", str(tmp_path / "signs"), "me/small", "--small"]) == 0
    assert set(hub.repos["me/small"].files()) == SMALL_FILES
    assert all(repo.private for name, repo in hub.repos.items() if name.startswith("me/"))


def test_a_vision_model_publishes_with_its_processor(hub, tmp_path, monkeypatch, capsys):
    save(tmp_path / "whole", "vit_t5")
    QAViTVisionModel.from_pretrained(tmp_path / "whole").push_to_hub("me/tower")
    run_snippet(hub.repos["me/tower"].files()["README.md"].decode(), tmp_path, monkeypatch)
    assert "[1, 16, 16]" in capsys.readouterr().out


def test_the_example_publishes_and_asks(hub, pair, tmp_path, capsys):
    pair[0].save_pretrained(tmp_path / "out", processor=pair[1], trained_only=True)
    tiny.picture().save(image := tmp_path / "photo.png")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/publish.py"))["main"]
    example([str(tmp_path / "out"), "signs", str(image), "what colour?", "--small"])
    url, answer = capsys.readouterr().out.split("\n", 1)
    assert url == f"{hub.url}/me/signs" and set(hub.repos["me/signs"].files()) == SMALL_FILES
    assert answer == f"{hf.pipeline('vqa', model=pair[0], processor=pair[1])(image, 'what colour?')}\n"
