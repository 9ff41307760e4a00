"""Every change that importing the package makes to transformers' global tables."""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoModelForVisualQuestionAnswering,
    AutoProcessor,
    pipelines,
)

from qavit_hf.cue_vqa.configuration import CueVQAConfig
from qavit_hf.cue_vqa.modeling import CueVQAForQuestionAnswering
from qavit_hf.cue_vqa.processing import CueVQAProcessor
from qavit_hf.hosts.vit_t5 import ViTT5Config
from qavit_hf.model.configuration import QAViTConfig, QAViTVisionConfig
from qavit_hf.model.modeling import QAViTForConditionalGeneration
from qavit_hf.model.vision import QAViTVisionModel
from qavit_hf.pipelines.image_text_to_text import QuestionAwareImageTextPipeline
from qavit_hf.pipelines.visual_question_answering import DEFAULT_HOST, VisualQuestionAnsweringPipeline
from qavit_hf.processing.processor import QAViTProcessor

_TASK, _ALIAS = "visual-question-answering", "vqa"

for _config in (QAViTConfig, QAViTVisionConfig, ViTT5Config, CueVQAConfig):
    AutoConfig.register(_config.model_type, _config)
for _auto in (AutoModel, AutoModelForImageTextToText, AutoModelForMultimodalLM, AutoModelForVisualQuestionAnswering):
    _auto.register(QAViTConfig, QAViTForConditionalGeneration)
AutoModel.register(QAViTVisionConfig, QAViTVisionModel)
for _config in (QAViTConfig, QAViTVisionConfig):
    AutoProcessor.register(_config, QAViTProcessor)
for _auto in (AutoModel, AutoModelForVisualQuestionAnswering):
    _auto.register(CueVQAConfig, CueVQAForQuestionAnswering)
AutoProcessor.register(CueVQAConfig, CueVQAProcessor)

pipelines.PIPELINE_REGISTRY.register_pipeline(
    _TASK,
    VisualQuestionAnsweringPipeline,
    pt_model=(AutoModelForVisualQuestionAnswering, AutoModelForImageTextToText),
    default={"model": (DEFAULT_HOST, "main")},
    type="multimodal",
)
pipelines.PIPELINE_REGISTRY.task_aliases[_ALIAS] = _TASK
# `pipeline` consults its list of removed tasks before its registry.
for _name in (_TASK, _ALIAS):
    pipelines.REMOVED_TASKS.pop(_name, None)
# `pipeline` selects the class before it loads the model. For a stock model, this one constructs the stock class.
pipelines.PIPELINE_REGISTRY.supported_tasks["image-text-to-text"]["impl"] = QuestionAwareImageTextPipeline
