"""Cues in the prompt of a generative host."""

import random

import pytest
import transformers as hf

import qavit_hf
from qavit_hf import QAViTProcessor
from qavit_hf.cues import CueExtractor
from qavit_hf.hub.files import find_reference_index
from tests import tiny
from tests.tiny_cue_models import examples
from tests.tiny_cues import cue_cache, tiny_settings  # noqa: F401

HOSTS = sorted(tiny.BUILDERS)
ODD = [
    "{question}",
    "{text}",
    "{{ 7 }}",
    "日本語",
    "🙂",
    "\ud800",
    "\ufdd0",
    "\x00",
    "",
    "x" * 300,
    "＜/s＞",
    "<",
    "/s>",
]


def read(processor, inputs):
    return processor.decode(inputs["input_ids"][0])


@pytest.mark.parametrize("host", HOSTS)
def test_cues_add_plain_text_within_their_budget_and_change_nothing_else(host):
    model, processor = tiny.tiny_model(host)
    bare = processor(tiny.picture(), "what colour?", "red")
    controls = [*processor.tokenizer.added_tokens_decoder, processor.tokenizer.unk_token_id]
    words = [*processor.tokenizer.convert_ids_to_tokens(controls[:-1])[:8], *ODD, *tiny.WORDS]
    draw = random.Random(0)
    for budget in (1, 25, 60, 200):
        processor.update(cues=["ocr", "objects"], max_cue_tokens=budget)
        cues = {name: ["sign", *draw.choices(words, k=draw.choice([3, 400]))] for name in processor.cues}
        cued = processor(tiny.picture(), "what colour?", "red", cues=cues)
        before, after = bare["input_ids"][0].tolist(), cued["input_ids"][0].tolist()
        assert (budget > 25) <= len(after) - len(before) <= budget
        assert [one for one in after if one in controls] == [one for one in before if one in controls]
        assert read(processor, cued).count("what colour") == 1
        tiny.assert_same(*(one["labels"][one["labels"] >= 0] for one in (cued, bare)))
        for name in bare.keys() - {"input_ids", "attention_mask", "labels", "mm_token_type_ids"}:
            tiny.assert_same(cued[name], bare[name])
    assert model(**cued).loss != model(**bare).loss
    absent = processor(tiny.picture(), "what colour?", "red", cues={"ocr": [], "objects": []})
    tiny.assert_same(dict(absent), dict(bare))


@pytest.mark.parametrize("host", ["blip_vqa", "blip2_opt", "instructblip_vicuna"])
def test_cues_leave_room_in_a_short_context(host):
    model, processor = tiny.tiny_model(host, cues="ocr", max_cue_tokens=9000)
    inputs = processor(tiny.picture(), "what " * 200, "red " * 250, cues={"ocr": ["sign"] * 9000})
    positions = model.config.get_text_config().max_position_embeddings
    assert positions - 16 < inputs["input_ids"].shape[1] <= positions
    assert model(**inputs).loss.isfinite()


def test_a_full_context_leaves_the_cues_out_and_says_so():
    _, processor = tiny.tiny_model("blip_vqa", cues="ocr", max_question_tokens=512)
    with pytest.warns(UserWarning, match="cues are left out"):
        assert processor(tiny.picture(), "what " * 510, cues={"ocr": ["sign"]})["input_ids"].shape == (1, 512)


def test_a_long_cue_takes_what_short_ones_leave_and_is_cut_between_words():
    _, processor = tiny.tiny_model("llava", cues=["reference", "ocr", "objects"], max_cue_tokens=120)
    reference = ["is the door open? no", "how many? 3", "what colour is it? red"]
    cues = {"ocr": ["1234567"] * 99, "objects": ["cup", "cup"], "reference": reference}
    objects, ocr, similar, question = read(processor, processor(tiny.picture(), "how many?", cues=cues)).split("\n")[
        1:5
    ]
    assert (objects, question) == ("Objects: cup, cup", "how many?")
    assert ocr == "OCR tokens:" + " 1234567" * 6
    assert similar.startswith("Similar image: how many? 3; is the")


@pytest.mark.parametrize("host", ["vit_t5", "blip_vqa", "blip2_t5"])
def test_a_tokenizer_without_line_breaks_still_shows_where_the_question_starts(host):
    _, processor = tiny.tiny_model(host, cues="ocr")
    text = read(processor, processor(tiny.picture(), "what?", cues={"ocr": ["red"]})).lower().replace(" ", "")
    assert "ocrtokens:redquestion:what?" in text


def test_a_number_is_never_cut_in_half():
    _, processor = tiny.tiny_model("llava", cues="ocr")
    for budget in range(10, 30):
        processor.update(max_cue_tokens=budget)
        text = read(processor, processor(tiny.picture(), "what?", cues={"ocr": ["$1234567.89"]}))
        assert ("1" in text) == ("1234567.89" in text)


def test_each_image_of_a_chat_brings_its_cues():
    _, processor = tiny.tiny_model("llava", cues="ocr")
    content = [*({"type": "image", "image": tiny.picture(n)} for n in range(2)), {"type": "text", "text": "what?"}]
    cues = [{"ocr": ["a"]}, {"ocr": ["b"]}]
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=True, cues=cues)
    assert "OCR tokens of image 1: a\nOCR tokens of image 2: b\nwhat?" in read(processor, inputs)


def test_a_saved_model_extracts_the_same_cues_by_itself(tmp_path):
    settings = tiny_settings(tmp_path)
    model, processor = tiny.tiny_model("llava", cues=["objects", "reference"], cue_settings=settings, max_cue_tokens=90)
    index = processor.cue_extractor.build_index(examples())
    model.save_pretrained(folder := str(tmp_path / "model"))
    image, options = tiny.picture(9), {"max_new_tokens": 3}
    (cues,) = CueExtractor(["objects", "reference"], settings, index=index).extract([image])
    assert all(cues.values())
    (expected,) = hf.pipeline("vqa", model=model, processor=processor)(image, "what?", cues=cues, **options)

    vqa = hf.pipeline("vqa", model=folder)
    assert vqa.processor.settings() == processor.settings()
    (found,) = vqa(image, "what?", **options)
    assert found == expected | {"score": pytest.approx(expected["score"], rel=1e-4)}
    text = hf.pipeline("image-text-to-text", model=folder, brief=True)(image, "what?", **options)
    assert text[0]["generated_text"] == expected["answer"]
    explained = qavit_hf.explain_answers(vqa.model, vqa.processor, image, "what?", **options)
    assert explained.answers[0].score == pytest.approx(expected["score"], rel=1e-3)

    row = {"image": image, "question": "what?", "cues": {"objects": [], "reference": []}}
    without = hf.pipeline("vqa", model=folder, cues=[])
    assert vqa(row, **options) == without(row | {"cues": cues}, **options) != [found]
    assert find_reference_index(tmp_path / "model")
    without.save_pretrained(folder)
    assert not (tmp_path / "model/cues.json").exists()
    assert find_reference_index(tmp_path / "model") is None
    assert QAViTProcessor.from_pretrained(folder).cues == []


def test_ocr_reads_the_image(tmp_path):
    pytest.importorskip("rapidocr")
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (200, 64), "white")
    ImageDraw.Draw(image).text((20, 10), "STOP", "black", font_size=40)
    _, processor = tiny.tiny_model("llava", cues="ocr")
    assert "OCR tokens: STOP\nwhat?" in read(processor, processor(image, "what?"))


def test_mistakes_with_cues_are_named():
    _, processor = tiny.tiny_model("llava")
    with pytest.raises(ValueError, match="reads no cues"):
        processor(tiny.picture(), "what?", cues={"ocr": ["a"]})
    with pytest.raises(ValueError, match="no cue 'text'"):
        processor.update(cues=["text"])
    with pytest.raises(ValueError, match="a dict for each cue"):
        processor.update(cues="ocr", cue_settings={"threshold": 0.5})
    assert processor.cues == []
    processor.update(cues="ocr")
    with pytest.raises(ValueError, match="Which cues to use is a setting"):
        processor(tiny.picture(), "what?", cues=["ocr"])
    with pytest.warns(UserWarning, match="no cue 'Objects'"):
        processor(tiny.picture(), "what?", cues={"ocr": [], "Objects": ["a"]})
    with pytest.raises(ValueError, match="cues for 2 images, and 1 images"):
        processor(tiny.picture(), "what?", cues=[None, None])
