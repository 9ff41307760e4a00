import base64
import copy
from pathlib import Path

import pytest
from PIL import Image
from transformers import ImageTextToTextPipeline, pipeline
from transformers.pipelines.pt_utils import KeyDataset

from qavit_hf import QAViTCollator, QAViTProcessor
from tests.tiny import picture, tiny_host, tiny_model
from tests.training.runs import captions, examples, make_trainer

IMAGE, OTHER = picture(0), picture(1)
QUESTION = "what is the colour of the sign?"


def both(name):
    model, processor = tiny_model(name)
    processor.trained_with_prompt = True
    return [
        pipeline(task, model=model, processor=processor, max_new_tokens=5) for task in ("image-text-to-text", "vqa")
    ]


@pytest.fixture(scope="module")
def pipes():
    return both("idefics3")


def asking(text=QUESTION, **image):
    return [
        {"role": "user", "content": [{"type": "image", **(image or {"image": IMAGE})}, {"type": "text", "text": text}]}
    ]


@pytest.mark.parametrize("name", ["idefics3", "blip2_t5", "blip_vqa"])
def test_every_form_gives_the_vqa_answer(name):
    chat, vqa = both(name)
    answer = vqa(IMAGE, QUESTION)[0]["answer"]
    plain = [{"input_text": QUESTION, "generated_text": answer}]
    assert chat(IMAGE, text=QUESTION) == chat({"images": [IMAGE], "text": QUESTION}) == plain
    assert chat(images=[[IMAGE], [IMAGE]], text=[QUESTION] * 2) == plain * 2
    assert chat([{"image": IMAGE, "text": QUESTION}]) == [plain]
    assert chat(IMAGE, f"<image> {QUESTION}")[0]["generated_text"] == answer
    assert chat(IMAGE, QUESTION, return_full_text=True)[0]["generated_text"] == f"{QUESTION} {answer}"
    replied = [{"input_text": asking(), "generated_text": [*asking(), {"role": "assistant", "content": answer}]}]
    assert chat(asking()) == chat(text=asking()) == replied
    for several in ([asking()], iter([asking()]), KeyDataset([{"chat": asking()}], "chat")):
        assert list(chat(text=several)) == [replied]
    text_first = [{"role": "user", "content": asking()[0]["content"][::-1]}]
    assert chat(text_first, return_full_text=False)[0]["generated_text"] == answer


def test_transparent_and_rotated_files_are_seen_as_in_a_viewer(pipes, tmp_path):
    chat, vqa = pipes
    exif = Image.Exif()
    exif[0x0112] = 6
    IMAGE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.png", exif=exif)
    clear, white = IMAGE.convert("RGBA"), IMAGE.copy()
    clear.paste((0, 0, 0, 0), (0, 0, 20, 30))
    white.paste((255, 255, 255), (0, 0, 20, 30))
    clear.save(tmp_path / "clear.png")
    for path, seen in [(tmp_path / "rotated.png", IMAGE), (tmp_path / "clear.png", white)]:
        assert vqa(path, QUESTION) == vqa(path, [QUESTION])[0] == vqa(seen, QUESTION)
        encoded = base64.b64encode(path.read_bytes()).decode()
        chats = [asking(path=str(path)), asking(url=path.as_uri()), asking(base64=encoded)]
        chats.append(asking(type="image_url", image_url={"url": f"data:image/png;base64,{encoded}"}))
        answers = [result[0]["generated_text"] for result in chat(chats, return_full_text=False)]
        assert answers == [vqa(seen, QUESTION)[0]["answer"]] * 4


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2_5_vl"])
def test_a_long_chat_beside_a_short_one(name):
    chat, _ = both(name)
    long = [{"role": "system", "content": "be kind"}, *asking(), {"role": "assistant", "content": "red"}]
    long += [*asking("is it blue?", image=picture(2, (20, 50))), {"role": "assistant", "content": "no"}]
    long += [{"role": "user", "content": "how many?"}]
    before = copy.deepcopy(long)
    inputs = chat.processor.apply_chat_template(long, tokenize=True, brief=True)
    assert chat.processor.batch_decode(inputs["question_input_ids"], skip_special_tokens=True) == ["how many?"] * 2
    expected = chat.model.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
    assert chat([asking(), long], return_tensors=True)[1][0]["generated_token_ids"] == expected.tolist()
    assert long == before


@pytest.mark.parametrize(("start", "token", "added"), [("sign", "s", "s"), ("sign", "Ġis", " is"), ("sign ", "a", "a")])
def test_a_prefill_is_continued_as_the_model_wrote_it(pipes, start, token, added):
    chat, _ = pipes
    forced = {"max_new_tokens": 1, "prefix_allowed_tokens_fn": lambda *_: [chat.tokenizer.convert_tokens_to_ids(token)]}
    begun = [*asking(), {"role": "assistant", "content": start}]
    assert chat(begun, **forced)[0]["generated_text"] == [*asking(), {"role": "assistant", "content": start + added}]
    assert chat(begun, return_full_text=False, **forced)[0]["generated_text"] == added
    assert chat(begun, continue_final_message=False)[0]["generated_text"][:-1] == begun
    empty = [*asking(), {"role": "assistant", "content": ""}]
    assert chat(empty)[0]["generated_text"] == chat(asking())[0]["generated_text"]


def test_plain_text_that_marks_several_images_is_one_question(pipes):
    chat, _ = pipes
    messages = asking()
    messages[0]["content"].insert(1, {"type": "image", "image": OTHER})
    (result,) = chat([IMAGE, OTHER], f"<image><image> {QUESTION}")
    assert result["generated_text"] == chat(messages, return_full_text=False)[0]["generated_text"]


def test_the_stock_pipelines_options(pipes):
    chat, _ = pipes
    expected = chat(IMAGE, QUESTION)
    assert chat(IMAGE, QUESTION, do_sample=True, top_k=1, clean_up_tokenization_spaces=False) == expected
    assert len(chat(IMAGE, QUESTION, generate_kwargs={"num_beams": 2, "num_return_sequences": 2})) == 2
    letter = chat.tokenizer.convert_tokens_to_ids("a")
    stopped = chat(IMAGE, QUESTION, stop_sequence="aa", prefix_allowed_tokens_fn=lambda *_: [letter])
    assert stopped[0]["generated_text"] == "aa"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": IMAGE, "text": asking()}, "in its turns"),
        ({"images": [IMAGE], "text": [asking()]}, "in its turns"),
        ({"images": IMAGE}, "question is missing"),
        ({"text": QUESTION}, "image is missing"),
        ({"text": asking(image=None)}, "image is missing"),
        ({"text": [asking(), asking(" ")]}, "Input 1: The question is empty"),
    ],
)
def test_bad_input(pipes, arguments, message):
    with pytest.raises(ValueError, match=message):
        pipes[0](**arguments)


def test_a_host_without_a_chat_format_takes_one_turn():
    with pytest.raises(ValueError, match="no chat format"):
        both("vit_t5")[0]([{"role": "system", "content": "be kind"}, *asking()])


def test_other_models_get_the_stock_pipeline(tmp_path):
    model, processor = tiny_host("llava")
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    loaded = pipeline("image-text-to-text", model=str(tmp_path), max_new_tokens=3)
    assert type(loaded) is ImageTextToTextPipeline
    assert loaded(asking()) == ImageTextToTextPipeline(model=model, processor=processor)(asking(), max_new_tokens=3)


@pytest.mark.parametrize(
    ("turn", "count", "message"),
    [
        ("word " * 200_000, 1, "999,999 characters"),
        ("word " * 900, 1, "user turn"),
        ("word " * 100, 5, "context length"),
    ],
    ids=["megabyte", "one turn", "all turns"],
)
def test_a_chat_over_the_context_length_is_rejected_before_its_image_is_read(pipes, turn, count, message):
    history = [{"role": "user", "content": turn}, {"role": "assistant", "content": "yes"}] * count
    with pytest.raises(ValueError, match=f"{message}.*context_tokens"):
        pipes[0]([*history, *asking(path="missing.png")])


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2_5_vl"])
def test_a_fresh_retrofit_continues_chats_as_its_host_does(name):
    model, processor = tiny_model(name, opened=False)
    chat = pipeline("image-text-to-text", model=model, processor=processor, max_new_tokens=4, return_tensors=True)
    chats, expected = [asking(), [{"role": "user", "content": [{"type": "text", "text": "how many?"}]}]], []
    for messages in chats:
        inputs = processor.apply_chat_template(messages, tokenize=True, add_generation_prompt=True)
        expected.append(model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :].tolist())
    assert [chat(messages)[0]["generated_token_ids"] for messages in chats] == expected
    assert [result[0]["generated_token_ids"] for result in chat(chats)] == expected


@pytest.mark.parametrize(
    ("data", "expected"), [(examples(4), True), (captions(), False)], ids=["questions", "captions"]
)
def test_the_instruction_is_added_if_training_used_it(tmp_path, data, expected):
    make_trainer(tmp_path, data=data, max_steps=1).train()
    chat = pipeline("image-text-to-text", model=str(tmp_path), max_new_tokens=5)
    assert chat(asking()) == chat(asking(), brief=expected) != chat(asking(), brief=not expected)


def test_the_collator_and_earlier_checkpoints_imply_the_instruction(tmp_path):
    _, processor = tiny_model()
    processor.save_pretrained(tmp_path)
    assert not QAViTProcessor.from_pretrained(tmp_path).trained_with_prompt
    assert QAViTCollator(processor).processor.trained_with_prompt
    assert QAViTProcessor.from_pretrained(Path(__file__).parent / "fixtures/format_1/small").trained_with_prompt
