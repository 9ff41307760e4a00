import json
import random

import pytest
import torch
import transformers as hf

import qavit_hf
from qavit_hf import CueVQAForQuestionAnswering, CueVQAProcessor, take_members
from qavit_hf.cues.objects import ObjectCue
from qavit_hf.hub.files import find_reference_index
from tests import tiny
from tests.tiny_cue_models import examples, save_bert, tiny_cue_model

ALL = ["none", "ocr", "objects", "reference"]
OCR = [{"ocr": ["red", "sign"]}, {"ocr": []}, {"ocr": ["3"] * 9}]


def batch(processor, **options):
    return processor(tiny.PICTURES, tiny.QUESTIONS, **{"cues": OCR} | options)


def test_members_start_from_berts_first_layers_with_heads_of_their_own(parts):
    model, _ = tiny_cue_model(parts, ["ocr", "objects"], layers=1)
    bert = hf.BertModel.from_pretrained(save_bert(parts))
    assert model.config.members == ["ocr"] * 3 + ["objects"] * 3
    tiny.assert_same(model.get_input_embeddings().weight, bert.get_input_embeddings().weight)
    for member in model.members:
        (layer,) = member.bert.encoder.layer
        tiny.assert_same(layer.state_dict(), bert.encoder.layer[0].state_dict())
    assert len({member.classifier[0].weight.sum().item() for member in model.members}) == 6
    tiny.assert_same(tiny_cue_model(parts, ["ocr", "objects"], layers=1)[0].state_dict(), model.state_dict())


def test_a_member_computes_what_the_stock_bert_does(parts):
    model, processor = tiny_cue_model(parts, "ocr")
    (member,), inputs = model.members, processor(tiny.picture(), "what?", cues={"ocr": ["red"]})
    inputs["region_mask"].zero_()
    pair = processor.tokenizer("what?", "red", return_tensors="pt")
    bert = hf.BertModel.from_pretrained(save_bert(parts))
    states = bert(**pair, output_hidden_states=True).hidden_states[-2]
    summary = states[pair["token_type_ids"] == 0].mean(0)[None, None]
    hide_summary = torch.zeros(1, 1, 1, 1 + states.shape[1]).index_fill(-1, torch.tensor(0), -torch.inf)
    read = bert.encoder.layer[-1](torch.cat([summary, states], 1), hide_summary)[:, 0]
    torch.testing.assert_close(model(**inputs).member_logits[0], member.classifier(read))


def test_the_loss_is_that_of_soft_targets_over_the_pool(parts):
    model, processor = tiny_cue_model(parts, "ocr", members=2, max_answers=3)
    assert model.config.answers == ["red", "3", "the sign"]
    outputs = model(**batch(processor, answers=[["RED", "red", "3", "blue"], "blue", "the  sign"]))
    targets = torch.tensor([[0.5, 0.25, 0], [0, 0, 0], [0, 0, 1]])
    expected = -(outputs.member_logits.log_softmax(-1) * targets).sum() / targets.sum() / 2
    torch.testing.assert_close(outputs.loss, expected)
    assert model(**batch(processor, answers=["blue"] * 3)).loss == 0


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_an_absent_cue_is_masked_in_every_layer(parts, attention):
    model, processor = tiny_cue_model(parts, "ocr")
    model.set_attn_implementation(attention)
    blind, _ = tiny_cue_model(parts)
    inputs = batch(processor)
    inputs["ocr_input_ids"][1] = 9
    with_cue, without = model(**inputs).logits, blind(**inputs).logits
    torch.testing.assert_close(with_cue[1], without[1])
    assert not torch.allclose(with_cue[0], without[0], atol=1e-3)


def test_scores_ignore_batch_neighbours_and_the_order_of_regions(parts):
    model, processor = tiny_cue_model(parts, ALL, members=1)
    draw = random.Random(0)
    torch.manual_seed(0)
    images = [tiny.picture(n) for n in range(6)]
    questions = [" ".join(draw.choices(tiny.WORDS, k=draw.randint(1, 50))) for _ in images]
    cues = [{"ocr": draw.choices(tiny.WORDS, k=draw.choice([0, 3, 500]))} for _ in images]
    inputs = processor(images, questions, cues=cues)
    together = model(**inputs).logits
    alone = [model(**processor(*one[:2], cues=one[2])).logits[0] for one in zip(images, questions, cues, strict=True)]
    torch.testing.assert_close(together, torch.stack(alone))
    # The tiny detector's regions are nearly alike.
    inputs |= {name: torch.rand_like(inputs[name]) for name in ("region_features", "region_boxes")}
    together = model(**inputs).logits
    reordered = {name: inputs[name].flip(1) for name in ("region_features", "region_boxes")}
    torch.testing.assert_close(model(**dict(inputs) | reordered).logits, together)
    for name, changed in reordered.items():
        assert not torch.allclose(model(**dict(inputs) | {name: changed}).logits, together, atol=1e-3)


def test_a_cue_stays_text_within_its_budget(parts):
    _, processor = tiny_cue_model(parts, "ocr", max_cue_tokens=30)
    words = ["[SEP]", "[MASK]", "日本", "\ud800", "［PAD］", *["sign"] * 99]
    (ids,) = processor(tiny.picture(), "what?", cues={"ocr": words})["ocr_input_ids"].tolist()
    assert len(ids) == 30 and ids[-1] == processor.tokenizer.sep_token_id
    assert set(ids[:-1]).isdisjoint(processor.tokenizer.all_special_ids)


def test_the_ensemble_averages_members_that_can_be_taken_out(parts, tmp_path):
    model, processor = tiny_cue_model(parts, ALL, members=2)
    alone = []
    for index, name in enumerate(model.config.members):
        member, own = take_members(model, processor, index)
        assert own.cues == ([] if name == "none" else [name])
        alone.append(member(**batch(own, cues=OCR if own.cues else None)).logits.exp())
    torch.testing.assert_close(model(**batch(processor)).logits.exp(), torch.stack(alone).mean(0))
    take_members(model, processor, ["ocr", 0])[0].save_pretrained(tmp_path)
    assert find_reference_index(tmp_path) is None
    loaded = hf.AutoModel.from_pretrained(tmp_path)(**batch(hf.AutoProcessor.from_pretrained(tmp_path)))
    torch.testing.assert_close(loaded.logits.exp(), (alone[2] + alone[3] + alone[0]) / 3)
    with pytest.raises(ValueError, match="Name one from 0 to 7, or a cue: none, ocr"):
        take_members(model, processor, 8)


@pytest.mark.parametrize("auto", [hf.AutoModel, hf.AutoModelForVisualQuestionAnswering])
def test_saving_and_loading_keeps_outputs(parts, tmp_path, auto):
    model, processor = tiny_cue_model(parts, ALL, members=1, max_regions=3)
    tiny.train_steps(model, batch(processor, answers=["red", "3", "blue"]))
    model.save_pretrained(tmp_path)
    loaded, its_processor = auto.from_pretrained(tmp_path), hf.AutoProcessor.from_pretrained(tmp_path)
    assert type(loaded) is CueVQAForQuestionAnswering and type(its_processor) is CueVQAProcessor
    assert its_processor.settings() == processor.settings()
    tiny.assert_same(loaded(**batch(its_processor)).logits, model(**batch(processor)).logits)
    assert not loaded.get_input_embeddings().weight.requires_grad
    config = json.loads((tmp_path / "config.json").read_text())
    assert str(parts) not in json.dumps(config)
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        auto.from_pretrained(tmp_path)


def test_checkpointing_keeps_gradients(parts):
    gradients = []
    for checkpointing in (False, True):
        model, processor = tiny_cue_model(parts, "ocr")
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(0)
        model.train()(**batch(processor, answers=["red", "3", "blue"])).loss.backward()
        gradients.append({name: weight.grad for name, weight in model.members.named_parameters()})
    assert all(gradient is not None for gradient in gradients[0].values())
    torch.testing.assert_close(*gradients)


def test_the_pipeline_ranks_the_pool_and_looks_at_each_image_once(parts, tmp_path, monkeypatch):
    model, processor = tiny_cue_model(parts, ["objects", "reference"])
    model.save_pretrained(tmp_path)
    seen, analyse = [], ObjectCue.analyse
    monkeypatch.setattr(ObjectCue, "analyse", lambda self, images: seen.extend(images) or analyse(self, images))
    vqa = hf.pipeline("visual-question-answering", model=str(tmp_path))
    first, _ = vqa(tiny.picture(9), ["what colour?", "how many?"], top_k=10)
    assert len(seen) == 1
    scores = model(**processor(tiny.picture(9), "what colour?")).logits[0].exp().tolist()
    expected = sorted(zip(scores, model.config.answers, strict=True), reverse=True)
    assert first == [{"answer": answer, "score": pytest.approx(score, abs=1e-5)} for score, answer in expected]
    assert len(vqa(tiny.picture(9), "what colour?")) == 1


def test_what_cannot_apply_is_refused(parts):
    model, processor = tiny_cue_model(parts, "objects")
    vqa = hf.pipeline("vqa", model=model, processor=processor)
    other = tiny.tiny_model()[1]
    refusals = {
        "`num_beams` does not apply": lambda: vqa(tiny.picture(), "what?", num_beams=2),
        "cannot write captions": lambda: vqa(tiny.picture(), "what?", brief=False),
        "over the limit of 62": lambda: vqa(tiny.picture(), "what " * 63),
        "no vision tower": lambda: qavit_hf.explain_answers(model, processor, tiny.picture(), "what?"),
        "does not generate text": lambda: hf.pipeline("image-text-to-text", model=model, processor=processor),
        "its own CueVQAProcessor": lambda: hf.pipeline("vqa", model=model, processor=other),
        "reads the objects cue": lambda: model(**tiny_cue_model(parts)[1](tiny.picture(), "what?")),
        "from 1 to 2": lambda: tiny_cue_model(parts, layers=3),
        "no cue 'colour'": lambda: tiny_cue_model(parts, "colour"),
        "'detr' model, not a BERT": lambda: tiny_cue_model(parts, bert=parts / "tiny-detr"),
        "two answers or more": lambda: qavit_hf.build_cue_model(examples()[:1], bert=save_bert(parts)),
    }
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_asking_for_more_regions_makes_the_detector_keep_them(tmp_path):
    _, processor = tiny_cue_model(tmp_path, max_regions=50)
    assert processor(tiny.picture(), "what?")["region_mask"].sum() == 6
