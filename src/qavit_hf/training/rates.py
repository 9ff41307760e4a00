"""A learning rate for each part of the model."""

from collections.abc import Collection
from typing import Any

from torch import nn
from transformers import TrainerCallback

from qavit_hf.cue_vqa.configuration import CueVQAConfig
from qavit_hf.hosts.vit_t5 import ViTT5Config

# LoRA's rate, and the others as multiples of it. ViT+T5's projector starts at random and has far to go; a pretrained
# host's is nearly right already.
_ASSEMBLED = (1e-3, {"projector": 2.0, "fusion": 0.2, "gate": 2.0, "tower": 0.01})
_PRETRAINED = (3e-4, {"projector": 0.1, "fusion": 2 / 3, "gate": 5.0, "tower": 0.03})
# A cue model's BERT takes the place of LoRA, and its new layers that of the projector.
_CUE_MODEL = (1e-4, {"projector": 10.0})
# A step of Adam moves the features in proportion to the tower's width times the fused layers, so the fusion's rate
# falls as that size grows. The multiples are for the first of these sizes; the rule was measured down to the second.
_SIZE, _LEAST_SIZE = 768 * 2, 64 * 2


def fill_rates(args: Any, config: Any) -> None:
    """Give each rate that `args` leaves open the default for this kind of host."""
    if isinstance(config, CueVQAConfig):
        rate, multiples = _CUE_MODEL
    else:
        rate, multiples = _ASSEMBLED if isinstance(config.host_config, ViTT5Config) else _PRETRAINED
        size = max(config.host_config.vision_config.hidden_size * len(config.fusion_layers), _LEAST_SIZE)
        multiples = multiples | {"fusion": multiples["fusion"] * _SIZE / size}
    if args.learning_rate is None:
        args.learning_rate = rate
    for part, multiple in multiples.items():
        if getattr(args, f"{part}_learning_rate") is None:
            setattr(args, f"{part}_learning_rate", args.learning_rate * multiple)


def parameter_groups(model: Any, args: Any, decaying: Collection[str]) -> list[dict[str, Any]]:
    """The optimiser's groups, LoRA's first. `decaying` names the weights that take weight decay."""
    owners = [(part, module) for part, modules in model.get_parameter_groups().items() for module in modules]
    part_of = {weight: part for part, module in owners for weight in module.parameters()}
    groups: dict[tuple[str, bool], list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            part = "gate" if name.endswith(".gate") else part_of.get(weight, "lora")
            groups.setdefault((part, name in decaying and part != "gate"), []).append(weight)
    return [
        {
            "params": weights,
            "lr": _rate(args, part),
            "weight_decay": args.weight_decay if decays else 0.0,
            "part": part,
        }
        for (part, decays), weights in sorted(groups.items(), key=lambda group: (group[0][0] != "lora", group[0]))
    ]


def _rate(args: Any, part: str) -> float:
    return args.learning_rate if part == "lora" else getattr(args, f"{part}_learning_rate")


class RatesOnResuming(TrainerCallback):
    """Keeps the rates that were asked for. A checkpoint's optimiser would silently bring its own back."""

    def on_train_begin(self, args: Any, *_: Any, optimizer: Any = None, lr_scheduler: Any = None, **__: Any) -> None:
        schedule = getattr(lr_scheduler, "scheduler", lr_scheduler)
        for index, group in enumerate(optimizer.param_groups):
            if "part" in group and group.get("initial_lr") not in (None, rate := _rate(args, group["part"])):
                group["lr"] *= rate / (group["initial_lr"] or 1.0)
                group["initial_lr"] = schedule.base_lrs[index] = rate
