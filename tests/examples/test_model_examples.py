"""The examples on adding a host and on the vision model."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import qavit_hf
from qavit_hf.hosts import HOSTS
from tests import tiny

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def add_a_host():
    yield runpy.run_path(str(EXAMPLES / "add_a_host.py"))["main"]
    del HOSTS["vipllava"]


def test_a_family_registered_from_outside_works_throughout(add_a_host, tmp_path, capsys):
    llava, stock_processor = tiny.tiny_host("llava")
    config = hf.VipLlavaConfig(
        vision_config=llava.config.vision_config,
        text_config=llava.config.text_config,
        image_token_index=llava.config.image_token_id,
        vision_feature_layer=[-2, 1],
    )
    host = hf.VipLlavaForConditionalGeneration(config).eval()
    for part in (host, stock_processor):
        part.save_pretrained(tmp_path / "host")
    model, processor = qavit_hf.retrofit(tmp_path / "host", dtype=torch.float32)
    inputs = tiny.tiny_batch(processor)
    assert_close(model(**inputs).loss, host(**tiny.without_question(inputs)).loss)

    model.add_lora(rank=2)
    assert "fusion.layers.2.projection.weight" in tiny.train_steps(model, inputs)
    model.prepare_for_inference()
    for part in (model, processor):
        part.save_pretrained(tmp_path / "out")
    again = tiny.tiny_batch(hf.AutoProcessor.from_pretrained(tmp_path / "out"))
    tiny.assert_same(hf.AutoModel.from_pretrained(tmp_path / "out")(**again).logits, model(**inputs).logits)

    tiny.picture().save(tmp_path / "picture.png")
    add_a_host([str(tmp_path / "host"), str(tmp_path / "picture.png"), "what colour?"])
    assert "'answer'" in capsys.readouterr().out
    assert len((EXAMPLES / "add_a_host.py").read_text().splitlines()) < 60


def test_vision_features_differ_between_questions(tmp_path, capsys):
    for part in tiny.tiny_model("vit_t5"):
        part.save_pretrained(tmp_path)
    tiny.picture().save(tmp_path / "picture.png")
    main = runpy.run_path(str(EXAMPLES / "vision_features.py"))["main"]
    main([str(tmp_path), str(tmp_path / "picture.png"), *tiny.QUESTIONS[:2]])
    shape, *rows = capsys.readouterr().out.splitlines()
    assert shape == "16 tokens of width 16"
    assert len({row.split("\t")[0] for row in rows} - {"0.0%"}) == 2
