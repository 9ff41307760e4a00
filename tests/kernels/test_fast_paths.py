"""Every fast path against the plain one, through the model."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers import pipeline

import qavit_hf
from qavit_hf.evaluation import evaluate
from qavit_hf.hardware import cpu_has_int8
from qavit_hf.kernels.linear import IDENTITY, PackedInt8
from tests.tiny import (
    BUILDERS,
    PICTURES,
    QUESTIONS,
    SAMPLED_HOSTS,
    assert_same,
    open_gates,
    picture,
    tiny_batch,
    tiny_host,
    tiny_model,
    train_steps,
    without_question,
)

SEVERAL = [["red", "blue sign", "red"], ["is 3"], ["blue", "how many", "the sign is red"]]
T5_HOSTS = ["vit_t5", "blip2_t5", "instructblip_t5"]
needs_int8 = pytest.mark.skipif(not cpu_has_int8(), reason="this CPU has no AVX2")


def plain(model):
    return copy.deepcopy(model).set_speedups(kernels=False, int8=False, trunk_cache=0)


def fast_model(host, dtype=torch.float32, **options):
    stock, processor = tiny_host(host)
    model, processor = qavit_hf.retrofit(stock.to(dtype), processor, **options)
    return open_gates(model).set_speedups(kernels=True), processor


@torch.no_grad()
def logits(model, batch):
    return model(**batch).logits.float()


def gradients(model, batch):
    model.zero_grad()
    torch.manual_seed(0)
    model(**batch).loss.backward()
    return torch.cat([weight.grad.flatten().float() for weight in model.parameters() if weight.requires_grad])


def count_packed_bytes(model):
    return sum(module.weight.nbytes for module in model.modules() if vars(module).get("_packed"))


def distance(ours, expected):
    return ((ours - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("host", "fusion"),
    [(host, "residual" if "qwen" in host else "paper") for host in BUILDERS] + [("vit_t5", "residual")],
)
def test_the_kernels_give_the_plain_logits_gradients_and_beams(host, fusion):
    model, processor = fast_model(host, fusion=fusion)
    model.add_lora()
    reference, batch = plain(model), tiny_batch(processor, SEVERAL)
    assert distance(logits(model, batch), logits(reference, batch)) < 1e-4
    assert distance(gradients(model, batch), gradients(reference, batch)) < 1e-4
    options = {"num_beams": 3, "max_new_tokens": 3, "return_dict_in_generate": True, "output_scores": True}
    ours, expected = (one.generate(**tiny_batch(processor, None), **options) for one in (model, reference))
    assert_same(ours.sequences, expected.sequences)
    torch.testing.assert_close(ours.sequences_scores, expected.sequences_scores, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("host", ["idefics3", "clip_t5", "llava", "blip_vqa", "qwen2_5_vl"])
def test_in_bfloat16_the_kernels_round_no_worse_than_the_plain_path(host):
    model, processor = fast_model(host, torch.bfloat16)
    batch = tiny_batch(processor, SEVERAL)
    for measure in (logits, gradients):
        exact = measure(plain(model).float(), batch)
        assert distance(measure(model, batch), exact) < 2 * distance(measure(plain(model), batch), exact)


def test_a_large_tower_recomputes_its_mlps_and_gets_the_same_gradients():
    stock, processor = tiny_host("clip_t5")
    stock.config.vision_config.update({"hidden_size": 1024, "intermediate_size": 40, "num_hidden_layers": 2})
    stock.config.text_config.update({"is_gated_act": True, "dense_act_fn": "gelu_new"})
    model, processor = qavit_hf.retrofit(type(stock)(stock.config), processor, fusion="paper")
    torch.nn.init.constant_(model.fusion.layers["1"].gate, 0.3)
    batch, shapes = tiny_batch(processor), set()
    assert distance(gradients(model, batch), gradients(plain(model), batch)) < 1e-3
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: shapes.add(saved.shape) or saved, lambda saved: saved):
        model(**batch)
    assert (3, 17, 1024) in shapes
    assert (3, 17, 40) not in shapes


@pytest.mark.parametrize("activation", ["gelu_new", "relu", "silu", "gelu", "mish"])
def test_a_gated_t5_gives_the_plain_logits(activation):
    stock, processor = tiny_host("vit_t5")
    stock.config.text_config.update({"is_gated_act": True, "dense_act_fn": activation})
    model, processor = qavit_hf.retrofit(type(stock)(stock.config), processor)
    batch = tiny_batch(processor)
    assert distance(logits(open_gates(model).set_speedups(kernels=True), batch), logits(plain(model), batch)) < 1e-4


@pytest.mark.parametrize("host", T5_HOSTS)
def test_answers_and_beams_share_their_prompts_keys(host):
    model, processor = tiny_model(host)
    rows = []
    attention = model.host.language_model.decoder.block[1].layer[1].EncDecAttention
    attention.k.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    model(**tiny_batch(processor, SEVERAL))
    model.generate(**tiny_batch(processor, None), num_beams=4, min_new_tokens=3, max_new_tokens=3)
    assert rows == [len(QUESTIONS)] * 2


def test_answers_may_come_in_any_order_and_skip_a_question():
    model, processor = tiny_model("vit_t5")
    batch, order = tiny_batch(processor, SEVERAL), [5, 0, 3, 1, 4]
    batch |= {name: batch[name][order] for name in ("labels", "answer_index", "answer_weights")}
    assert distance(logits(model, batch), logits(plain(model), batch)) < 1e-4


@pytest.mark.parametrize("host", ["idefics3", "vit_t5"])
def test_the_host_is_left_as_it_was(host):
    model, processor = fast_model(host)
    batch, before = tiny_batch(processor), copy.deepcopy(model.state_dict())
    blind = logits(model, without_question(batch))
    logits(model, batch)
    with pytest.raises(ValueError, match="questions for"):
        model(**batch | {name: batch[name][:1] for name in ("question_input_ids", "question_attention_mask")})
    assert not any("forward" in vars(module) for module in model.modules())
    assert_same(model.state_dict(), before)
    assert_same(logits(model, without_question(batch)), blind)
    assert list(map(type, plain(model).host.modules())) == list(map(type, plain(tiny_model(host)[0]).host.modules()))
    assert_same(logits(pickle.loads(pickle.dumps(model)), batch), logits(model, batch))
    assert train_steps(model, batch) == {name for name, weight in model.named_parameters() if weight.requires_grad}


CHANGES = {
    "in place": lambda weight: weight.detach()[0].add_(1),
    "through data": lambda weight: weight.data.mul_(1.5),
    "new data": lambda weight: setattr(weight, "data", weight.data.roll(1, 0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_nothing_kept_outlives_a_change_to_any_weight(change):
    model, processor = fast_model("clip_t5", fusion="paper")
    batch = processor(images=PICTURES[:1], text=QUESTIONS[:1], answers=["red"])
    picked = [
        weight for name, weight in model.named_parameters() if ".layers.1." not in name and ".block.1." not in name
    ]
    logits(model, batch)
    for weight in picked[:: 1 if change == "through data" else 3]:
        original = weight.detach().clone()
        CHANGES[change](weight)
        kept = logits(model, batch)
        assert_same(kept, logits(model.set_speedups(), batch))
        weight.data = original
        logits(model, batch)


@pytest.mark.parametrize("host", ["idefics3", "vit_t5"])
def test_checkpointing_repeats_the_kernels_and_their_dropout(host):
    model, processor = fast_model(host)
    for module in model.host.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.1
    batch = tiny_batch(processor, SEVERAL)
    expected = gradients(model.train(), batch)
    model.activation_checkpointing_enable()
    assert distance(gradients(model, batch), expected) < 1e-4


def test_torchs_own_checkpointing_gives_the_same_gradients():
    model, processor = fast_model("vit_t5")
    batch = tiny_batch(processor, SEVERAL)
    expected = gradients(plain(model), batch)
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ == "T5Block")
    assert distance(gradients(model, batch), expected) < 1e-4


def test_a_second_derivative_is_refused():
    model, processor = fast_model("vit_t5")
    with pytest.raises(RuntimeError, match="kernels=False"):
        torch.autograd.grad(model(**tiny_batch(processor)).loss, list(model.fusion.parameters()), create_graph=True)


def test_a_call_from_within_generate_reads_its_own_prompts():
    model, processor = fast_model("vit_t5")
    other, found = processor(images=picture(7), text=QUESTIONS, answers=["red"] * 3), []
    calling = [lambda _, scores: found.append(logits(model, other)) or scores]
    model.generate(**tiny_batch(processor, None), num_beams=2, max_new_tokens=2, logits_processor=calling)
    assert distance(found[-1], logits(plain(model), other)) < 1e-4


def test_threads_share_a_model():
    model, processor = fast_model("vit_t5")
    batches = [processor(images=PICTURES[index % 3], text=QUESTIONS[: 1 + index % 3]) for index in range(12)]

    def answer(batch):
        return model.generate(**batch, num_beams=2, max_new_tokens=3)

    expected = list(map(answer, batches))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(answer, batches)), expected)
    assert not any("forward" in vars(module) for module in model.modules())


def test_packed_weights_keep_to_their_limit():
    model, processor = fast_model("vit_t5")
    batch = tiny_batch(processor)
    expected, whole = logits(model, batch), count_packed_bytes(model)
    logits(model, batch)
    assert count_packed_bytes(model) == whole > 0
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    logits(model, batch)
    assert count_packed_bytes(model) == whole
    model.set_speedups(packed_weights=whole // 2)
    assert distance(logits(model, batch), expected) < 0.05
    assert whole // 4 < count_packed_bytes(model) <= whole // 2
    assert count_packed_bytes(model.float()) == 0


def test_going_back_to_training_frees_the_packed_weights():
    model, processor = fast_model("vit_t5")
    logits(model, tiny_batch(processor))
    assert count_packed_bytes(model.eval()) > 0
    assert count_packed_bytes(model.train()) == 0


@needs_int8
@pytest.mark.parametrize("host", SAMPLED_HOSTS)
def test_int8_is_near_and_only_for_answering(host):
    model, processor = fast_model(host)
    batch = tiny_batch(processor)
    exact, trained = logits(model, batch), gradients(model, batch)
    model.set_speedups(int8=True)
    rounded = logits(model, batch)
    assert 1e-4 < distance(rounded, exact) < 0.2
    assert distance(gradients(model, batch), trained) < 1e-4
    # With no room to pack, it is int8 all the same. A float32 product's last bit can differ, and tip a rounding.
    assert distance(logits(model.set_speedups(packed_weights=0), batch), rounded) < distance(rounded, exact) / 2
    assert distance(logits(model.set_speedups(int8=False), batch), exact) < 1e-4


@needs_int8
def test_int8_does_not_overflow_where_every_product_is_at_its_largest():
    states, weight = torch.ones(8, 256), torch.tensor([[1.0], [-1.0]]).repeat(8, 256)
    torch.testing.assert_close(PackedInt8(weight)(states, None, IDENTITY), states @ weight.T, rtol=0.02, atol=0)


@needs_int8
def test_int8_refuses_a_precision_that_the_cpu_would_emulate():
    with pytest.raises(ValueError, match=r"this one is in torch\.float16"):
        fast_model("llava", torch.float16)[0].set_speedups(int8=True)


@pytest.mark.parametrize("settings", [{"trunk_cache": -1}, {"packed_weights": "1GB"}, {"int8": True, "kernels": False}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        tiny_model()[0].set_speedups(**settings)


@pytest.mark.slow
@pytest.mark.parametrize("host", [host for host in BUILDERS if host != "qwen2_5_vl"])
def test_the_tower_compiles_to_one_graph(host):
    model, processor = fast_model(host, fusion="paper", **{"max_tiles": 1} if host in ("idefics3", "smolvlm") else {})
    vision, batch = qavit_hf.QAViTVisionModel.from_model(model), tiny_batch(processor, None)
    # This comes first, since a stock tower cannot install its hooks for hidden states inside a graph.
    expected = vision(**batch).last_hidden_state
    torch.compiler.reset()
    compiled = torch.compile(vision, fullgraph=True, backend="eager")
    assert distance(compiled(**batch).last_hidden_state, expected) < 1e-4


@needs_int8
def test_int8_reaches_the_pipeline_and_an_evaluation_keeps_the_two_apart(tmp_path):
    model, processor = tiny_model("vit_t5")
    examples = [qavit_hf.Example(0, PICTURES[0], QUESTIONS[0], ("red",))]
    exact = pipeline("vqa", model=model, processor=processor)(PICTURES[0], QUESTIONS[0])
    assert pipeline("vqa", model=model, processor=processor, int8=True)(PICTURES[0], QUESTIONS[0]) != exact
    assert evaluate(model, processor, examples, out=tmp_path).settings["int8"]
    with pytest.raises(FileExistsError, match="other int8"):
        evaluate(model.set_speedups(int8=False), processor, examples, out=tmp_path)
