import functools

import pytest
import torch
from transformers import GenerationConfig

from tests.answers import predict_answers
from tests.tiny import picture, tiny_model

IMAGES = [picture(0), picture(1)]
QUESTIONS = ["what is the colour of the sign?", "how many?"]
built = functools.cache(tiny_model)


@torch.no_grad()
def probability(model, processor, row, ids):
    """By teacher forcing, for one prompt alone."""
    inputs, target = processor(IMAGES[row], QUESTIONS[row]), torch.tensor([ids])
    if model.config.is_encoder_decoder:
        logits = model(**inputs, labels=target).logits
    else:
        inputs["input_ids"] = torch.cat([inputs["input_ids"], target], dim=1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        logits = model(**inputs).logits[:, -len(ids) - 1 : -1]
    return logits.double().log_softmax(-1).gather(-1, target[..., None]).sum().exp().item()


def assert_scores(model, processor, groups):
    for row, group in enumerate(groups):
        for one in group:
            assert one.score == pytest.approx(probability(model, processor, row, one.token_ids), rel=2e-3, abs=0)


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2_5_vl", "blip2_opt", "blip2_t5", "blip_vqa", "vit_t5"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.3}, {"top_k": 3}],
    ids=["greedy", "beams", "sampling", "top_k"],
)
def test_the_score_is_the_answers_probability(name, options):
    model, processor = built(name)
    # Make the first answer end early, so that rows differ in length.
    early = predict_answers(model, processor, IMAGES, QUESTIONS, max_new_tokens=2)[0][0].token_ids[-1]
    torch.manual_seed(0)
    groups = predict_answers(model, processor, IMAGES, QUESTIONS, max_new_tokens=4, eos_token_id=[early, 2], **options)
    assert [len(group) for group in groups] == [options.get("top_k", 1)] * 2
    assert_scores(model, processor, groups)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2, "length_penalty": 0.0}, {"pad_token_id": 2, "eos_token_id": 2}]
)
def test_what_fills_a_row_after_a_stop_string_is_not_scored(options):
    model, processor = built("llava")
    letters = processor.tokenizer.convert_tokens_to_ids(list("abc"))
    start = processor(IMAGES, QUESTIONS)["input_ids"].shape[1]

    def allowed(row, ids):
        return [letters[min(len(ids) - start, 2)]] if row == 0 else letters[:1]

    groups = predict_answers(
        model,
        processor,
        IMAGES,
        QUESTIONS,
        max_new_tokens=5,
        stop_strings="b",
        prefix_allowed_tokens_fn=allowed,
        **options,
    )
    assert [group[0].text for group in groups] == ["ab", "aaaaa"]
    assert len(groups[0][0].token_ids) == 2
    assert_scores(model, processor, groups)


def choosing(processor, choices):
    """A constraint to one of `choices`, for one prompt."""
    start = processor(IMAGES[0], QUESTIONS[0])["input_ids"].shape[1]
    paths = [[*processor.tokenizer.convert_tokens_to_ids(list(choice)), processor.stop_token_id] for choice in choices]

    def allowed(_, ids):
        said = ids[start:].tolist()
        following = {path[len(said)] for path in paths if path[:-1][: len(said)] == said}
        return sorted(following) or [processor.stop_token_id]

    return allowed


@pytest.mark.parametrize(("top_k", "options"), [(3, {}), (3, {"num_beams": 3}), (5, {}), (3, {"do_sample": True})])
def test_top_k_looks_past_spellings_of_one_answer(top_k, options):
    model, processor = built("llava")
    allowed = choosing(processor, ["a", "A", "a.", "A.", "b", "B", "b.", "cd"])
    torch.manual_seed(0)
    options = {"top_k": top_k, "prefix_allowed_tokens_fn": allowed, **options}
    (group,) = predict_answers(model, processor, IMAGES[:1], QUESTIONS[:1], **options)
    assert sorted(one.text.lower().rstrip(".") for one in group) == ["a", "b", "cd"]
    assert [one.score for one in group] == sorted((one.score for one in group), reverse=True)
    assert_scores(model, processor, [group])


def test_a_brief_answer_stays_brief_beside_an_open_one():
    model, processor = built("llava")
    groups = predict_answers(model, processor, IMAGES, QUESTIONS, brief=[False, True], suppress_tokens=[2])
    assert [len(group[0].token_ids) for group in groups] == [96, 32]


def test_a_generation_config_is_read_and_options_override_it():
    model, processor = built("llava")
    config = GenerationConfig(max_new_tokens=2, num_beams=2, num_return_sequences=2)
    groups = predict_answers(model, processor, IMAGES, QUESTIONS, generation_config=config, max_new_tokens=3)
    assert [[len(one.token_ids) for one in group] for group in groups] == [[3, 3], [3, 3]]


def test_decoding_is_greedy_though_the_host_samples():
    model, processor = tiny_model("llava")
    expected = predict_answers(model, processor, IMAGES, QUESTIONS, max_new_tokens=4)
    model.generation_config.update(do_sample=True, temperature=5.0, max_new_tokens=4)
    assert predict_answers(model, processor, IMAGES, QUESTIONS) == expected


def test_only_the_hosts_preset_repetition_penalty_is_disabled():
    model, processor = tiny_model("qwen2_5_vl")
    penalties, generate = [], model.host.generate

    def record_penalty(**options):
        penalties.append(options.get("repetition_penalty", model.generation_config.repetition_penalty))
        return generate(**options)

    def get_applied_penalty(**options):
        predict_answers(model, processor, IMAGES, QUESTIONS, max_new_tokens=1, **options)
        return penalties[-1]

    model.host.generate = record_penalty
    model.generation_config.update(do_sample=True, temperature=1e-6, repetition_penalty=1.05)
    assert get_applied_penalty() == 1.0
    assert get_applied_penalty(repetition_penalty=1.05) == get_applied_penalty(do_sample=True, temperature=1.0) == 1.05
    model.generation_config.repetition_penalty = 1.3
    assert get_applied_penalty() == 1.3
    model.generation_config.update(do_sample=False, temperature=None, repetition_penalty=1.05)
    assert get_applied_penalty() == 1.05


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "blip2_opt", "blip_vqa", "vit_t5"])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"do_sample": True, "temperature": 0.7}, {"do_sample": True, "num_beams": 2}]
)
def test_scoring_retains_no_logits(name, options, monkeypatch):
    model, processor = built(name)
    outputs, generate = [], model.generate
    monkeypatch.setattr(model, "generate", lambda **inputs: outputs.append(generate(**inputs)) or outputs[-1])
    torch.manual_seed(0)
    assert_scores(model, processor, predict_answers(model, processor, IMAGES, QUESTIONS, max_new_tokens=4, **options))
    assert outputs[0].logits is None and outputs[0].scores is None
