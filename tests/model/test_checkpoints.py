"""Full and small checkpoints."""

import json
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import qavit_hf
from qavit_hf import QAViTForConditionalGeneration
from tests import tiny
from tests.tiny import assert_same, tiny_batch, tiny_model

both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def tuned(name, folder, **options):
    """A model trained briefly on a host that lies in `folder`, and its inputs."""
    model, processor = tiny.from_saved_host(tiny.save_host(name, folder / "host"), **options)
    model.add_lora(rank=2)
    model.prepare_for_training()
    tiny.train_steps(tiny.open_gates(model), inputs := tiny_batch(processor), 1)
    return model, inputs


def edit_weights(file, change):
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(weights)
    save_file(weights, file, metadata={"format": "pt"})


@both_precisions
@pytest.mark.parametrize("name", ["idefics3", "llava", "blip2_t5", "blip2_opt", "blip_vqa", "qwen2_5_vl", "vit_t5"])
def test_both_forms_reload_a_tuned_model_exactly(name, dtype, tmp_path):
    model, inputs = tuned(name, tmp_path, dtype=dtype)
    model.generation_config.repetition_penalty = 1.3
    unfolded = model(**inputs).logits
    model.save_pretrained(tmp_path / "full")
    model.save_pretrained(tmp_path / "small", trained_only=True)
    model.prepare_for_inference()
    model.save_pretrained(tmp_path / "folded")
    logits = model(**inputs).logits
    if dtype == torch.float32:
        assert_close(logits, unfolded, rtol=1e-3, atol=1e-3)
    for form in ("full", "small", "folded"):
        loaded = hf.AutoModel.from_pretrained(tmp_path / form, dtype=dtype)
        assert type(loaded) is QAViTForConditionalGeneration and not loaded.training
        assert loaded.generation_config.repetition_penalty == 1.3
        assert_same(loaded(**inputs).logits, logits)
    small = load_file(tmp_path / "small/trained.safetensors")
    assert len(small) == sum(weight.requires_grad for weight in model.parameters())


def test_switching_to_inference_and_back_leaves_the_host_as_it_was(tmp_path):
    model, _ = tuned("llava", tmp_path, dtype=torch.bfloat16)
    frozen = {name: weight.clone() for name, weight in model.named_parameters() if not weight.requires_grad}
    model.prepare_for_inference()
    model.prepare_for_training()
    assert_same({name: model.get_parameter(name) for name in frozen}, frozen)


def test_a_loaded_small_checkpoint_trains_on(tmp_path):
    model, inputs = tuned("llava", tmp_path)
    model.save_pretrained(tmp_path / "out", trained_only=True)
    loaded = hf.AutoModel.from_pretrained(tmp_path / "out")
    loaded.train()
    assert tiny.train_steps(loaded, inputs) == tiny.train_steps(model, inputs)
    assert_same(loaded.state_dict(), model.state_dict())


def test_a_small_checkpoint_never_loads_as_the_bare_host(tmp_path):
    model, _ = tuned("llava", tmp_path)
    model.save_pretrained(tmp_path / "out", trained_only=True)
    for auto in (hf.AutoModelForImageTextToText, hf.AutoModelForVisualQuestionAnswering):
        assert_same(auto.from_pretrained(tmp_path / "out").fusion.state_dict(), model.fusion.state_dict())
    (tmp_path / "out/trained.safetensors").unlink()
    with pytest.raises(OSError, match=r"trained\.safetensors"):
        hf.AutoModel.from_pretrained(tmp_path / "out")
    with pytest.raises(ValueError, match="'llava' model, with no fusion"):
        QAViTForConditionalGeneration.from_pretrained(tmp_path / "host")


def test_a_small_checkpoint_refuses_a_host_that_changed_or_is_gone(tmp_path):
    tuned("llava", tmp_path)[0].save_pretrained(tmp_path / "out", trained_only=True)
    edit_weights(tmp_path / "host/model.safetensors", lambda weights: next(iter(weights.values())).add_(1))
    with pytest.raises(ValueError, match="not those that this small checkpoint was trained on"):
        hf.AutoModel.from_pretrained(tmp_path / "out")
    shutil.rmtree(tmp_path / "host")
    with pytest.raises(FileNotFoundError, match="which is gone"):
        hf.AutoModel.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.requires_grad_(True),
        lambda model: model.get_input_embeddings().weight.data[5, 3].add_(1e-6),
        lambda model: (model.get_input_embeddings().weight.data[5].fill_(1), model.bfloat16()),
        lambda model: model.resize_token_embeddings(400, mean_resizing=False),
    ],
)
def test_a_small_checkpoint_of_a_changed_host_is_refused(change, tmp_path):
    model, _ = tiny.from_saved_host(tiny.save_host("llava", tmp_path / "host"))
    change(model)
    for refused in (model, tiny_model()[0]):
        with pytest.raises(ValueError, match="Save it in full"):
            refused.save_pretrained(tmp_path / "out", trained_only=True)


@pytest.mark.parametrize("host", ["vit_t5", "llava"])
def test_a_cast_keeps_the_fusion_and_lora_in_float32(host, tmp_path):
    model, inputs = tuned(host, tmp_path)
    model.prepare_for_inference()
    model.save_pretrained(tmp_path / "before", trained_only=True)
    model.to(torch.bfloat16).save_pretrained(tmp_path / "after", trained_only=True)
    for name in ("before", "after"):
        loaded = hf.AutoModel.from_pretrained(tmp_path / name, dtype=torch.bfloat16)
        assert_same(loaded.state_dict(), model.state_dict())
        assert_same(loaded(**inputs).logits, model(**inputs).logits)


def test_one_form_leaves_nothing_stale_over_the_other(tmp_path):
    model, inputs = tuned("llava", tmp_path)
    model.save_pretrained(tmp_path / "out", trained_only=True)
    tiny.train_steps(model, inputs)
    model.save_pretrained(tmp_path / "out")
    model.prepare_for_inference()
    assert not (tmp_path / "out/trained.safetensors").exists()
    assert str(tmp_path) not in (tmp_path / "out/config.json").read_text()
    assert_same(hf.AutoModel.from_pretrained(tmp_path / "out")(**inputs).logits, model(**inputs).logits)
    with pytest.raises(FileExistsError, match="full checkpoint"):
        model.save_pretrained(tmp_path / "out", trained_only=True)


@pytest.mark.parametrize("file", ["model.safetensors", "trained.safetensors"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("fusion.layers.2.gate"), "lacks 1 weights.*fusion.layers.2.gate"),
        (
            lambda weights: weights.update({"fusion.layers.0.gate": torch.ones(1)}),
            "unexpected weights: fusion.layers.0.gate",
        ),
    ],
)
def test_a_missing_or_stray_fusion_weight_is_an_error(file, change, message, tmp_path):
    model, _ = tuned("llava", tmp_path, fusion="paper")
    model.save_pretrained(tmp_path / "out", trained_only=file == "trained.safetensors")
    edit_weights(tmp_path / "out" / file, change)
    with pytest.raises(ValueError, match=message):
        hf.AutoModel.from_pretrained(tmp_path / "out")


def test_a_newer_format_is_refused(tmp_path):
    tiny_model()[0].save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        hf.AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["llava", "plain_vit_t5", "dinov2_t5"])
def test_weights_are_saved_under_their_live_names(name, tmp_path):
    model, _ = tiny_model(name)
    model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() <= model.state_dict().keys()


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("trained_only", [False, True])
@pytest.mark.parametrize("name", ["llava", "vit_t5"])
def test_bfloat16_is_widened_only_where_it_would_be_emulated(name, trained_only, native, tmp_path, monkeypatch):
    model, _ = tuned(name, tmp_path, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "out", trained_only=trained_only)
    monkeypatch.setattr("qavit_hf.hardware.cpu_has_bf16", lambda: native)
    loaded = hf.AutoModel.from_pretrained(tmp_path / "out", device_map="cpu")
    dtypes = {weight.dtype for name, weight in loaded.host.named_parameters() if ".lora_" not in name}
    assert dtypes == {torch.bfloat16 if native else torch.float32}
    assert_same(loaded.fusion.state_dict(), model.fusion.state_dict())


@pytest.mark.parametrize("name", ["vit_t5", "blip2_t5", "instructblip_t5"])
def test_t5_keeps_its_own_head(name, tmp_path):
    model, _ = tiny.from_saved_host(tiny.save_host(name, tmp_path / "host"))
    head = tiny.tiny_host(name)[0].language_model.lm_head.weight
    model.save_pretrained(tmp_path / "first")
    for candidate in (model, hf.AutoModel.from_pretrained(tmp_path / "first")):
        candidate.tie_weights()
        candidate.host.language_model.tie_weights()
        assert_same(candidate.get_output_embeddings().weight, head)
        candidate.resize_token_embeddings(len(head) + 3, mean_resizing=False)
        candidate.save_pretrained(tmp_path / "resized")
        loaded = hf.AutoModel.from_pretrained(tmp_path / "resized")
        assert_same(loaded.get_output_embeddings().weight[:-3], head)
        assert_same(loaded.state_dict(), candidate.state_dict())


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl", "blip2_t5"])
def test_a_host_published_in_bfloat16_stays_in_the_precision_asked_for(name, tmp_path):
    model, _ = tiny.from_saved_host(tiny.save_host(name, tmp_path / "host", torch.bfloat16))
    model.save_pretrained(tmp_path / "out")
    assert {weight.dtype for weight in hf.AutoModel.from_pretrained(tmp_path / "out").parameters()} == {torch.float32}


@pytest.mark.parametrize("name", ["blip2_opt", "qwen2_5_vl"])
def test_a_tied_head_stays_tied(name, tmp_path):
    host, processor = tiny.tiny_host(name)
    host.config.tie_word_embeddings = True
    qavit_hf.retrofit(type(host)(host.config), processor)[0].save_pretrained(tmp_path)
    loaded = hf.AutoModel.from_pretrained(tmp_path)
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
