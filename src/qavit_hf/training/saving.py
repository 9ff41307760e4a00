"""How the trainer saves and resumes. This is the one place that overrides the Trainer's private methods."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from qavit_hf.checkpoints.weights import get_trained_weights, load_trained_weights, write_trained_weights
from qavit_hf.evaluation.processes import Processes
from qavit_hf.hub.files import TRAINED_WEIGHTS_NAME
from qavit_hf.training import runs
from qavit_hf.training.history import DataHistory
from qavit_hf.training.identity import check_same_run, compute_identity
from qavit_hf.training.publishing import Publishing


class _PendingEvaluation(TrainerCallback):
    """Repeats the evaluation that failed at a resumed checkpoint's step, so that it can be selected as the best."""

    def __init__(self, trainer: Any, checkpoint: Path) -> None:
        self._trainer, self._checkpoint = trainer, checkpoint

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if self._trainer._determine_best_metric(self._trainer.evaluate(), None):
            state.best_model_checkpoint = str(self._checkpoint)


class RunKeeping(Publishing):
    """A mixin for `QAViTTrainer`.

    Every checkpoint loads as a model. It is trained-only where the host can be named, and else a full one with the
    unmerged trained weights beside it, which are what resuming needs.
    """

    _history: DataHistory
    _check_history: Any
    model_wrapped: Any

    def _open_run(self, resume: Any) -> str | None:
        """The checkpoint to resume from, if any, once it is clear that no earlier work is at risk."""
        args, directory = self.args, Path(self.args.output_dir)
        self._best_step = None
        # The step of the newest checkpoint that this call to `train` has written or resumed from.
        self._saved_step = 0
        self.callback_handler.pop_callback(_PendingEvaluation)
        processes = Processes()
        self._identity = processes.gather(lambda: compute_identity(self))[0]
        if args.save_trained_only and not self._is_peft_model() and not self._can_save_trained_only():
            raise ValueError("`save_trained_only` needs a model whose frozen weights are those of a named host.")
        checkpoint = runs.find_checkpoint(directory, resume, args.overwrite_output_dir)
        self._history = DataHistory.load(checkpoint)
        if checkpoint is not None:
            processes.on_first(
                lambda: check_same_run(checkpoint, self._identity, self.model, self.processing_class, self.tasks)
            )
            processes.gather(self._check_history)
            state = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME))
            self._saved_step = state.global_step
            if self.eval_tasks and state.stateful_callbacks["TrainerControl"]["args"]["should_evaluate"]:
                self.callback_handler.add_callback(_PendingEvaluation(self, checkpoint))
            if self._is_sharded():
                self._recall_scores(checkpoint)
        if not runs.continues_run(directory, checkpoint):
            config = self.model.config
            sources = [config.name_or_path, *(source["name"] for source in config.base_models.values())]
            replaced = {path.resolve() for path in (directory, *runs.list_checkpoints(directory))}
            at_risk = [source for source in sources if source and Path(source).resolve() in replaced]
            if at_risk and Path(at_risk[0], "config.json").is_file():
                raise ValueError(f"The model comes from {at_risk[0]}, which this run would replace. Train elsewhere.")
        self.accelerator.wait_for_everyone()
        if args.should_save:
            runs.clear_directory(directory, checkpoint)
        self.accelerator.wait_for_everyone()
        return None if checkpoint is None else str(checkpoint)

    def _save_completed_steps(self) -> None:
        """Before an error stops training between two steps, write a checkpoint whatever `save_strategy` is."""
        if self.state.global_step > self._saved_step:
            self._save_checkpoint(self.model_wrapped, None)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not all(weight.isfinite().all() for weight in self.model.parameters() if weight.requires_grad):
            raise FloatingPointError(
                "The weights are not finite, so training has stopped. Earlier checkpoints are intact."
            )
        args = self.args
        directory = Path(args.output_dir, f"checkpoint-{self.state.global_step}")
        if args.should_save:
            runs.begin_checkpoint(directory, self._identity)
        self.accelerator.wait_for_everyone()
        # The Trainer would remove old checkpoints before every process has finished the new one.
        keep, args.save_total_limit = args.save_total_limit, None
        try:
            super()._save_checkpoint(model, trial)  # type: ignore[misc]
        finally:
            args.save_total_limit = keep
        self.accelerator.wait_for_everyone()
        if args.should_save:
            self._history.save(directory)
            runs.mark_checkpoint_complete(directory)
            runs.prune_checkpoints(directory, keep, self.state.best_model_checkpoint)
        self._saved_step = self.state.global_step

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self.args.should_save:
            return
        directory = Path(output_dir or self.args.output_dir)
        run, processor = self._describe_run(), self.processing_class
        if self._is_peft_model():
            self.model.save_pretrained(directory, state_dict=state_dict, processor=processor, training_run=run)
        else:
            is_checkpoint = directory == Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            trained_only = is_checkpoint or self.args.save_trained_only or getattr(self.model, "is_quantized", False)
            trained_only = trained_only and self._can_save_trained_only()
            options = {
                "state_dict": state_dict,
                "trained_only": trained_only,
                "processor": processor,
                "training_run": run,
                "resumable": False,
            }
            self.model.save_pretrained(directory, is_main_process=True, **options)
            if is_checkpoint and not trained_only and self._generative:
                write_trained_weights(get_trained_weights(self.model, state_dict), directory)
            if self.args.process_index != 0 and not trained_only:
                # With `save_on_each_node`: a full checkpoint is written only by the first process.
                processor.save_pretrained(directory)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        self._push_checkpoint(Path(checkpoint_folder))

    def _finish_current_push(self) -> None:
        """The Trainer calls this as training ends, whether or not it saves or pushes."""
        self._describe_run()
        self._await_upload()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self._is_sharded() or self._is_peft_model() or not self._generative:
            super()._load_from_checkpoint(resume_from_checkpoint, model)  # type: ignore[misc]
        else:
            load_trained_weights(self.model, Path(resume_from_checkpoint, TRAINED_WEIGHTS_NAME))
        self._recall_scores(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        self._best_step = self.state.best_global_step
        if self._is_sharded() or self._is_peft_model():
            super()._load_best_model()  # type: ignore[misc]
            self._recall_scores(Path(self.state.best_model_checkpoint))
        else:
            self._load_from_checkpoint(self.state.best_model_checkpoint)
