"""An adapter loads only onto its own base, and training one model changes no other."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel

import qavit_hf
from tests.tiny import assert_same, tiny_batch, tiny_host, tiny_model, train_steps


@torch.no_grad()
def compute_logits(model, inputs):
    return model.eval()(**inputs).logits


@pytest.fixture
def loaded(tmp_path):
    """A model from a full checkpoint in `base`, and a batch."""
    model, processor = tiny_model(train_tower=True)
    model.save_pretrained(tmp_path / "base")
    return AutoModel.from_pretrained(tmp_path / "base"), tiny_batch(processor)


@pytest.mark.parametrize("change", ["train", "resize", "overwrite"])
def test_adapter_does_not_name_a_checkpoint_that_differs_from_its_base(loaded, change, tmp_path):
    model, inputs = loaded
    if change == "train":
        train_steps(model, inputs, 1)
    elif change == "resize":
        model.resize_token_embeddings(model.get_input_embeddings().num_embeddings + 4)
    else:
        other = AutoModel.from_pretrained(tmp_path / "base")
        train_steps(other, inputs, 1)
        other.save_pretrained(tmp_path / "base")
    get_peft_model(model, model.lora_config()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="does not name its base"):
        AutoModel.from_pretrained(tmp_path / "adapter")


def test_adapter_loads_trainable_after_another_is_saved_beside_its_base(loaded, tmp_path):
    model, inputs = loaded
    adapted = get_peft_model(model, model.lora_config())
    trained_names = train_steps(adapted, inputs)
    for name in ("adapter", "base"):
        adapted.save_pretrained(tmp_path / name)
    reloaded = AutoModel.from_pretrained(tmp_path / "adapter")
    assert_same(compute_logits(reloaded, inputs), compute_logits(adapted, inputs))
    assert {f"base_model.model.{name}" for name in train_steps(reloaded, inputs)} == trained_names


@pytest.mark.parametrize("action", ["merge", "cast"])
def test_second_retrofit_is_independent_of_the_first(action):
    host, host_processor = tiny_host("idefics3")
    (model, processor), (baseline, _) = (qavit_hf.retrofit(host, host_processor) for _ in range(2))
    inputs = tiny_batch(processor)
    expected = compute_logits(baseline, inputs)
    if action == "merge":
        get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False)).merge_and_unload()
    else:
        model.to(torch.bfloat16)
    assert not torch.equal(compute_logits(model, inputs).float(), expected)
    assert_same(compute_logits(baseline, inputs), expected)


def test_second_assembly_is_independent_of_the_first(tmp_path):
    host, host_processor = tiny_host("vit_t5")
    options = {"image_processor": host_processor.image_processor, "tokenizer": host_processor.tokenizer}
    (model, processor), (baseline, _) = (
        qavit_hf.assemble(host.tower, host.language_model, **options) for _ in range(2)
    )
    inputs = tiny_batch(processor)
    expected = compute_logits(baseline, inputs)
    model.add_lora()
    train_steps(model, inputs)
    baseline.save_pretrained(tmp_path)
    assert_same(compute_logits(AutoModel.from_pretrained(tmp_path), inputs), expected)


@pytest.mark.parametrize("name", ["blip_vqa", "vit_t5", "llava"])
def test_added_token_reaches_every_embedding_table(name, tmp_path):
    model, processor = tiny_model(name, embedding_update_rank=2)
    inputs, token_id = tiny_batch(processor), model.get_input_embeddings().num_embeddings
    model.resize_token_embeddings(token_id + 1)
    inputs["input_ids"][0, -1] = inputs["question_input_ids"][0, 0] = token_id
    model.save_pretrained(tmp_path)
    assert_same(compute_logits(AutoModel.from_pretrained(tmp_path), inputs), compute_logits(model, inputs))
