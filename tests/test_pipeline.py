import functools
import http.server
import io
import threading

import datasets
import numpy as np
import pytest
import torch
from transformers import GenerationConfig, TextIteratorStreamer, pipeline
from transformers.pipelines.pt_utils import KeyDataset

from qavit_hf import Example
from tests.tiny import picture, tiny_host, tiny_model

IMAGES = [picture(seed) for seed in range(3)]
QUESTIONS = ["what is the colour of the sign?", "how many?", "is the sign red?"]
ROWS = [{"image": image, "question": question} for image, question in zip(IMAGES, QUESTIONS, strict=True)]


def make(name="idefics3", **options):
    model, processor = tiny_model(name)
    return pipeline("visual-question-answering", model=model, processor=processor, **{"max_new_tokens": 3} | options)


@pytest.fixture(scope="module")
def vqa():
    return make()


@pytest.fixture(scope="module")
def alone(vqa):
    """The result for one image and one question, by index."""

    @functools.cache
    def result(image, question):
        (found,) = vqa(IMAGES[image], QUESTIONS[question])
        return [{"answer": found["answer"], "score": pytest.approx(found["score"], rel=1e-3, abs=0)}]

    assert result(0, 1) != vqa(IMAGES[0], QUESTIONS[0]) != result(1, 0)
    return result


class Endless(torch.utils.data.Dataset):
    """Like many map-style data sets, it never raises `IndexError`."""

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index % len(ROWS)]


def test_one_question(vqa, alone):
    assert vqa(image=IMAGES[0], question=QUESTIONS[0]) == vqa(ROWS[0]) == alone(0, 0)
    assert vqa(ROWS[:1]) == vqa(IMAGES[:1], QUESTIONS[:1]) == [alone(0, 0)]
    assert vqa(Example(id="1", image=IMAGES[0], question=QUESTIONS[0])) == alone(0, 0)


def test_lists(vqa, alone):
    assert vqa(ROWS) == vqa(IMAGES, QUESTIONS) == [alone(i, i) for i in range(3)]
    assert vqa(np.stack(IMAGES), np.array(QUESTIONS)) == [alone(i, i) for i in range(3)]
    assert vqa(IMAGES[0], QUESTIONS) == [alone(0, i) for i in range(3)]
    assert vqa(IMAGES, QUESTIONS[0]) == vqa(KeyDataset(ROWS, "image"), QUESTIONS[0]) == [alone(i, 0) for i in range(3)]
    assert vqa([]) == vqa([], "why?") == vqa(IMAGES[0], []) == []


@pytest.mark.parametrize("rows", [Endless, lambda: datasets.Dataset.from_list(ROWS)], ids=["torch", "datasets"])
def test_data_sets(vqa, alone, rows):
    results = vqa(rows(), batch_size=2)
    assert len(results) == 3
    assert list(results) == [alone(i, i) for i in range(3)]


@pytest.mark.parametrize(("made", "called", "left"), [(1, None, 2), (1, 2, 1), (None, None, 0)])
def test_a_generator_is_read_a_batch_at_a_time(alone, made, called, left):
    rows = iter(ROWS)
    assert next(make(batch_size=made)((row for row in rows), batch_size=called)) == alone(0, 0)
    assert len(list(rows)) == left


@pytest.mark.parametrize("kind", ["array", "tensor", "picture", "file", "path"])
def test_a_generator_may_reuse_its_image(vqa, alone, kind, tmp_path, monkeypatch):
    def frames():
        array, canvas, path = np.array(IMAGES[0]), IMAGES[0].copy(), tmp_path / "frame.png"
        sources = {"array": array, "tensor": torch.from_numpy(array), "picture": canvas, "path": path}
        for index in (0, 0, 1):
            array[:] = np.asarray(IMAGES[index])
            canvas.paste(IMAGES[index])
            canvas.save(path)
            with path.open("rb") as file:
                yield sources.get(kind, file)

    expected, calls = [alone(0, 0), alone(0, 1), alone(1, 2)], []
    host = type(vqa.processor.host_spec)
    process = host.process_image
    monkeypatch.setattr(host, "process_image", lambda *args: calls.append(args) or process(*args))
    assert list(vqa(frames(), QUESTIONS)) == expected and len(calls) == 2


def test_a_calls_generation_config_overrides_the_pipelines_options(vqa, alone):
    config = GenerationConfig(max_new_tokens=1)
    assert vqa(ROWS[0], generation_config=config) == vqa(ROWS[0], max_new_tokens=1) != alone(0, 0)
    assert vqa(ROWS[0], generation_config=config, max_new_tokens=3) == alone(0, 0)


def test_every_source_of_an_image(vqa, alone, tmp_path):
    IMAGES[0].save(path := tmp_path / "a.png")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        try:
            assert vqa(url, QUESTIONS, batch_size=1, timeout=5) == [alone(0, i) for i in range(3)]
            assert len(requests) == 1
            for source in (url, path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), np.array(IMAGES[0])):
                assert vqa(source, QUESTIONS[0]) == alone(0, 0)
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "question is missing"),
        ((IMAGES[0],), "question is missing"),
        (({"image": IMAGES[0]},), "question is missing"),
        ((IMAGES[0], " "), "question is empty"),
        ((None, "why?"), "image is missing"),
        (({"question": "why?"},), "image is missing"),
        ((IMAGES[0], ["why?", float("nan")]), "Input 1: The question is missing"),
        ((IMAGES, QUESTIONS[:2]), "3 images and 2 questions"),
        ((IMAGES[:1], QUESTIONS), "outside a list"),
        ((b"text", "why?"), "Cannot read"),
    ],
)
def test_bad_input(vqa, arguments, message):
    with pytest.raises(ValueError, match=message):
        vqa(*arguments)


def test_unequal_streams(vqa):
    with pytest.raises(ValueError, match="more images than questions"):
        list(vqa(iter(IMAGES), iter(QUESTIONS[:2])))


@pytest.mark.parametrize("option", [{"top_k": 0}, {"batch_size": 0}, {"beams": 2}, {"max_tiles": 1}])
def test_a_bad_option_is_refused_before_a_stream_is_read(vqa, option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        vqa(iter(ROWS), **option)


def test_options_at_construction_and_in_a_call(vqa, alone):
    shorter = {"max_new_tokens": None, "generate_kwargs": {"max_new_tokens": 1}}
    for options in ({"top_k": 3}, {"question_strength": 0}, {"brief": False}, shorter):
        assert make(**options)(ROWS[0]) == vqa(ROWS[0], **options) != alone(0, 0)
    assert make(top_k=3)(ROWS[0], top_k=1, padding=True, truncation=True) == alone(0, 0)


def test_processor_settings_at_construction_leave_the_lent_processor_alone(vqa, alone):
    other = pipeline("vqa", model=vqa.model, processor=vqa.processor, max_tiles=1, max_new_tokens=3)
    assert other(ROWS[0]) != alone(0, 0)
    assert (other.processor.max_tiles, vqa.processor.max_tiles) == (1, 5)


@pytest.mark.parametrize("name", ["idefics3", "vit_t5", "blip_vqa"])
def test_streaming(name):
    vqa = make(name, max_new_tokens=6)
    streamer = TextIteratorStreamer(vqa.tokenizer, skip_prompt=True, skip_special_tokens=True, timeout=10)
    for (result,) in vqa(ROWS[:2], streamer=streamer):
        assert "".join(streamer).strip() == result["answer"] != ""


def test_a_stock_model_answers_and_stays_trainable():
    model, processor = tiny_host("blip_vqa")
    with pytest.warns(UserWarning, match="stock model"):
        vqa = pipeline("vqa", model=model, processor=processor, max_new_tokens=3)
    ids = model.generate(**processor(IMAGES[0], QUESTIONS[0], return_tensors="pt"), max_new_tokens=3)
    assert vqa(ROWS[0])[0]["answer"] == processor.decode(ids[0, 1:], skip_special_tokens=True)
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_frozen_stock_model_stays_frozen():
    model, processor = tiny_host("llava")
    with pytest.warns(UserWarning, match="stock model"):
        pipeline("vqa", model=model.requires_grad_(False), processor=processor)
    assert not any(weight.requires_grad for weight in model.parameters())


def test_the_hosts_processor_is_refused(vqa):
    with pytest.raises(ValueError, match="QAViTProcessor"):
        pipeline("vqa", model=vqa.model, processor=vqa.processor.host_processor)


def test_saving_and_loading_twice(vqa, alone, tmp_path):
    for folder in (tmp_path / "first", tmp_path / "second"):
        vqa.save_pretrained(folder)
        vqa = pipeline("vqa", model=str(folder), max_new_tokens=3)
        assert vqa(ROWS[0]) == alone(0, 0)
