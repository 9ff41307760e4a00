import json
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
import pytest
from PIL import Image

from qavit_hf.evaluation import Evaluation, Prediction


@pytest.fixture
def pictures(tmp_path):
    generator = np.random.default_rng(0)
    paths = [tmp_path / f"{number}.png" for number in range(3)]
    for path in paths:
        Image.fromarray(generator.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((40, 40)).save(path)
    return paths


@pytest.fixture
def image_server(tmp_path, monkeypatch):
    """The URL of a loopback server of `tmp_path`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def data_file(tmp_path, pictures):
    """Seven questions, in which each image's questions lie apart."""
    rows = [
        {
            "question_id": 10 + number,
            "image": pictures[number % 3].name,
            "question": "what is " + "the " * number + "color",
            "answers": ["red"],
            "question_type": ["even", "odd"][number % 2],
        }
        for number in range(7)
    ]
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "questions.jsonl"


@pytest.fixture
def evaluation_of():
    """Make an evaluation from its answers, with no model. By default each question has its own image."""

    def make(answers, *, references=("yes",), ids=None, image=None, metric="exact_match", question="Is it?", **options):
        rows = [
            Prediction(key, question, answer, references, 0.5, image, number, ["even", "odd"][number % 2])
            for number, (key, answer) in enumerate(zip(ids or range(len(answers)), answers, strict=True))
        ]
        return Evaluation.of(rows, metric, **options)

    return make
