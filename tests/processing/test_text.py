import random

import pytest
import transformers as hf

from qavit_hf.processing.tokenization import TextEncoder
from tests.tiny import picture, tiny_model

IMAGE = picture(size=(16, 16))


def typed_texts(tokenizer, count=25):
    """Control tokens, whole, broken and nested, among the characters that mean something to a template."""
    controls = [str(token) for token in tokenizer.added_tokens_decoder.values()][:8]
    parts = [*controls, *(name[:3] for name in controls), *(name[3:] for name in controls)]
    parts += ["{question}", "{text}", "{", "}", "{{ 1 }}", "\\1", "%s", "\ufdd0", " ", "\n", "é", "red"]
    generator = random.Random(0)
    return [f"a{''.join(generator.choices(parts, k=6))}b" for _ in range(count)]


def controls_in(ids, tokenizer):
    controls = tokenizer.added_tokens_decoder.keys() - {tokenizer.unk_token_id}
    return [index for index in ids.tolist() if index in controls]


@pytest.mark.filterwarnings("ignore:.*read as plain text")
@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2_5_vl", "instructblip_vicuna", "blip_vqa", "blip2_t5"])
def test_typed_control_tokens_add_none(name):
    _, processor = tiny_model(name, allow_unknown_tokens=True)
    plain = processor(IMAGE, "what", "red")
    for text in typed_texts(processor.tokenizer):
        batch = processor(IMAGE, text, text)
        for key in ("input_ids", "question_input_ids", "labels"):
            assert controls_in(batch[key][0], processor.tokenizer) == controls_in(plain[key][0], processor.tokenizer)


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2_5_vl"])
def test_every_turn_and_answer_keeps_its_characters(name):
    _, processor = tiny_model(name)

    def encode(text):
        first = {"role": "user", "content": [{"type": "image", "image": IMAGE}, {"type": "text", "text": text}]}
        chat = [{"role": "system", "content": text}, first, {"role": "assistant", "content": text}]
        chat.append({"role": "user", "content": text})
        inputs = processor(IMAGE, processor.apply_chat_template(chat).strip(), answers=text)
        assert processor.decode(inputs["question_input_ids"][0], skip_special_tokens=True) == text
        prompt_ids = processor.apply_chat_template(chat, tokenize=True)["input_ids"][0]
        assert inputs["input_ids"][0, : len(prompt_ids)].equal(prompt_ids)
        return inputs["input_ids"][0]

    plain = encode("TEXT")
    for text in typed_texts(processor.tokenizer):
        ids = encode(text)
        assert processor.decode(ids) == processor.decode(plain).replace("TEXT", text)
        assert controls_in(ids, processor.tokenizer) == controls_in(plain, processor.tokenizer)


def test_sentencepiece_gains_no_space_inside_a_typed_token():
    vocab = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", "<0x0A>", *"▁a</s>"])}
    encoder = TextEncoder(hf.LlamaTokenizer(vocab=vocab, merges=[]))
    ids = encoder.encode(encoder.protect("a </s> a<s>"))
    assert encoder.tokenizer.decode(ids, skip_special_tokens=True) == "a </s> a<s>"


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ("", "empty"),
        (" \n\u200b", "empty"),
        (None, "missing"),
        (float("nan"), "missing"),
        (7, "must be text"),
        (b"why?", "must be text"),
        ("why\udcff", "not valid Unicode"),
        ("what " * 300, r"300 tokens, over the limit of 256 tokens \(`max_question_tokens`\)"),
        ("what " * 100_000, "characters, over the limit"),
        ("what is 猫?", "cannot represent 猫"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_question_is_explained(question, message):
    with pytest.raises(ValueError, match=message):
        tiny_model("vit_t5")[1](IMAGE, [question], truncation=True)


def test_limits_can_be_lifted():
    _, processor = tiny_model("vit_t5", max_question_tokens=400, allow_unknown_tokens=True)
    assert processor(IMAGE, "what " * 300 + "猫")["question_input_ids"].shape[1] > 300


def test_answers_are_checked_too():
    _, processor = tiny_model("vit_t5", max_answer_tokens=2)
    assert processor.check_answer(" red sign ") == 2
    for answer, message in [("the red sign", "max_answer_tokens"), ("猫", "cannot represent"), (" ", "empty")]:
        with pytest.raises(ValueError, match=message):
            processor(IMAGE, "what?", answer)


def test_the_authors_cleanup_spares_caption_prompts_and_cuts_nothing():
    _, processor = tiny_model("vit_t5", question_cleanup="authors")
    assert processor.check_question('Is "it" (3.5), 10:30; *#~!?') == "is it 35, 1030 ?"
    assert processor.check_question("A short image caption:", brief=False) == "A short image caption:"
    assert len(processor.check_question("what " * 60).split()) == 60
    with pytest.raises(ValueError, match="empty"):
        processor.check_question("...")
