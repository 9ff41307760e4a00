"""The processor against the host's own, on chats, rendered prompts, plain text and TRL's collators."""

import copy
import json

import pytest
import torch
import transformers as hf

from qavit_hf import QAViTProcessor
from tests.tiny import picture, tiny_model

IMAGES = [picture(0), picture(1, (20, 50))]
QUESTIONS = ["what is the colour of the sign?", "how many?"]
QUESTION_KEYS = {"question_input_ids", "question_attention_mask"}
CHAT_HOSTS = ["idefics3", "llava", "qwen2_5_vl"]


def create_turn(role, *parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}


def create_processors(name="idefics3"):
    processor = tiny_model(name, max_tiles=None)[1]
    return processor, copy.deepcopy(processor.host_processor)


def decode_questions(processor, inputs):
    return processor.batch_decode(inputs["question_input_ids"], skip_special_tokens=True)


def assert_host_inputs(actual, expected):
    assert actual.keys() - QUESTION_KEYS == expected.keys()
    for name, value in expected.items():
        assert torch.equal(actual[name].to(value), value), name


CHATS = {
    "answered": [create_turn("user", IMAGES[0], "why?"), create_turn("assistant", "red")],
    "text first": [create_turn("system", "the user: is kind"), create_turn("user", "why?", IMAGES[0])],
    "follow-up": [create_turn("user", IMAGES[0], "who?"), create_turn("assistant", "he"), create_turn("user", "why?")],
    "tool": [create_turn("user", IMAGES[0], "why?"), create_turn("assistant", "hm"), create_turn("tool", "7")],
}


@pytest.mark.parametrize("name", CHAT_HOSTS)
@pytest.mark.parametrize("add_generation_prompt", [False, True])
def test_chats_and_their_rendered_prompts_give_the_host_inputs(name, add_generation_prompt):
    processor, host = create_processors(name)
    options = {"add_generation_prompt": add_generation_prompt}
    for chat in CHATS.values():
        prompt = processor.apply_chat_template(chat, **options)
        assert type(prompt) is str and prompt == host.apply_chat_template(chat, **options)
        inputs = processor.apply_chat_template(chat, tokenize=True, **options)
        assert_host_inputs(inputs, host(images=[IMAGES[:1]], text=[prompt], return_tensors="pt"))
        assert decode_questions(processor, inputs) == ["why?"]
        for text in (prompt.strip(), json.loads(json.dumps(prompt))):
            inputs = processor(images=[IMAGES[:1]], text=[text])
            assert_host_inputs(inputs, host(images=[IMAGES[:1]], text=[text], return_tensors="pt"))
            assert decode_questions(processor, inputs) == ["why?"]


def test_a_final_assistant_turn_is_closed_by_default():
    assert create_processors()[0].apply_chat_template(CHATS["answered"]).endswith("red<end_of_utterance>\n")


@pytest.mark.parametrize("name", CHAT_HOSTS)
def test_inputs_without_images_are_the_host_inputs(name):
    processor, host = create_processors(name)
    chats = [[create_turn("user", question)] for question in QUESTIONS]
    options = {"tokenize": True, "return_dict": True, "return_tensors": None, "processor_kwargs": {"padding": False}}
    assert dict(processor.apply_chat_template(chats, **options)) == dict(host.apply_chat_template(chats, **options))
    assert dict(processor(text=QUESTIONS, return_tensors=None)) == dict(host(text=QUESTIONS))


def test_a_batch_mixes_rows_with_and_without_images():
    processor, _ = create_processors()
    chats = [[create_turn("user", "who?")], [create_turn("user", *IMAGES, "why?")], [create_turn("user", IMAGES[0])]]
    expected = processor.apply_chat_template(chats, tokenize=True)
    assert decode_questions(processor, expected) == ["why?", "why?", ""]
    actual = processor(images=[[], IMAGES, IMAGES[:1]], text=processor.apply_chat_template(chats))
    torch.testing.assert_close(dict(actual), dict(expected))
    assert QUESTION_KEYS.isdisjoint(processor.apply_chat_template(chats[2], tokenize=True))


def test_a_prompt_in_another_format_needs_its_question():
    processor, host = create_processors()
    inputs = processor(IMAGES[0], "<image>why? red", question="why?")
    assert_host_inputs(inputs, host(images=IMAGES[:1], text="<image>why? red", return_tensors="pt"))
    assert decode_questions(processor, inputs) == ["why?"]
    with pytest.raises(ValueError, match="`question=`"):
        processor(IMAGES[0], "<image>why? red", add_special_tokens=False)
    with pytest.warns(UserWarning, match="read as plain text"):
        assert decode_questions(processor, processor(IMAGES[0], "<image>why?")) == ["<image>why?"]


def test_template_options_and_assistant_masks_are_the_host_results():
    processor, host = create_processors()
    template = "{{ greeting }}" + host.chat_template.replace(
        "{{ c.text }}",
        "{% if m.role == 'assistant' %}{% generation %}{{ c.text }}{% endgeneration %}"
        "{% else %}{{ c.text }}{% endif %}",
    )
    chat = [create_turn("user", "who?"), create_turn("assistant", "he"), create_turn("user", IMAGES[0], "why?")]
    chat.append(create_turn("assistant", "the sign"))
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "return_assistant_tokens_mask": True}
    options |= {"chat_template": template, "greeting": "hello", "tools": None}
    inputs = processor.apply_chat_template(chat, **options)
    assert_host_inputs(inputs, host.apply_chat_template(chat, **options))
    assert processor.decode(inputs["input_ids"][inputs["assistant_masks"].bool()]) == "hethe sign"


def test_truncation_cuts_a_chat_but_never_its_image():
    processor, _ = create_processors()
    options = {"conversation": CHATS["answered"], "tokenize": True, "return_dict": False, "truncation": True}
    ids = processor.apply_chat_template(**options)
    assert processor.apply_chat_template(**options, max_length=ids.shape[1] - 3).equal(ids[:, :-3])
    with pytest.raises(ValueError, match="truncate the image tokens"):
        processor.apply_chat_template(**options, max_length=20)


def test_cues_enter_a_rendered_prompt_as_they_enter_a_bare_question():
    _, processor = tiny_model("llava", cues="ocr")
    prompt = processor.apply_chat_template([create_turn("user", IMAGES[0], "why?")], brief=True)
    actual, expected = (processor(IMAGES[0], text, cues={"ocr": ["stop"]}) for text in (prompt, "why?"))
    torch.testing.assert_close(dict(actual), dict(expected))


@pytest.mark.parametrize("name", CHAT_HOSTS)
@pytest.mark.parametrize("layout", ["messages", "prompt-completion", "preference"])
def test_trl_collators_get_the_host_inputs_and_the_questions(name, layout):
    pytest.importorskip("trl")
    from trl.trainer.dpo_trainer import DataCollatorForVisionPreference
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    def collate(processor):
        rows = []
        for image, question in zip(IMAGES, QUESTIONS, strict=True):
            prompt = [{"role": "user", "content": question}]
            chosen, rejected = ([{"role": "assistant", "content": text}] for text in ("red", "blue sign"))
            columns = {
                "messages": {"messages": prompt + chosen},
                "prompt-completion": {"prompt": prompt, "completion": chosen},
                "preference": {"prompt": prompt, "chosen": chosen, "rejected": rejected},
            }
            rows.append({"images": [image]} | columns[layout])
        collator = DataCollatorForVisionPreference if layout == "preference" else DataCollatorForVisionLanguageModeling
        return collator(processor, max_length=1024)(rows)

    processor, host = create_processors(name)
    batch = collate(processor)
    assert_host_inputs(batch, collate(host))
    assert decode_questions(processor, batch) == QUESTIONS * (2 if layout == "preference" else 1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 48}}),
        ("qwen2_5_vl", {"size": {"shortest_edge": 64, "longest_edge": 300}}),
        ("qwen2_5_vl", {"max_pixels": 300}),
        ("llava", {"do_normalize": False}),
    ],
)
def test_image_options_apply_on_loading_and_in_a_call(name, options, tmp_path):
    _, processor = tiny_model(name)
    image = picture(0, (200, 200))
    processor.save_pretrained(tmp_path / "first")
    expected = hf.AutoImageProcessor.from_pretrained(tmp_path / "first", backend="pil", **options)(
        image, return_tensors="pt"
    )
    before = processor(image, "why?")["pixel_values"]
    assert not before.equal(expected["pixel_values"])
    loaded = hf.AutoProcessor.from_pretrained(tmp_path / "first", **options)
    loaded.save_pretrained(tmp_path / "second")
    reloaded = QAViTProcessor.from_pretrained(tmp_path / "second")
    for inputs in (loaded(image, "why?"), reloaded(image, "why?"), processor(image, "why?", **options)):
        assert inputs["pixel_values"].equal(expected["pixel_values"])
    assert processor(images=image)["pixel_values"].equal(before)


def test_the_image_splitting_attribute_and_max_tiles_agree():
    processor, _ = create_processors()
    processor.image_processor.do_image_splitting = False
    assert processor(IMAGES[0], "why?")["pixel_values"].shape[1] == processor.settings()["max_tiles"] == 1
    processor.update(max_tiles=5)
    assert processor(IMAGES[0], "why?")["pixel_values"].shape[1] == 5


def test_loading_applies_or_rejects_every_option(tmp_path):
    create_processors()[0].save_pretrained(tmp_path)
    processor = hf.AutoProcessor.from_pretrained(tmp_path, padding_side="right", truncation_side="left")
    assert processor(IMAGES, QUESTIONS)["attention_mask"][:, 0].all()
    assert processor.tokenizer.truncation_side == "left"
    with pytest.raises(TypeError, match="'max_tile'"):
        hf.AutoProcessor.from_pretrained(tmp_path, max_tile=1)
    with pytest.raises(ValueError, match="contradicts max_tiles=5"):
        hf.AutoProcessor.from_pretrained(tmp_path, do_image_splitting=False, max_tiles=5)


def test_the_private_transformers_function_still_lists_template_variables():
    from transformers.utils.chat_template_utils import _get_template_variables

    template = "{% for turn in messages %}{% generation %}{{ greeting }}{{ turn }}{% endgeneration %}{% endfor %}"
    assert set(_get_template_variables(template)) == {"messages", "greeting"}
