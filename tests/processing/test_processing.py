import copy
import json
import pickle

import numpy as np
import pytest
import torch
import transformers as hf

from qavit_hf import QAViTProcessor, retrofit
from qavit_hf.hosts.vit_t5 import ViTT5Processor
from tests.tiny import BUILDERS, picture, tiny_host, tiny_model

QUESTIONS = ["what is the colour of the sign?", "how many?"]
IMAGES = [picture(0), picture(1, (20, 50))]


def processor_of(name="idefics3", **settings):
    return tiny_model(name, **settings)[1]


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert torch.equal(found[name], expected[name]), name


def assert_as_stock(processor, images, questions):
    stock = copy.deepcopy(processor.host_processor)
    texts = [processor.prompt.replace("{question}", question) for question in questions]
    nested = images
    if stock.chat_template:
        chats = [[user(image, text)] for image, text in zip(images, texts, strict=True)]
        texts, nested = stock.apply_chat_template(chats, add_generation_prompt=True), [[image] for image in images]
    found = processor(images=images, text=questions)
    for row, text in enumerate(texts):
        expected = stock(images=nested[row : row + 1], text=[text], return_tensors="pt")
        for prefix in ("", "qformer_") if "qformer_input_ids" in expected else ("",):
            ids = found[f"{prefix}input_ids"][row][found[f"{prefix}attention_mask"][row].bool()]
            assert ids.tolist() == expected[f"{prefix}input_ids"][0].tolist()
    expected = stock(images=nested, text=texts, padding=True, return_tensors="pt")
    for name in {"pixel_values", "pixel_attention_mask", "image_grid_thw"} & expected.keys():
        assert torch.equal(found[name].to(expected[name]), expected[name]), name


@pytest.mark.parametrize("name", sorted(BUILDERS))
def test_tensors_are_the_stock_processors(name):
    assert_as_stock(processor_of(name, max_tiles=None), IMAGES, QUESTIONS)


def pretrained(name):
    if "t5" in name:
        stock = ViTT5Processor(hf.ViTImageProcessorPil(), hf.AutoTokenizer.from_pretrained(name))
        return QAViTProcessor(stock, "qavit_vit_t5", True, stock.tokenizer.eos_token_id)
    stock = hf.AutoProcessor.from_pretrained(name)
    if "blip" in name:
        return QAViTProcessor(stock, "blip", True, stock.tokenizer.sep_token_id)
    return QAViTProcessor(stock, "idefics3", False, stock.tokenizer.eos_token_id)


@pytest.mark.weights
@pytest.mark.filterwarnings("ignore:.*read as plain text")
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolVLM-256M-Instruct", "google/flan-t5-small", "Salesforce/blip-vqa-base"]
)
def test_pretrained_processors(name, tmp_path):
    pretrained(name).save_pretrained(tmp_path)
    processor = QAViTProcessor.from_pretrained(tmp_path, allow_unknown_tokens=True)
    assert_as_stock(processor, [picture(0, (560, 125)), picture(1, (100, 500))], ["Is it 3.5 or -2?", "Café's name?"])
    assert not any("/huggingface/" in file.read_text() for file in tmp_path.glob("*config.json"))
    tokenizer = processor.tokenizer
    controls = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    controls -= {tokenizer.unk_token_id}
    processor.update(max_tiles=1, max_question_tokens=4000)
    typed = "".join(str(token) for token in tokenizer.added_tokens_decoder.values())
    plain, odd = (processor(picture(), text, text)["input_ids"][0].tolist() for text in ("what", typed[:250]))
    assert [index for index in odd if index in controls] == [index for index in plain if index in controls]
    assert not controls.intersection(processor(picture(), typed)["question_input_ids"][0, 1:-1].tolist())


def test_a_decoders_labels_are_the_answer_and_its_end():
    processor = processor_of()
    batch = processor(IMAGES, QUESTIONS, [["red", "blue", "red"], "7"])
    answers = [processor.decode(row[row >= 0]) for row in batch["labels"]]
    assert answers == [f" {answer}<end_of_utterance>" for answer in ("red", "blue", "7")]
    assert torch.equal(batch["labels"][batch["labels"] >= 0], batch["input_ids"][batch["labels"] >= 0])
    assert batch["answer_index"].tolist() == [0, 0, 1]
    assert batch["answer_weights"].tolist() == pytest.approx([2 / 3, 1 / 3, 1])
    prompt = batch["input_ids"][2][(batch["labels"][2] < 0) & batch["attention_mask"][2].bool()]
    assert torch.equal(prompt, processor(IMAGES[1], QUESTIONS[1])["input_ids"][0])


@pytest.mark.parametrize(
    ("name", "configured", "expected"), [("instructblip_vicuna", "<s>", "</s>"), ("blip2_opt", "Ċ", "Ċ")]
)
def test_answers_and_generation_share_a_valid_stop_token(name, configured, expected, tmp_path):
    host, stock = tiny_host(name)
    configured_id, expected_id = stock.tokenizer.convert_tokens_to_ids([configured, expected])
    host.config.text_config.eos_token_id = host.language_model.generation_config.eos_token_id = configured_id
    retrofit(host, stock)[0].save_pretrained(tmp_path)
    model, processor = hf.AutoModel.from_pretrained(tmp_path), QAViTProcessor.from_pretrained(tmp_path)
    assert processor(IMAGES[0], "why?", "red")["labels"][0, -1] == expected_id
    inputs = processor(IMAGES[0], "why?")
    output = model.generate(**inputs, max_new_tokens=4, prefix_allowed_tokens_fn=lambda *_: [expected_id])
    assert output[0, inputs["input_ids"].shape[1] :].tolist() == [expected_id]


def test_an_encoder_decoders_labels_are_the_tokenizers():
    processor = processor_of("vit_t5")
    expected = processor.tokenizer(["red sign", "7"], padding=True, return_tensors="pt")["input_ids"]
    assert torch.equal(processor(IMAGES, QUESTIONS, ["red sign", "7"])["labels"], expected.where(expected != 0, -100))


def test_any_collection_is_a_batch():
    processor = processor_of()
    images = [picture(0), picture(1)]
    expected = processor(images, QUESTIONS, ["red", "7"])
    assert_equal(processor(np.stack(images), np.array(QUESTIONS), np.array(["red", "7"])), expected)
    assert_equal(processor([[image] for image in images], tuple(QUESTIONS), ("red", ["7"])), expected)
    assert_equal(processor(images[0], QUESTIONS), processor([images[0]] * 2, QUESTIONS))
    assert_equal(processor(images, "why?"), processor(images, ["why?"] * 2))
    assert isinstance(processor(images, QUESTIONS, return_tensors="np")["input_ids"], np.ndarray)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": IMAGES * 2}, "4 images for 2 questions"),
        ({"images": None, "answers": ["red", "7"]}, "image is missing"),
        ({"images": [None, None]}, "image is missing"),
        ({"images": [], "text": []}, "0 images"),
        ({"answers": ["red"]}, "1 answers for 2"),
        ({"answers": ["red", []]}, "answer is missing"),
        ({"answers": ["red", 7]}, "must be text"),
        ({"brief": [True]}, "1 values of `brief`"),
        ({"truncation": True, "max_length": 20}, "never truncates"),
        ({"padding": "max_length"}, "needs `max_length`"),
    ],
)
def test_bad_calls(arguments, message):
    with pytest.raises(ValueError, match=message):
        processor_of()(**{"images": IMAGES, "text": QUESTIONS} | arguments)


@pytest.mark.parametrize("name", ["llava", "vit_t5"])
def test_habitual_tokenizer_arguments(name):
    model, processor = tiny_model(name)
    arguments = (IMAGES, QUESTIONS, ["red", "blue sign"])
    expected = processor(*arguments)
    assert_equal(processor(*arguments, padding=True, truncation=True, max_length=512), expected)
    assert_equal(processor(*arguments, text_kwargs={"padding": "longest"}, add_special_tokens=False), expected)
    assert processor(*arguments, pad_to_multiple_of=64)["input_ids"].shape[1] % 64 == 0
    wide = processor(*arguments, padding="max_length", max_length=150, padding_side="right")
    assert wide["attention_mask"].shape[1] == 150 and wide["attention_mask"][:, 0].all()
    torch.testing.assert_close(model(**wide).loss, model(**expected).loss)
    with pytest.raises(TypeError, match=r"'max_tile'.*max_tiles"):
        processor(*arguments, max_tile=1)


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2_5_vl", "blip2_opt", "vit_t5"])
@pytest.mark.parametrize("brief", [True, False])
def test_both_chat_idioms_apply_the_prompt_once(name, brief):
    processor = processor_of(name)
    expected = processor(IMAGES, QUESTIONS, brief=brief)
    chats = [[user(IMAGES[0], QUESTIONS[0])], [user(IMAGES[1], QUESTIONS[1])]]
    habits = {"add_generation_prompt": True, "brief": brief}
    tensors = {"return_tensors": "pt", "padding": True}
    assert_equal(processor.apply_chat_template(chats, tokenize=True, return_dict=True, **habits, **tensors), expected)
    prompts = processor.apply_chat_template(chats, tokenize=False, **habits)
    assert_equal(processor(text=prompts, images=[[image] for image in IMAGES], brief=brief, **tensors), expected)
    assert_equal(processor(IMAGES, json.loads(json.dumps(prompts)), brief=brief), expected)


@pytest.mark.parametrize(
    "ending", [{"add_generation_prompt": True}, {"add_generation_prompt": False}, {"continue_final_message": True}]
)
def test_a_long_chat_is_the_stock_processors(ending):
    processor = processor_of(max_tiles=None)
    chat = [
        {"role": "system", "content": [{"type": "text", "text": "be kind"}]},
        user("left:", IMAGES[0], "right:", IMAGES[1], "what is red?"),
        {"role": "assistant", "content": [{"type": "text", "text": "the sign"}]},
    ]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", **ending}
    found = processor.apply_chat_template(chat, brief=False, **options)
    assert torch.equal(found["input_ids"], processor.host_processor.apply_chat_template(chat, **options)["input_ids"])
    assert processor.batch_decode(found["question_input_ids"]) == ["left:\nright:\nwhat is red?"] * 2
    assert processor.apply_chat_template(chat, brief=True, **ending).count("red?\nGive a very brief answer.") == 1


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([user(IMAGES[0], "why?"), {"content": "red"}], "needs a role"),
        ([user(IMAGES[0], "why? " * 300)], "max_question_tokens"),
        ([{"role": "user", "content": None}], "content"),
        ([{"role": "user", "content": ["why?"]}], "'type'"),
        ([{"role": "user", "content": [{"type": "video"}]}], "video"),
        ([user(IMAGES[0], "a\ud800"), user("why?")], "not valid Unicode"),
        ("why?", "list of messages"),
    ],
)
def test_bad_chats(chat, message):
    with pytest.raises(ValueError, match=message):
        processor_of().apply_chat_template(chat, tokenize=True)


@pytest.mark.parametrize(
    ("settings", "size", "tiles"),
    [
        ({}, (16, 16), 1),
        ({}, (640, 480), 5),
        ({"max_tiles": 1}, (640, 480), 1),
        ({"max_tiles": 5}, (16, 16), 5),
        ({"max_tiles": 17, "upscale": False}, (32, 32), 5),
        ({"max_tiles": None}, (16, 16), 17),
        ({}, (5000, 1), 5),
        ({}, (3, 5000), 5),
        ({}, (1, 1), 1),
        ({}, (4200, 3000), 5),
    ],
)
def test_tiling_is_saved(settings, size, tiles, tmp_path):
    model, processor = tiny_model(**settings)
    processor.save_pretrained(tmp_path)
    inputs = hf.AutoProcessor.from_pretrained(tmp_path)(picture(size=size), "why?")
    assert inputs["pixel_values"].shape[1] == tiles
    assert model(**inputs).logits.isfinite().all()


@pytest.mark.parametrize("name", ["idefics3", "llava", "instructblip_t5", "blip_vqa", "qwen2_5_vl", "vit_t5"])
def test_copies_give_the_same_tensors(name, tmp_path):
    processor = processor_of(name, prompt="answer: {question}", max_question_tokens=40)
    processor.save_pretrained(tmp_path / "first")
    QAViTProcessor.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert not any(str(tmp_path) in file.read_text() for file in (tmp_path / "second").rglob("*.json"))
    reloaded = hf.AutoProcessor.from_pretrained(tmp_path / "second")
    for other in (reloaded, copy.deepcopy(processor), pickle.loads(pickle.dumps(reloaded))):
        assert other.settings() == processor.settings()
        assert_equal(other(IMAGES, QUESTIONS, ["red", "7"]), processor(IMAGES, QUESTIONS, ["red", "7"]))


def test_a_new_chat_template_is_used_and_saved(tmp_path):
    processor = processor_of()
    processor.chat_template = "hello " + processor.chat_template
    processor.save_pretrained(tmp_path)
    assert QAViTProcessor.from_pretrained(tmp_path).apply_chat_template([user(IMAGES[0], "why?")]).startswith("hello")


@pytest.mark.parametrize(
    "setting", [{"prompt": "why"}, {"max_tiles": 0}, {"max_question_tokens": None}, {"question_cleanup": "x"}, {"x": 1}]
)
def test_a_bad_setting_changes_nothing(setting):
    processor = processor_of()
    before = processor.settings()
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        processor.update(**setting)
    assert processor.settings() == before


def test_a_placeholder_in_the_prompt_setting_is_explained():
    with pytest.raises(ValueError, match="2 image placeholders for 1"):
        processor_of(prompt="<image>{question}")(IMAGES[0], "why?")


def test_questions_encode_alone_as_they_do_in_a_batch():
    _, processor = tiny_model("llava", question_cleanup="authors")
    questions = ["What IS this.", "how many are there?"]
    batch, alone = processor(images=picture(), text=questions), processor.encode_questions(questions)
    assert set(alone) == {"question_input_ids", "question_attention_mask"}
    assert all(batch[name].equal(tensor) for name, tensor in alone.items())
