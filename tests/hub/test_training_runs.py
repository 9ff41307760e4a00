"""A training run's cards and pushes."""

import json

import pytest
import torch
import transformers as hf
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import PeftModel, get_peft_model

import qavit_hf
from qavit_hf.cli import main
from qavit_hf.hub import push_folder
from qavit_hf.hub.record import public_name, saved_run
from tests import tiny
from tests.hub.checks import FULL_FILES, SMALL_FILES, assert_loads_as, assert_never_held, run_snippet
from tests.hub.stand_in import READ_TOKEN, WRITE_TOKEN, Handler, card_metadata
from tests.training.runs import examples, make_trainer

SCORED = {"eval_data": {"held out": examples(2)}, "eval_strategy": "steps", "eval_steps": 1}


def trained(out, pair=None, data=None, **settings):
    pair = pair or tiny.tiny_model("llava")
    pair[0].generation_config.max_new_tokens = 2
    trainer = make_trainer(out, model=pair, data=data or examples(1), **{"max_steps": 2, "save_steps": 1} | settings)
    trainer.train()
    return trainer


def card(folder):
    return ModelCard.load(folder / "README.md")


def test_a_run_is_published_with_its_card_and_nothing_private(hub, pair, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(qavit_hf.data.Examples, "hub_id", "makers/signs")
    pushing = {"push_to_hub": True, "hub_token": WRITE_TOKEN, "hub_private_repo": None, "hub_always_push": True}
    trainer = trained(tmp_path / "signs", pair, {str(tmp_path / "signs.csv"): examples(2)}, **SCORED, **pushing)
    repo = hub.repos["me/signs"]
    assert repo.private
    assert [set(files) for files in repo.commits.values()][1:] == [SMALL_FILES, SMALL_FILES, FULL_FILES]
    assert_never_held(repo, WRITE_TOKEN, tmp_path.name, "sign 1?", "the sign is blue")
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    assert_loads_as("me/signs", *pair)

    published = ModelCard(repo.files()["README.md"].decode())
    data, (result,) = published.data, published.data.eval_results
    assert (data.license, data.base_model, data.datasets) == ("mit", ["makers/tiny-llava"], ["makers/signs"])
    assert data.pipeline_tag == result.task_type == "visual-question-answering"
    assert (result.dataset_name, result.metric_value) == ("held out", round(trainer.evaluate()["eval_score"], 4))
    for fact in ("| signs.csv | `makers/signs` | 2 | 100% |", "| `lora_rank` | 16 |", "after step 2.", "## Limits"):
        assert fact in published.text
    for text in (published.text, card(tmp_path / "signs").text):
        capsys.readouterr()
        run_snippet(text, tmp_path / "signs", monkeypatch)
        assert "'answer'" in capsys.readouterr().out


def test_the_small_form_of_a_run_is_that_of_its_final_weights(hub, tmp_path, capsys):
    pair = qavit_hf.retrofit("makers/tiny-llava", dtype=torch.bfloat16)
    trainer = trained(tmp_path, pair, **SCORED, load_best_model_at_end=True, metric_for_best_model="eval_score")
    assert trainer.state.best_global_step == 1
    assert "after step 1." in card(tmp_path).text and card(tmp_path).data.eval_results
    assert main(["push", str(tmp_path), "me/signs", "--small", "--revision", "small"]) == 0
    files = hub.repos["me/signs"].files("small")
    assert set(files) == SMALL_FILES and b"a small checkpoint" in files["README.md"]
    assert files["trained.safetensors"] == (tmp_path / "checkpoint-1/trained.safetensors").read_bytes()

    trainer.args.hub_model_id = "me/other"
    trainer.push_to_hub(trained_only=True, blocking=False, license="cc0-1.0", tags="signs").result()
    files = hub.repos["me/other"].files()
    assert set(files) == SMALL_FILES and card_metadata(files["README.md"].decode())["license"] == "cc0-1.0"

    tiny.open_gates(pair[0]).save_pretrained(tmp_path)
    assert main(["push", str(tmp_path), "me/signs", "--small"]) == 1
    assert "no small checkpoint of the same weights" in capsys.readouterr().err


def test_scores_stay_with_the_weights_that_earned_them(tmp_path):
    trainer = trained(tmp_path, **SCORED | {"eval_strategy": "no"})
    trainer.predict(examples(2), question_strength=0)
    assert not card(tmp_path).data.eval_results
    trainer.evaluate()
    trainer.model.save_pretrained(tmp_path / "copy")
    assert card(tmp_path).data.eval_results and card(tmp_path / "copy").data.eval_results
    assert not card(tmp_path / "checkpoint-1").data.eval_results
    tiny.open_gates(trainer.model).save_pretrained(tmp_path / "copy")
    trainer.save_model()
    assert not card(tmp_path).data.eval_results and not card(tmp_path / "copy").data.eval_results


def test_task_names_stay_text(tmp_path):
    names = ["a | b *c* `d` [e](f)", "<img src=x> $1$ www.g.org", "x\n---\nlicense: mit", "yes", "货架"]
    tasks = {name: examples(1) for name in names}
    trained(tmp_path, data=tasks, max_steps=1, **SCORED | {"eval_data": tasks})
    shown, saved = [" ".join(name.split()) for name in names], card(tmp_path)
    assert [result.dataset_name for result in saved.data.eval_results] == shown and saved.data.license is None
    cells = [token.children for token in MarkdownIt("js-default", {"html": True}).parse(saved.text) if token.children]
    plain = [children[0].content for children in cells if [child.type for child in children] == ["text"]]
    assert [plain.count(name) for name in shown] == [2] * len(names)


def test_a_readme_that_somebody_wrote_or_edited_is_kept(hub, tmp_path):
    trainer = trained(tmp_path, max_steps=1, **SCORED, hub_model_id="me/signs")
    repo = hub.add("me/signs", private=True, README="Written on the Hub.")
    trainer.push_to_hub()
    assert repo.files()["README.md"] == b"Written on the Hub."
    readme = tmp_path / "README.md"
    readme.write_text(edited := readme.read_text().replace("## Limits", "## Caveats"))
    trainer.push_to_hub()
    addressed = edited.replace('model="."', 'model="me/signs"').replace(" Then, in this folder:", "")
    assert readme.read_text() == edited != addressed == repo.files()["README.md"].decode()


def test_an_edited_card_keeps_the_users_text_and_reports_only_the_current_weights(hub, pair, tmp_path):
    trainer = trained(tmp_path, pair, max_steps=1, **SCORED, hub_model_id="me/signs")
    trainer.push_to_hub()
    repo, readme = hub.repos["me/signs"], tmp_path / "README.md"
    generated = readme.read_text()

    def edit_card(text):
        return text.replace("---\n", "---\nlanguage: en\n", 1).replace("## Limits", "My notes.\n\n## Limits")

    readme.write_text(edit_card(generated))
    repo.commit(repo.files() | {"README.md": edit_card(repo.files()["README.md"].decode()).encode()})
    other_model = qavit_hf.retrofit("makers/tiny-llava")[0]
    other_model.save_pretrained(tmp_path)
    other_model.push_to_hub("me/signs")
    for updated in (card(tmp_path), ModelCard(repo.files()["README.md"].decode())):
        assert not updated.data.eval_results and updated.data.language == "en" and "My notes." in updated.text
        assert not any(text in updated.text for text in ("## Results", "held out", "after step", "learning_rate"))
    trainer.push_to_hub()
    published = ModelCard(repo.files()["README.md"].decode())
    assert published.data.eval_results == ModelCard(generated).data.eval_results and published.data.license == "mit"
    assert all(text in published.text for text in ("My notes.", "| held out |", "after step 1.", "| mit |"))


@pytest.mark.parametrize(
    ("private", "settings", "message"),
    [
        (False, {"hub_private_repo": True}, "exists and is public"),
        (False, {}, "exists and is public"),
        (True, {"hub_token": READ_TOKEN}, "hf auth login"),
    ],
)
def test_an_existing_repository_is_checked_before_training(hub, pair, tmp_path, private, settings, message):
    repo = hub.add("me/signs", private=private)
    with pytest.raises((ValueError, PermissionError), match=message):
        make_trainer(tmp_path, model=pair, push_to_hub=True, hub_model_id="me/signs", **settings)
    assert len(repo.commits) == 1
    make_trainer(tmp_path, model=pair, push_to_hub=True, hub_model_id="me/signs", hub_private_repo=private)


def test_pefts_own_push_is_private_and_omits_the_path_of_a_local_base(hub, pair, tmp_path):
    pair[0].save_pretrained(tmp_path / "base")
    pair[0].push_to_hub("me/base")
    for base, expected in ((str(tmp_path / "base"), "me/adapter"), ("me/base", "me/base")):
        model = hf.AutoModel.from_pretrained(base)
        tuned = get_peft_model(model, model.lora_config(rank=2))
        tuned.save_pretrained(tmp_path / "adapter")
        for adapted in (tuned, PeftModel.from_pretrained(hf.AutoModel.from_pretrained(base), tmp_path / "adapter")):
            adapted.push_to_hub("me/adapter")
            published = json.loads(hub.repos["me/adapter"].files()["adapter_config.json"])
            assert published["base_model_name_or_path"] == expected
        assert tuned.active_peft_config.base_model_name_or_path == base
    assert hub.repos["me/adapter"].private
    assert_never_held(hub.repos["me/adapter"], tmp_path)
    hf.pipeline("vqa", model=tuned, processor=pair[1]).push_to_hub("me/pipeline")
    assert hub.repos["me/pipeline"].private and "processor_config.json" in hub.repos["me/pipeline"].files()


def test_a_run_that_could_not_be_pushed_is_refused_before_it_trains(hub, host_folder, tmp_path):
    for settings, error in (
        ({"save_trained_only": True}, "local folder"),
        ({"hub_strategy": "checkpoint"}, "optimizer's state"),
        ({"hub_token": "hf_expired"}, "hf auth login"),
    ):
        with pytest.raises((ValueError, PermissionError), match=error):
            make_trainer(tmp_path, model=tiny.from_saved_host(host_folder), push_to_hub=True, **settings)
    assert len(hub.repos) == 1


def test_training_outlasts_pushes_that_fail(hub, pair, host_folder, tmp_path):
    with pytest.warns(UserWarning, match="only the final model"):
        trained(tmp_path / "local", tiny.from_saved_host(host_folder), max_steps=1, push_to_hub=True)
    assert [set(files) for files in hub.repos["me/local"].commits.values()][1:] == [FULL_FILES]
    hub.drop = "commit"
    with pytest.warns(UserWarning, match="background failed"), pytest.raises(ConnectionError):
        trained(tmp_path / "cut", pair, push_to_hub=True)
    assert_loads_as(tmp_path / "cut", *pair)


def test_a_peft_adapter_is_published_only_if_its_base_is(hub, pair, tmp_path):
    pair[0].save_pretrained(tmp_path / "base", processor=pair[1])
    push_folder(tmp_path / "base", "me/base")

    def train_on(base, out):
        model = hf.AutoModel.from_pretrained(base)
        return trained(tmp_path / out, (get_peft_model(model, model.lora_config(rank=2)), pair[1]), max_steps=1)

    with pytest.raises(ValueError, match="merge_and_unload"):
        train_on(tmp_path / "base", "local").push_to_hub()
    assert str(tmp_path) not in (tmp_path / "local/README.md").read_text()
    (trainer := train_on("me/base", "adapter")).push_to_hub()
    files = hub.repos["me/adapter"].files()
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "me/base"
    assert "adapter_model.safetensors" in files and b"a peft adapter" in files["README.md"]
    assert_loads_as("me/adapter", trainer.model, pair[1])


@pytest.mark.parametrize("base", ["retrofit", "trained_only"])
def test_an_adapter_without_a_full_base_loads_from_the_hub(base, hub, pair, tmp_path):
    model, processor = pair
    if base == "trained_only":
        model.push_to_hub("me/base", trained_only=True)
        model = hf.AutoModel.from_pretrained("me/base")
    tuned = get_peft_model(model, model.lora_config(rank=2))
    tiny.train_steps(tuned, tiny.tiny_batch(processor))
    tuned.save_pretrained(tmp_path)
    assert main(["push", str(tmp_path), "me/adapter"]) == 0
    assert "adapter_model.safetensors" in hub.repos["me/adapter"].files()
    assert_loads_as("me/adapter", tuned, processor)


def test_the_command_pushes_an_adapter_on_a_local_host_merged(hub, host_folder, tmp_path):
    model, processor = tiny.from_saved_host(host_folder)
    model.config.push_to_hub("me/config")
    assert_never_held(hub.repos["me/config"], host_folder)
    tuned = get_peft_model(model, model.lora_config(rank=2))
    tiny.train_steps(tuned, tiny.tiny_batch(processor))
    tuned.save_pretrained(tmp_path)
    assert main(["push", str(tmp_path), "me/merged"]) == 0
    assert_loads_as("me/merged", tuned.merge_and_unload(), processor)
    assert_never_held(hub.repos["me/merged"], host_folder)


def test_a_new_model_trains_and_is_pushed_small_even_after_it_is_saved_again(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.picture().save("a.png")
    (tmp_path / "signs.csv").write_text("image,question,answer\na.png,what?,red\na.png,how?,blue\n")
    assert main(["new", "--host", "makers/tiny-llava", "--out", "new"]) == 0
    assert main(["train", "--model", "new", "--data", "signs.csv", "--out", "out", "--max-steps", "1"]) == 0
    run, model = saved_run(tmp_path / "out"), hf.AutoModel.from_pretrained("out")
    model.save_pretrained("out")
    assert saved_run(tmp_path / "out") == run and run.steps == 1
    assert main(["push", "out", "me/signs", "--small"]) == 0
    assert set(hub.repos["me/signs"].files()) == SMALL_FILES
    assert_loads_as("me/signs", model, hf.AutoProcessor.from_pretrained("out"))
    tiny.open_gates(model).save_pretrained("out")
    assert saved_run(tmp_path / "out") is None


def test_the_trainers_small_push_has_the_licence(hub, pair, tmp_path):
    trainer = trained(tmp_path / "signs", pair, max_steps=1)
    (tmp_path / "signs/LICENSE").write_text("My terms.")
    trainer.push_to_hub(trained_only=True)
    assert set(hub.repos["me/signs"].files()) == SMALL_FILES | {"LICENSE"}


@pytest.mark.parametrize(
    "name", ["https://x.example/a/d.csv?sig=a/b", "s3://me:key@x/d.csv#key", "d.csv?token=a.b", "https://me:key@d.csv"]
)
def test_a_task_named_by_a_url_keeps_no_secret(name):
    assert public_name(name) == "d.csv"


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ({"license": "mit"}, {"license": "mit"}),
        ({"license_name": "research", "license_link": "https://x.example/LICENSE"}, {"license": "other"}),
    ],
)
def test_the_licence_is_fetched_by_a_push_and_not_by_a_save(hub, host_folder, tmp_path, monkeypatch, header, expected):
    hub.add("makers/licensed", host_folder, README=f"---\n{json.dumps(header)}\n---\nA host.")
    model, requests = qavit_hf.retrofit("makers/licensed")[0], []
    with monkeypatch.context() as patch:
        patch.setattr(Handler, "route", lambda handler, path: requests.append(path))
        model.save_pretrained(tmp_path)
    assert not requests and card(tmp_path).data.license is None
    push_folder(tmp_path, "me/signs")
    published = hub.repos["me/signs"].files()["README.md"].decode()
    assert (header | expected).items() <= card_metadata(published).items()
    assert f"| {next(iter(header.values()))} |" in published


@pytest.mark.parametrize(("second", "stated"), [("mit", "mit"), ("gemma", None)])
def test_a_licence_is_stated_only_if_the_parts_agree(second, stated, tmp_path):
    tiny.save_host("vit_t5", tmp_path)
    for part, licence in (("vision", "mit"), ("language", second)):
        (tmp_path / part / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
    tiny.from_saved_host(tmp_path)[0].save_pretrained(tmp_path / "out")
    saved = card(tmp_path / "out")
    assert saved.data.license == stated and f"| {second} |" in saved.text and saved.data.base_model is None
