"""The files of a peft adapter, which record its base model.

Besides peft's files, the directory holds the base's `config.json`, with the extra key `adapter_base`. That is the
source of a full checkpoint, or `None`. With `trained_only` set, the directory is also a trained-only checkpoint of the
base. Local paths are stored only in `files.BASE_PATHS`, which no upload includes.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from transformers import PreTrainedConfig
from transformers.utils import cached_file, find_adapter_config_file

from qavit_hf.checkpoints.options import hub_options
from qavit_hf.checkpoints.pretrained import Source, is_unchanged
from qavit_hf.checkpoints.saving import TrainedOnlyCheckpoint
from qavit_hf.checkpoints.weights import can_save_trained_only, checksum_all_weights
from qavit_hf.fingerprint import find_differences
from qavit_hf.hub import files
from qavit_hf.hub.private_data import REDACTED_PATH

if TYPE_CHECKING:
    from qavit_hf.model.checkpoints import CheckpointModel

# What an adapter's weights mean depends on these settings of the config, and of its `host_config`.
_OPTIONS = (
    "fusion",
    "fusion_layers",
    "question_encoder",
    "question_strength",
    "fixed_prompt_ids",
    "embedding_update_rank",
    "embedding_update_alpha",
)
_HOST_OPTIONS = ("model_type", "feature_layer", "keep_class_token")


@dataclass
class AdapterBase:
    """How to rebuild a model as it was when peft wrapped it. For a loaded host, both fields are `None`."""

    source: Source | None = None
    checkpoint: TrainedOnlyCheckpoint | None = None

    @classmethod
    def from_model(cls, model: "CheckpointModel") -> Self:
        if model.full_checkpoint is not None and not model.config.lora:
            source, checksum = model.full_checkpoint
            if checksum == checksum_all_weights(model) and is_unchanged(source):
                return cls(source)
        return cls(checkpoint=TrainedOnlyCheckpoint.from_model(model) if can_save_trained_only(model) else None)

    @property
    def is_public(self) -> bool:
        """Whether the weights that the adapter does not hold are all on the Hub."""
        sources = self.checkpoint.config.base_models.values() if self.checkpoint else [self.source]
        return all(source and source["revision"] for source in sources)

    def write(self, config: PreTrainedConfig, directory: Path) -> None:
        """Record this base, with the current options of `config`, beside the adapter in `directory`."""
        if self.checkpoint:
            self.checkpoint.write(directory)
        else:
            config.save_pretrained(directory)
        saved = files.read_json(directory / files.CONFIG) | {name: getattr(config, name) for name in _OPTIONS}
        sources = {"base_models": saved["base_models"], files.ADAPTER_BASE: self.source}
        redacted = {
            "base_models": {role: _redact_source(source) for role, source in saved["base_models"].items()},
            files.ADAPTER_BASE: _redact_source(self.source),
        }
        files.write_json(directory / files.CONFIG, saved | redacted)
        if redacted != sources:
            files.write_json(directory / files.BASE_PATHS, sources)


def _redact_source(source: Source | None) -> Source | None:
    return source | {"name": REDACTED_PATH} if source and not source["revision"] else source


@dataclass(frozen=True)
class SavedAdapter:
    """An adapter in a directory or a Hub repository.

    Attributes:
        hub: The Hub options that reach `name`.
        config: The content of the `config.json` beside it. Empty for an adapter from release 0.1.
        base_name: peft's `base_model_name_or_path`.
    """

    name: str
    hub: dict[str, Any]
    config: dict[str, Any]
    base_name: str | None
    has_processor: bool

    @classmethod
    def find(cls, name: str | Path | None, options: dict[str, Any]) -> Self | None:
        """Return the adapter that a `from_pretrained` call with these arguments refers to, if any."""
        adapter_options = options.get("adapter_kwargs") or {}
        # An Auto class may have replaced `name` and `revision` with those of the base.
        name = adapter_options.get("_adapter_model_path") or name
        hub = hub_options(options) | hub_options(adapter_options)
        if not name or not (adapter_file := find_adapter_config_file(str(name), **hub)):
            return None
        config_file, processor_file = (
            cached_file(name, file_name, _raise_exceptions_for_missing_entries=False, **hub)
            for file_name in (files.CONFIG, files.PROCESSOR_CONFIG)
        )
        directory = Path(adapter_file).parent
        config = files.read_json(Path(config_file)) if config_file else {}
        config |= files.read_json(directory / files.BASE_PATHS)
        return cls(str(name), hub, config, files.read_adapter_base_name(directory), processor_file is not None)

    def get_base_source(self) -> Source:
        """Return the source of the base: a checkpoint elsewhere, or one in the adapter's own directory."""
        sources = [self.config.get(files.ADAPTER_BASE), *self.config.get("base_models", {}).values()]
        is_redacted = any(source and source["name"] == REDACTED_PATH for source in sources)
        has_base = self.config.get("trained_only") or (self.config and files.ADAPTER_BASE not in self.config)
        if has_base and not is_redacted:
            return {"name": self.name, "revision": self.hub.get("revision"), "subfolder": self.hub.get("subfolder")}
        if sources[0] and not is_redacted:
            return sources[0]
        if self.base_name and not self.config:
            return {"name": self.base_name, "revision": None}
        raise ValueError(
            f"The peft adapter {self.name} does not name its base model, which was unsaved or in a directory on "
            f"another machine. Build the base, and call `PeftModel.from_pretrained(base, {self.name!r})`."
        )

    def check_options(self, config: PreTrainedConfig) -> None:
        """Raise a `ValueError` if the adapter was trained on a model with other options than those of `config`."""
        differences = find_differences(_select_options(self.config), _select_options(config.to_dict()))
        for name, (saved_value, value) in differences.items():
            raise ValueError(
                f"The peft adapter {self.name} was trained with {name}={saved_value!r}, and this model has {value!r}. "
                f"Build the model with the adapter's options, or load both: `AutoModel.from_pretrained({self.name!r})`."
            )


def _select_options(config: dict[str, Any]) -> dict[str, Any]:
    host_config = config.get("host_config") or {}
    host_options = {name: host_config[name] for name in _HOST_OPTIONS if name in host_config}
    return {name: config[name] for name in _OPTIONS if name in config} | host_options
