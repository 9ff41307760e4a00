"""Fusion against plain computations, and the work that the tower is spared."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import qavit_hf
from qavit_hf import QAViTVisionModel
from qavit_hf.fusion.towers import find_module, get_tower_spec
from tests import tiny
from tests.tiny import BUILDERS, PICTURES, QUESTIONS, picture, tiny_batch, tiny_model, without_question

HEADS = 2


def tower_layers(model):
    tower = model.get_tower()
    spec = get_tower_spec(tower.config)
    return spec, spec.get_layers(tower)


def softmax_attention(query, key, value):
    """One head at a time, over `(tokens, width)` inputs."""
    heads = zip(*(part.chunk(HEADS, dim=-1) for part in (query, key, value)), strict=True)
    return torch.cat([(q @ k.T / q.shape[-1] ** 0.5).softmax(-1) @ v for q, k, v in heads], dim=-1)


def by_the_equations(kind, fusion, question, qkv, output):
    """A hook that replaces a stock attention module's result, for a single tile."""

    def hook(_, args, kwargs, result):
        patches = args[0] if args else kwargs["hidden_states"]
        patches = patches.reshape(-1, patches.shape[-1])
        stock = result[0] if isinstance(result, tuple) else result
        norm, first, _, second = fusion.question_mlp
        projected = functional.gelu(norm(question) @ first.weight.T) @ second.weight.T  # Eq. 2
        if kind == "paper":
            attended = softmax_attention(*qkv(torch.cat([patches, projected])))[: len(patches)]  # Eq. 3
            fused = output(attended) + fusion.projection(attended) * fusion.gate.tanh()  # Eq. 4
        else:
            attended = softmax_attention(qkv(patches)[0], *qkv(projected)[1:])
            fused = stock + fusion.projection(attended)
        return (fused.view_as(stock), *result[1:]) if isinstance(result, tuple) else fused.view_as(stock)

    return hook


@pytest.mark.parametrize("kind", ["paper", "residual"])
@pytest.mark.parametrize("name", BUILDERS)
@torch.no_grad()
def test_fusion_follows_its_equations(name, kind):
    if (name, kind) == ("qwen2_5_vl", "paper"):
        with pytest.raises(ValueError, match=r"does not fit this tower\. Use one of residual, none"):
            tiny_model(name, fusion=kind)
        return
    model, processor = tiny_model(name, fusion=kind, max_tiles=1)
    inputs = processor(images=PICTURES[0], text=QUESTIONS[1], answers="red")
    logits = model(**inputs).logits

    ids = inputs["question_input_ids"]
    if model.config.is_encoder_decoder and kind == "paper":
        question = model.host_spec.get_encoder(model.host)(input_ids=ids).last_hidden_state[0]
    else:
        question = model.get_input_embeddings()(ids)[0]
    spec, layers = tower_layers(model)
    for index in model.config.fusion_layers:
        layer = layers[index]

        def qkv(states, layer=layer):
            return torch.cat([find_module(layer, path)(states) for path in spec.qkv], dim=-1).chunk(3, dim=-1)

        hook = by_the_equations(kind, model.fusion.layers[str(index)], question, qkv, find_module(layer, spec.output))
        layer.get_submodule(spec.output.split(".")[0]).register_forward_hook(hook, with_kwargs=True)
    # Without a question, the model calls the stock layers, and so the hooks.
    assert_close(model(**without_question(inputs)).logits, logits, rtol=1e-4, atol=1e-4)


def test_paper_fusion_starts_with_a_closed_gate_and_a_copy_of_the_frozen_head():
    model, _ = tiny_model("clip_t5", opened=False, fusion="paper")
    frozen = model.get_tower().encoder.layers[3].self_attn.out_proj
    tiny.assert_same(model.fusion.layers["3"].projection.state_dict(), frozen.state_dict())
    assert model.fusion.gates() == {2: 0.0, 3: 0.0}


def test_the_seed_alone_fixes_new_weights():
    tiny.tiny_host("llava")
    state = torch.get_rng_state()
    first, again, other = (tiny_model("llava", opened=False, seed=seed)[0].fusion.state_dict() for seed in (1, 1, 2))
    tiny.assert_same(first, again)
    assert any(not torch.equal(first[name], other[name]) for name in first)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", BUILDERS)
def test_the_trunk_runs_once_for_each_distinct_image_without_gradients(name, checkpointing):
    model, processor = tiny_model(name, max_tiles=1)
    if checkpointing:
        model.gradient_checkpointing_enable()
    spec, layers = tower_layers(model)
    seen = {1: [], 2: []}
    for index, outputs in seen.items():
        layers[index].mlp.register_forward_hook(lambda _, __, output, outputs=outputs: outputs.extend(output))
    inputs = tiny_batch(processor)
    model.train()(**inputs)
    row_counts = spec.count_rows(inputs).tolist()
    assert [row.requires_grad for row in seen[1]] == [False] * sum(row_counts[:2])
    assert [row.requires_grad for row in seen[2]] == [True] * sum(row_counts)


@pytest.mark.parametrize(("feature_layer", "fused", "run"), [(-2, [2], 3), ([1, -2], [2], 3), (2, [1], 2)])
@torch.no_grad()
def test_unread_layers_are_neither_fused_nor_run(feature_layer, fused, run):
    host, stock_processor = tiny.llava(vision_feature_layer=feature_layer)
    model, processor = qavit_hf.retrofit(host.eval(), stock_processor)
    inputs = tiny_batch(processor)
    expected, ran = host(**without_question(inputs)).logits, set()
    for index, layer in enumerate(tower_layers(model)[1]):
        layer.mlp.register_forward_hook(lambda *_, index=index: ran.add(index))
    assert_close(model(**inputs).logits, expected)
    assert model.config.fusion_layers == fused and ran == set(range(run))
    with pytest.raises(ValueError, match=f"the host reads, 0 to {run - 1}"):
        qavit_hf.retrofit(host, stock_processor, fusion_layers=[3])


@pytest.mark.parametrize("kind", ["paper", "residual"])
@torch.no_grad()
def test_every_tile_gets_its_own_images_question(kind):
    model, processor = tiny_model("idefics3", fusion=kind, max_tiles=None)
    vision = QAViTVisionModel.from_model(model)
    inputs = processor(images=[picture(0, (64, 16)), picture(1, (64, 64))], text=QUESTIONS[:2])
    output = vision(**inputs)
    assert (output.attention_mask.sum(1) // 16).tolist() == [5, 17]
    for image, tile in [(0, 4), (1, 0), (1, 16)]:
        question = {name: inputs[name][image, None] for name in ("question_input_ids", "question_attention_mask")}
        alone = vision(inputs["pixel_values"][image, tile][None, None], **question).last_hidden_state[0]
        assert_close(output.last_hidden_state[image, 16 * tile : 16 * tile + 16], alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl"])
@torch.no_grad()
def test_a_padded_batch_of_unlike_images_equals_the_stock_host(name):
    model, processor = tiny_model(name, opened=False, max_tiles=None)
    inputs = tiny_batch(processor)
    stock = without_question(inputs)
    if name == "idefics3":
        stock["pixel_attention_mask"][0, 0, :, 8:] = False
    else:
        stock["mm_token_type_ids"] = (inputs["input_ids"] == model.host.config.image_token_id).int()
    assert_close(model(**inputs).loss, model.host(**stock).loss)
