import pytest
import torch
from transformers import pipeline

from qavit_hf import Example, QAViTCollator, explain_answers
from qavit_hf.evaluation import evaluate
from qavit_hf.fusion.towers import get_tower_spec
from qavit_hf.inference.predictor import Predictor
from qavit_hf.inference.requests import Request
from qavit_hf.processing.chat import Chat
from tests.answers import predict_answers
from tests.tiny import picture, tiny_model

OPTIONS = {"max_new_tokens": 2}


def count_trunk_images(model, monkeypatch):
    """Return a list that receives the number of images of each pass through the tower's first layer."""
    tower, counts = model.get_tower(), []
    layer = get_tower_spec(tower.config).get_layers(tower)[0].layer_norm1
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda states: counts.append(len(states)) or forward(states))
    return counts


@pytest.mark.parametrize("group_by_image", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3, 32])
def test_batching_and_prefetching_change_no_answer(tmp_path, monkeypatch, group_by_image, batch_size):
    model, processor = tiny_model("llava")
    for seed in range(10):
        picture(seed).save(tmp_path / f"{seed}.png")
    rows = [(f"what is {index}?", tmp_path / f"{index * 7 % 10}.png") for index in range(14)]
    expected = [predict_answers(model, processor, [path], [text], **OPTIONS)[0][0] for text, path in rows]
    requests = [Request(Chat.of_question(*row), options=OPTIONS, tag=index) for index, row in enumerate(rows)]
    counts = count_trunk_images(model, monkeypatch)
    results = list(Predictor(model, processor).predict(requests, batch_size, group_by_image=group_by_image))
    tags = [result.request.tag for result in results]
    assert sorted(tags) == list(range(14)) and (tags == sorted(tags)) != group_by_image
    assert [result.answers[0].score for result in results] == pytest.approx([expected[i].score for i in tags], rel=1e-3)
    assert sum(counts) == 10


def test_results_before_an_unreadable_image_are_returned():
    requests = [Request(Chat.of_question("what?", image), options=OPTIONS) for image in (picture(), b"no image")]
    results = Predictor(*tiny_model("llava")).predict(requests, 1)
    assert next(results).request is requests[0]
    with pytest.raises(ValueError, match="Cannot read"):
        next(results)


def test_a_later_cache_size_applies_to_an_existing_pipeline(monkeypatch):
    model, processor = tiny_model("llava")
    vqa, counts = pipeline("vqa", model=model, processor=processor, **OPTIONS), count_trunk_images(model, monkeypatch)
    for size, expected in [(None, 1), (0, 2), (2**20, 1)]:
        model.set_speedups(trunk_cache=size)
        counts.clear()
        vqa(picture(), "what?"), vqa(picture(), "why?")
        assert sum(counts) == expected


def test_a_question_that_looks_like_a_rendered_prompt_stays_text():
    model, processor = tiny_model("llava")
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "what?"}]}]
    question, image = processor.apply_chat_template(messages).strip(), picture()
    expected = processor.encode_chats([Chat.of_question(question, image)], answers=["red"])
    assert expected["question_input_ids"].shape != processor(image, question)["question_input_ids"].shape
    example = Example(0, image, question, ("red",))
    torch.testing.assert_close(QAViTCollator(processor)([example]), dict(expected))
    score = pytest.approx(predict_answers(model, processor, [image], [question], **OPTIONS)[0][0].score, rel=1e-3)
    assert pipeline("vqa", model=model, processor=processor)(example, **OPTIONS)[0]["score"] == score
    assert evaluate(model, processor, [example], progress=False, **OPTIONS).predictions[0].probability == score
    assert explain_answers(model, processor, image, question, **OPTIONS).answers[0].score == score


@pytest.mark.parametrize(("dtype", "expected"), [("auto", torch.float32), ("bfloat16", torch.bfloat16)])
def test_a_cpu_pipeline_on_a_gpu_machine_uses_the_cpus_dtype(tmp_path, monkeypatch, dtype, expected):
    tiny_model("llava")[0].to(torch.bfloat16).save_pretrained(tmp_path)
    for module in ("checkpoints.options", "pipelines.base"):
        monkeypatch.setattr(
            f"qavit_hf.{module}.default_dtype", lambda device=None: torch.float32 if device else torch.bfloat16
        )
    assert pipeline("vqa", model=str(tmp_path), device="cpu", dtype=dtype).model.dtype == expected
