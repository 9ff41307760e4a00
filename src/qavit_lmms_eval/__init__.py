"""The lmms-eval plug-in: `lmms-eval --model qavit --model_args pretrained=FOLDER`.

lmms-eval loads every plug-in's entry point on every run. This package sits beside `qavit_hf`, not in it, so that being
found imports no torch and registers nothing with transformers.
"""

from typing import Any


def manifest() -> Any:
    """The payload of the `lmms_eval.models` entry point."""
    from lmms_eval.models.registry_v2 import ModelManifest

    return ModelManifest("qavit", simple_class_path="qavit_lmms_eval.model.QAViT")
