"""What the maps measure, and that making them leaves no trace."""

import random
import runpy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import get_peft_model
from transformers import pipeline

import qavit_hf
from qavit_hf.explain import explain_answers
from tests import tiny

PICTURE = tiny.picture()
STAGES = ["before", "after", "last"]


def explain(model, processor, questions=tiny.QUESTIONS[:2], **options):
    return explain_answers(model, processor, PICTURE, questions, max_new_tokens=3, **options)


def differ(first, second):
    return not np.allclose(first.values, second.values, rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", sorted(tiny.BUILDERS))
def test_maps_are_finite_and_follow_the_question_and_answers_are_the_pipelines(name):
    model, processor = tiny.tiny_model(name, fusion_layers=[1, 2])
    explanation = explain(model, processor)
    first, second = explanation.answers
    for kind in ("grad_cam", "attention"):
        assert list(getattr(first, kind)) == STAGES
        for stage, heat_map in getattr(first, kind).items():
            assert heat_map.values.shape == (30, 40) and np.isfinite(heat_map.values).all()
            assert len(heat_map.patches) == len(explanation.boxes)
            assert differ(heat_map, getattr(second, kind)[stage])
    assert differ(first.grad_cam["last"], first.question_off.grad_cam["last"])
    assert not first.question_off.attention

    vqa = pipeline("visual-question-answering", model=model, processor=processor, max_new_tokens=3)
    for maps, strength in ((first, 1), (first.question_off, 0)):
        (best,) = vqa(PICTURE, first.question, question_strength=strength)
        assert (maps.answer, maps.score) == (best["answer"], pytest.approx(best["score"], rel=1e-3))


def test_grad_cam_agrees_with_hooks_on_the_stock_tower():
    model, processor = tiny.tiny_model("llava")
    (maps,) = explain(model, processor, "what?", answers="blue sign", question_strength=0).answers
    host, kept = tiny.tiny_host("llava")[0], []
    host.model.vision_tower.encoder.layers[1].register_forward_hook(lambda _, args, output: kept.append(output))
    inputs = tiny.without_question(processor(images=[PICTURE], text=["what?"], answers=["blue sign"]))
    log_probability = -host(**inputs).loss * (inputs["labels"] != -100).sum()
    (gradient,) = torch.autograd.grad(log_probability, kept)
    expected = (gradient * kept[0]).relu().sum(-1)[0, 1:].view(4, 4).detach()
    assert maps.grad_cam["before"].layer == 1
    np.testing.assert_allclose(maps.grad_cam["before"].patches[0], expected, rtol=1e-3)
    assert maps.score == pytest.approx(log_probability.exp().item(), rel=1e-3)

    (maps,) = explain(model, processor, "what?", answers="blue sign", question_strength=0, grad_cam="pooled").answers
    expected = (gradient[0, 1:].mean(0) * kept[0][0, 1:]).sum(-1).relu().view(4, 4).detach()
    assert expected.any()
    np.testing.assert_allclose(maps.grad_cam["before"].patches[0], expected, rtol=1e-2)


@pytest.mark.parametrize(("fusion", "all_of_it"), [("residual", True), ("paper", False)])
def test_attention_to_the_words_adds_up_to_that_to_the_question(fusion, all_of_it):
    model, processor = tiny.tiny_model("idefics3", fusion=fusion, max_tiles=1)
    parts = ["coloured", "RED", "é?", "coloured red é?", None]
    found = explain(model, processor, ["coloured red é?"] * 5, words=parts, question_off=False).answers
    *words, whole, default = (maps.attention["last"].patches[0] for maps in found)
    # The space before "é" is a token of its own, and belongs to no word.
    assert (sum(words) < whole).all() and (sum(words) > 0.5 * whole).all()
    assert np.allclose(whole, 1) == all_of_it
    assert (default < whole).all() if all_of_it else np.allclose(default, whole)


@pytest.mark.parametrize(
    ("options", "read", "attending"),
    [
        ({}, [1, 2, 3], [2, 3, 3]),
        ({"fusion_layers": "early"}, [-1, 0, 3], [0, 1, 1]),
        ({"fusion_layers": [3]}, [2, 3, 3], [3]),
        ({"fusion": "none"}, [1, 2, 3], []),
        ({"fixed_prompt": "what", "train_tower": True}, [1, 2, 3], [2, 3, 3]),
    ],
)
def test_stages_follow_the_placement(options, read, attending):
    explanation = explain(*tiny.tiny_model("vit_t5", **options), "what?")
    (maps,) = explanation.answers
    assert [heat_map.layer for heat_map in maps.grad_cam.values()] == read
    assert [heat_map.layer for heat_map in maps.attention.values()] == attending
    assert (maps.question_off is None) == (not attending) == ("does not reach" in explanation.note)
    assert explanation.figure().width > 224 * (4 + len(attending))


@pytest.mark.parametrize("fusion", ["residual", "paper"])
def test_an_untrained_fusion_is_pointed_out(fusion):
    new, trained = (explain(*tiny.tiny_model("vit_t5", opened, fusion=fusion), "what?") for opened in (False, True))
    assert "untrained" in new.note and not trained.note
    assert new.figure().height > replace(new, note="").figure().height


def test_a_model_in_training_is_left_as_it_was():
    model, processor = tiny.tiny_model()
    expected = explain(model, processor).answers[0]
    model = get_peft_model(model, model.lora_config(dropout=0.5))
    model.get_base_model().gradient_checkpointing = True
    model.train()

    def state():
        modules = [(one.training, len(one._forward_hooks), len(one._forward_pre_hooks)) for one in model.modules()]
        return modules, [(weight.requires_grad, weight.grad) for weight in model.parameters()]

    before = state()
    with torch.inference_mode():
        found = explain(model, processor).answers[0]
    assert state() == before
    assert not differ(found.grad_cam["before"], expected.grad_cam["before"])


def test_threads_do_not_see_each_other():
    model, processor = tiny.tiny_model("qwen2_5_vl")

    def run(question):
        return explain(model, processor, question, question_off=False).answers[0].grad_cam["before"]

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(run, tiny.QUESTIONS))
    assert not any(map(differ, together, map(run, tiny.QUESTIONS)))


def test_an_answer_that_holds_the_image_placeholder_is_scored():
    model, processor = tiny.tiny_model("llava")
    only = {"prefix_allowed_tokens_fn": lambda *_: [model.config.host_config.image_token_id]}
    (best,) = pipeline("visual-question-answering", model=model, processor=processor)(
        PICTURE, "what?", max_new_tokens=3, **only
    )
    assert explain(model, processor, "what?", **only).answers[0].score == pytest.approx(best["score"], rel=1e-3)


def test_an_offloaded_model_gives_the_same_maps(tmp_path):
    model, processor = tiny.tiny_model("llava")
    model.save_pretrained(tmp_path / "model")
    offloaded = type(model).from_pretrained(
        tmp_path / "model", device_map={"fusion": "cpu", "host": "disk"}, offload_folder=tmp_path / "offload"
    )
    (expected,), (found,) = (explain(one, processor, "what?").answers for one in (model, offloaded))
    assert not differ(found.grad_cam["before"], expected.grad_cam["before"])
    assert not differ(found.attention["before"], expected.attention["before"])


def test_bfloat16_gives_float32_maps():
    model, processor = tiny.tiny_model(fusion="paper")
    model.host.to(torch.bfloat16)
    (maps,) = explain(model, processor, "what?").answers
    for heat_map in (maps.grad_cam["before"], maps.attention["last"]):
        assert heat_map.values.dtype == np.float32 and heat_map.values.std() > 0


def test_labels_are_plain_text_and_wrap():
    explanation = explain(*tiny.tiny_model(), "what?")

    def titled(question):
        return replace(explanation, answers=(replace(explanation.answers[0], question=question),)).figure(64)

    plain, long = titled("what?"), titled("$x^{ <b>\0\n%s 什么 " * 20 + "w" * 300)
    assert long.width == plain.width and long.height > plain.height
    assert titled("is\nit\0red?") == titled("is it red?") != titled("<b>is</b> it red?")


def test_the_overlay_is_brightest_where_the_map_is_highest():
    explanation = explain(*tiny.tiny_model("vit_t5"), "what?")
    values = np.zeros((30, 40), np.float32)
    values[3:9, 28:34] = 1e-6
    heat_map = explanation.answers[0].grad_cam["last"]
    hot, flat = (np.asarray(explanation.overlay(replace(heat_map, values=v), 40), float) for v in (values, 0 * values))
    row, column = np.unravel_index((hot - flat).sum(-1).argmax(), values.shape)
    assert row < 9 and 28 <= column < 36


@pytest.mark.parametrize(
    ("questions", "options", "message"),
    [
        ([], {}, "at least one question"),
        (["what?", " "], {}, "question is empty"),
        (["what?", "how?"], {"answers": "red"}, "1 answers for 2 questions"),
        ("what?", {"answers": ""}, "answer is empty"),
        ("what?", {"words": "blue"}, "'blue' are not in the question"),
        ("what?", {"words": " "}, "are not in the question"),
        ("what?", {"grad_cam": "best"}, "Use 'elementwise' or 'pooled'"),
    ],
)
def test_bad_input_is_refused(questions, options, message):
    with pytest.raises(ValueError, match=message):
        explain(*tiny.tiny_model(), questions, **options)


def test_a_stock_model_is_refused():
    with pytest.raises(ValueError, match="retrofit"):
        explain(*tiny.tiny_host("llava"))


@pytest.mark.weights
def test_smolvlm_looks_at_the_sign_that_it_is_asked_about():
    draw_picture = runpy.run_path(str(Path(__file__).parents[2] / "examples/demo.py"))["draw_picture"]
    picture, _ = draw_picture(random.Random(3))
    questions = [f"What does the {colour} sign say?" for colour in ("green", "purple", "red")]
    model, processor = qavit_hf.retrofit("HuggingFaceTB/SmolVLM-256M-Instruct")
    found = explain_answers(model, processor, picture, questions, question_off=False).answers
    thirds = np.array([maps.grad_cam["last"].values.reshape(3, -1).sum(1) for maps in found])
    shares = thirds / thirds.sum(1, keepdims=True)
    assert shares.argmax(0).tolist() == [0, 1, 2], shares


def test_words_are_cleaned_up_as_the_question_is():
    pair = tiny.tiny_model("idefics3", question_cleanup="authors", max_tiles=1)
    typed, clean = explain(*pair, ["Is it 3.5?"] * 2, words=["3.5", "35"], question_off=False).answers
    assert typed.words == "3.5" and not differ(typed.attention["last"], clean.attention["last"])
