"""The trunk runs once for each image, and never answers for another image or other weights."""

import random

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.testing import assert_close
from transformers import pipeline

from qavit_hf import Example, QAViTCollator, QAViTTrainer, QAViTTrainingArguments, retrofit
from qavit_hf.evaluation import evaluate
from qavit_hf.fusion.towers import get_tower_spec
from qavit_hf.fusion.trunk import TrunkCache
from tests.tiny import BUILDERS, QUESTIONS, SAMPLED_HOSTS, picture, tiny_batch, tiny_host, tiny_model


def count_trunk_rows(model):
    """Return a list that gets the number of rows of each batch that the trunk computes."""
    tower, row_counts = model.get_tower(), []
    mlp = get_tower_spec(tower.config).get_layers(tower)[0].mlp
    # A hook would disable the cache.
    mlp.forward = lambda states: row_counts.append(len(states)) or type(mlp).forward(mlp, states)
    return row_counts


def run_cached(model, batch, cache):
    return model(**batch, trunk_hidden_states=model.encode_trunk(batch, cache))


@pytest.fixture
def cache():
    return TrunkCache(2**20)


@pytest.mark.parametrize("host", BUILDERS)
def test_cached_image_skips_the_trunk_but_not_the_question(host, cache):
    model, processor = tiny_model(host)
    reference, row_counts = tiny_model(host)[0], count_trunk_rows(model)
    for turn, question in enumerate(QUESTIONS):
        images = [picture(0), picture(1, (24, 50))][:: -1 if turn else 1]
        batch = processor(images=images, text=[question] * 2, answers=["red"] * 2)
        with torch.inference_mode(turn == 0):
            assert_close(run_cached(model, batch, cache).logits, reference(**batch).logits)
        assert bool(row_counts) == (turn == 0)
        row_counts.clear()
    run_cached(model, batch, cache).loss.backward()


def test_forward_keeps_no_trunk_output():
    model, processor = tiny_model("vit_t5")
    row_counts = count_trunk_rows(model)
    for _ in range(2):
        model(**tiny_batch(processor))
    assert row_counts == [2, 2]


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_give_the_uncached_results_within_the_limit(seed):
    model, processor = tiny_model("idefics3")
    cache, draw = TrunkCache(8000), random.Random(seed)
    for _ in range(12):
        images = [picture(draw.randrange(4), draw.choice([(40, 30), (12, 12)])) for _ in range(draw.randint(1, 3))]
        processor.update(max_tiles=draw.choice([1, 5]))
        batch = processor(images=images, text=draw.choices(QUESTIONS, k=len(images)))
        batch["pixel_values"][0, 0, 0, 3, 3] += draw.choice([0, 0.5])
        batch["pixel_attention_mask"][0, 0, 8:] = draw.random() < 0.7
        # Pixels that require gradients share no trunk, even within their batch.
        expected = model(**batch | {"pixel_values": batch["pixel_values"].clone().requires_grad_()}).logits
        assert_close(run_cached(model, batch, cache).logits, expected, atol=1e-4, rtol=1e-4)
        assert 0 < cache.byte_count <= 8000


def test_hook_in_the_trunk_runs_and_is_not_cached(cache):
    model, processor = tiny_model("vit_t5")
    batch = tiny_batch(processor)
    before = run_cached(model, batch, cache).logits
    with model.get_tower().encoder.layers[0].mlp.register_forward_hook(lambda *call: call[2] * 0):
        assert not torch.allclose(run_cached(model, batch, cache).logits, before)
    assert_close(run_cached(model, batch, cache).logits, before)


WEIGHT_EDITS = {
    "in place": lambda weight: weight.detach()[0].add_(1),
    "one value through data": lambda weight: weight.data.view(-1)[-2].add_(1),
    "row order through data": lambda weight: weight.data.copy_(weight.data.roll(1, 0)),
}


@pytest.mark.parametrize("edit", WEIGHT_EDITS)
@torch.no_grad()
def test_any_edit_of_a_trunk_weight_clears_the_cache(edit, cache):
    model, processor = tiny_model("clip_t5")
    batch, tower = tiny_batch(processor), model.get_tower()
    for module in get_tower_spec(tower.config).get_lower_modules(tower, 2):
        for weight in module.parameters():
            model.encode_trunk(batch, cache)
            WEIGHT_EDITS[edit](weight)
            assert_close(model.encode_trunk(batch, cache), model.encode_trunk(batch), rtol=0, atol=0)


def test_pipeline_identifies_an_image_by_its_content(tmp_path):
    model, processor = tiny_model("vit_t5")
    vqa, row_counts = pipeline("visual-question-answering", model=model, processor=processor), count_trunk_rows(model)
    picture(0).save(tmp_path / "a.png")
    first = vqa(tmp_path / "a.png", "what?")
    assert vqa(picture(0), "what?") == first
    assert sum(row_counts) == 1
    picture(1).save(tmp_path / "a.png")
    assert vqa(tmp_path / "a.png", "what?") != first


@pytest.mark.parametrize("host", SAMPLED_HOSTS)
def test_activation_checkpointing_keeps_the_cache_and_the_gradients(host, cache):
    (model, processor), (reference, _) = tiny_model(host), tiny_model(host)
    model.activation_checkpointing_enable()
    batch, row_counts = tiny_batch(processor), count_trunk_rows(model)
    model.train().encode_trunk(batch, cache)
    row_counts.clear()
    run_cached(model, batch, cache).loss.backward()
    assert not row_counts
    reference.train()(**batch).loss.backward()
    assert_close(*([weight.grad for weight in one.fusion.parameters()] for one in (model, reference)))


def test_host_that_has_returned_hidden_states_is_cached(cache):
    host, processor = tiny_host("llava")
    host.model.vision_tower(**processor.image_processor(picture(), return_tensors="pt"), output_hidden_states=True)
    model, processor = retrofit(host, processor)
    row_counts = count_trunk_rows(model)
    for _ in range(2):
        run_cached(model, tiny_batch(processor), cache)
    assert row_counts == [2]


def test_inference_cache_holds_a_bounded_number_of_images():
    model, _ = tiny_model("vit_t5")
    cache, sizes = model.speedups.create_trunk_cache(model.device), []
    for _ in range(5):
        model.encode_trunk({"pixel_values": torch.randn(100, 3, 16, 16)}, cache)
        sizes.append(cache.byte_count)
    assert sizes[0] < sizes[2] == sizes[4]


def test_dtype_autocast_and_tower_adapters_do_not_share_outputs(cache):
    model, processor = tiny_model("vit_t5")
    batch = tiny_batch(processor)

    def check():
        assert_close(run_cached(model, batch, cache).logits, model(**batch).logits)

    with torch.autocast("cpu", torch.bfloat16):
        check()
    check()
    model.double()
    check()
    inject_adapter_in_model(LoraConfig(target_modules=["fc1"], init_lora_weights=False), model.get_tower())
    model.requires_grad_(False).eval()
    check()
    model.get_tower().encoder.layers[0].mlp.fc1.enable_adapters(False)
    check()


@pytest.mark.parametrize("by_hand", [False, True])
def test_unfrozen_tower_is_not_cached_in_training(by_hand, cache):
    model, processor = tiny_model("vit_t5", train_tower=not by_hand)
    embedding = model.get_tower().embeddings.position_embedding.requires_grad_(True)
    row_counts = count_trunk_rows(model)
    for _ in range(2):
        embedding.zero_grad()
        run_cached(model, tiny_batch(processor), cache).loss.backward()
        assert embedding.weight.grad.any()
    assert row_counts == [2, 2]


def test_training_and_evaluation_run_each_trunk_once(tmp_path):
    model, processor = tiny_model("vit_t5")
    examples = [Example(index, picture(index % 5), QUESTIONS[index % 3], ("red",)) for index in range(15)]
    row_counts = count_trunk_rows(model)
    args = QAViTTrainingArguments(tmp_path, num_train_epochs=3, per_device_train_batch_size=2, save_strategy="no")
    QAViTTrainer(model, args, train_dataset=examples, processing_class=processor).train()
    assert sum(row_counts) == 5
    evaluate(model, processor, examples, batch_size=2, max_new_tokens=1)
    assert sum(row_counts) == 10


@pytest.mark.slow
@pytest.mark.parametrize(("outputs_kept", "fewest", "most"), [(1024, 2048, 2048), (512, 2049, 3072)])
def test_more_images_than_the_cache_holds_share_trunks_in_mixed_batches(tmp_path, outputs_kept, fewest, most):
    """With room for a window of images, each runs once. With half of it, half of the second questions find theirs."""
    model, processor = tiny_model("vit_t5")
    pictures = [picture(seed, (16, 16)) for seed in range(2048)]
    examples = [Example(index, pictures[index // 2], "what?", ("red",)) for index in range(4096)]
    batches, collator = [], QAViTCollator(processor)
    row_counts = count_trunk_rows(model.set_speedups(trunk_cache=outputs_kept * 16 * 16 * 4))
    args = QAViTTrainingArguments(tmp_path, num_train_epochs=1, per_device_train_batch_size=128, save_strategy="no")
    QAViTTrainer(model, args, lambda rows: batches.append(rows) or collator(rows), examples, None, processor).train()
    assert fewest <= sum(row_counts) <= most
    assert sorted(example.id for batch in batches for example in batch) == list(range(4096))
    assert min(len({example.id // 2 for example in batch}) for batch in batches) >= 112
