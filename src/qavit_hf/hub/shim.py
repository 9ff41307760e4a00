"""The one source file in a saved folder, through which `trust_remote_code=True` reaches the installed package."""

import os
import shlex
import warnings
from pathlib import Path
from urllib.parse import urlsplit

# Where pip gets the package, as a URL. `QAVIT_INSTALL_SOURCE` overrides it. It is never a bare name: the package is on
# no index, so anyone could publish under that name.
INSTALL_SOURCE: str | None = None

SHIM_NAME = "modeling_qavit.py"
CUE_MODEL = "qavit_cue_vqa"

_MODEL_CLASSES = ("AutoModel", "AutoModelForImageTextToText", "AutoModelForVisualQuestionAnswering")
_CLASSES = {
    "qavit": {"AutoConfig": "QAViTConfig"} | dict.fromkeys(_MODEL_CLASSES, "QAViTForConditionalGeneration"),
    "qavit_vision": {"AutoConfig": "QAViTVisionConfig", "AutoModel": "QAViTVisionModel"},
    CUE_MODEL: {"AutoConfig": "CueVQAConfig", "AutoProcessor": "CueVQAProcessor"}
    | dict.fromkeys(("AutoModel", "AutoModelForVisualQuestionAnswering"), "CueVQAForQuestionAnswering"),
}

_SHIM = '''"""Lets `trust_remote_code=True` load this model with the installed qavit-hf package."""

# transformers does not scan a `try` block. If it did, it would advise installing the package by name.
try:
    from qavit_hf import (
        CueVQAConfig,
        CueVQAForQuestionAnswering,
        CueVQAProcessor,
        QAViTConfig,
        QAViTForConditionalGeneration,
        QAViTProcessor,
        QAViTVisionConfig,
        QAViTVisionModel,
    )
except ModuleNotFoundError as error:
    if error.name != "qavit_hf":
        raise
    raise ImportError({message!r}) from None
'''


def install_advice() -> str:
    """A sentence on how to install the package."""
    source = os.environ.get("QAVIT_INSTALL_SOURCE") or INSTALL_SOURCE
    if source and _is_shareable(source):
        return f"Install it with `pip install {shlex.quote(source)}`."
    if source:
        warnings.warn("The install source is ignored: it must be a URL, with no credentials in it.", stacklevel=2)
    return (
        "It is not on PyPI, so do not install it by name: run `pip install .` in your clone of its repository, or "
        "give `pip install` the path of its wheel."
    )


def _is_shareable(source: str) -> bool:
    try:
        url = urlsplit(source)
    except ValueError:
        return False
    return "://" in source and url.username in (None, "git") and not url.password and not url.query


def auto_map(model_type: str | None = None, processor: str = "QAViTProcessor") -> dict[str, str]:
    """The `auto_map` of a config with this `model_type` or, with none, of a processor of that class."""
    classes = {"AutoProcessor": processor} | _CLASSES.get(model_type or "", {})
    return {auto: f"{Path(SHIM_NAME).stem}.{name}" for auto, name in classes.items()}


def is_ours(model_type: str | None) -> bool:
    return model_type in _CLASSES


def write_shim(folder: str | os.PathLike[str]) -> None:
    message = f"This model needs the qavit-hf package. {install_advice()}"
    Path(folder, SHIM_NAME).write_text(_SHIM.format(message=message), encoding="utf-8")


class InstalledCode:
    """For the classes that the shim names."""

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing. Loading through the shim calls this, and later saves would then copy the class's source."""
