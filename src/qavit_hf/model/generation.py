"""Decoding one batch into answers with their probabilities."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, ProcessorMixin, StoppingCriteriaList

from qavit_hf.model.decoding import TextStoppingCriteria, TokenScoreRecorder, has_raw_scores, truncate_text
from qavit_hf.processing.padding import as_list

# The keyword arguments of `generate`, and `question_strength`.
Options = Mapping[str, Any]

MAX_TOP_K = 100
BRIEF_TOKENS = 32
OPEN_TOKENS = 96
_MAX_EXTRA_CANDIDATES = 64
# Qwen's sampling preset has this penalty, which counts against copying a word of the prompt.
_PRESET_REPETITION_PENALTY = 1.05


@dataclass(frozen=True)
class Answer:
    """`score` is the probability of `token_ids`, the answer's tokens and the one that ends it.

    `truncated` is true if generation stopped before a stop token or stop string, as it does at `max_new_tokens`.
    """

    text: str
    score: float
    token_ids: tuple[int, ...] = ()
    truncated: bool = False


def generate_answers(
    model: PreTrainedModel,
    processor: ProcessorMixin,
    inputs: Mapping[str, Tensor],
    brief: bool,
    top_k: int,
    generate_kwargs: Options,
) -> list[list[Answer]]:
    """Return up to `top_k` distinct answers for each prompt, the likeliest first.

    Decoding is greedy unless `generate_kwargs` say otherwise. A `top_k` above 1 searches with beams. The extra option
    `until` lists strings before which an answer's text ends.
    """
    options = _resolve_options(model, processor, brief, top_k, generate_kwargs)
    groups = _generate(model, processor, inputs, options)
    if top_k == 1:
        return groups
    groups = [_remove_duplicates(group) for group in groups]
    if any(len(group) < top_k for group in groups) and "streamer" not in options:
        # Too many candidates were spellings of one answer. Search once more, wider, for the prompts that fell short.
        count = options["num_return_sequences"] + min(2 * options["num_return_sequences"], _MAX_EXTRA_CANDIDATES)
        wider = {"num_return_sequences": count} | ({"num_beams": count} if options.get("num_beams", 1) > 1 else {})
        pairs = zip(groups, _generate(model, processor, inputs, options | wider), strict=True)
        groups = [group if len(group) >= top_k else _remove_duplicates(group + extra) for group, extra in pairs]
    return [group[:top_k] for group in groups]


def check_top_k(top_k: object) -> None:
    if not isinstance(top_k, Integral) or not 1 <= int(top_k) <= MAX_TOP_K:
        raise ValueError(f"top_k must be an integer from 1 to {MAX_TOP_K}, got {top_k!r}.")


def get_token_limit(model: PreTrainedModel, brief: bool, generate_kwargs: Options) -> int | None:
    """Return the caller's `max_new_tokens`, the model's, or the default; `None` if the caller gave `max_length`."""
    options = flatten_generation_config(generate_kwargs)
    if "max_new_tokens" in options or "max_length" in options:
        return options.get("max_new_tokens")
    return model.generation_config.max_new_tokens or (BRIEF_TOKENS if brief else OPEN_TOKENS)


def derive_token_limit(
    model: PreTrainedModel, processor: ProcessorMixin, brief: bool, generate_kwargs: Options, longest_answer: int
) -> int | None:
    """As `get_token_limit`, but raised to fit an answer of `longest_answer` tokens unless the caller set a limit."""
    limit = get_token_limit(model, brief, generate_kwargs)
    if limit is None or longest_answer < limit or "max_new_tokens" in flatten_generation_config(generate_kwargs):
        return limit
    # The other half of the context is left to the prompt.
    available = (processor.context_tokens or processor.tokenizer.model_max_length) // 2
    return max(limit, min(available, max(OPEN_TOKENS, longest_answer + longest_answer // 4)))


def flatten_generation_config(generate_kwargs: Options) -> dict[str, Any]:
    """Return the options that are not `None`, over the entries of their `generation_config`."""
    options = {name: value for name, value in generate_kwargs.items() if value is not None}
    return options.pop("generation_config").to_diff_dict() | options if "generation_config" in options else options


def _resolve_options(
    model: PreTrainedModel, processor: ProcessorMixin, brief: bool, top_k: int, generate_kwargs: Options
) -> dict[str, Any]:
    options, defaults = flatten_generation_config(generate_kwargs), model.generation_config
    if options.get("num_beams", 1) < 1:
        raise ValueError(f"num_beams must be 1 or more, got {options['num_beams']}.")
    for name in ("return_dict_in_generate", "output_logits", "transformers_version", "_from_model_config"):
        options.pop(name, None)
    if not options.setdefault("do_sample", False) and defaults.do_sample:
        # Disable the host's sampling preset. Any other penalty in the model's config is the user's.
        options = {"temperature": 1.0, "top_p": 1.0, "top_k": 50} | options
        if defaults.repetition_penalty == _PRESET_REPETITION_PENALTY:
            options.setdefault("repetition_penalty", 1.0)
    if (limit := get_token_limit(model, brief, options)) is not None:
        options["max_new_tokens"] = limit
    if options.get("stop_strings", defaults.stop_strings):
        options.setdefault("tokenizer", processor.tokenizer)
    if top_k > 1:
        # Spare candidates make up for those that differ only in case or a full stop.
        candidate_count = 2 * int(top_k) + 2
        if not options["do_sample"]:
            options.setdefault("num_beams", candidate_count)
        if (beam_count := options.get("num_beams", defaults.num_beams) or 1) > 1 or not options["do_sample"]:
            candidate_count = options["num_beams"] = max(beam_count, int(top_k))
            options.setdefault("length_penalty", 0.0)
        options["num_return_sequences"] = candidate_count
    return options


def _generate(
    model: PreTrainedModel, processor: ProcessorMixin, inputs: Mapping[str, Tensor], options: Options
) -> list[list[Answer]]:
    options, recorder = dict(options), TokenScoreRecorder()
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    criteria = list(options.pop("stopping_criteria", ()))
    if until := options.pop("until", ()):
        criteria.append(TextStoppingCriteria(processor.tokenizer, until, start))
    has_custom_stop = bool(criteria)
    settings = model.generation_config.to_diff_dict() | options
    if is_recorded := has_raw_scores(settings):
        options["logits_processor"] = LogitsProcessorList([recorder.read_scores, *options.get("logits_processor", ())])
        criteria.append(recorder.read_candidates)
    options |= {"stopping_criteria": StoppingCriteriaList(criteria), "output_logits": not is_recorded}
    outputs = model.generate(**inputs, **options, return_dict_in_generate=True)
    tokens, beams = outputs.sequences[:, start:], outputs.get("beam_indices")
    for logits, candidates in zip(outputs.get("logits") or (), tokens.T, strict=False):
        recorder.add_step(logits.log_softmax(-1), candidates)
    log_probabilities = recorder.gather_log_probabilities(tokens, beams).tolist()
    lengths = None if beams is None else (beams >= 0).sum(1).tolist()
    stop_ids = set(torch.as_tensor(settings.get("eos_token_id", [])).flatten().tolist())
    stop_strings = as_list(settings.get("stop_strings") or [])

    answers = []
    for row, ids in enumerate(tokens.tolist()):
        # A row that ends early is padded, possibly with the stop token. The model generated none of that.
        if lengths is not None:
            ids = ids[: lengths[row]]
        elif has_custom_stop and (pad_id := settings.get("pad_token_id")) not in stop_ids:
            ids = ids[: max((index + 1 for index, token in enumerate(ids) if token != pad_id), default=1)]
        truncated = True
        for length, token in enumerate(ids, 1):
            if token in stop_ids or any(string in processor.decode(ids[:length]) for string in stop_strings):
                ids, truncated = ids[:length], False
                break
        text = processor.decode([token for token in ids if token not in stop_ids], skip_special_tokens=True).strip()
        score = math.exp(sum(log_probabilities[row][: len(ids)]))
        truncated = truncated and not any(string in text for string in until)
        answers.append(Answer(truncate_text(text, until), score, tuple(ids), truncated))
    group_size = len(answers) // len(inputs["input_ids"])
    groups = [answers[index : index + group_size] for index in range(0, len(answers), group_size)]
    # Under a constraint, a search can find fewer sequences than it has beams.
    return [[answer for answer in group if answer.token_ids] or [Answer("", 0.0)] for group in groups]


def _remove_duplicates(answers: Sequence[Answer]) -> list[Answer]:
    best: dict[str, Answer] = {}
    for answer in sorted(answers, key=lambda answer: -answer.score):
        best.setdefault(answer.text.casefold().removesuffix(".").strip(), answer)
    # An empty answer is returned only as the likeliest one, and never as an alternative.
    return [answer for rank, answer in enumerate(best.values()) if answer.text or rank == 0]
