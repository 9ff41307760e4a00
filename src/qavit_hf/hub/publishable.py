"""`save_pretrained` and `push_to_hub` for models whose directory must work as it stands."""

import dataclasses
import tempfile
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import CommitInfo
from transformers import AutoProcessor

from qavit_hf.hub import files
from qavit_hf.hub.readme import write_card
from qavit_hf.hub.record import Record, Run, readable_run
from qavit_hf.hub.shim import CUE_MODEL, InstalledCode, write_shim
from qavit_hf.hub.staging import has_interrupted_save, stage_files
from qavit_hf.hub.upload import Destination, Upload

_PROCESSOR_ADVICE = "To choose one, pass it: `model.save_pretrained(directory, processor=processor)`."


class _ProcessorSave(NamedTuple):
    """A saved processor's digest, and the processor or model whose `save_pretrained` wrote it."""

    digest: str
    writer: weakref.ref[Any]


# By directory, the processor that this process last saved alone, and the one that it last saved with a model. On disk,
# a processor that was saved for the next model is indistinguishable from the previous model's.
_saved_alone: dict[Path, _ProcessorSave] = {}
_saved_with_model: dict[Path, _ProcessorSave] = {}


def record_processor_save(processor: object, directory: Path, staging_directory: Path) -> None:
    """Make the next model that this process saves in `directory` keep the processor in `staging_directory`."""
    digest = files.compute_processor_digest(staging_directory)
    _saved_alone[directory.resolve()] = _ProcessorSave(digest, weakref.ref(processor))


def pop_destination(directory: Path, options: dict[str, Any]) -> Destination | None:
    """Remove the push options from those of `save_pretrained`, and return their destination if `push_to_hub` is set."""
    names = [field.name for field in dataclasses.fields(Destination)]
    push_options = {name: options.pop(name) for name in names if name in options}
    repo_id = push_options.pop("repo_id", None) or directory.resolve().name
    return Destination(repo_id, **push_options) if options.pop("push_to_hub", False) else None


class Publishable(InstalledCode):
    """A mixin for a `PreTrainedModel`.

    Attributes:
        processor: The processor that is saved with the model. If `None`, it is loaded from the model's checkpoint.
        training_run: What the trainer recorded. A card reports it only while the weights are those that it names.
    """

    config: Any
    model_tags: Any
    processor: Any = None
    training_run: Run | None = None
    # The arguments with which `AutoProcessor` reaches this model's checkpoint. They never hold a token.
    _checkpoint: dict[str, Any] | None = None
    # The run in the directory that the model was loaded from, and `_identify_weights` at that time.
    _loaded_run: tuple[Run, object] | None = None

    def hash_trained_weights(self) -> str:
        """Return a digest that changes whenever training changes the model."""
        raise NotImplementedError

    def prepare_for_peft(self) -> None:
        """Called before peft adds an adapter to the model."""

    def remember_run(self, directory: Path) -> None:
        """Keep the run in the card of `directory`, which the model was just loaded from, until the weights change."""
        run = readable_run(directory)
        self._loaded_run = (run, self._identify_weights()) if run else None

    def _identify_weights(self) -> object:
        return self.hash_trained_weights()

    def _save_weights(self, directory: Path, output_directory: Path, *, trained_only: bool, **kwargs: Any) -> None:
        """Write the config and weights in `directory`, whose files will replace those of `output_directory`."""
        if trained_only:
            raise ValueError(f"A {type(self).__name__} has no small form. Save it in full.")
        kwargs.pop("resumable", None)
        super().save_pretrained(directory, **kwargs)  # type: ignore[misc]

    def save_pretrained(
        self,
        save_directory: Any,
        is_main_process: bool | None = None,
        *,
        trained_only: bool = False,
        processor: Any = None,
        training_run: Run | None = None,
        **kwargs: Any,
    ) -> None:
        """Atomically save a full checkpoint with LoRA merged, or a small one that names its host.

        Args:
            trained_only: Save the small form.
            processor: By default, one that was saved in `save_directory` ahead of this call, or else the model's own.
            training_run: The run that the card reports. By default, the one on record for the current weights.
            kwargs: The options of transformers and, with `push_to_hub=True`, those of `push_to_hub`. `resumable` keeps
                the LoRA matrices for a plain `Trainer`, by default until `prepare_for_inference`.
        """
        directory, token = Path(save_directory), kwargs.get("token")
        destination = pop_destination(directory, kwargs)
        self.check_processor(processor)
        if kwargs.get("distributed_checkpoint"):
            raise ValueError("`distributed_checkpoint=True` is not supported. Pass the gathered `state_dict` instead.")
        # transformers writes on rank 0 only. A small checkpoint is also written by the main process of each node.
        if is_main_process is False or (get_rank() != 0 and not (trained_only and is_main_process)):
            # Gathering the weights can be a collective operation.
            self._save_weights(directory, directory, trained_only=trained_only, is_main_process=False, **kwargs)
            return
        with stage_files(directory) as staging_directory:
            keeps_processor = processor is None and self._keeps_saved_processor(directory)
            is_implicit = processor is None and not keeps_processor
            if is_implicit:
                processor = self._find_processor(token)
                if processor is None and files.processor_settings(directory):
                    raise FileExistsError(
                        f"{directory} holds another model's processor, and this model has none. {_PROCESSOR_ADVICE}"
                    )
            self._save_weights(staging_directory, directory, trained_only=trained_only, **kwargs)
            files.check_form_replaceable(directory, staging_directory)
            if processor is not None:
                processor.write_files(staging_directory)
            digest = files.compute_processor_digest(directory if keeps_processor else staging_directory)
            if is_implicit and files.compute_processor_digest(directory) not in ("", digest):
                message = f"The model's own processor replaced a different one in {directory}. {_PROCESSOR_ADVICE}"
                warnings.warn(message, stacklevel=2)
            write_shim(staging_directory)
            record = Record.of(self.config.to_dict(), training_run or self._run_of_weights(directory))
            write_card(directory, record, files.form_of(staging_directory), staging_directory)
        _saved_with_model[directory.resolve()] = _ProcessorSave(digest, weakref.ref(self))
        if destination and get_rank() == 0:
            Upload.of_model(directory, tags=self.model_tags or ()).send(destination)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        processor: Any = None,
        trained_only: bool = False,
        tags: str | Sequence[str] | None = None,
        max_shard_size: int | str = "50GB",
        **options: Any,
    ) -> CommitInfo | None:
        """Publish the model, its processor and a card in one commit. Of several processes, the first one uploads.

        Args:
            processor: By default, the model's own.
            trained_only: Publish a small checkpoint, whose host must be on the Hub.
            options: `private` (only `False` allows a public repository), `token`, `revision`, `create_pr`,
                `commit_message`, `commit_description` and `publish_reference_index`. See `Destination`.
        """
        destination = Destination(repo_id, **options)
        processor = processor or self._find_processor(destination.token)
        if processor is None:
            raise ValueError(
                "A repository needs the model's processor, and this model does not know it. Pass it: "
                "`model.push_to_hub(repo_id, processor=processor)`."
            )
        tags = [*(self.model_tags or ()), *([tags] if isinstance(tags, str) else tags or ())]
        with tempfile.TemporaryDirectory() as directory:
            options = {"trained_only": trained_only, "processor": processor, "max_shard_size": max_shard_size}
            self.save_pretrained(directory, **options)
            return Upload.of_model(Path(directory), tags=tags).send(destination) if get_rank() == 0 else None

    def _run_of_weights(self, folder: Path) -> Run | None:
        """The run to report when the present weights are saved in `folder`."""
        run = self.training_run
        if run and run.weights == self.hash_trained_weights():
            return run
        # A loaded model's digest is not the one that its run names, if its LoRA was merged.
        run, weights = self._loaded_run or (None, None)
        if run is None or weights != self._identify_weights():
            return None
        saved_run = readable_run(folder)
        return saved_run if saved_run and saved_run.weights == run.weights else None

    def _keeps_saved_processor(self, directory: Path) -> bool:
        """Whether the processor in `directory` is meant for this model, and is not just the previous model's."""
        if not self._fits(files.processor_settings(directory).get("host_type")):
            return False
        directory, source = directory.resolve(), (self._checkpoint or {}).get("pretrained_model_name_or_path")
        alone, with_model = _saved_alone.get(directory), _saved_with_model.get(directory)
        if alone and self.processor is not None and alone.writer() is self.processor:
            return False  # its settings may have changed since
        is_first_model = not files.holds_model(directory) and not has_interrupted_save(directory)
        if is_first_model or (self.processor is None and source == str(directory)):
            return True
        if alone is None or alone.digest != files.compute_processor_digest(directory):
            return False
        is_another_models = with_model and with_model.digest == alone.digest and with_model.writer() is not self
        return self.processor is None or not is_another_models

    def _fits(self, host_type: str | None) -> bool:
        if CUE_MODEL in (host_type, self.config.model_type):
            return host_type == self.config.model_type
        host = getattr(self.config, "host_config", None)
        return host_type is not None and (host is None or host.model_type == host_type)

    def check_processor(self, processor: Any) -> None:
        """Raise a `ValueError` for a processor that cannot be this model's."""
        if processor is not None and not self._fits(host_type := getattr(processor, "host_type", None)):
            given = f"one for {host_type}" if host_type else f"a {type(processor).__name__}"
            own = "CueVQAProcessor" if self.config.model_type == CUE_MODEL else "QAViTProcessor"
            raise ValueError(f"The model needs its own {own}, not {given}.")

    def _find_processor(self, token: Any) -> Any:
        if self.processor is not None or self._checkpoint is None:
            return self.processor
        name = self._checkpoint["pretrained_model_name_or_path"]
        is_local = "revision" not in self._checkpoint
        if is_local and not self._fits(files.processor_settings(Path(name)).get("host_type")):
            return None
        try:
            self.processor = AutoProcessor.from_pretrained(**self._checkpoint, token=token, trust_remote_code=False)
        except (OSError, ValueError) as error:
            # The weights are worth saving without it.
            warnings.warn(f"The processor could not be fetched from {name}: {error}", stacklevel=3)
        return self.processor


def get_rank() -> int:
    distributed = torch.distributed
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
