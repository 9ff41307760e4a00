"""What every host proves, with every kind of fusion that fits it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoProcessor, TextIteratorStreamer, pipeline

import qavit_hf
from qavit_hf.fusion.towers import TOWERS, get_tower_spec
from qavit_hf.hosts import HOSTS
from tests.tiny import (
    ANSWERS,
    BUILDERS,
    CORE_HOSTS,
    PICTURES,
    QUESTIONS,
    assert_same,
    compute_losses,
    tiny_batch,
    tiny_host,
    tiny_model,
    train_steps,
    without_question,
)

FUSED = [(name, kind) for name in BUILDERS for kind in ("residual", "paper") if (name, kind) != ("qwen2_5_vl", "paper")]
every_host = pytest.mark.parametrize("name", BUILDERS)
every_fusion = pytest.mark.parametrize(("name", "fusion"), FUSED)
every_case = pytest.mark.parametrize(("name", "fusion"), [*FUSED, *((name, "none") for name in BUILDERS)])
sampled_fusions = pytest.mark.parametrize(
    ("name", "fusion"), [pytest.param(*case, marks=() if case[0] in CORE_HOSTS else pytest.mark.slow) for case in FUSED]
)


def stock_inputs(processor, image, question):
    """The host's prompt, as tensors from the host's own processor."""
    stock, text = processor.host_processor, processor.prompt.replace("{question}", question)
    if processor.host_type == "qavit_vit_t5":
        return {**stock.image_processor(image, return_tensors="pt"), **stock.tokenizer(text, return_tensors="pt")}
    if stock.chat_template:
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
        text = stock.apply_chat_template([turn], add_generation_prompt=True)
    return dict(stock(images=[image], text=[text], return_tensors="pt"))


def new_tokens(model, inputs, **options):
    """Each row's generated tokens, up to the one that stops it."""
    rows = model.generate(**inputs, max_new_tokens=4, **options)
    rows = rows[:, 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :].tolist()
    stop = options.get("eos_token_id", model.generation_config.eos_token_id)
    return [row[: row.index(stop) + 1] if stop in row else row for row in rows]


def test_the_suite_covers_every_host_tower_and_fusion():
    configs = {name: tiny_host(name)[0].config for name in BUILDERS}
    assert {config.model_type for config in configs.values()} == set(HOSTS)
    assert {type(config.vision_config).model_type for config in configs.values()} == set(TOWERS)
    fitting = {
        (name, kind) for name, config in configs.items() for kind in get_tower_spec(config.vision_config).fusions
    }
    assert fitting == {*FUSED, *((name, "none") for name in BUILDERS)}


@every_case
@torch.no_grad()
def test_without_a_question_it_is_the_stock_host(name, fusion):
    host, _ = tiny_host(name)
    model, processor = tiny_model(name, fusion=fusion, max_tiles=None)
    stock = stock_inputs(processor, PICTURES[1], QUESTIONS[1])
    ours = without_question(processor(images=PICTURES[1], text=QUESTIONS[1]))
    for key, tensor in ours.items():
        assert torch.equal(tensor, stock[key].to(tensor.dtype)), key
    assert_same(model.generate(**stock, max_new_tokens=3)[:, -3:], host.generate(**stock, max_new_tokens=3)[:, -3:])

    answer = torch.tensor([[7, 8, 9]])
    labels = answer if model.config.is_encoder_decoder else stock["input_ids"].clone()
    if name == "blip_vqa":
        # Its labels double as decoder inputs, and it returns no logits.
        expected = host(**stock, labels=torch.tensor([[host.decoder_start_token_id, 7, 8, 9]]))
    else:
        if not model.config.is_encoder_decoder:
            labels[:, :-3] = -100
        expected = host(**stock, labels=labels)
        assert_same(model(**stock, labels=labels).logits, expected.logits)
    assert_close(model(**stock, labels=labels).loss, expected.loss)


@every_host
@pytest.mark.parametrize("fusion", ["residual", "none"])
@torch.no_grad()
def test_a_fresh_model_is_the_host_even_with_a_question(name, fusion):
    model, processor = tiny_model(name, opened=False, fusion=fusion)
    inputs = tiny_batch(processor)
    assert_close(model(**inputs).logits, model(**without_question(inputs)).logits, rtol=1e-4, atol=1e-4)


@sampled_fusions
@torch.no_grad()
def test_alone_equals_batched(name, fusion):
    model, processor = tiny_model(name, fusion=fusion)
    pairs = list(zip(PICTURES, QUESTIONS, ANSWERS, strict=True))
    losses = [compute_losses(model, processor(images=i, text=q, answers=a)) for i, q, a in pairs]
    assert_close(compute_losses(model, tiny_batch(processor)), torch.cat(losses), rtol=1e-5, atol=1e-4)
    assert not torch.allclose(compute_losses(model, without_question(tiny_batch(processor))), torch.cat(losses))

    batch, singles = tiny_batch(processor, None), [processor(images=i, text=q) for i, q, _ in pairs]
    # The first row is made to stop while the others go on.
    stop = new_tokens(model, singles[0])[0][1]

    def only_the_first_may_stop(first):
        def allow(ids, scores):
            scores[first * len(scores) // 3 :, stop] = -torch.inf
            return scores

        return [allow]

    for beams in (1, 2):
        options = {"num_beams": beams, "eos_token_id": stop}
        alone = [
            new_tokens(model, single, logits_processor=only_the_first_may_stop(3 * (row == 0)), **options)[0]
            for row, single in enumerate(singles)
        ]
        assert new_tokens(model, batch, logits_processor=only_the_first_may_stop(1), **options) == alone
        assert beams > 1 or len(alone[0]) < len(alone[1])


@every_case
def test_the_intended_weights_train_and_no_others(name, fusion):
    model, processor = tiny_model(name, opened=False, fusion=fusion)
    model.add_lora(rank=2)
    projector = f"host.{model.host_spec.projector}." if model.host_spec.projector else "fusion."
    names = [name for name, _ in model.named_parameters()]
    lora = {name for name in names if ".lora_" in name}
    intended = lora | {name for name in names if name.startswith(("fusion.", projector))}
    assert lora and not [name for name in lora if model.host_spec.tower in name or "qformer" in name]
    assert {name for name, weight in model.named_parameters() if weight.requires_grad} == intended
    assert train_steps(model, tiny_batch(processor)) == intended


@sampled_fusions
def test_activation_checkpointing_keeps_gradients(name, fusion):
    model, processor = tiny_model(name, fusion=fusion)
    model.add_lora(rank=2)
    inputs, calls = tiny_batch(processor), []
    next(iter(model.fusion.layers.values())).register_forward_pre_hook(lambda *_: calls.append(1))

    def gradients():
        calls.clear()
        model.train().zero_grad()
        model(**inputs).loss.backward()
        return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.requires_grad}

    plain, passes = gradients(), len(calls)
    model.gradient_checkpointing_enable()
    assert_close(gradients(), plain)
    assert len(calls) == 2 * passes


@every_fusion
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@torch.no_grad()
def test_saving_and_loading_are_exact(name, fusion, dtype, tmp_path):
    model, processor = tiny_model(name, fusion=fusion)
    for weight in model.host.parameters():
        weight.data = (weight + 0.01).to(dtype)
    model.generation_config.repetition_penalty = 1.3
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, dtype=dtype)
    assert_same(loaded.state_dict(), model.state_dict())
    assert_same(dict(loaded.named_buffers()), dict(model.named_buffers()))
    assert {weight.dtype for weight in loaded.fusion.parameters()} == {torch.float32}
    assert [weight.requires_grad for weight in loaded.parameters()] == [w.requires_grad for w in model.parameters()]
    assert loaded.generation_config.repetition_penalty == 1.3
    assert loaded.generation_config.pad_token_id == processor.tokenizer.pad_token_id
    inputs = tiny_batch(processor)
    assert_same(loaded(**inputs).logits, model(**inputs).logits)


@sampled_fusions
def test_both_pipelines_answer_from_several_threads(name, fusion):
    model, processor = tiny_model(name, fusion=fusion)
    vqa = pipeline("visual-question-answering", model=model, processor=processor, max_new_tokens=3)
    chat = pipeline("image-text-to-text", model=model, processor=processor, brief=True, max_new_tokens=3)
    expected = vqa(PICTURES, QUESTIONS)
    with ThreadPoolExecutor(6) as pool:
        answers, replies = pool.map(vqa, PICTURES, QUESTIONS), pool.map(chat, PICTURES, QUESTIONS)
    for [first], [again], [reply] in zip(expected, answers, replies, strict=True):
        assert first["answer"] == again["answer"] == reply["generated_text"]
        assert first["score"] == pytest.approx(again["score"], rel=1e-3)


@every_host
def test_a_reloaded_processor_gives_the_same_tensors(name, tmp_path):
    model, processor = tiny_model(name)
    model.config.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    assert_same(dict(tiny_batch(AutoProcessor.from_pretrained(tmp_path))), dict(tiny_batch(processor)))


@every_host
def test_sampling_and_streaming(name):
    model, processor = tiny_model(name)
    inputs = processor(images=PICTURES[0], text=QUESTIONS[0])
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(new_tokens(model, inputs, do_sample=True, temperature=5.0, num_return_sequences=3))
    assert draws[0] == draws[1] and len({tuple(row) for row in draws[0]}) == 3
    streamer = TextIteratorStreamer(processor.tokenizer, skip_prompt=True)
    [tokens] = new_tokens(model, inputs, streamer=streamer)
    assert "".join(streamer) == processor.decode(tokens)


@every_host
def test_several_answers_equal_separate_rows_with_one_tower_pass(name):
    model, processor = tiny_model(name)
    rows = []
    next(iter(model.fusion.layers.values())).register_forward_hook(
        lambda _, __, output: rows.append(output.shape[:2].numel())
    )
    model(**processor(images=PICTURES[:2], text=QUESTIONS[:2], answers=["red", "red"]))
    tiles = sum(rows)
    rows.clear()
    joined = processor(images=PICTURES[:2], text=QUESTIONS[:2], answers=[["red"], ["is 3", "blue", "is 3"]])
    losses = compute_losses(model, joined)
    assert sum(rows) == tiles
    order = [0, 1, 1]
    separate = processor([PICTURES[i] for i in order], [QUESTIONS[i] for i in order], ["red", "is 3", "blue"])
    separate["answer_weights"] = torch.tensor([1, 2 / 3, 1 / 3])
    expected = compute_losses(model, separate), model(**separate).loss
    assert_close((losses, model(**joined).loss), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", ["idefics3", "llava", "blip2_opt", "instructblip_vicuna", "qwen2_5_vl"])
@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
@torch.no_grad()
def test_a_wrapped_decoder_cannot_see_the_future(name, kernel):
    host, processor = tiny_host(name)
    host.set_attn_implementation(kernel)
    model, processor = qavit_hf.retrofit(host, processor)
    inputs = processor(images=PICTURES[0], text=QUESTIONS[0])
    before = model(**inputs).logits
    inputs["input_ids"][0, -1] += 1
    assert_same(model(**inputs).logits[:, :-1], before[:, :-1])
    assert host.config.text_config._attn_implementation == kernel
