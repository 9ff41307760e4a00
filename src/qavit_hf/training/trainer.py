"""The Trainer for question-aware models."""

import copy
import dataclasses
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from peft.helpers import disable_input_dtype_casting
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import Trainer

from qavit_hf.cue_vqa.modeling import CueVQAForQuestionAnswering
from qavit_hf.data import Examples
from qavit_hf.data.tasks import Tasks, load_tasks
from qavit_hf.evaluation import Evaluation, evaluate
from qavit_hf.evaluation.processes import Processes
from qavit_hf.evaluation.task import prepare_task
from qavit_hf.fusion.trunk import TrunkCache
from qavit_hf.loss import token_weights
from qavit_hf.model.generation import derive_token_limit, get_token_limit
from qavit_hf.model.modeling import QAViTForConditionalGeneration
from qavit_hf.training.arguments import QAViTTrainingArguments
from qavit_hf.training.collator import QAViTCollator
from qavit_hf.training.cues import prepare_cues
from qavit_hf.training.history import DataHistory
from qavit_hf.training.rates import RatesOnResuming, fill_rates, parameter_groups
from qavit_hf.training.sampling import DrawnBatches, StepSampler, generate_draws, group_by_image, repeat_stream
from qavit_hf.training.saving import RunKeeping
from qavit_hf.training.sharding import gathered
from qavit_hf.training.tasks import TextCheck, task_shares

_NO_REFERENCES = "The evaluation task {!r} has no answers to score against."


class QAViTTrainer(RunKeeping, Trainer):
    """Trains the fusion, the projector and LoRA on the language model, with the tower frozen; or a cue model.

    Args:
        model: From `retrofit`, `assemble`, `build_cue_model` or a checkpoint. It is changed in place.
        train_dataset: Anything that `load_examples` reads, or a dict of such tasks by name.
        eval_dataset: Likewise. Evaluation generates answers, and scores each task with its own metric.
        processing_class: The model's processor. With the reference cue, its index grows by the training data.

    The other arguments are those of `transformers.Trainer`. Bad rows are reported and cues are extracted here, before
    training starts.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **kwargs: Any,
    ) -> None:
        args = _checked_arguments(model, args, processing_class, kwargs)
        self.tasks = {} if train_dataset is None else load_tasks(train_dataset, "train")
        self.eval_tasks = {} if eval_dataset is None else load_tasks(eval_dataset, "validation")
        self.shares = task_shares(self.tasks, args.sampling_exponent, args.task_weights) if self.tasks else {}
        sizes = [len(task) if isinstance(task, Examples) else None for task in self.tasks.values()]
        if None in sizes and args.max_steps < 0:
            raise ValueError("A stream has no length to count epochs by. Set `max_steps`.")
        drawn = [size for size, share in zip(sizes, self.shares.values(), strict=True) if share]
        self._epoch_size = None if None in drawn else sum(filter(None, drawn))
        self._text = TextCheck(processing_class)
        self._text.check(self.tasks)
        _check_evaluation(self.eval_tasks, processing_class, args)

        model.initialize_training(args, processing_class, self.tasks)
        has_questions = any(
            not isinstance(task, Examples) or any(example.question is not None for example in task)
            for task in self.tasks.values()
        )
        collator = data_collator or QAViTCollator(processing_class, args.seed, has_questions)
        super().__init__(model, args, collator, self.tasks or None, self.eval_tasks or None, processing_class, **kwargs)
        self.add_callback(RatesOnResuming())
        # For each task since the last log: its summed loss, weighted tokens and examples.
        self._tally = torch.zeros(3, len(self.tasks), device=args.device)
        self._has_nonfinite_loss = torch.zeros((), device=args.device)
        self._cued_tasks, self._history = self.tasks, DataHistory()
        self._trunk_cache: TrunkCache | None = None
        if processing_class.extracts:
            processing_class.cue_extractor.follow(args.device)
            used = {name: task for name, task in self.tasks.items() if self.shares[name]}
            # The other processes then find everything in the cache.
            with args.main_process_first(desc="extracting cues"):
                progress = not args.disable_tqdm and args.local_process_index == 0
                self._cued_tasks = self.tasks | prepare_cues(processing_class, used, self.eval_tasks, progress)

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        """Train, and save the model in `output_dir` unless `save_strategy` is `"no"`.

        `resume_from_checkpoint=True` goes on from the newest whole checkpoint, or starts if there is none yet.
        """
        if not self.tasks:
            raise ValueError("Training needs a `train_dataset`.")
        with Processes().lock_directories([Path(self.args.output_dir)], "a training run"):
            return self._train_and_save(resume_from_checkpoint or self.args.resume_from_checkpoint, kwargs)

    def _train_and_save(self, resume: Any, options: dict[str, Any]) -> Any:
        self.model.prepare_for_training()
        checkpoint = self._open_run(resume)
        self._allow_long_answers()
        self._tally.zero_()
        self._has_nonfinite_loss.zero_()
        self._trunk_cache = self.model.create_trunk_cache(training=True)
        with nullcontext() if self.args.host_dropout else self.model.disable_host_dropout():
            output = super().train(checkpoint, **options)
        self._allow_long_answers()
        if self._is_sharded():
            self.model.eval()
        else:
            self.model.prepare_for_inference()
        if self.args.save_strategy != "no":
            self.save_model(_internal_call=not self.args.push_to_hub)
        self.accelerator.wait_for_everyone()
        return output

    def _allow_long_answers(self) -> None:
        """Raise the default limit on generated tokens, where it would cut answers like those trained on."""
        if not self.model.can_generate():
            return
        limit = derive_token_limit(self.model, self.processing_class, True, {}, self._text.longest_answer)
        if limit != get_token_limit(self.model, True, {}):
            self.model.generation_config.max_new_tokens = limit

    @property
    def _data_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    def _check_history(self) -> None:
        """Check this process's share of the examples that the resumed run has trained on."""
        for name, task in self._cued_tasks.items():
            examples = task if isinstance(task, Examples) else repeat_stream(name, task, self._data_seed, self._text)
            cues = self.processing_class.cues
            self._history.check(name, examples, cues, self.args.process_index, self.args.world_size)

    def get_train_dataloader(self) -> DataLoader:
        args, seed, tasks, groups = self.args, self._data_seed, self._cued_tasks, self._history.image_groups
        for name, task in tasks.items():
            if isinstance(task, Examples) and name not in groups:
                groups[name] = group_by_image(task)
        start_draws = partial(generate_draws, tasks, self.shares, seed, self._text, groups)
        sampler = StepSampler(start_draws, self._epoch_size, self)
        size = sampler.epoch_steps * sampler.step_size
        return DataLoader(
            DrawnBatches(tasks, self.data_collator, self.processing_class.cues, size),
            batch_sampler=sampler,
            collate_fn=dict,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            # Left to the global generator, each epoch's start would shift dropout, but not in a resumed run.
            generator=torch.Generator().manual_seed(seed),
        )

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is None:
            optimizer_class, settings = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args)
            groups = parameter_groups(self.model, self.args, set(self.get_decay_parameter_names(self.model)))
            self.optimizer: Any = optimizer_class(groups, **settings)
        return self.optimizer

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        """A step's batches, and their weighted token count over all processes, which the loss is divided by.

        If any process fails to load a batch, all save the completed steps and raise.
        """
        batches: list[Any] = []

        def load_batches() -> list[list[int]]:
            batches.extend(islice(epoch_iterator, num_batches))
            return [row for batch in batches for row in batch["draws"].tolist()]

        try:
            shares = Processes().gather(load_batches)
        except Exception:
            self._save_completed_steps()
            raise
        names = list(self.tasks)
        for task, index, digest in chain(*shares):
            self._history.record(names[task], index, digest)
        if not batches:
            return [], None
        count = torch.stack([token_weights(batch["labels"], batch.get("answer_weights")).sum() for batch in batches])
        return batches, self.accelerator.reduce(count.sum().to(device), "sum")

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        with self._autocast():
            # Under FSDP, the weights are whole only inside `forward`.
            precomputed = (
                {} if self.is_fsdp_enabled else self._base_model().precompute_inputs(inputs, self._trunk_cache)
            )
        # These stay on the CPU, where reading them waits for no device.
        unmoved = {name: inputs[name] for name in ("answer_index", "draws") if name in inputs}
        moved = super()._prepare_inputs({name: value for name, value in inputs.items() if name not in unmoved})
        return moved | unmoved | precomputed

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        # peft would keep a float32 copy of each input to LoRA, only for autocast to narrow it again.
        with disable_input_dtype_casting(self.model, active=self.model.dtype == torch.bfloat16):
            loss = super().training_step(*args, **kwargs)
        self._has_nonfinite_loss += ~loss.isfinite()
        # The flag is read once for each optimizer step, after the backward pass and before any weight changes.
        if self.accelerator.sync_gradients and self.accelerator.reduce(self._has_nonfinite_loss, "sum"):
            raise FloatingPointError(
                f"The loss is not finite at step {self.state.global_step + 1}, so training has stopped. Earlier "
                "checkpoints are intact. Try lower learning rates, and a precision other than float16."
            )
        return loss

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs = dict(inputs)
        draws, labels = inputs.pop("draws", None), inputs["labels"]
        with self._autocast():
            outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        if draws is not None and len(self.tasks) > 1:
            tasks = draws[:, 0]
            rows = tasks[inputs.get("answer_index", ...)].to(self.args.device, non_blocking=True)
            losses = self._base_model().compute_answer_losses(outputs, labels, inputs.get("answer_weights"))
            self._tally[0].index_add_(0, rows, losses.to(self._tally))
            self._tally[1].index_add_(0, rows, token_weights(labels, inputs.get("answer_weights")))
            self._tally[2] += tasks.bincount(minlength=len(self.tasks)).to(self.args.device, non_blocking=True)
        # Processes average their gradients, and each holds a part of a sum.
        loss = outputs.loss.to(self.args.device) * (1 if num_items_in_batch is None else self.args.world_size)
        return (loss, outputs) if return_outputs else loss

    def _autocast(self) -> Any:
        """Beside a bfloat16 host, the float32 weights that train compute in bfloat16 too."""
        if self.model.dtype != torch.bfloat16:
            return self.accelerator.autocast()
        return torch.autocast(self.args.device.type, torch.bfloat16)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            tally: Tensor = self.accelerator.reduce(self._tally.clone(), "sum")
            self._tally.zero_()
            for name, (loss, tokens, examples) in zip(self.tasks, tally.T.tolist(), strict=True):
                if len(self.tasks) > 1:
                    logs[f"share/{name}"] = examples / tally[2].sum().item()
                    logs |= {f"loss/{name}": loss / tokens} if tokens else {}
        super().log(logs, start_time)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """Generate and score answers.

        Returns:
            `eval_score`, the mean over the tasks; and `eval_<metric>` or, for several, `eval_<task>_<metric>`.
        """
        if isinstance(eval_dataset, str) and eval_dataset in self.eval_tasks:
            eval_dataset = self.eval_tasks[eval_dataset]
        tasks = self.eval_tasks if eval_dataset is None else load_tasks(eval_dataset, "validation")
        if not tasks:
            raise ValueError("Evaluation needs an `eval_dataset`.")
        started, scores = time.monotonic(), {}
        for name, task in tasks.items():
            try:
                result = self.predict(task)
                if result.score is None:
                    raise ValueError(_NO_REFERENCES.format(name))
            except (ValueError, OSError):
                if self.is_in_train:
                    self._save_completed_steps()
                raise
            scores[result.metric if len(tasks) == 1 else f"{name}_{result.metric}"] = result.score
        scores |= {"score": sum(scores.values()) / len(scores), "runtime": time.monotonic() - started}
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}
        self.log(dict(metrics))
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def predict(self, test_dataset: Any, **options: Any) -> Evaluation:
        """Answer a data set's questions, with the options of `qavit_hf.evaluation.evaluate`."""
        args = self.args
        defaults = {"metric": args.eval_metric, "batch_size": args.per_device_eval_batch_size, "seed": args.seed}
        reshards = self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.reshard_after_forward
        with (
            self._autocast() if self.is_in_train or self._is_sharded() else nullcontext(),
            gathered(self.model, reshards),
        ):
            options = defaults | {"progress": not args.disable_tqdm} | options
            return evaluate(self.model, self.processing_class, test_dataset, **options)


def _check_evaluation(tasks: Tasks, processor: Any, args: Any) -> None:
    """Raise now what would otherwise stop the run at its first evaluation."""
    if args.load_best_model_at_end and (not tasks or args.eval_strategy == "no"):
        raise ValueError(
            "`load_best_model_at_end=True` selects a checkpoint by evaluation, but "
            + ("`eval_strategy` is 'no'. Set it to 'steps' or 'epoch'." if tasks else "there is no `eval_dataset`.")
        )
    names = ["score"]
    for name, task in tasks.items():
        if not isinstance(task, Examples):
            return
        if not any(example.answers for example in task):
            raise ValueError(_NO_REFERENCES.format(name))
        metric = prepare_task(processor, task, metric=args.eval_metric).metric
        names.append(metric if len(tasks) == 1 else f"{name}_{metric}")
    if tasks and (args.metric_for_best_model or "score").removeprefix("eval_") not in names:
        raise ValueError(f"metric_for_best_model is {args.metric_for_best_model!r}, but evaluation gives {names}.")


def _checked_arguments(model: Any, args: Any, processor: Any, others: dict[str, Any]) -> QAViTTrainingArguments:
    """A copy of `args` with every default filled in, once it is clear that these can be trained."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(inner, QAViTForConditionalGeneration) and not isinstance(model, CueVQAForQuestionAnswering):
        raise TypeError(f"Expected a question-aware model, not {type(model).__name__}. Make one with `retrofit`.")
    if inner is not model and not (inner.adapter_base.source or inner.adapter_base.checkpoint):
        raise ValueError(
            "This peft adapter names no saved base, so what it trains could not be loaded again. Pass the model "
            "itself, which gets LoRA here, or save it and load it before `get_peft_model`."
        )
    if not hasattr(processor, "check_question"):
        raise TypeError("Pass the model's QAViTProcessor or CueVQAProcessor as `processing_class`.")
    inner.check_processor(processor)
    for name in ("compute_metrics", "compute_loss_func"):
        if others.get(name) is not None:
            raise ValueError(f"QAViTTrainer does not use `{name}`. Use a plain Trainer with `QAViTCollator` for that.")
    if args is None:
        args = QAViTTrainingArguments()
    elif not isinstance(args, QAViTTrainingArguments):
        fields = dataclasses.fields(args)
        args = QAViTTrainingArguments(**{field.name: getattr(args, field.name) for field in fields if field.init})
    args = copy.copy(args)
    fill_rates(args, model.config)
    # A non-finite loss stops training, and this filter would wait for the device after every batch.
    args.logging_nan_inf_filter = False
    if (args.fp16 or model.dtype == torch.float16) and "t5" in model.config.get_text_config().model_type:
        raise ValueError("T5 overflows float16, and its loss becomes NaN. Train in bfloat16 or float32.")
    if args.auto_find_batch_size:
        raise ValueError("auto_find_batch_size would change the run. Trade batch size for accumulation instead.")
    if args.n_gpu > 1 and not hasattr(model, "hf_device_map"):
        # DataParallel splits every tensor by row, but a batch's images, questions and answers differ in number.
        warnings.warn("Training on one GPU. To use them all, start with `accelerate launch`.", stacklevel=3)
        args._n_gpu = 1
    if Path(args.output_dir).is_file():
        raise NotADirectoryError(f"The output folder {args.output_dir} is a file.")
    return args
