"""Making a cue model from BERT and training data, and taking members out of an ensemble."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import nn

from qavit_hf.checkpoints import pretrained
from qavit_hf.checkpoints.options import HUB_OPTIONS
from qavit_hf.cue_vqa.configuration import NO_CUE, CueVQAConfig
from qavit_hf.cue_vqa.modeling import CueVQAForQuestionAnswering
from qavit_hf.cue_vqa.pool import answer_pool
from qavit_hf.cue_vqa.processing import CueVQAProcessor
from qavit_hf.data.tasks import load_tasks
from qavit_hf.model.building import check_options, seeded
from qavit_hf.processing.padding import as_list

DEFAULT_BERT = "google-bert/bert-base-uncased"
ENSEMBLE_MEMBERS = 3


def build_cue_model(
    data: Any,
    cues: str | Sequence[str] = (),
    *,
    bert: Any = DEFAULT_BERT,
    layers: int | None = None,
    members: int | None = None,
    max_answers: int = 3000,
    seed: int = 0,
    **options: Any,
) -> tuple[CueVQAForQuestionAnswering, CueVQAProcessor]:
    """Make the second paper's model, or its ensemble. It must be trained before it can answer.

    Args:
        data: The training data, as `QAViTTrainer` takes it. Its commonest answers become the answer pool.
        cues: Of `"ocr"`, `"objects"`, `"reference"` and `"none"`. Each member reads one; by default, none.
        bert: The Hub id or folder of the BERT that each member starts from.
        layers: Keep only BERT's first layers.
        members: How many members each name in `cues` gets; by default one for a single cue, and three for several.
        max_answers: The size of the pool, at most. Other answers are not trained on, and are never given.
        seed: Fixes the new weights, which differ from member to member.
        options: The settings in `CueVQASettings`, such as `max_cue_tokens`; `revision` and other Hub options.
    """
    check_options(options, {*CueVQAProcessor.setting_names(), *HUB_OPTIONS})
    names = as_list(cues or NO_CUE)
    members = (1 if len(set(names)) == 1 else ENSEMBLE_MEMBERS) if members is None else members
    if members < 1 or max_answers < 2:
        raise ValueError(f"members must be 1 or more and max_answers 2 or more, not {members} and {max_answers}.")
    source = pretrained.resolve_source(bert, options)
    text_config = pretrained.read_source_config(source, options)
    if text_config.model_type != "bert":
        raise ValueError(f"{bert} is a {text_config.model_type!r} model, not a BERT such as {DEFAULT_BERT}.")
    if layers is not None:
        if not 1 <= layers <= text_config.num_hidden_layers:
            raise ValueError(f"layers must be from 1 to {text_config.num_hidden_layers} for {bert}, not {layers}.")
        text_config.num_hidden_layers = layers

    answers = answer_pool(itertools.chain(*load_tasks(data, "train").values()), max_answers)
    processor = CueVQAProcessor(
        transformers.AutoTokenizer.from_pretrained(source["name"], **pretrained.get_source_options(source, options)),
        answers,
        text_config.max_position_embeddings,
        cues=[name for name in names if name != NO_CUE],
        **{name: value for name, value in options.items() if name not in HUB_OPTIONS},
    )
    with seeded(seed):
        start = pretrained.load_submodel(
            transformers.BertModel, source, options, torch.float32, config=text_config, add_pooling_layer=False
        )
        config = CueVQAConfig(
            start.config,
            [name for name in names for _ in range(members)],
            processor.cue_extractor.region_width,
            # A local path means nothing to whoever gets the checkpoint.
            {"text_model": source} if source["revision"] else {},
            id2label=dict(enumerate(answers)),
            label2id={answer: index for index, answer in enumerate(answers)},
        )
        model = CueVQAForQuestionAnswering(config)
    model.word_embeddings.load_state_dict(start.get_input_embeddings().state_dict())
    start.set_input_embeddings(None)
    for member in model.members:
        member.get_submodule("bert").load_state_dict(start.state_dict())
    model.processor = processor
    return model.eval(), processor


def take_members(
    model: Any, processor: Any, members: int | str | Sequence[int | str]
) -> tuple[CueVQAForQuestionAnswering, CueVQAProcessor]:
    """Some of an ensemble's members as a model of their own, which shares their weights, with its processor.

    Args:
        members: Places in `model.config.members`, or cue names, each of which stands for all that cue's members.
    """
    if not isinstance(model, CueVQAForQuestionAnswering):
        raise ValueError(f"Only a cue model has members, and this is a {type(model).__name__}.")
    names, chosen = model.config.members, []
    for wanted in as_list(members) or [None]:
        found = [index for index, name in enumerate(names) if wanted in (index, name)]
        if not found:
            known = ", ".join(dict.fromkeys(names))
            raise ValueError(f"There is no member {wanted!r}. Name one from 0 to {len(names) - 1}, or a cue: {known}.")
        chosen += [index for index in found if index not in chosen]
    config = copy.deepcopy(model.config)
    config.members = [names[index] for index in chosen]
    with torch.device("meta"):
        taken = CueVQAForQuestionAnswering(config)
    config.text_config = model.config.text_config
    taken.word_embeddings = model.word_embeddings
    taken.members = nn.ModuleList(model.members[index] for index in chosen)
    taken.training = model.training
    taken.processor = copy.copy(processor)
    taken.processor.update(cues=config.cues)
    return taken, taken.processor
