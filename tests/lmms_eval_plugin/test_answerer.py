"""The parts of the plug-in that need no lmms-eval."""

import configparser
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from qavit_hf.inference.batching import batch_by_image
from qavit_hf.inference.requests import Request
from qavit_hf.model.decoding import TextStoppingCriteria, truncate_text
from qavit_hf.processing.chat import Chat
from qavit_lmms_eval.answerer import Answerer
from qavit_lmms_eval.decoding import read_settings
from qavit_lmms_eval.queries import bare_question, read_query
from tests import tiny
from tests.answers import predict_answers

SHORT = {"max_new_tokens": 6, "until": ["\n\n"]}


def query(question, images, prompt="{}"):
    docs = [{"question": question, "images": images}]
    return read_query(prompt.format(question), lambda doc: doc["images"], docs, 0, "signs")


def queries(prompt="{}"):
    return [query(asked, [image.copy()], prompt) for asked, image in zip(tiny.QUESTIONS, tiny.PICTURES, strict=True)]


def test_the_entry_point_is_found_without_torch():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    module, name = setup["options.entry_points"]["lmms_eval.models"].split("= ")[1].split(":")
    script = f"import sys; from {module} import {name}; print({{'torch', 'qavit_hf'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("doc", "prompt", "expected"),
    [
        ({"question": "what is DKNY?"}, "What is dkny?\nReference OCR token: DKNY\nBe brief.", "what is DKNY?"),
        ({"query": "How many?"}, "Question: How many? Short answer:", "How many?"),
        ({"question": "Is <image 1> red?"}, "Is  red?\nA. yes\nB. no", "Is red?"),
        ({"question": "Observe the image."}, "Provide a caption.", None),
        ({"question": ["Why?"], "query": " "}, "Why?", None),
    ],
)
def test_the_bare_question_is_the_documents_own_if_it_is_asked(doc, prompt, expected):
    assert bare_question(doc, prompt) == expected


@pytest.mark.parametrize("host", sorted(tiny.BUILDERS.keys() - {"clip_t5", "plain_vit_t5", "dinov2_t5", "smolvlm"}))
def test_a_task_that_has_the_models_prompt_gives_the_models_answers_and_losses(host):
    model, processor = tiny.tiny_model(host, prompt="answer the question: {question} red")
    answerer, asked = Answerer(model, processor, 3), queries("<image>\nanswer the question: {} red")
    expected = predict_answers(model, processor, tiny.PICTURES, tiny.QUESTIONS, max_new_tokens=6)
    assert answerer.generate(asked, [SHORT] * 3) == [best.text for (best,) in expected]

    inputs = tiny.tiny_batch(processor)
    inputs["labels"][inputs["labels"] == processor.stop_token_id] = -100
    losses = [loss for loss, _ in answerer.compute_losses(asked, [f" {text}" for text in tiny.ANSWERS])]
    assert losses == pytest.approx(tiny.compute_losses(model, inputs).tolist(), abs=1e-3)


def test_the_tower_gets_the_bare_question_for_each_image_or_else_the_prompt(monkeypatch):
    model, processor = tiny.tiny_model("llava")
    seen, generate = {}, model.generate
    monkeypatch.setattr(model, "generate", lambda **inputs: seen.update(inputs) or generate(**inputs))
    asked = [query("which sign?", tiny.PICTURES[:2], "{}\nOCR: stop"), query("unasked", tiny.PICTURES[:1], "Describe.")]
    Answerer(model, processor, 2).generate(asked, [SHORT] * 2)
    questions = processor.batch_decode(seen["question_input_ids"], skip_special_tokens=True)
    assert questions == ["which sign?", "which sign?", "Describe."]
    prompts = processor.batch_decode(seen["input_ids"], skip_special_tokens=True)
    assert prompts == ["user:\n\nwhich sign?\nOCR: stop \nassistant:", "user:\nDescribe. \nassistant:"]


def test_own_prompt_replaces_the_tasks_and_question_strength_reaches_the_model():
    model, processor = tiny.tiny_model()
    results = []
    for strength in (None, 0):
        expected = predict_answers(
            model, processor, tiny.PICTURES, tiny.QUESTIONS, max_new_tokens=6, question_strength=strength
        )
        answerer = Answerer(model, processor, 3, own_prompt=True, question_strength=strength)
        results.append(answerer.generate(queries("Look: {} Be brief."), [SHORT] * 3))
        assert results[-1] == [best.text for (best,) in expected]
    assert results[0] != results[1]


def test_a_greedy_continuation_is_marked():
    model, processor = tiny.tiny_model("vit_t5")
    tiny.train_steps(model.requires_grad_(True), processor(tiny.PICTURES[0], "what?", "red"), steps=12)
    answerer = Answerer(model, processor, 2)
    (right, greedy), (wrong, other) = answerer.compute_losses([query("what?", tiny.PICTURES[:1])] * 2, ["red", "blue"])
    assert (greedy, other) == (True, False)
    assert 0 < right < wrong < math.inf


@pytest.mark.parametrize("host", ["llava", "vit_t5"])
def test_each_request_has_its_own_settings(host):
    answerer, asked = Answerer(*tiny.tiny_model(host), 8), queries()[:1]
    (whole,) = answerer.generate(asked, [{"max_new_tokens": 12}])
    stop = whole[-2:]
    settings = [{"max_new_tokens": 12, "until": stop}, {"max_new_tokens": 1}, {"max_new_tokens": 12}]
    stopped, first, again = answerer.generate(asked * 3, settings)
    assert (stopped, again) == (whole.partition(stop)[0].strip(), whole)
    assert len(first) < len(whole)


def test_until_ends_a_beam_search():
    answerer, beams = Answerer(*tiny.tiny_model("llava"), 3), {"max_new_tokens": 6, "num_beams": 2}
    wholes = answerer.generate(queries(), [beams] * 3)
    assert answerer.generate(queries(), [beams | {"until": ["never said"]}] * 3) == wholes
    stop = wholes[0][-1]
    assert not any(stop in text for text in answerer.generate(queries(), [beams | {"until": [stop]}] * 3))


def test_until_reads_only_the_answer():
    tokenizer = tiny.byte_tokenizer([])
    until = TextStoppingCriteria(tokenizer, ["\n\n"], start=len(tokenizer.encode("a\n\nb")))
    texts = ["a\n\nb\n", "a\n\nb\n\n", "a\n\nb\n\nc\n", "a\n\nb\n\nc\n\n"]
    assert [until(torch.tensor([tokenizer.encode(text)]), None).item() for text in texts] == [False, False, False, True]
    assert truncate_text("red. blue\nsign", ["\n", "."]) == "red"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"temperature": 0.0, "top_p": 0, "num_beams": 2}, {"do_sample": False, "num_beams": 2}),
        ({"temperature": 0.0, "do_sample": True}, {"do_sample": False}),
        ({"temperature": 0.2, "do_sample": False, "until": None}, {"do_sample": False}),
        ({"temperature": 0.2, "top_p": None}, {"do_sample": True, "temperature": 0.2}),
        ({"do_sample": True}, {"do_sample": True}),
    ],
)
def test_sampling_follows_the_tasks_settings(given, expected):
    assert read_settings(given) == expected


def test_another_models_setting_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="image_aspect_ratio"):
        assert read_settings({"image_aspect_ratio": "original", "until": "."}) == {"do_sample": False, "until": ["."]}


def test_copies_of_an_image_share_a_batch():
    asked = [query("what?", [tiny.picture(seed)]) for seed in (0, 1, 2, 1, 0, 1, 1, 0)]
    requests = [
        Request(Chat.of_question(row.prompt, *row.images), index < 7, tag=index) for index, row in enumerate(asked)
    ]
    assert [[request.tag for request in batch] for batch in batch_by_image(requests, 3)] == [
        [0, 4],
        [1, 3, 5],
        [6, 2],
        [7],
    ]


def test_a_bad_document_is_named(tmp_path):
    answerer = Answerer(*tiny.tiny_model("vit_t5"), 1)
    with pytest.raises(ValueError, match="signs document 0 has no image"):
        query("what?", [None])
    with pytest.raises(ValueError, match=r"signs document 0: .*max_question_tokens"):
        answerer.generate([query("what?", tiny.PICTURES[:1], "{}" + " red" * 300)], [SHORT])
    with pytest.raises(ValueError, match=r"signs document 0: .*clip\.mp4"):
        answerer.generate([query("what?", [tmp_path / "clip.mp4"])], [SHORT])
