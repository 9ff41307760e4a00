"""The question-aware tower without a language model."""

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from qavit_hf import QAViTVisionConfig, QAViTVisionModel
from tests import tiny
from tests.tiny import assert_same, tiny_batch, tiny_model


@pytest.mark.parametrize("name", tiny.BUILDERS)
def test_it_is_the_whole_models_tower_and_reloads(name, tmp_path):
    model, processor = tiny_model(name)
    model.add_lora(rank=2)
    tiny.train_steps(model, tiny_batch(processor), 1)
    inputs = tiny_batch(processor, None)
    vision = QAViTVisionModel.from_model(model)
    output = vision(**inputs)
    outputs = model.get_image_features(**inputs)
    features = outputs.hidden_states[-2] if name == "llava" else outputs.last_hidden_state
    actual = output.last_hidden_state[output.attention_mask.bool()]
    if name == "qwen2_5_vl":
        # The host's hidden states are sorted by window, and its merged features are not.
        actual, features = model.get_tower().merger(actual), torch.cat(outputs.pooler_output)
    assert_close(actual, features.flatten(0, -2), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(output.last_hidden_state[0], output.last_hidden_state[2])

    vision.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    loaded = hf.AutoModel.from_pretrained(tmp_path)
    assert type(loaded) is QAViTVisionModel
    assert_same(loaded(**tiny_batch(hf.AutoProcessor.from_pretrained(tmp_path), None)), output)


@pytest.mark.parametrize("trained_only", [False, True])
def test_it_loads_from_a_whole_checkpoint(trained_only, tmp_path):
    host = tiny.save_host("vit_t5", tmp_path / "host")
    model, processor = tiny.from_saved_host(host, fusion="paper", dtype=torch.bfloat16)
    tiny.open_gates(model).save_pretrained(tmp_path / "out", trained_only=trained_only)
    inputs = tiny_batch(processor)
    loaded = QAViTVisionModel.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    assert_same(loaded(**inputs), QAViTVisionModel.from_model(model)(**inputs))
    assert_same(loaded.fusion.state_dict(), model.fusion.state_dict())


def test_it_builds_from_a_config_and_trains_only_its_fusion():
    text = hf.BertConfig(**tiny.TOWER, vocab_size=20)
    model = hf.AutoModel.from_config(QAViTVisionConfig(hf.CLIPVisionConfig(**tiny.TOWER, **tiny.SQUARE), text)).eval()
    pixels, ids = torch.randn(2, 3, 16, 16), torch.randint(20, (2, 5))
    stock = model.tower(pixels).last_hidden_state
    assert_same(model(pixels).last_hidden_state, stock)
    assert_close(model(pixels, ids).last_hidden_state, stock)
    assert {name.split(".")[0] for name, weight in model.named_parameters() if weight.requires_grad} == {"fusion"}
    with pytest.raises(ValueError, match="1 questions for 2 images"):
        model(pixels, ids[:1])
