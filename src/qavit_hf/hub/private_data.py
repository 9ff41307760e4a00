"""Keep training data and local paths out of other libraries' uploads.

`transformers.Trainer` uploads whole directories, with their subdirectories and, on request, their checkpoints. The only
files that every such upload omits are those under `files.PRIVATE_DIRECTORY`.
"""

import os
from pathlib import Path
from typing import Any

from qavit_hf.hub import files

REDACTED_PATH = "<local directory>"


def hide_private_data(directory: Path) -> None:
    """Move the reference index and the cue models' paths of a newly written processor into the private directory."""
    (directory / files.PRIVATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
    if (directory / files.REFERENCE_INDEX).is_file():
        (directory / files.REFERENCE_INDEX).replace(directory / files.PRIVATE_INDEX)
    cue_config = files.read_json(directory / files.CUE_CONFIG)
    model_paths = {}
    for name, settings in cue_config.get("settings", {}).items():
        if os.path.isabs(settings.get("model", "")):
            model_paths[name], settings["model"] = settings["model"], REDACTED_PATH
    if model_paths:
        files.write_json(directory / files.CUE_MODEL_PATHS, model_paths)
        files.write_json(directory / files.CUE_CONFIG, cue_config)
    for file in directory.rglob("*config.json"):
        config = files.read_json(file)
        if (public_config := files.remove_private_keys(config)) != config:
            files.write_json(file, public_config)


def restore_cue_model_paths(directory: Path, settings: dict[str, dict[str, Any]]) -> None:
    """Put the paths that `hide_private_data` redacted in `directory` back into the cues' `settings`."""
    for name, model_path in files.read_json(directory / files.CUE_MODEL_PATHS).items():
        if settings.get(name, {}).get("model") == REDACTED_PATH:
            settings[name]["model"] = model_path


class PublicSources:
    """A mixin for a config with `base_models`. Only a trained-only checkpoint's JSON names local directories."""

    base_models: dict[str, Any]

    def to_diff_dict(self) -> dict[str, Any]:
        settings: dict[str, Any] = super().to_diff_dict()  # type: ignore[misc]
        sources = {role: source for role, source in self.base_models.items() if source["revision"]}
        if sources != self.base_models and not settings.get("trained_only"):
            settings |= {"base_models": sources} | ({"matches_base": False} if "matches_base" in settings else {})
        return settings

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        files.check_sources(self.to_diff_dict().get("base_models", {}))
        return super().push_to_hub(*args, **kwargs)  # type: ignore[misc]
