"""Pretrained models from the Hub. Run with `pytest -m weights`."""

import pytest
import torch
import transformers as hf
from PIL import Image, ImageDraw
from torch.testing import assert_close

import qavit_hf
from tests.tiny import assert_same, open_gates, without_question

pytestmark = pytest.mark.weights

T5 = "google/flan-t5-small"
QUESTIONS = ["What color is the circle?", "How many circles can you see in the middle of this picture?"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def circle():
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((90, 50, 230, 190), fill="red")
    return image


def test_blip_vqa_equals_its_host_and_ignores_batch_neighbours(circle):
    model, processor = qavit_hf.retrofit("Salesforce/blip-vqa-base", dtype=torch.float32)
    stock = hf.BlipForQuestionAnswering.from_pretrained("Salesforce/blip-vqa-base")
    batch = model.generate(**processor(images=circle, text=QUESTIONS), max_new_tokens=5)
    expected = stock.generate(**processor.host_processor(circle, QUESTIONS[0], return_tensors="pt"), max_new_tokens=5)
    assert_same(batch[:1, : expected.shape[1]], expected)
    assert processor.decode(batch[0], skip_special_tokens=True) == "red"
    open_gates(model)
    together = model(**processor(images=circle, text=QUESTIONS, answers=["red", "1"])).logits
    alone = model(**processor(images=circle, text=QUESTIONS[0], answers="red")).logits
    assert_close(together[:1], alone, rtol=1e-3, atol=1e-3)


def test_siglip_with_flan_t5_keeps_its_head_and_reloads(circle, tmp_path):
    model, processor = qavit_hf.assemble("google/siglip-base-patch16-224", T5, dtype=torch.float32)
    head = hf.AutoModelForSeq2SeqLM.from_pretrained(T5).lm_head.weight
    model.tie_weights()
    assert_same(model.get_output_embeddings().weight, head)
    assert not torch.equal(head, model.get_input_embeddings().weight)
    inputs = processor(images=circle, text=QUESTIONS[0], answers="red")
    logits = open_gates(model)(**inputs).logits
    for trained_only in (False, True):
        model.save_pretrained(tmp_path / str(trained_only), trained_only=trained_only)
        assert_same(hf.AutoModel.from_pretrained(tmp_path / str(trained_only))(**inputs).logits, logits)


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
def test_a_fresh_tower_equals_the_stock_one(name, circle):
    model, processor = qavit_hf.assemble(name, T5, dtype=torch.float32)
    inputs = processor(images=circle, text=QUESTIONS[0])
    expected = hf.AutoModel.from_pretrained(name)(inputs["pixel_values"]).last_hidden_state
    vision = qavit_hf.QAViTVisionModel.from_model(model)
    assert_close(vision(**inputs).last_hidden_state, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolVLM2-256M-Video-Instruct"])
def test_a_fresh_smolvlm_equals_its_host(name, circle):
    try:
        model, processor = qavit_hf.retrofit(f"HuggingFaceTB/{name}", dtype=torch.float32, max_tiles=1)
    except OSError as error:
        if "SmolVLM2" not in name:
            raise
        pytest.skip(f"{name} cannot be downloaded: {error}")
    inputs = processor(images=circle, text=QUESTIONS[0])
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    ours, stock = model.generate(**inputs, **options), model.host.generate(**without_question(inputs), **options)
    assert_same(ours.sequences, stock.sequences)
    assert_close(ours.logits, stock.logits, rtol=1e-3, atol=1e-3)
    assert "red" in processor.decode(ours.sequences[0, inputs["input_ids"].shape[1] :]).lower()
