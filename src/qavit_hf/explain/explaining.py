"""Explaining a model's answers about one image."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel

from qavit_hf.cue_vqa.configuration import CueVQAConfig
from qavit_hf.explain.drawing import draw_figure, overlay
from qavit_hf.explain.geometry import TilePlace, locate_tiles, spread
from qavit_hf.explain.maps import GRAD_CAMS, AnswerMaps, HeatMap, attention_paid, find_words
from qavit_hf.explain.tracing import trace
from qavit_hf.fusion.towers import get_tower_spec, resolve_fusion_layers
from qavit_hf.images import load_image
from qavit_hf.inference.predictor import Predictor
from qavit_hf.inference.requests import Request
from qavit_hf.loss import IGNORE
from qavit_hf.model.configuration import QAViTConfig
from qavit_hf.model.dropout import evaluating
from qavit_hf.processing.chat import Chat
from qavit_hf.processing.padding import as_list
from qavit_hf.processing.processor import QAViTProcessor
from qavit_hf.processing.tokenization import CLEANUPS

# No tower has more patches along a side than this has pixels, and seven maps of a photo would take 300 MB.
_LONGEST_SIDE = 1024


@dataclass(frozen=True, eq=False)
class Explanation:
    """What `explain_answers` found.

    Attributes:
        image: The image, upright, and reduced to at most 1,024 pixels a side. The model got it at full size.
        seen: `(height, width)`, False where preprocessing crops the image away.
        boxes: Each tile's left, top, right and bottom, as shares of the image's sides.
        answers: The maps for each question.
        note: What a reader should know about this model before trusting the maps, if anything. The figure prints it.
    """

    image: Image.Image
    seen: np.ndarray = field(repr=False)
    boxes: tuple[tuple[float, float, float, float], ...]
    answers: tuple[AnswerMaps, ...]
    note: str = ""

    def figure(self, panel_size: int = 224, font: str | os.PathLike[str] | None = None) -> Image.Image:
        """Every map, a row for each question. `font` is a TrueType file, for a script that the default lacks."""
        return draw_figure(self.image, self.seen, self.boxes, self.answers, self.note, panel_size, font)

    def overlay(self, heat_map: HeatMap, size: int = 512) -> Image.Image:
        """One map on the image, `size` pixels along its longer side."""
        return overlay(self.image, self.seen, self.boxes, heat_map, size)[0]


def explain_answers(
    model: PreTrainedModel,
    processor: QAViTProcessor,
    image: Any,
    questions: str | Sequence[str],
    *,
    answers: str | Sequence[str | None] | None = None,
    words: str | Sequence[str | None] | None = None,
    question_off: bool = True,
    grad_cam: str = "elementwise",
    brief: bool = True,
    **generate_kwargs: Any,
) -> Explanation:
    """Answer questions about an image, with Grad-CAM for each answer and the patches' attention to each question.

    ```python
    explanation = explain_answers(model, processor, "street.jpg", ["What does the sign say?", "Who is crossing?"])
    explanation.figure().save("street.png")
    explanation.answers[0].grad_cam["last"].values  # (height, width)
    ```

    Args:
        image: Anything that `load_image` reads.
        answers: For each question, the answer to explain in place of the model's own.
        words: For each question, the part of it whose attention is mapped, such as `"blue sign"`.
        question_off: Also answer with the question hidden from the tower, as in the paper's Figure 1.
        grad_cam: `"elementwise"`, or `"pooled"` for the original form, which averages the gradient over patches.
        brief: Whether the prompt asks for a short answer.
        generate_kwargs: Options of `generate`, `question_strength` included.
    """
    check_explainable(model, processor)
    if grad_cam not in GRAD_CAMS:
        raise ValueError(f"Unknown grad_cam {grad_cam!r}. Use {' or '.join(map(repr, GRAD_CAMS))}.")
    questions = as_list(questions)
    if not questions:
        raise ValueError("Give at least one question.")
    rows = list(
        zip(
            questions,
            _expand_argument(answers, "answers", questions),
            _expand_argument(words, "words", questions),
            strict=True,
        )
    )
    for question, answer, _ in rows:
        processor.check_question(question, brief)
        if answer is not None:
            processor.check_answer(answer)
    image = load_image(image)
    shown = image.copy()
    shown.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))

    with evaluating(model), torch.inference_mode(False), torch.enable_grad():
        tile_regions = locate_tiles(model, processor, image.size)
        mapper = _Mapper(Predictor(model, processor), image, tile_regions, shown.size, grad_cam, brief)
        results = []
        for question, answer, part in rows:
            maps = mapper.compute_maps(question, answer, part, generate_kwargs)
            if question_off and maps.attention:
                off = mapper.compute_maps(question, answer, None, generate_kwargs | {"question_strength": 0})
                maps = replace(maps, question_off=off)
            results.append(maps)
    seen = spread([tile.inside for tile in tile_regions], tile_regions, shown.size) > 0.5
    return Explanation(
        shown, seen, tuple(tile.box for tile in tile_regions), tuple(results), _get_note(model, results[0])
    )


def check_explainable(model: PreTrainedModel, processor: QAViTProcessor) -> None:
    """Raise a `ValueError` unless the model has a tower to map, and a language model that answers from it."""
    if isinstance(model.config, CueVQAConfig):
        raise ValueError("A cue model reads a detector's regions, and has no vision tower to draw heat maps of.")
    if not isinstance(model.config, QAViTConfig) or not isinstance(processor, QAViTProcessor):
        raise ValueError(
            "Pass a whole question-aware model and its processor. `retrofit` makes them from a stock host."
        )


def _get_note(model: PreTrainedModel, maps: AnswerMaps) -> str:
    if not maps.attention:
        return "The question does not reach the tower, so there is nothing to switch off and no attention to map."
    if all(layer.is_untrained() for layer in model.fusion.layers.values()):
        return "The fusion is untrained: the question hardly changes the tower, and the attention to it means nothing."
    return ""


@dataclass(frozen=True)
class _Mapper:
    predictor: Predictor
    image: Image.Image
    tile_regions: Sequence[TilePlace]
    size: tuple[int, int]
    grad_cam: str
    brief: bool

    def compute_maps(
        self, question: str, answer: str | None, words: str | None, options: Mapping[str, Any]
    ) -> AnswerMaps:
        model, processor = self.predictor.model, self.predictor.processor
        chat = Chat.of_question(question, self.image)
        inputs = self.predictor.encode_request(Request(chat, self.brief))
        chosen = None
        if words is not None:
            ids = model.config.fixed_prompt_ids or inputs["question_input_ids"][0].tolist()
            cleans = processor.question_cleanup and self.brief and not model.config.fixed_prompt_ids
            read = CLEANUPS[processor.question_cleanup](words) if cleans else words
            chosen = find_words(read, ids, processor.question_tokenizer or processor.tokenizer)
        if answer is None:
            generated = model.predict_answers(processor, inputs, self.brief, 1, options)[0][0]
            answer, answer_ids = generated.text, list(generated.token_ids)
            if not answer_ids:
                raise ValueError(f"Under these decoding options, the model has no answer to {question!r}.")
        else:
            labels = processor.encode_chats([chat], answers=[answer], brief=self.brief)["labels"]
            answer_ids = labels[labels != IGNORE].tolist()

        entering, attending = _get_stage_layers(model)
        strength = options.get("question_strength")
        traced = trace(model, inputs, answer_ids, strength, set(entering.values()), set(attending.values()))
        grad_cams, attention = {}, {}
        tokens = [tile.tokens for tile in self.tile_regions]
        for stage, index in entering.items():
            tiles = zip(traced.states[index], traced.gradients[index], tokens, strict=True)
            grad_cams[stage] = self._create_heat_map([GRAD_CAMS[self.grad_cam](*tile) for tile in tiles], index - 1)
        for stage, index in attending.items() if traced.attention else ():
            shared = model.fusion.layers[str(index)].shares_softmax
            paid = (attention_paid(tile, chosen, shared) for tile in traced.attention[index])
            attention[stage] = self._create_heat_map([tile[own] for tile, own in zip(paid, tokens, strict=True)], index)
        return AnswerMaps(question, answer, math.exp(traced.log_probability), grad_cams, attention, words)

    def _create_heat_map(self, grids: Sequence[Tensor], layer: int) -> HeatMap:
        return HeatMap(spread(grids, self.tile_regions, self.size), tuple(grid.numpy() for grid in grids), layer)


def _get_stage_layers(model: PreTrainedModel) -> tuple[dict[str, int], dict[str, int]]:
    """By stage: the layer whose input Grad-CAM reads, and the layer whose attention to the question is mapped."""
    config, depth = model.get_tower().config, model.get_tower_depths()[1]
    fused = sorted(map(int, model.fusion.layers))
    # A question-blind model is read where it would be fused by default, so that the two can be compared.
    first = (fused or resolve_fusion_layers("late", get_tower_spec(config).get_layer_count(config), depth))[0]
    # The first fused layer attends from patches that have not met the question yet; the second, from those that have.
    attending = dict(zip(("before", "after"), fused, strict=False)) | ({"last": fused[-1]} if len(fused) > 1 else {})
    return {"before": first, "after": first + 1, "last": depth}, attending


def _expand_argument(values: Any, name: str, questions: Sequence[str]) -> list[Any]:
    values = [None] * len(questions) if values is None else as_list(values)
    if len(values) != len(questions):
        raise ValueError(f"Got {len(values)} {name} for {len(questions)} questions. Give one entry for each.")
    return values
