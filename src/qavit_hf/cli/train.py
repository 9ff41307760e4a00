"""`qavit train`: fine-tune a model."""

import argparse
import contextlib
import json
import sys
import warnings
from pathlib import Path
from typing import Any

from qavit_hf.cli.data_options import add_data_options, read_tasks, skip_refused
from qavit_hf.cli.flags import read_dataclass_flags
from qavit_hf.cli.model_options import (
    FUSION_NAMES,
    add_model_options,
    cue_model_settings,
    given,
    load_model,
    model_type,
    set_up_extractor,
)
from qavit_hf.data.mixes import MIXES, load_mix
from qavit_hf.training import runs
from qavit_hf.training.recipes import RECIPES, get_recipe
from qavit_hf.training.tasks import TextCheck

_SHORTCUTS = {
    "--max-steps": ("max_steps", int, "train for this many steps, in place of epochs"),
    "--epochs": ("num_train_epochs", float, "default: 2"),
    "--batch-size": ("per_device_train_batch_size", int, "for each process (default: 8)"),
    "--learning-rate": ("learning_rate", float, "of LoRA or BERT; the other rates follow it (default: by host)"),
    "--task-weights": ("task_weights", str, "such as shelves=3,captions=1 (default: by size)"),
    "--metric": ("eval_metric", str, "for --eval-data (default: the one that suits it)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Every field of QAViTTrainingArguments is an option too, such as --lora-rank 8 or --save-steps 50."
    sources: dict[str, Any] = {"action": "extend", "nargs": "+", "default": [], "metavar": "[NAME=]FILE"}
    parser.add_argument("--data", **sources, help="a task: a file or a Hub id; may be repeated")
    parser.add_argument(
        "--eval-data", **sources, help="scored after each epoch or, with --max-steps, at each checkpoint"
    )
    parser.add_argument("--eval-split", metavar="NAME", help="the split of --eval-data; --split is that of --data")
    parser.add_argument("--mix", choices=MIXES, help="one of the paper's mixes, read from --mix-root")
    parser.add_argument("--mix-root", metavar="DIR", default=".", help="holds a folder for each data set of the mix")
    parser.add_argument("--out", required=True, metavar="DIR", help="for checkpoints and the final model")
    parser.add_argument("--resume", action="store_true", help="go on from the last whole checkpoint in --out")
    parser.add_argument("--recipe", choices=RECIPES, help="a recipe's training settings; other options override them")
    parser.add_argument("--fusion", choices=FUSION_NAMES, help="for a stock host (default: residual)")
    for flag, (name, kind, text) in _SHORTCUTS.items():
        parser.add_argument(flag, dest=name, type=kind, metavar=flag[2:].split("-")[-1].upper(), help=text)
    add_model_options(parser)
    group = parser.add_argument_group("cue model", "With a BERT as --model, each member reads one --cue.")
    group.add_argument("--members", type=int, metavar="N", help="for each --cue (default: 1, or 3 with several cues)")
    group.add_argument("--layers", type=int, metavar="N", help="keep only the first N layers of the BERT")
    group.add_argument("--max-answers", type=int, metavar="N", help="the size of the answer pool (default: 3000)")
    group.add_argument("--max-regions", type=int, metavar="N", help="the regions read of each image (default: 36)")
    add_data_options(parser)


def list_forwarded_flags() -> list[str]:
    """The flags that `HfArgumentParser` reads, after torch has been imported."""
    return [
        *read_dataclass_flags("transformers", "training_args.py", "TrainingArguments"),
        *read_dataclass_flags("qavit_hf", "training/arguments.py", "QAViTTrainingArguments"),
    ]


def run(args: argparse.Namespace) -> None:
    if not args.data and not args.mix:
        raise ValueError("Name the training data with --data or --mix.")
    tasks: dict[str, Any] = read_tasks(args.data, args, split="train")
    if args.mix:
        tasks = load_mix(args.mix, args.mix_root, **given(args, "check_images", "skip_bad_rows")) | tasks
    evaluation = read_tasks(
        args.eval_data, argparse.Namespace(**vars(args) | {"split": args.eval_split}), split="validation"
    )
    settings = _training_arguments(args)
    runs.starting_point(Path(args.out), args.resume or settings.resume_from_checkpoint, settings.overwrite_output_dir)

    from qavit_hf.training.trainer import QAViTTrainer

    args.device = str(settings.device)
    model, processor = _starting_model(args, tasks, settings.seed)
    if args.skip_bad_rows:
        text = TextCheck(processor)
        skip_refused(tasks, text.fault)
        skip_refused(evaluation, text.question_fault)
    with contextlib.redirect_stdout(sys.stderr):
        trainer = QAViTTrainer(model, settings, None, tasks, evaluation or None, processor)
        result = trainer.train(resume_from_checkpoint=args.resume).metrics
        if settings.save_strategy == "no":
            trainer.save_model()
        step = (settings.load_best_model_at_end and trainer.state.best_global_step) or trainer.state.global_step
        if evaluation:
            scored = [log for log in trainer.state.log_history if "eval_score" in log]
            result |= next((log for log in scored if log["step"] == step), None) or trainer.evaluate()
    if trainer.is_world_process_zero():
        scores = {name: value for name, value in result.items() if name.startswith("eval_")}
        # A finished run that is resumed takes no step, and has no loss.
        scores |= {"train_loss": result["train_loss"]} if result["train_loss"] else {}
        selection = {"selected_step": step} if settings.load_best_model_at_end else {}
        print(json.dumps({"model": args.out, "steps": trainer.state.global_step, **selection, **scores}))


def _starting_model(args: argparse.Namespace, tasks: dict[str, Any], seed: int) -> tuple[Any, Any]:
    """A saved model, a retrofit of a stock host, or a new cue model on a BERT."""
    from qavit_hf import build_cue_model

    shape = given(args, "members", "layers", "max_answers")
    if model_type(args) == "bert":
        if refused := given(args, "dtype", "member"):
            raise ValueError(f"--{min(refused)} does not apply to a new cue model. See --bf16 and --members.")
        options = shape | given(args, "revision") | cue_model_settings(args)
        model, processor = build_cue_model(tasks, args.cues or (), bert=args.model, seed=seed, **options)
        set_up_extractor(processor, args)
        return model, processor
    if shape:
        raise ValueError(f"--{min(shape).replace('_', '-')} is for a new cue model, whose --model is a BERT.")
    fusion = args.fusion or (get_recipe(args.recipe).model["fusion"] if args.recipe else "residual")
    model, processor = load_model(args, fusion=fusion, seed=seed)
    if args.fusion and args.fusion != model.config.fusion:
        raise ValueError(f"{args.model} has {model.config.fusion} fusion already, so --fusion does not apply.")
    if args.recipe and fusion != model.config.fusion:
        warnings.warn(f"The recipe is for {fusion} fusion; {args.model} keeps its {model.config.fusion}.", stacklevel=1)
    return model, processor


def _training_arguments(args: argparse.Namespace) -> Any:
    from transformers import HfArgumentParser

    from qavit_hf.training.arguments import QAViTTrainingArguments

    if args.device not in (None, "cpu", "cuda", "mps", "xpu"):
        raise ValueError("To choose among GPUs for training, set CUDA_VISIBLE_DEVICES.")
    parser = HfArgumentParser(QAViTTrainingArguments, prog="qavit train", usage=argparse.SUPPRESS, allow_abbrev=False)
    defaults = dict(get_recipe(args.recipe).training) if args.recipe else {}
    defaults |= given(args, *(name for name, _, _ in _SHORTCUTS.values()))
    parser.set_defaults(**defaults, output_dir=args.out, use_cpu=args.device == "cpu", eval_strategy=None)
    values = vars(parser.parse_args(args.other_options))
    if values["output_dir"] != args.out:
        raise ValueError("The output folder is --out. Leave out --output-dir.")
    if values["load_best_model_at_end"] and not args.eval_data:
        raise ValueError("--load-best-model-at-end selects a checkpoint by its score, so it needs --eval-data.")
    if values["eval_strategy"] is None:
        by_steps = values["eval_steps"] is not None or values["max_steps"] > 0
        values["eval_strategy"] = ("steps" if by_steps else "epoch") if args.eval_data else "no"
        if by_steps and args.eval_data and values["eval_steps"] is None:
            values["eval_steps"] = values["save_steps"]
        if values["load_best_model_at_end"]:
            values |= {"save_strategy": values["eval_strategy"], "save_steps": values["eval_steps"] or 1}
    return QAViTTrainingArguments(**values)
