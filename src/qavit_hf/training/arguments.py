"""The Trainer's arguments, with defaults that suit a few thousand examples."""

import os
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from transformers import TrainingArguments

from qavit_hf.training.recipes import get_recipe


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class QAViTTrainingArguments(TrainingArguments):
    """`transformers.TrainingArguments`, plus LoRA, a learning rate for each part, and the mix of tasks.

    A rate left as `None` gets a default that suits the host, in proportion to `learning_rate`.
    """

    learning_rate: float | None = _option(None, "The rate of LoRA (default: 3e-4; ViT+T5: 1e-3) or of BERT (1e-4).")
    projector_learning_rate: float | None = _option(None, "The rate of the projector, or of a cue model's new layers.")
    fusion_learning_rate: float | None = _option(None, "The rate of the fusion.")
    gate_learning_rate: float | None = _option(None, "The rate of the gates of `paper` fusion.")
    tower_learning_rate: float | None = _option(None, "The rate of an unfrozen tower.")

    lora_rank: int = _option(16, "The rank of LoRA on the language model; 0 leaves the language model as it is.")
    lora_alpha: float = _option(32.0, "LoRA's update is scaled by alpha over rank.")
    lora_dropout: float = _option(0.0, "Dropout on LoRA's input.")
    lora_targets: list[str] = field(
        default_factory=lambda: ["q", "v"], metadata={"help": "Of q, k and v, or the language model's module names."}
    )
    host_dropout: bool = _option(False, "Keep the dropout that the host was pretrained with.")

    sampling_exponent: float = _option(1.0, "A task is drawn in proportion to its size to this power.")
    task_weights: dict | str | None = _option(None, "Each task's weight, in place of its size: `shelves=3,captions=1`.")
    eval_metric: str | None = _option(None, "The metric of every evaluation task (default: the one that suits each).")
    save_trained_only: bool = _option(False, "Save the final model as a small checkpoint that names its host.")
    overwrite_output_dir: bool = _option(False, "Replace a run or a model that is in the output folder.")

    num_train_epochs: float = _option(2.0, "Passes over as many examples as the tasks hold together.")
    lr_scheduler_type: str = _option("cosine_with_min_lr", "The schedule; by default a cosine down to 1%%.")
    warmup_steps: float = _option(0.05, "Steps of warm-up or, below 1, their share of the run.")
    logging_steps: float = _option(10, "Log every this many steps.")
    save_steps: float = _option(100, "Write a checkpoint every this many steps.")
    save_total_limit: int | None = _option(2, "How many checkpoints to keep, besides the best.")
    hub_private_repo: bool | None = _option(True, "Only False allows a public Hub repository.")
    publish_reference_index: bool | None = _option(None, "Whether to push the reference cue's training answers.")
    ddp_find_unused_parameters: bool | None = _option(False, "Every trainable weight is used in every step.")

    def __post_init__(self) -> None:
        if isinstance(self.task_weights, str):
            self.task_weights = _read_weights(self.task_weights)
        if self.lr_scheduler_type == "cosine_with_min_lr" and not self.lr_scheduler_kwargs:
            # `min_lr` would be one floor for the first rate, and a wrong one for the others.
            self.lr_scheduler_kwargs: Any = {"min_lr_rate": 0.01}
        if self.load_best_model_at_end and self.metric_for_best_model is None:
            self.metric_for_best_model: str | None = "score"
        if self.lora_rank < 0:
            raise ValueError(f"lora_rank must be 0 or more, not {self.lora_rank}.")
        if self.max_steps == 0 or (self.max_steps < 0 and self.num_train_epochs <= 0):
            raise ValueError("There is nothing to train: max_steps or num_train_epochs must be above 0.")
        for name in ("per_device_train_batch_size", "gradient_accumulation_steps"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be 1 or more, not {getattr(self, name)}.")
        if self.label_smoothing_factor:
            raise ValueError("label_smoothing_factor is not supported: the loss weighs each answer by its annotators.")
        # Without this, processes launched on a machine with no accelerator would each train alone.
        # DeepSpeed finds its own devices, and accelerate would silently drop it.
        if not (torch.accelerator.is_available() or self.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED")):
            self.use_cpu = True
        super().__post_init__()

    @classmethod
    def from_recipe(cls, name: str, output_dir: str, **overrides: Any) -> Self:
        """The settings of a recipe in `qavit_hf.training.recipes.RECIPES`."""
        return cls(output_dir, **get_recipe(name).training | overrides)


def _read_weights(text: str) -> dict[str, float]:
    try:
        return {name.strip(): float(weight) for name, weight in (pair.split("=") for pair in text.split(","))}
    except ValueError:
        raise ValueError(f"Cannot read the task weights {text!r}. Write them as `shelves=3,captions=1`.") from None
