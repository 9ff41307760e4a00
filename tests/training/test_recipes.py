import pytest
import torch
from transformers import CLIPVisionConfig, T5Config

from qavit_hf import QAViTConfig, QAViTForConditionalGeneration, QAViTTrainingArguments
from qavit_hf.hosts.vit_t5 import ViTT5Config
from qavit_hf.training.recipes import PAPER_RECIPES, RECIPES

VIT_L = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}


@pytest.mark.parametrize(
    ("size", "flan", "total", "trainable"),
    [
        ("base", {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12}, 589, 38.3),
        ("large", {"d_model": 1024, "d_ff": 2816, "num_layers": 24, "num_heads": 16}, 1132, 45.1),
        ("xl", {"d_model": 2048, "d_ff": 5120, "num_layers": 24, "num_heads": 32}, 3220, 66.7),
    ],
)
def test_vit_t5_has_the_papers_parameter_counts(size, flan, total, trainable):
    recipe = RECIPES[f"vit-t5-{size}"]
    host = ViTT5Config(
        CLIPVisionConfig(**VIT_L, image_size=336, patch_size=14),
        T5Config(**flan, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    )
    settings = {name: recipe.model[name] for name in ("fusion", "embedding_update_rank")}
    with torch.device("meta"):
        model = QAViTForConditionalGeneration(QAViTConfig(host, **settings))
        model.add_lora(targets=recipe.training["lora_targets"])
    assert round(model.num_parameters() / 1e6) == total
    assert round(model.num_parameters(only_trainable=True) / 1e6, 1) == trainable


@pytest.mark.parametrize("name", PAPER_RECIPES)
def test_recipes_make_arguments_that_can_be_overridden(tmp_path, name):
    args = QAViTTrainingArguments.from_recipe(name, str(tmp_path), num_train_epochs=9)
    assert (args.lora_rank, args.lora_alpha, args.lora_dropout, args.warmup_steps) == (16, 32, 0.05, 1000)
    assert args.num_train_epochs == 9 and args.host_dropout
    code, paper = (["q", "v"], 0.5, 100), (["q", "k"], 1.0, 1)
    projector = round(args.projector_learning_rate / args.learning_rate)
    assert (args.lora_targets, args.sampling_exponent, projector) == (code if "vit-t5" in name else paper)


def test_an_unknown_recipe_lists_the_others(tmp_path):
    with pytest.raises(ValueError, match="vit-t5-base"):
        QAViTTrainingArguments.from_recipe("vit", str(tmp_path))
