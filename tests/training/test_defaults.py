"""The defaults that docs/evidence.md gives the reasons for."""

import pytest
import torch
import transformers as hf

import qavit_hf
from qavit_hf import QAViTTrainingArguments
from qavit_hf.model.dropout import without_dropout
from tests import tiny
from tests.training.runs import make_trainer


def with_dropout(name):
    """The tiny host, built again with every dropout rate of its config at a half."""
    host, processor = tiny.tiny_host(name)
    for config in (getattr(host.config, part) for part in host.config.sub_configs):
        rates = [key for key, value in vars(config).items() if isinstance(value, float) and "drop" in key]
        config.update(dict.fromkeys(set(rates) - {"drop_path_rate"}, 0.5))
    torch.manual_seed(0)
    return qavit_hf.retrofit(type(host)(host.config), processor)


def first_losses(folder, name, **settings):
    """The loss of one batch, under two seeds."""
    for seed in (0, 1):
        run = {"max_steps": 1, "save_strategy": "no", "seed": seed, "data_seed": 0}
        yield make_trainer(folder, model=with_dropout(name), **run, **settings).train().training_loss


@pytest.mark.parametrize("name", tiny.SAMPLED_HOSTS)
def test_the_hosts_dropout_is_off_unless_asked_for(tmp_path, name):
    assert len(set(first_losses(tmp_path, name))) == 1
    assert len(set(first_losses(tmp_path, name, host_dropout=True))) == 2


def test_lora_keeps_its_dropout_and_the_host_gets_its_own_back():
    model, processor = with_dropout("vit_t5")
    inputs = tiny.tiny_batch(processor)
    with without_dropout(model.train()):
        assert model(**inputs).loss == model(**inputs).loss
    assert model(**inputs).loss != model(**inputs).loss
    model.add_lora(dropout=0.5)
    tiny.train_steps(model, inputs)
    with without_dropout(model.train()):
        assert model(**inputs).loss != model(**inputs).loss


def wide_model(width, **options):
    host, processor = tiny.tiny_host("vit_t5")
    tower = hf.SiglipVisionModel(hf.SiglipVisionConfig(**tiny.TOWER | tiny.SQUARE | {"hidden_size": width}))
    parts = {"image_processor": processor.image_processor, "tokenizer": processor.tokenizer}
    return qavit_hf.assemble(tower, host.language_model, **parts, **options)


@pytest.mark.parametrize(
    ("width", "layers", "rate"), [(16, "late", 2.4e-3), (64, "late", 2.4e-3), (768, "late", 2e-4), (768, "all", 1e-4)]
)
def test_the_fusions_rate_falls_with_the_width_and_the_fused_layers(tmp_path, width, layers, rate):
    trainer = make_trainer(tmp_path, model=wide_model(width, fusion_layers=layers))
    assert trainer.args.fusion_learning_rate == pytest.approx(rate)


def test_a_pretrained_host_gets_the_same_fusion_rate(tmp_path):
    assert make_trainer(tmp_path, "llava").args.fusion_learning_rate == pytest.approx(2.4e-3)


@pytest.mark.parametrize(("fusion", "scale"), [("residual", 1.0), ("paper", 0.2)])
def test_the_scale_at_which_a_question_enters_the_tower(fusion, scale):
    model, _ = wide_model(256, fusion=fusion)
    states = 10 * torch.randn(100, 24, generator=torch.Generator().manual_seed(0))
    for layer in model.fusion.layers.values():
        assert layer.question_mlp(states).std().item() == pytest.approx(scale, rel=0.15)


def test_the_daquar_recipe_trains_without_the_papers_settings(tmp_path):
    args = QAViTTrainingArguments.from_recipe("daquar", str(tmp_path))
    assert (args.per_device_train_batch_size, args.host_dropout, args.lora_dropout) == (16, False, 0)
