"""Question-aware vision transformers for Hugging Face vision-language models.

Importing the package registers its models with the Auto classes, and the `visual-question-answering` pipeline.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qavit_hf.cue_vqa.building import build_cue_model as build_cue_model
    from qavit_hf.cue_vqa.building import take_members as take_members
    from qavit_hf.cue_vqa.configuration import CueVQAConfig as CueVQAConfig
    from qavit_hf.cue_vqa.modeling import CueVQAForQuestionAnswering as CueVQAForQuestionAnswering
    from qavit_hf.cue_vqa.processing import CueVQAProcessor as CueVQAProcessor
    from qavit_hf.data import load_examples as load_examples
    from qavit_hf.examples import Example as Example
    from qavit_hf.explain import explain_answers as explain_answers
    from qavit_hf.fusion.towers import TowerSpec as TowerSpec
    from qavit_hf.fusion.towers import register_tower as register_tower
    from qavit_hf.hosts import Host as Host
    from qavit_hf.hosts import register_host as register_host
    from qavit_hf.images import load_image as load_image
    from qavit_hf.model.building import assemble as assemble
    from qavit_hf.model.building import retrofit as retrofit
    from qavit_hf.model.configuration import QAViTConfig as QAViTConfig
    from qavit_hf.model.configuration import QAViTVisionConfig as QAViTVisionConfig
    from qavit_hf.model.conversion import convert_checkpoint as convert_checkpoint
    from qavit_hf.model.modeling import QAViTForConditionalGeneration as QAViTForConditionalGeneration
    from qavit_hf.model.vision import QAViTVisionModel as QAViTVisionModel
    from qavit_hf.processing.processor import QAViTProcessor as QAViTProcessor
    from qavit_hf.training.arguments import QAViTTrainingArguments as QAViTTrainingArguments
    from qavit_hf.training.collator import QAViTCollator as QAViTCollator
    from qavit_hf.training.trainer import QAViTTrainer as QAViTTrainer

__version__ = "0.1.0"

# Names load on first use, so that answering a question does not import the Trainer.
_MODULES = {
    "CueVQAConfig": "cue_vqa.configuration",
    "CueVQAForQuestionAnswering": "cue_vqa.modeling",
    "CueVQAProcessor": "cue_vqa.processing",
    "Example": "examples",
    "Host": "hosts",
    "QAViTCollator": "training.collator",
    "QAViTConfig": "model.configuration",
    "QAViTForConditionalGeneration": "model.modeling",
    "QAViTProcessor": "processing.processor",
    "QAViTTrainer": "training.trainer",
    "QAViTTrainingArguments": "training.arguments",
    "QAViTVisionConfig": "model.configuration",
    "QAViTVisionModel": "model.vision",
    "TowerSpec": "fusion.towers",
    "assemble": "model.building",
    "build_cue_model": "cue_vqa.building",
    "convert_checkpoint": "model.conversion",
    "explain_answers": "explain",
    "load_examples": "data",
    "load_image": "images",
    "register_host": "hosts",
    "register_tower": "fusion.towers",
    "retrofit": "model.building",
    "take_members": "cue_vqa.building",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'qavit_hf' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qavit_hf.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]


# The `qavit` executable registers only for the commands that run a model, which keeps the others quick.
if "_qavit_command" not in sys.modules:
    importlib.import_module("qavit_hf.registration")
