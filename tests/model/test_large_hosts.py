"""Offloading, precision, attention kernels and quantisation."""

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import qavit_hf
from tests import tiny
from tests.tiny import assert_same, from_saved_host, open_gates, save_host, tiny_batch, tiny_host

HOSTS = ["idefics3", "llava", "blip2_t5", "instructblip_vicuna", "blip_vqa", "qwen2_5_vl", "vit_t5"]


def four_bits(**options):
    pytest.importorskip("bitsandbytes")
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    return {"quantization_config": config, "device_map": "cpu", "dtype": torch.float32}


def quantised(model):
    return {name for name, weight in model.named_parameters() if not weight.is_floating_point()}


def test_a_loaded_host_is_wrapped_without_a_copy():
    host, processor = tiny_host("llava")
    before = {name: (weight.data_ptr(), weight.clone()) for name, weight in host.named_parameters()}
    model, _ = qavit_hf.retrofit(host, processor)
    assert_same({name: (weight.data_ptr(), weight) for name, weight in model.host.named_parameters()}, before)


@pytest.mark.parametrize("name", ["llava", "vit_t5"])
def test_loading_never_builds_a_second_language_model(name, tmp_path):
    save_host(name, tmp_path / "host")
    built = []
    handle = torch.nn.modules.module.register_module_module_registration_hook(
        lambda _, name, module: built.append(module.weight.device.type) if name == "lm_head" else None
    )
    try:
        model, _ = from_saved_host(tmp_path / "host")
        for trained_only in (False, True):
            model.save_pretrained(tmp_path / str(trained_only), trained_only=trained_only)
            hf.AutoModel.from_pretrained(tmp_path / str(trained_only))
    finally:
        handle.remove()
    assert built == ["meta"] * 3


@pytest.mark.parametrize("name", HOSTS)
@torch.no_grad()
def test_an_offloaded_host_gives_the_same_answers(name, tmp_path):
    plain, processor = from_saved_host(save_host(name, tmp_path / "host"))
    open_gates(plain).save_pretrained(tmp_path / "full")
    plain.save_pretrained(tmp_path / "small", trained_only=True)
    inputs, prompts = tiny_batch(processor), tiny_batch(processor, None)
    disk = {"device_map": "auto", "max_memory": {"cpu": 20_000}, "offload_folder": tmp_path / "disk"}
    for load in (
        lambda: open_gates(from_saved_host(tmp_path / "host", **disk)[0]),
        lambda: hf.AutoModel.from_pretrained(tmp_path / "full", **disk),
        lambda: hf.AutoModel.from_pretrained(tmp_path / "small", **disk),
    ):
        model = load()
        assert "disk" in model.hf_device_map.values() and model.device.type == "cpu"
        assert not [name for name, weight in model.named_parameters() if weight.requires_grad and weight.is_meta]
        assert_close(model(**inputs).logits, plain(**inputs).logits)
        assert_same(model.generate(**prompts, max_new_tokens=2), plain.generate(**prompts, max_new_tokens=2))
    model.save_pretrained(tmp_path / "again")
    assert_same(hf.AutoModel.from_pretrained(tmp_path / "again").state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", ["llava", "vit_t5"])
def test_lora_works_on_an_offloaded_host(name, tmp_path):
    disk = {"device_map": "auto", "max_memory": {"cpu": 20_000}, "offload_folder": tmp_path / "disk"}
    plain, processor = from_saved_host(save_host(name, tmp_path / "host"))
    plain.add_lora(rank=2)
    tiny.train_steps(plain, inputs := tiny_batch(processor))
    plain.save_pretrained(tmp_path / "small", trained_only=True)
    model = hf.AutoModel.from_pretrained(tmp_path / "small", **disk)
    assert_close(model(**inputs).logits, plain(**inputs).logits, rtol=1e-3, atol=1e-3)
    with pytest.raises(ValueError, match="offloaded host"):
        model.save_pretrained(tmp_path / "full")


@pytest.mark.parametrize("name", ["llava", "blip2_t5", "vit_t5"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@torch.no_grad()
def test_precision_and_kernel_reach_every_part(name, dtype, tmp_path):
    options = {"dtype": dtype, "attn_implementation": "eager"}
    wide, processor = from_saved_host(save_host(name, tmp_path / "host"))
    models = [open_gates(from_saved_host(tmp_path / "host", **options)[0])]
    open_gates(wide)
    for trained_only in (False, True):
        wide.save_pretrained(tmp_path / str(trained_only), trained_only=trained_only)
        models.append(hf.AutoModel.from_pretrained(tmp_path / str(trained_only), **options))
    inputs = tiny_batch(processor)
    for model in models:
        language = model.host_spec.get_generator(model.host)
        assert model.dtype == model.get_tower().dtype == dtype
        assert_same(model.fusion.state_dict(), wide.fusion.state_dict())
        assert language.config.get_text_config()._attn_implementation == "eager"
        assert model.get_tower().config._attn_implementation == "eager"
        assert_close(model(**inputs).loss, wide(**inputs).loss, rtol=0.05, atol=0)
        if dtype == torch.float16 and name != "llava":
            assert language.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32


@pytest.mark.parametrize("name", ["vit_t5", "blip2_t5"])
def test_an_overflow_in_float16_is_an_error(name, tmp_path):
    model, processor = from_saved_host(save_host(name, tmp_path), dtype=torch.float16)
    model.host.language_model.encoder.block[0].layer[1].DenseReluDense.wi.weight.data.fill_(60_000)
    with pytest.raises(FloatingPointError, match="bfloat16"):
        model(**tiny_batch(processor))
    with pytest.raises(FloatingPointError, match="bfloat16"):
        model.generate(**tiny_batch(processor, None), max_new_tokens=2)


def test_an_overflow_under_float16_autocast_is_an_error():
    model, processor = tiny.tiny_model("vit_t5")
    model.host.language_model.encoder.block[0].layer[1].DenseReluDense.wi.weight.data.fill_(60_000)
    with torch.autocast("cpu", torch.float16), pytest.raises(FloatingPointError, match="bfloat16"):
        model(**tiny_batch(processor))


@pytest.mark.parametrize("name", ["llava", "blip2_opt", "vit_t5"])
def test_qlora_trains_and_saves_in_both_forms(name, tmp_path):
    model, processor = from_saved_host(save_host(name, tmp_path / "host"), fusion="paper", **four_bits())
    assert model.is_quantized and quantised(model) and not quantised(model.get_tower())
    model.add_lora(rank=2)
    model.prepare_for_training()
    inputs = tiny_batch(processor)
    with torch.no_grad():
        model(**inputs)
    moved = tiny.train_steps(model, inputs)
    assert moved == {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert any(model.host_spec.projector in name for name in moved)
    model.prepare_for_inference()
    model.save_pretrained(tmp_path / "small", trained_only=True)
    model.save_pretrained(tmp_path / "full")
    logits = model(**inputs).logits
    assert_same(hf.AutoModel.from_pretrained(tmp_path / "small", **four_bits())(**inputs).logits, logits)
    assert_close(hf.AutoModel.from_pretrained(tmp_path / "full")(**inputs).logits, logits, rtol=1e-3, atol=1e-3)
    again = hf.AutoModel.from_pretrained(tmp_path / "full", **four_bits(llm_int8_skip_modules=["lm_head"]))
    assert quantised(again) and not any(quantised(module) for module in again.trained_modules())
    assert again(**inputs).loss.isfinite()


@pytest.mark.parametrize("name", ["llava", "blip2_opt"])
def test_a_host_that_was_quantised_whole_gets_a_projector_that_trains(name, tmp_path):
    stock, processor = tiny_host(name)
    host = type(stock).from_pretrained(save_host(name, tmp_path / "host"), **four_bits())
    inputs = tiny_batch(tiny.tiny_model(name)[1])
    expected = host.train()(**tiny.without_question(inputs)).logits
    model, _ = qavit_hf.retrofit(host, processor)
    assert_close(model(**inputs).logits, expected, rtol=1e-3, atol=1e-3)
    model.add_lora(rank=2)
    assert any(model.host_spec.projector in name for name in tiny.train_steps(model, inputs))
    model.save_pretrained(tmp_path / "out")
    loaded = hf.AutoModel.from_pretrained(tmp_path / "out")
    assert_close(loaded(**inputs).logits, model(**inputs).logits, rtol=1e-3, atol=1e-3)
