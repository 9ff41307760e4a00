"""A run's cards, and pushing it to the Hub."""

import functools
import shutil
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from qavit_hf import __version__
from qavit_hf.checkpoints.weights import can_save_trained_only
from qavit_hf.data import Examples
from qavit_hf.hub import files
from qavit_hf.hub.files import README
from qavit_hf.hub.readme import read_users_card, write_card
from qavit_hf.hub.record import Record, Result, Run, TrainingTask, public_name, saved_run
from qavit_hf.hub.staging import stage_files
from qavit_hf.hub.upload import LOCAL_BASE_ERROR, Destination, Upload

# Named one by one, since the arguments also hold paths and a token.
_REPORTED_ARGUMENTS = (
    *("learning_rate", "projector_learning_rate", "fusion_learning_rate", "gate_learning_rate"),
    *("optim", "lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm", "seed"),
)


class Publishing:
    """A mixin for `QAViTTrainer`. Only a model's own files are pushed, never the rest of the output folder."""

    accelerator: Any
    args: Any
    callback_handler: Any
    control: Any
    eval_tasks: dict[str, Any]
    hub_model_id: str | None
    is_in_train: bool
    model: Any
    predict: Any
    processing_class: Any
    save_model: Any
    shares: dict[str, float]
    state: Any
    tasks: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Scores are filed under the weights that earned them.
        self._results: dict[str, dict[tuple[str, str, int], Result]] = {}
        self._card_metadata: dict[str, Any] = {}
        self._best_step: int | None = None
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[Any] | None = None
        super().__init__(*args, **kwargs)
        self._base_model().processor = self.processing_class
        self.predict = self._recording(self.predict)

    @property
    def _generative(self) -> bool:
        """False for a cue model, which trains in full: it has no LoRA, no fusion and no small form."""
        return self.processing_class.generative

    def _is_sharded(self) -> bool:
        return self.accelerator.distributed_type in ("FSDP", "DEEPSPEED")

    def _is_peft_model(self) -> bool:
        return hasattr(self.model, "get_base_model")

    def _can_save_trained_only(self) -> bool:
        return self._generative and can_save_trained_only(self.model)

    def _base_model(self) -> Any:
        return self.model.get_base_model() if self._is_peft_model() else self.model

    def _step(self) -> int:
        return self._best_step or self.state.global_step

    def _weights(self) -> str:
        """What identifies the present weights. No one process can read sharded ones."""
        return f"step {self._step()}" if self._is_sharded() else self._base_model().hash_trained_weights()

    def _recording(self, predict: Callable[..., Any]) -> Callable[..., Any]:
        """Note the scores from `predict`, which `evaluate` calls. An option such as `limit` keeps one out."""

        @functools.wraps(predict)
        def recorded(test_dataset: Any, **options: Any) -> Any:
            found = predict(test_dataset, **options)
            if found.score is not None and options.keys() <= {"batch_size", "progress", "out", "overwrite", "metric"}:
                names = (name for name, task in self.eval_tasks.items() if task is test_dataset)
                name, hub_id = public_name(next(names, found.settings["data"])), getattr(test_dataset, "hub_id", None)
                result = Result(name, hub_id, found.metric, found.score, found.interval, found.to_dict()["scored"])
                self._note(self._weights(), [result])
                if not self.is_in_train:
                    self._refresh_card()
            return found

        return recorded

    def _note(self, weights: str, results: list[Result]) -> None:
        self._results.setdefault(weights, {}).update({(one.name, one.metric, one.questions): one for one in results})

    def _recall_scores(self, checkpoint: Path) -> None:
        """Take over the scores of the checkpoint just loaded, which an earlier process may have measured."""
        if run := saved_run(checkpoint):
            # Release 0.1 stored another digest of the same weights.
            self._note(run.weights if self._is_sharded() else self._weights(), run.results)

    def _describe_run(self) -> Run:
        """The present weights' history, which the model then carries into its own saves and pushes."""
        args, model, weights = self.args, self._base_model(), self._weights()
        tasks = [
            TrainingTask(public_name(name), task.hub_id, len(task) if isinstance(task, Examples) else None, share)
            for name, task in self.tasks.items()
            if (share := self.shares[name])
        ]
        settings = {
            "max_steps": self.state.max_steps,
            "total_batch_size": args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size,
            **{name: getattr(value := getattr(args, name), "value", value) for name in _REPORTED_ARGUMENTS},
            **(
                {"tower_learning_rate": args.tower_learning_rate} if getattr(model.config, "train_tower", False) else {}
            ),
            **({"host_dropout": args.host_dropout} if self.processing_class.generative else {}),
            **{f"lora_{name}": value for name, value in (getattr(model.config, "lora", None) or {}).items()},
            "dtype": str(model.dtype).removeprefix("torch."),
            "versions": f"qavit-hf {__version__}, transformers {transformers.__version__}, torch {torch.__version__}",
        }
        settings = {name: value for name, value in settings.items() if value is not None}
        results = list(self._results.get(weights, {}).values())
        run = Run(weights, self._step(), tasks, settings, results, dict(self._card_metadata))
        model.training_run = None if self._is_sharded() else run
        return run

    def _refresh_card(self) -> None:
        """Bring the output folder's card up to date, if this run saved the present weights there."""
        run, folder = self._describe_run(), Path(self.args.output_dir)
        saved = saved_run(folder) if self.args.should_save else None
        if saved and (saved.weights, saved.steps) == (run.weights, run.steps):
            with stage_files(folder) as staging_directory:
                record = Record.of(self._base_model().config.to_dict(), run)
                write_card(folder, record, files.form_of(folder), staging_directory)

    def create_model_card(
        self,
        language: str | list[str] | None = None,
        license: str | None = None,
        tags: str | list[str] | None = None,
        model_name: str | None = None,
        finetuned_from: str | None = None,
        tasks: Any = None,
        dataset_tags: str | list[str] | None = None,
        dataset: Any = None,
        dataset_args: Any = None,
    ) -> None:
        """Set these fields in this run's cards, which every save writes, and update the one in `output_dir`.

        `tasks`, `dataset` and `dataset_args` have no effect, since the card takes those from the run.
        """
        base = None if finetuned_from and Path(finetuned_from).exists() else finetuned_from
        lists = {"language": language, "tags": tags, "base_model": base, "datasets": dataset_tags}
        given = {key: [value] if isinstance(value, str) else list(value) for key, value in lists.items() if value}
        self._card_metadata |= given | {k: v for k, v in (("license", license), ("model_name", model_name)) if v}
        self._refresh_card()

    def _destination(self, private: bool | None = None, token: Any = None, revision: str | None = None) -> Destination:
        args = self.args
        private = args.hub_private_repo if private is None else private
        name = self.hub_model_id or args.hub_model_id or Path(args.output_dir).absolute().name
        token, revision = args.hub_token if token is None else token, revision or args.hub_revision
        return Destination(name, private, token, revision, publish_reference_index=args.publish_reference_index)

    def _check_publishable(self, trained_only: bool, destination: Destination) -> None:
        processor = self.processing_class
        if "reference" in processor.cues:
            destination.takes_index()
        if processor.extracts:
            files.check_cue_models(processor.cue_extractor.settings)
        if self._is_peft_model():
            if not self._base_model().adapter_base.is_public:
                raise ValueError(LOCAL_BASE_ERROR)
        elif trained_only:
            if not self._can_save_trained_only():
                raise ValueError("A small checkpoint needs a model whose frozen weights are those of a named host.")
            files.check_sources(self.model.config.base_models)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Make the repository, so that a run which could not be pushed fails before it trains."""
        if self.args.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise ValueError(
                "That hub_strategy would publish the optimizer's state and local paths. Use 'every_save' or 'end'."
            )
        destination = self._destination(private, token)
        self._check_publishable(self.args.save_trained_only, destination)
        if self.args.process_index == 0:
            self.hub_model_id = destination.create()

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        trained_only: bool | None = None,
        publish_reference_index: bool | None = None,
        **card: Any,
    ) -> Any:
        """Save the model, and publish it with its processor and card as `hub_model_id`. Call this on every process.

        Args:
            blocking: If false, return a future of the commit at once.
            private: Overrides `hub_private_repo`. Only `False` allows a public repository.
            trained_only: Publish the small form, or the full one, and leave the model in `output_dir` as it is.
            publish_reference_index: Overrides the training argument of that name.
            card: The arguments of `create_model_card`.
        """
        args = self.args
        destination = replace(self._destination(private, token, revision), commit_message=commit_message)
        if publish_reference_index is not None:
            destination = replace(destination, publish_reference_index=publish_reference_index)
        self._check_publishable(args.save_trained_only if trained_only is None else trained_only, destination)
        self.create_model_card(**card)
        self._announce_push()
        self._await_upload()
        scratch = tempfile.TemporaryDirectory()
        folder, usual = Path(args.output_dir), args.save_trained_only
        if trained_only is not None:
            if read_users_card(folder / README):
                shutil.copy(folder / README, scratch.name)
            if (folder / "LICENSE").is_file():
                shutil.copy(folder / "LICENSE", scratch.name)
            folder, args.save_trained_only = Path(scratch.name), trained_only
        try:
            self.save_model(str(folder), _internal_call=True)
        finally:
            args.save_trained_only = usual
        if args.process_index != 0:
            return scratch.cleanup()
        upload = Upload.of_model(folder, tags=self._base_model().model_tags or ())

        def send() -> Any:
            with scratch:
                return upload.send(destination)

        if blocking:
            return send()
        self._upload = self._uploader.submit(send)
        return self._upload

    def _push_checkpoint(self, folder: Path) -> None:
        """Upload in the background. Training goes on whatever happens."""
        args, busy = self.args, self._upload is not None and not self._upload.done()
        if args.process_index != 0 or args.hub_strategy == "end" or (busy and not args.hub_always_push):
            return
        self._await_upload()
        self._announce_push()
        try:
            upload = Upload.of_model(folder, tags=self._base_model().model_tags or ())
        except (OSError, ValueError) as error:
            warnings.warn(f"Checkpoints are not pushed, only the final model. {error}", stacklevel=2)
            return
        message = f"Training in progress, step {self.state.global_step}"
        self._upload = self._uploader.submit(upload.send, replace(self._destination(), commit_message=message))

    def _announce_push(self) -> None:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)

    def _await_upload(self) -> None:
        upload, self._upload = self._upload, None
        if upload is not None and (error := upload.exception()):
            warnings.warn(f"A push in the background failed: {error}", stacklevel=2)
