"""Tiny models on a CUDA device."""

import json
import warnings

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from qavit_hf import QAViTVisionModel
from tests import tiny
from tests.tiny import assert_same, compute_losses, from_saved_host, open_gates, save_host, tiny_batch, tiny_model
from tests.training.runs import launch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

DEVICE = "cuda"
every_host = pytest.mark.parametrize("name", tiny.BUILDERS)


@pytest.fixture(autouse=True)
def exact_convolutions():
    """cuDNN would round the patch embedding to TF32."""
    with torch.backends.cudnn.flags(enabled=False):
        yield


@every_host
@pytest.mark.parametrize("fusion", ["residual", "paper"])
@torch.no_grad()
def test_the_device_agrees_with_the_cpu(name, fusion):
    if (name, fusion) == ("qwen2_5_vl", "paper"):
        pytest.skip("does not fit this tower")
    model, processor = tiny_model(name, fusion=fusion)
    inputs, prompts = tiny_batch(processor, [["red", "blue"], "is 3", "sign"]), tiny_batch(processor, None)
    losses, tokens = compute_losses(model, inputs), model.generate(**prompts, max_new_tokens=3, num_beams=2)
    model.to(DEVICE)
    assert_close(compute_losses(model, inputs).cpu(), losses, rtol=1e-3, atol=1e-3)
    assert_same(model.generate(**prompts, max_new_tokens=3, num_beams=2).cpu(), tokens)
    assert QAViTVisionModel.from_model(model)(**prompts).last_hidden_state.device.type == DEVICE


@every_host
def test_mixed_precision_trains_and_both_checkpoints_reload(name, tmp_path):
    loading = {"device_map": DEVICE, "dtype": torch.bfloat16}
    model, processor = from_saved_host(save_host(name, tmp_path / "host"), **loading)
    model.add_lora(rank=2)
    model.prepare_for_training()
    model.gradient_checkpointing_enable()
    assert {weight.device.type for weight in model.parameters()} == {DEVICE}
    inputs = tiny_batch(processor)
    with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
        moved = tiny.train_steps(model, inputs)
    assert moved == {name for name, weight in model.named_parameters() if weight.requires_grad}
    model.prepare_for_inference()
    for trained_only in (False, True):
        model.save_pretrained(tmp_path / str(trained_only), trained_only=trained_only)
        loaded = hf.AutoModel.from_pretrained(tmp_path / str(trained_only), **loading)
        with torch.no_grad():
            assert_same(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("name", ["idefics3", "llava", "blip2_t5", "qwen2_5_vl", "vit_t5"])
@torch.no_grad()
def test_a_host_that_spills_to_the_cpu_gives_the_same_answers(name, tmp_path):
    plain, processor = from_saved_host(save_host(name, tmp_path / "host"), device_map=DEVICE)
    open_gates(plain).save_pretrained(tmp_path / "full")
    # Room for the largest layer and a few more.
    spill = {"device_map": "sequential", "max_memory": {0: 70_000, "cpu": "1GB"}}
    retrofitted = open_gates(from_saved_host(tmp_path / "host", **spill)[0])
    inputs, prompts = tiny_batch(processor), tiny_batch(processor, None)
    for model in (retrofitted, hf.AutoModel.from_pretrained(tmp_path / "full", **spill)):
        assert_close(model(**inputs).loss.cpu(), plain(**inputs).loss.cpu(), rtol=1e-3, atol=1e-3)
        assert_same(*(one.generate(**prompts, max_new_tokens=2).cpu() for one in (model, plain)))


@every_host
def test_the_pipeline_answers_on_the_device(name):
    model, processor = tiny_model(name)
    options = {"model": model, "processor": processor, "max_new_tokens": 3}
    answers = []
    for device in ("cpu", DEVICE):
        results = hf.pipeline("vqa", device=device, **options)(tiny.PICTURES, tiny.QUESTIONS)
        answers.append([result[0]["answer"] for result in results])
    assert answers[0] == answers[1] and model.device.type == DEVICE


def test_an_overflow_in_float16_is_an_error(tmp_path):
    model, processor = from_saved_host(save_host("vit_t5", tmp_path), device_map=DEVICE, dtype=torch.float16)
    model.host.language_model.encoder.block[0].layer[1].DenseReluDense.wi.weight.data.fill_(60_000)
    with pytest.raises(FloatingPointError, match="bfloat16"):
        model(**tiny_batch(processor))


def find_synchronizations(function):
    """Return the files whose lines wait for the device while `function` runs."""
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as records:
            warnings.simplefilter("always")
            function()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return [f"{record.filename}:{record.lineno}" for record in records if "synchroniz" in str(record.message)]


@every_host
def test_forward_does_not_wait_for_the_device(name):
    model, processor = tiny_model(name, fusion="residual" if name == "qwen2_5_vl" else "paper")
    inputs = tiny_batch(processor).to(DEVICE)
    model.to(DEVICE)(**inputs)
    assert [line for line in find_synchronizations(lambda: model(**inputs)) if "qavit_hf" in line] == []
    assert any("qavit_hf" in line for line in find_synchronizations(lambda: model.encode_trunk(inputs)))


@pytest.mark.parametrize("name", ["idefics3", "llava", "vit_t5"])
def test_inductor_gives_the_eager_loss_and_gradients(name):
    model, processor = tiny_model(name)
    inputs, weights = dict(tiny_batch(processor).to(DEVICE)), list(model.to(DEVICE).fusion.parameters())
    expected = model(**inputs).loss
    loss = torch.compile(model, fullgraph=name != "idefics3")(**inputs).loss
    assert_close(*((one, torch.autograd.grad(one, weights)) for one in (loss, expected)), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("name", tiny.CORE_HOSTS)
def test_trainer_gives_the_losses_of_the_cpu(name, tmp_path):
    losses = []
    for use_cpu in (True, False):
        settings = {"host": name, "max_steps": 3, "eval_strategy": "epoch", "use_cpu": use_cpu}
        output_directory = tmp_path / str(use_cpu)
        launcher = ["-u"]  # a new interpreter, since accelerate keeps the first device of a process
        result = launch(output_directory, launcher=launcher, **settings)
        assert result.returncode == 0, result.stderr[-4000:]
        logs = json.loads((output_directory / "log.json").read_text())
        losses.append([log["loss"] for log in logs if "loss" in log])
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)
