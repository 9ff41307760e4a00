"""The model under plain peft."""

import logging

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import AutoModel, Trainer, TrainingArguments, pipeline

from qavit_hf import QAViTCollator
from qavit_hf.cli import main
from tests import tiny
from tests.tiny import assert_same, tiny_batch, tiny_model, train_steps
from tests.training.runs import examples


@pytest.mark.parametrize("name", ["idefics3", "blip2_opt", "instructblip_t5", "blip_vqa", "qwen2_5_vl", "vit_t5"])
def test_an_adapter_holds_all_that_trained(name, tmp_path):
    model, processor = tiny_model(name, opened=False)
    tuned, inputs = get_peft_model(model, model.lora_config(rank=2)), tiny_batch(processor)
    moved = train_steps(tuned, inputs)
    assert moved == {name for name, weight in tuned.named_parameters() if weight.requires_grad}
    assert any(".fusion." in name for name in moved)
    logits = tuned.requires_grad_(False)(**inputs).logits
    tuned.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(tiny_model(name, opened=False)[0], tmp_path / "adapter")
    assert_same(loaded(**inputs).logits, logits)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(AutoModel.from_pretrained(tmp_path / "merged")(**inputs).logits, logits, rtol=1e-3, atol=1e-3)


def test_adapters_switch_and_disabling_gives_the_host(tmp_path):
    expected = {}
    for adapter, steps in (("a", 1), ("b", 2)):
        model, processor = tiny_model("llava", opened=False)
        tuned, inputs = get_peft_model(model, model.lora_config(rank=2)), tiny_batch(processor)
        train_steps(tuned, inputs, steps)
        tuned.save_pretrained(tmp_path / adapter)
        expected[adapter] = tuned(**inputs).logits
    base, _ = tiny_model("llava", opened=False)
    host = base(**inputs).logits
    both = PeftModel.from_pretrained(base, tmp_path / "a", adapter_name="a")
    both.load_adapter(tmp_path / "b", adapter_name="b")
    for adapter in "aba":
        both.set_adapter(adapter)
        assert_same(both(**inputs).logits, expected[adapter])
    with both.disable_adapter():
        assert_same(both(**inputs).logits, host)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llava", {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}),
        ("vit_t5", {"target_modules": ["q", "v"], "task_type": "SEQ_2_SEQ_LM"}),
        ("idefics3", {"target_modules": "all-linear"}),
    ],
)
def test_a_config_of_ones_own_trains_and_generates(name, settings):
    model, processor = tiny_model(name)
    tuned = get_peft_model(model, LoraConfig(r=2, modules_to_save=["fusion"], **settings))
    moved = train_steps(tuned, tiny_batch(processor))
    assert any(".fusion." in name for name in moved) and any(".lora_" in name for name in moved)
    if name != "vit_t5":
        assert any("encoder.layers.0.self_attn.q_proj.lora_B" in name for name in moved)
    inputs = tiny_batch(processor, None)
    tokens = tuned.generate(**inputs, max_new_tokens=2)
    assert_same(tuned.merge_and_unload().generate(**inputs, max_new_tokens=2), tokens)


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"])
def test_a_conventional_config_trains_and_saves_the_fusion(targets, task_type, tmp_path):
    model, processor = tiny.from_saved_host(tiny.save_host("llava", tmp_path / "host"))
    tuned = get_peft_model(model, LoraConfig(r=2, target_modules=targets, task_type=task_type))
    moved = train_steps(tuned, inputs := tiny_batch(processor))
    assert all(any(part in name for name in moved) for part in (".fusion.", ".lora_", "projector"))
    tuned.save_pretrained(tmp_path / "adapter")
    loaded = AutoModel.from_pretrained(tmp_path / "adapter")
    assert_same(loaded(**inputs).logits, tuned.requires_grad_(False)(**inputs).logits)


def test_an_adapter_without_the_fusion_loads_and_trains_only_on_request(tmp_path):
    model, processor = tiny_model("llava")
    tuned = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], exclude_modules=["fusion"]))
    moved = train_steps(tuned, inputs := tiny_batch(processor))
    assert moved and all(".lora_" in name for name in moved)
    # As release 0.1 saved it.
    tuned.peft_config["default"].exclude_modules = None
    tuned.save_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    loaded = PeftModel.from_pretrained(tiny_model("llava")[0], tmp_path)
    assert_same(loaded(**inputs).logits, tuned.requires_grad_(False)(**inputs).logits)
    with pytest.raises(ValueError, match="modules_to_save"):
        PeftModel.from_pretrained(tiny_model("llava")[0], tmp_path, is_trainable=True)


@pytest.mark.parametrize("options", [{"fixed_prompt": "what?"}, {"question_strength": 0.5}, {"fusion": "paper"}])
def test_an_adapter_is_refused_by_a_model_with_other_options(options, tmp_path):
    model, _ = tiny_model("llava", **options)
    get_peft_model(model, model.lora_config(rank=2)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"trained with {min(options)}"):
        PeftModel.from_pretrained(tiny_model("llava")[0], tmp_path)
    with pytest.raises(ValueError, match=f"trained with {min(options)}"):
        tiny_model("llava")[0].load_adapter(str(tmp_path))
    with pytest.raises(ValueError, match="does not name its base"):
        AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("base", ["retrofit", "full", "trained_only"])
def test_an_adapter_loads_everywhere_and_publishes_no_path(base, tmp_path, capsys):
    model, processor = tiny.from_saved_host(tiny.save_host("llava", tmp_path / "host"), fixed_prompt="what?")
    inputs, adapter = tiny_batch(processor), tmp_path / "adapter"
    if base != "retrofit":
        model.add_lora(rank=2)
        train_steps(model, inputs)
        model.save_pretrained(tmp_path / "base", trained_only=base == "trained_only")
        model = AutoModel.from_pretrained(tmp_path / "base")
    tuned = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"]))
    train_steps(tuned, inputs)
    expected = tuned.requires_grad_(False)(**inputs).logits
    for _ in range(2):
        tuned.save_pretrained(adapter)
    assert not [file for file in adapter.glob("*.*") if file.is_file() and bytes(tmp_path) in file.read_bytes()]

    AutoModel.from_pretrained(adapter).save_pretrained(tmp_path / "copy")
    assert_same(AutoModel.from_pretrained(tmp_path / "copy")(**inputs).logits, expected)
    assert AutoModel.from_pretrained(adapter, question_strength=0.5).config.question_strength == 0.5
    for task in ("vqa", "image-text-to-text"):
        assert_same(pipeline(task, str(adapter)).model(**inputs).logits, expected)
    merged = AutoModel.from_pretrained(adapter, merge_adapter=True)
    assert_close(merged(**inputs).logits, expected, rtol=1e-3, atol=1e-3)

    tiny.picture().save(image := tmp_path / "a.png")
    (data := tmp_path / "data.csv").write_text("image,question,answer\na.png,what?,red\n")
    short = ["--max-new-tokens", "2"]
    for command, *arguments in (
        ["ask", image, "what?", *short],
        ["eval", "--data", data, "--out", tmp_path / "scores", *short],
        ["explain", image, "what?", "--out", tmp_path / "map.png", *short],
        ["train", "--data", data, "--out", tmp_path / "run", "--max-steps", "1", "--learning-rate", "1e-9"],
    ):
        assert main([command, "--model", str(adapter), *map(str, arguments)]) == 0
    assert "stock host" not in capsys.readouterr().err
    assert AutoModel.from_pretrained(tmp_path / "run").config.fixed_prompt_ids == model.config.fixed_prompt_ids


def test_a_second_adapter_names_the_base_only_if_the_first_was_not_merged(tmp_path):
    model, processor = tiny_model("llava")
    model.save_pretrained(tmp_path / "base")
    model, inputs = AutoModel.from_pretrained(tmp_path / "base"), tiny_batch(processor)
    get_peft_model(model, model.lora_config(rank=2)).unload()
    train_steps(tuned := get_peft_model(model, model.lora_config(rank=2)), inputs)
    tuned.save_pretrained(tmp_path / "unloaded")
    assert_same(AutoModel.from_pretrained(tmp_path / "unloaded")(**inputs).logits, tuned(**inputs).logits)
    get_peft_model(tuned.merge_and_unload(), model.lora_config(rank=2)).save_pretrained(tmp_path / "merged")
    with pytest.raises(ValueError, match="does not name its base"):
        AutoModel.from_pretrained(tmp_path / "merged")


def test_a_plain_trainer_resumes_an_adapter_and_writes_no_base_path(tmp_path):
    host = tiny.save_host("llava", tmp_path / "host")

    def train(name, checkpoint=None):
        model, processor = tiny.from_saved_host(host)
        torch.manual_seed(0)
        tuned = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
        args = TrainingArguments(str(tmp_path / name), max_steps=2, save_steps=1, learning_rate=0.02, use_cpu=True)
        trainer = Trainer(tuned, args, QAViTCollator(processor), examples(8), processing_class=processor)
        trainer.train(checkpoint)
        trainer.save_model()
        trainer.create_model_card()
        return AutoModel.from_pretrained(tmp_path / name)(**tiny_batch(processor)).logits

    assert_same(train("first"), train("second", str(tmp_path / "first/checkpoint-1")))
    uploaded = [file for file in (tmp_path / "first").rglob("*") if file.is_file() and ".cache" not in file.parts]
    assert not [file for file in uploaded if str(host).encode() in file.read_bytes()]


def test_an_adapter_is_saved_beside_its_base_and_no_other_model(tmp_path):
    model, processor = tiny_model("llava")
    for name in ("base", "other"):
        model.save_pretrained(tmp_path / name)
    model = AutoModel.from_pretrained(tmp_path / "base")
    tuned = get_peft_model(model, model.lora_config(rank=2))
    train_steps(tuned, inputs := tiny_batch(processor))
    tuned.save_pretrained(tmp_path / "base")
    assert_same(AutoModel.from_pretrained(tmp_path / "base")(**inputs).logits, tuned(**inputs).logits)
    with pytest.raises(FileExistsError, match="not this adapter's base"):
        tuned.save_pretrained(tmp_path / "other")


def test_an_adapter_on_a_saved_model_loads_in_one_call(tmp_path):
    model, processor = tiny_model("llava")
    model.save_pretrained(tmp_path / "base")
    model = AutoModel.from_pretrained(tmp_path / "base")
    tuned, inputs = get_peft_model(model, model.lora_config(rank=2)), tiny_batch(processor)
    train_steps(tuned, inputs)
    tuned.save_pretrained(tmp_path / "adapter")
    for loader in (AutoModel, type(model)):
        assert_same(loader.from_pretrained(tmp_path / "adapter")(**inputs).logits, tuned(**inputs).logits)


def test_an_adapter_never_names_the_stock_host_as_its_base(tmp_path):
    model, _ = tiny.from_saved_host(tiny.save_host("llava", tmp_path / "host"))
    tuned = get_peft_model(model, model.lora_config(rank=2))
    assert not tuned.peft_config["default"].base_model_name_or_path
    with pytest.raises(ValueError, match="Save it in full"):
        tuned.merge_and_unload().save_pretrained(tmp_path / "out", trained_only=True)


def test_a_half_precision_host_trains_in_float32(tmp_path):
    model, processor = tiny.from_saved_host(tiny.save_host("llava", tmp_path), dtype=torch.bfloat16)
    tuned, inputs = get_peft_model(model, model.lora_config(rank=2)), tiny_batch(processor)
    tuned.prepare_for_training()
    assert {weight.dtype for weight in tuned.parameters() if weight.requires_grad} == {torch.float32}
    assert any("multi_modal_projector" in name for name in train_steps(tuned, inputs))


def test_add_lora_takes_the_papers_targets_once():
    model, _ = tiny_model("llava")
    model.add_lora(rank=2, targets=("q", "k"))
    assert {name.split(".")[-4] for name in model.state_dict() if ".lora_" in name} == {"q_proj", "k_proj"}
    with pytest.raises(ValueError, match="already has LoRA"):
        model.add_lora()


def test_lora_without_quantization_hides_the_missing_4_bit_kernel(caplog):
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    logger.setLevel(logging.NOTSET)
    tiny_model()[0].add_lora()
    # bitsandbytes logs this when peft imports it, on a CPU with native bfloat16.
    logger.warning("Failed to load CPU gemm_4bit_forward")
    assert "gemm_4bit_forward" not in caplog.text
