"""The design choices of the paper's Table 3, and what `retrofit` and `assemble` accept."""

import json

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import qavit_hf
from tests import tiny
from tests.tiny import PICTURES, QUESTIONS, assert_same, tiny_batch, tiny_host, tiny_model, without_question


def features(model, processor, question, **options):
    inputs = processor(images=PICTURES[0], text=question)
    names = ("pixel_values", "question_input_ids", "question_attention_mask")
    return model.get_image_features(*(inputs[name] for name in names), **options).pooler_output[0]


def reloaded(model, processor, folder, **options):
    model.save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    return hf.AutoModel.from_pretrained(folder), hf.AutoProcessor.from_pretrained(folder)


def save_text_encoder(kind, folder):
    tokenizer = tiny.bert_tokenizer()
    sizes = tiny.TOWER | {"vocab_size": len(tokenizer), "hidden_size": 8, "num_hidden_layers": 1}
    if kind == "bert":
        model = hf.BertForMaskedLM(hf.BertConfig(**sizes))
    else:
        text = sizes | {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
        model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=tiny.TOWER | tiny.SQUARE))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval().bert if kind == "bert" else model.eval().text_model


@pytest.mark.parametrize(
    ("placement", "layers"),
    [("late", [2, 3]), ("early", [0, 1]), ("sparse", [0, 2]), ("all", [0, 1, 2, 3]), ([-1, 1], [1, 3])],
)
def test_placements(placement, layers, tmp_path):
    model, processor = tiny_model("vit_t5", fusion="paper", fusion_layers=placement)
    assert list(model.fusion.gates()) == layers
    assert {f"fusion.layers.{index}.gate" for index in layers} <= tiny.train_steps(model, tiny_batch(processor), 1)
    assert reloaded(model, processor, tmp_path)[0].fusion.gates() == model.fusion.gates()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fusion": "cross"}, ValueError, "residual, paper, none"),
        ({"fusion_layers": "middle"}, ValueError, "late, early, sparse, all"),
        ({"fusion_layers": []}, ValueError, "at least one"),
        ({"fusion_layers": [-9]}, ValueError, "at least one"),
        ({"question_encoder": "encoder"}, ValueError, "decoder-only host has no encoder"),
        ({"question_strength": -1}, ValueError, "0 or more"),
        ({"dtype": torch.bfloat16}, ValueError, "loaded already"),
        ({"fusoin": "paper"}, TypeError, "Unknown option 'fusoin'"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tiny_model("llava", **options)


def test_unsupported_models_get_the_list_of_supported_ones(tmp_path):
    tiny.t5_config(tiny.t5_tokenizer()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"'t5' model question-aware.*blip-2.*llava.*docs/hosts\.md"):
        qavit_hf.retrofit(tmp_path)
    with pytest.raises(ValueError, match="question-aware already"):
        qavit_hf.retrofit(*tiny_model())
    host, processor = tiny_host("vit_t5")
    resnet = hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1]))
    with pytest.raises(ValueError, match=r"Cannot fuse into 'resnet'.*dinov2"):
        qavit_hf.assemble(
            resnet, host.language_model, image_processor=processor.image_processor, tokenizer=processor.tokenizer
        )


@torch.no_grad()
@pytest.mark.parametrize(
    ("options", "ordered"),
    [
        ({}, False),
        ({"question_encoder": "encoder"}, True),
        ({"fusion": "paper"}, True),
        ({"fusion": "paper", "question_encoder": "embeddings"}, False),
    ],
)
def test_only_an_encoder_gives_the_tower_the_order_of_words(options, ordered):
    model, processor = tiny_model("vit_t5", **options)
    swapped = (features(model, processor, question) for question in ("red blue", "blue red"))
    if ordered:
        assert not torch.allclose(*swapped, atol=1e-5)
    else:
        assert_close(*swapped)


@pytest.mark.parametrize("kind", ["bert", "clip"])
@pytest.mark.parametrize("trained_only", [False, True])
def test_a_separate_question_encoder(kind, trained_only, tmp_path):
    encoder = save_text_encoder(kind, tmp_path / "text")
    host = tiny.save_host("llava", tmp_path / "host")
    model, processor = tiny.from_saved_host(host, question_encoder=tmp_path / "text")
    inputs = tiny_batch(processor)
    ids, mask = inputs["question_input_ids"], inputs["question_attention_mask"]
    assert processor.question_tokenizer.decode(ids[0], skip_special_tokens=True).startswith("what colour")
    assert_close(model.encode_question(ids, mask, None).hidden_states, encoder(ids, mask).last_hidden_state)
    assert not [name for name in tiny.train_steps(tiny.open_gates(model), inputs) if "question_model" in name]
    loaded, processor = reloaded(model, processor, tmp_path / "out", trained_only=trained_only)
    assert_same(loaded(**tiny_batch(processor)).logits, model(**inputs).logits)
    vision = qavit_hf.QAViTVisionModel.from_model(model)
    assert_same(
        vision.encode_question(ids, mask, None).hidden_states, model.encode_question(ids, mask, None).hidden_states
    )


def test_a_question_past_clips_77_positions_is_refused(tmp_path):
    save_text_encoder("clip", tmp_path)
    model, processor = tiny_model("vit_t5", question_encoder=tmp_path)
    assert features(model, processor, "red " * processor.max_question_tokens).isfinite().all()
    with pytest.raises(ValueError, match="max_question_tokens"):
        processor(images=PICTURES[0], text="red " * 76)


@torch.no_grad()
def test_a_fixed_prompt_replaces_every_question(tmp_path):
    fixed, processor = reloaded(*tiny_model("vit_t5", fixed_prompt=QUESTIONS[2]), tmp_path)
    expected = features(*tiny_model("vit_t5"), QUESTIONS[2])
    for question in QUESTIONS[:2]:
        assert_close(features(fixed, processor, question), expected)


@pytest.mark.parametrize("name", ["llava", "vit_t5", "blip2_opt", "qwen2_5_vl"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_an_unfrozen_tower_trains_wherever_it_runs(name, dtype, tmp_path):
    model, processor = tiny.from_saved_host(tiny.save_host(name, tmp_path / "host"), train_tower=True, dtype=dtype)
    model.prepare_for_training()
    inputs = tiny_batch(processor)
    model.train()(**inputs).loss.backward()
    tower = dict(model.get_tower().named_parameters())
    assert all((weight.grad is not None) == weight.requires_grad for weight in tower.values())
    assert next(iter(tower.values())).requires_grad
    tiny.train_steps(model, inputs)
    model.prepare_for_inference()
    model.save_pretrained(tmp_path / "out", trained_only=True)
    loaded = hf.AutoModel.from_pretrained(tmp_path / "out", dtype=dtype)
    assert_same(loaded(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("fusion", ["residual", "paper"])
@torch.no_grad()
def test_strength_scales_the_question_and_zero_switches_it_off(fusion, tmp_path):
    model, processor = tiny_model("vit_t5", fusion=fusion, fusion_layers=[3])
    inputs = tiny_batch(processor)
    assert_same(model(**inputs, question_strength=0).logits, model(**without_question(inputs)).logits)
    states = []
    model.get_tower().encoder.layers[3].layer_norm2.register_forward_pre_hook(lambda _, args: states.append(args[0]))
    off, half, full = (features(model, processor, QUESTIONS[0], question_strength=value) for value in (0, 0.5, 1))
    assert_close(states[1], (states[0] + states[2]) / 2)
    assert not torch.allclose(off, full)
    model.save_pretrained(tmp_path)
    assert_same(features(hf.AutoModel.from_pretrained(tmp_path, question_strength=0.5), processor, QUESTIONS[0]), half)


def test_the_embedding_update_reaches_only_the_tower():
    model, processor = tiny_model("vit_t5", embedding_update_rank=2)
    inputs = tiny_batch(processor)
    blind = without_question(inputs)
    assert_same(model(**blind).logits, tiny_model("vit_t5")[0](**blind).logits)
    assert {"fusion.embedding_update.down", "fusion.embedding_update.up"} <= tiny.train_steps(model, inputs)


@pytest.mark.parametrize("name", tiny.BUILDERS)
@torch.no_grad()
def test_a_host_on_disk_gives_the_same_model_as_a_loaded_one(name, tmp_path):
    model, processor = tiny.from_saved_host(tiny.save_host(name, tmp_path))
    expected, expected_processor = tiny_model(name)
    if model.config.host_config.model_type == "qavit_vit_t5":
        model.host.projector.load_state_dict(expected.host.projector.state_dict())
    model.fusion.load_state_dict(expected.fusion.state_dict())
    assert_same(model(**tiny_batch(processor)).logits, expected(**batch_like(processor, expected_processor)).logits)


def batch_like(loaded, processor):
    """`processor`'s batch, on the image backend of `loaded`: a stock host loads with torchvision where it can."""
    settings = processor.image_processor.to_dict()
    processor.host_processor.image_processor = type(loaded.image_processor).from_dict(settings)
    return tiny_batch(processor)


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("smolvlm", ("SmolVLMProcessor", "SmolVLMImageProcessor", "SmolVLMVideoProcessor")),
        ("qwen2_5_vl", ("Qwen2_5_VLProcessor", "Qwen2VLImageProcessor", "Qwen2VLVideoProcessor")),
    ],
)
def test_a_host_that_also_reads_video_needs_no_video_packages(name, classes, tmp_path):
    file = tiny.save_host(name, tmp_path) / "processor_config.json"
    settings = json.loads(file.read_text())
    settings["processor_class"], settings["image_processor"]["image_processor_type"], video = classes
    file.write_text(json.dumps(settings | {"video_processor": {"video_processor_type": video}}))
    _, processor = reloaded(*tiny.from_saved_host(tmp_path), tmp_path / "out")
    assert_same(dict(tiny_batch(processor)), dict(batch_like(processor, tiny_model(name)[1])))


def test_a_limit_on_qwens_pixels_is_saved(tmp_path):
    model, processor = tiny_model("qwen2_5_vl")
    processor.image_processor.size["longest_edge"] = 256
    _, processor = reloaded(model, processor, tmp_path)
    assert processor(images=tiny.picture(size=(99, 99)), text="what?")["image_grid_thw"].tolist() == [[1, 4, 4]]


@pytest.mark.parametrize("stock_padding", [-1, 5, None])
def test_generation_pads_with_the_tokenizers_token(stock_padding):
    host, processor = tiny_host("instructblip_vicuna")
    host.language_model.generation_config.pad_token_id = stock_padding
    assert qavit_hf.retrofit(host, processor)[0].generation_config.pad_token_id == processor.tokenizer.pad_token_id


@torch.no_grad()
def test_llava_without_a_chat_template_uses_its_original_prompt():
    host, stock = tiny_host("llava")
    stock.chat_template = None
    _, processor = qavit_hf.retrofit(host, stock, prompt="{question}")
    expected = stock(images=PICTURES[0], text="USER: <image>\nwhat colour? ASSISTANT:", return_tensors="pt")
    assert_same(processor(images=PICTURES[0], text="what colour?")["input_ids"], expected["input_ids"])
