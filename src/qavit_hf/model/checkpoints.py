"""The model's `from_pretrained` and `save_pretrained`, for full checkpoints, trained-only ones and peft adapters."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from qavit_hf.checkpoints.adapters import AdapterBase, SavedAdapter
from qavit_hf.checkpoints.loading import load_trained_only
from qavit_hf.checkpoints.options import hub_options
from qavit_hf.checkpoints.peft_models import record_adapter_base
from qavit_hf.checkpoints.pretrained import Source, check_unchanged, remember_checkpoint, resolve_source
from qavit_hf.checkpoints.saving import build_full_state_dict, save_trained_only, use_full_config
from qavit_hf.checkpoints.weights import (
    can_save_trained_only,
    checksum_all_weights,
    checksum_frozen_weights,
    hash_trained_weights,
)
from qavit_hf.hub.publishable import Publishable
from qavit_hf.integrations.bitsandbytes import add_skip_modules, keep_differentiable
from qavit_hf.integrations.peft import OWN_LORA_ERROR, RESUME_KEYS, unload_lora
from qavit_hf.model.configuration import QAViTConfig
from qavit_hf.model.tuning import TunableModel


class CheckpointModel(Publishable, TunableModel):
    """The part of `QAViTForConditionalGeneration` that loads and saves.

    Attributes:
        loaded_checksum: Of the frozen weights as they were loaded, if `config.matches_base`.
        full_checkpoint: The full checkpoint that the model was loaded from, and the checksum of its weights.
        adapter_base: What a peft adapter on this model records of it.
    """

    _keys_to_ignore_on_load_unexpected = [rf"\.{key}$" for key in RESUME_KEYS]

    loaded_checksum: str | None = None
    adapter_base: AdapterBase | None = None
    full_checkpoint: tuple[Source, str] | None = None
    _adapter_base_weights: object = None

    @classmethod
    def from_pretrained(
        cls, name: Any, *args: Any, output_loading_info: bool = False, merge_adapter: bool = False, **kwargs: Any
    ) -> Any:
        """Load a full checkpoint, a trained-only one, or a peft adapter with its base. A missing weight is an error.

        Args:
            merge_adapter: Merge a peft adapter into the weights, which gives a model that has no peft layer.
            kwargs: The options of transformers.
        """
        use_cache = kwargs.pop("use_cache", None)
        if adapter := SavedAdapter.find(name, kwargs):
            model, report = cls._load_with_adapter(adapter, merge_adapter, args, kwargs)
        else:
            model, report = cls._load_checkpoint(name, args, kwargs)
        if use_cache is not None:
            model.config.use_cache = use_cache
        return (model, report) if output_loading_info else model

    @classmethod
    def _load_checkpoint(cls, name: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        config = _read_config(name, options)
        if config.trained_only:
            model = load_trained_only(cls, name, config, options)
            report: dict[str, Any] = {"missing_keys": set(), "unexpected_keys": set(), "mismatched_keys": set()}
        else:
            if options.get("quantization_config") is not None:
                options["quantization_config"] = add_skip_modules(options["quantization_config"], config.host_config)
            model, report = super().from_pretrained(name, *args, output_loading_info=True, **options)
            keep_differentiable(model)
            model.full_checkpoint = (resolve_source(name, options), checksum_all_weights(model)) if name else None
            model.loaded_checksum = checksum_frozen_weights(model) if config.matches_base else None
        # Other options would give a model that did not earn the run's scores.
        is_altered = options.get("quantization_config") is not None or "question_strength" in options
        if name and not is_altered and model.dtype in (config.dtype, torch.float32):
            model.remember_run(Path(name, options.get("subfolder") or ""))
        return remember_checkpoint(model, name, options), report

    @classmethod
    def _load_with_adapter(
        cls, adapter: SavedAdapter, merge: bool, args: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[Self, dict[str, Any]]:
        from peft import PeftModel

        source, config = adapter.get_base_source(), options.pop("config", None)
        check_unchanged(source)
        # An Auto class has already applied this override to its config.
        is_own_config = isinstance(config, QAViTConfig) and str(config.name_or_path) == adapter.name
        strength = options.pop("question_strength", config.question_strength if is_own_config else None)
        options |= {"revision": source["revision"], "subfolder": source.get("subfolder") or ""}
        # transformers would attach an adapter that it finds in the base's directory.
        options["adapter_kwargs"] = {"subfolder": "no-adapter"}
        if isinstance(config, QAViTConfig) and config.host_config._attn_implementation:
            options.setdefault("attn_implementation", config.host_config._attn_implementation)
        if source["name"] == adapter.name and adapter.config.get("trained_only"):
            options["config"] = QAViTConfig.from_dict({k: v for k, v in adapter.config.items() if k != "adapter_base"})
        model, report = cls._load_checkpoint(source["name"], args, options)
        model.config.question_strength = adapter.config.get("question_strength", model.config.question_strength)
        peft_model = PeftModel.from_pretrained(model, adapter.name, **adapter.hub)
        if merge:
            peft_model.merge_and_unload()
            model.freeze()
            model.prepare_for_inference()
        else:
            model._hf_peft_config_loaded = True
            # peft loads an adapter frozen, and a trainer that is given its path would train nothing.
            if not peft_model.active_peft_config.is_prompt_learning:
                peft_model.set_requires_grad(peft_model.active_adapters)
            model.set_speedups()
        if strength is not None:
            model.config.question_strength = strength
        if adapter.has_processor:
            remember_checkpoint(model, adapter.name, adapter.hub)
        return model, report

    def load_adapter(self, peft_model_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Load a peft adapter, as in transformers. One that was trained with other options is an error."""
        if adapter := SavedAdapter.find(peft_model_id, kwargs):
            adapter.check_options(self.config)
        return super().load_adapter(peft_model_id, *args, **kwargs)

    def prepare_for_peft(self) -> None:
        """Record the model as an adapter's base, and merge any LoRA from `add_lora` into the host."""
        if hasattr(self, "peft_config"):
            return
        # After `unload()` the model is the same base again; after `merge_and_unload()` no file holds its weights.
        weights = self._identify_weights()
        if self.adapter_base is None:
            base = AdapterBase.from_model(self)
        else:
            base = self.adapter_base if weights == self._adapter_base_weights else AdapterBase()
        if self.config.lora:
            if base.checkpoint is None or self.adapter_base:
                raise ValueError(OWN_LORA_ERROR)
            unload_lora(self.host)
            weights = self._identify_weights()
        self.adapter_base, self._adapter_base_weights = base, weights
        # peft may merge its adapter into the host later, also into offloaded weights, which no checksum covers.
        self.config.update({"lora": None, "matches_base": False})
        self._loaded_run = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A cast to a lower precision changes the checksum, and a reloaded checkpoint's weights in the same way.
        dtype = fn(torch.empty(0, dtype=self.dtype)).dtype if self.loaded_checksum else self.dtype
        is_unchanged = dtype not in (self.dtype, torch.float32) and can_save_trained_only(self)
        super()._apply(fn, recurse)
        if is_unchanged:
            self.loaded_checksum = checksum_frozen_weights(self)
        return self

    def hash_trained_weights(self) -> str:
        return hash_trained_weights(self)

    def _identify_weights(self) -> object:
        return self.hash_trained_weights(), checksum_frozen_weights(self)

    def _save_weights(self, directory: Path, output_directory: Path, *, trained_only: bool, **kwargs: Any) -> None:
        is_main_process = kwargs.get("is_main_process", True)
        if trained_only:
            if is_main_process:
                save_trained_only(self, directory, kwargs.get("state_dict"))
        elif self._hf_peft_config_loaded:
            super()._save_weights(directory, output_directory, trained_only=False, **kwargs)
            if is_main_process:
                record_adapter_base(self, directory, output_directory)
        else:
            # Only a plain Trainer resumes from a full checkpoint. QAViTTrainer passes `resumable=False`.
            resumable = kwargs.pop("resumable", not self.is_prepared_for_inference)
            kwargs["state_dict"] = build_full_state_dict(self, kwargs.get("state_dict"), resumable)
            with use_full_config(self):
                super()._save_weights(directory, output_directory, trained_only=False, **kwargs)


def _read_config(name: str | Path, options: dict[str, Any]) -> QAViTConfig:
    """Return the config in `options`, or else the checkpoint's."""
    config = options.get("config")
    if isinstance(config, QAViTConfig):
        return config
    settings, _ = QAViTConfig.get_config_dict(config or name, **hub_options(options))
    if settings and settings.get("model_type") != QAViTConfig.model_type:
        raise ValueError(
            f"{name} holds a {settings.get('model_type')!r} model, with no fusion. Use `qavit_hf.retrofit` on it."
        )
    return QAViTConfig.from_dict(settings)
