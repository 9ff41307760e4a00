"""Overrides for the peft objects that wrap one of this package's models. No other model is affected."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import CommitInfo
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from qavit_hf.checkpoints.adapters import SavedAdapter
from qavit_hf.hub import files
from qavit_hf.hub.publishable import Publishable, get_rank, pop_destination
from qavit_hf.hub.readme import write_card
from qavit_hf.hub.record import Record, Run
from qavit_hf.hub.shim import write_shim
from qavit_hf.hub.staging import stage_files
from qavit_hf.hub.upload import Destination, Upload
from qavit_hf.subclassing import ModuleMixin, add_mixin

if TYPE_CHECKING:
    from peft import PeftConfig

    from qavit_hf.processing.base import BaseProcessor


def add_trained_modules(model: Any, config: "PeftConfig") -> None:
    """Make `config` train and save the fusion and the projector, unless it already mentions `"fusion"`."""
    saved_names = list(getattr(config, "modules_to_save", None) or ())
    excluded_names = getattr(config, "exclude_modules", None) or ()
    if "fusion" in (*saved_names, *excluded_names) or not hasattr(model, "trained_modules"):
        return
    # `PeftConfig.from_pretrained` sets this attribute. A saved adapter's config must match its weights.
    if not hasattr(config, "_peft_version_missing"):
        names = [name for name in model.get_trained_module_names() if name not in saved_names]
        config.modules_to_save = [*saved_names, *names]
    elif not config.inference_mode and model.fusion.layers:
        raise ValueError(
            "This saved peft config neither trains nor saves the fusion. For a new adapter, add 'fusion' to its "
            "`modules_to_save`. To keep the fusion frozen, add 'fusion' to its `exclude_modules`."
        )


def record_adapter_base(model: Publishable, staging_directory: Path, output_directory: Path) -> None:
    """Complete the adapters that peft has written in `staging_directory`, and remove their local paths."""
    for file in staging_directory.rglob(files.ADAPTER_CONFIG):
        target_directory = output_directory / file.parent.relative_to(staging_directory)
        config = files.read_json(file)
        base_name = config["base_model_name_or_path"]
        if (target_directory / files.CONFIG).is_file() and files.form_of(target_directory) != "adapter":
            if not base_name or Path(base_name).resolve() != target_directory.resolve():
                raise FileExistsError(
                    f"{target_directory} holds a model that is not this adapter's base. Save it elsewhere."
                )
        elif base := getattr(model, "adapter_base", None):
            base.write(model.config, file.parent)
            write_shim(file.parent)
        if _is_local_path(base_name):
            files.write_json(file, config | {"base_model_name_or_path": None})


class _Tuner(ModuleMixin):
    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        add_trained_modules(model, self.peft_config[adapter_name])
        super().inject_adapter(model, adapter_name, *args, **kwargs)  # type: ignore[misc]

    def _check_merge_allowed(self) -> None:
        # peft calls this before it merges in place, and another model of the same host may share the weights' memory.
        super()._check_merge_allowed()  # type: ignore[misc]
        for layer in self.model.modules():
            for weight in layer.base_layer.parameters() if "base_layer" in layer._modules else ():
                if type(weight) is nn.Parameter:
                    weight.data = weight.data.clone()


class _PeftModel(ModuleMixin):
    def add_adapter(self, adapter_name: str, peft_config: "PeftConfig", *args: Any, **kwargs: Any) -> None:
        # Prompt learning has no tuner.
        if peft_config.is_prompt_learning:
            add_trained_modules(self.base_model, peft_config)
        super().add_adapter(adapter_name, peft_config, *args, **kwargs)  # type: ignore[misc]

    def load_adapter(self, model_id: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        if adapter := SavedAdapter.find(str(model_id), kwargs):
            adapter.check_options(self.get_base_model().config)
        return super().load_adapter(model_id, *args, **kwargs)  # type: ignore[misc]

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        *args: Any,
        processor: "BaseProcessor | None" = None,
        training_run: Run | None = None,
        **kwargs: Any,
    ) -> None:
        """Atomically save the adapter with its base's options, a processor and a card.

        The arguments are those of `Publishable.save_pretrained`, with the options of peft in place of transformers'.
        """
        directory, model = Path(save_directory), self.get_base_model()
        destination = pop_destination(directory, kwargs)
        if not kwargs.get("is_main_process", True):
            return super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        with stage_files(directory) as staging_directory:
            if processor is None and not model._keeps_saved_processor(directory):
                processor = model._find_processor(None)
            super().save_pretrained(str(staging_directory), *args, **kwargs)  # type: ignore[misc]
            record_adapter_base(model, staging_directory, directory)
            if processor is not None:
                processor.write_files(staging_directory)
            (staging_directory / files.README).unlink()
            write_card(directory, Record.of(model.config.to_dict(), training_run), "adapter", staging_directory)
        if destination and get_rank() == 0:
            Upload.of_model(directory, require_base=False).send(destination)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        processor: "BaseProcessor | None" = None,
        tags: Sequence[str] | None = None,
        max_shard_size: int | str | None = None,
        **options: Any,
    ) -> CommitInfo | None:
        """Publish the adapter in one commit. `options` are those of `Destination`. An adapter is never sharded."""
        destination = Destination(repo_id, **options)
        with tempfile.TemporaryDirectory() as directory:
            self.save_pretrained(directory, processor=processor)
            upload = Upload.of_model(Path(directory), tags=tags or (), require_base=False)
            return upload.send(destination) if get_rank() == 0 else None

    def create_or_update_model_card(self, output_dir: str) -> None:
        """Call peft's method with each local base path unset, since it writes that path into the card's tags."""
        fields = [(vars(self.get_base_model()), "name_or_path")]
        fields += [(vars(config), "base_model_name_or_path") for config in self.peft_config.values()]
        local_paths = [(owner, key, owner[key]) for owner, key in fields if _is_local_path(owner.get(key))]
        for owner, key, _ in local_paths:
            owner[key] = None
        try:
            super().create_or_update_model_card(output_dir)  # type: ignore[misc]
        finally:
            for owner, key, path in local_paths:
                owner[key] = path


def _is_local_path(name: str | os.PathLike[str] | None) -> bool:
    return bool(name) and not files.is_hub_id(str(name))


def _detect_wrapper(module: nn.Module, name: str, submodule: nn.Module | None) -> None:
    is_tuner = name == "model" and hasattr(type(module), "inject_adapter")
    is_peft_model = name == "base_model" and hasattr(type(module), "get_base_model")
    if (is_tuner or is_peft_model) and isinstance(model := getattr(submodule, "model", submodule), Publishable):
        if model is submodule:
            model.prepare_for_peft()
        add_mixin(module, _Tuner if is_tuner else _PeftModel)


# peft gives a base model no reference to its wrapper. This hook runs as the wrapper stores it, before any injection.
register_module_module_registration_hook(_detect_wrapper)
