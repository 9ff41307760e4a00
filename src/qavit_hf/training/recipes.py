"""Settings by name: those of the paper's appendix A, and `daquar`, from the study in docs/evidence.md.

Where the paper and the authors' code differ, the ViT+T5 recipes follow the code, which made the released checkpoints.
The code has no other host, so the other recipes follow the paper.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """`model` holds arguments of `retrofit` or `assemble`, and `training` those of `QAViTTrainingArguments`."""

    model: dict[str, Any]
    training: dict[str, Any]


def _training(rate: float, epochs: int, batch: int, **others: Any) -> dict[str, Any]:
    rates = ("learning_rate", "projector_learning_rate", "fusion_learning_rate", "gate_learning_rate")
    shared = {"lora_dropout": 0.05, "host_dropout": True, "warmup_steps": 1000, "num_train_epochs": epochs}
    return dict.fromkeys(rates, rate) | shared | {"per_device_train_batch_size": batch} | others


def _vit_t5(size: str, rate: float, epochs: int, batch: int) -> Recipe:
    parts = {"vision": "openai/clip-vit-large-patch14-336", "language": f"google/flan-t5-{size}"}
    model = parts | {"fusion": "paper", "embedding_update_rank": 16, "question_cleanup": "authors"}
    code = {"projector_learning_rate": 100 * rate, "lora_targets": ["q", "v"], "sampling_exponent": 0.5}
    return Recipe(model, _training(rate, epochs, batch, **code))


def _retrofit(host: str, rate: float, epochs: int, batch: int, **others: Any) -> Recipe:
    paper = {"lora_targets": ["q", "k"], "sampling_exponent": 1.0}
    return Recipe({"host": host, "fusion": "paper"}, _training(rate, epochs, batch, **paper, **others))


PAPER_RECIPES = {
    "vit-t5-base": _vit_t5("base", 1e-4, 5, 16),
    "vit-t5-large": _vit_t5("large", 5e-5, 2, 8),
    "vit-t5-xl": _vit_t5("xl", 1e-5, 2, 6),
    "blip2-xl": _retrofit("Salesforce/blip2-flan-t5-xl", 2e-5, 2, 8, weight_decay=0.05),
    "blip2-xxl": _retrofit("Salesforce/blip2-flan-t5-xxl", 2e-5, 2, 4, weight_decay=0.05),
    "instructblip-xl": _retrofit("Salesforce/instructblip-flan-t5-xl", 2e-5, 2, 8, weight_decay=0.05),
    "instructblip-xxl": _retrofit("Salesforce/instructblip-flan-t5-xxl", 2e-5, 2, 4, weight_decay=0.05),
    "llava-1.5": _retrofit("llava-hf/llava-1.5-7b-hf", 5e-5, 1, 2, gradient_accumulation_steps=2),
}
_SMALL_PARTS = {"vision": "google/siglip-base-patch16-224", "language": "google/flan-t5-small"}
RECIPES = PAPER_RECIPES | {
    "daquar": Recipe(_SMALL_PARTS | {"fusion": "residual"}, {"per_device_train_batch_size": 16}),
}


def get_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise ValueError(f"There is no recipe {name!r}. The recipes are {', '.join(RECIPES)}.")
    return RECIPES[name]
