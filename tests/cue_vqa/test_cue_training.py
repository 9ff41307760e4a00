import dataclasses
import json

import pytest
import torch
from transformers import AutoModel, AutoProcessor, pipeline

from qavit_hf import QAViTTrainer, QAViTTrainingArguments
from qavit_hf.evaluation import evaluate
from tests import tiny
from tests.tiny_cue_models import examples, save_bert, tiny_cue_model
from tests.tiny_cues import tiny_settings
from tests.training.runs import captions, make_trainer
from tests.training.test_resuming import At, StoppedError, assert_same_weights, interrupt


def without_dropout(model, processor):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model, processor


def test_only_a_member_with_the_cue_learns_what_the_cue_alone_tells(parts, tmp_path):
    first = examples()[0]
    words = ["red", "3", "blue", "the sign"]
    data = [dataclasses.replace(first, id=word, answers=(word,), cues={"ocr": (word,)}) for word in words]
    scores = {}
    for cue in ("none", "ocr"):
        pair = without_dropout(*tiny_cue_model(parts, cue))
        make_trainer(tmp_path / cue, data=data, model=pair, max_steps=50, learning_rate=0.005, logging_steps=99).train()
        loaded = AutoModel.from_pretrained(tmp_path / cue), AutoProcessor.from_pretrained(tmp_path / cue)
        scores[cue] = evaluate(*loaded, data, progress=False).score
    assert scores == {"none": 0.25, "ocr": 1.0}


def test_an_ensemble_resumes_to_the_weights_of_an_unbroken_run(parts, tmp_path):
    def trainer(out, members=2, **options):
        pair = tiny_cue_model(parts, ["ocr", "reference"], members=members)
        pair[1].cue_extractor.index = None
        return make_trainer(tmp_path / out, data=examples(), model=pair, max_steps=5, save_steps=3, **options)

    trainer("whole").train()
    with pytest.raises(StoppedError):
        trainer("broken", callbacks=[At(4, interrupt)]).train()
    with pytest.raises(ValueError, match="its ensemble was"):
        trainer("broken", members=1).train(resume_from_checkpoint=True)
    trainer("broken").train(resume_from_checkpoint=True)
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
    assert len(AutoProcessor.from_pretrained(tmp_path / "broken/checkpoint-3").cue_extractor.index) == 4


def test_accumulation_does_not_change_a_step(parts, tmp_path):
    logs = []
    for size in (8, 2):
        pair = without_dropout(*tiny_cue_model(parts, "ocr", max_answers=3))
        batches = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        trainer = make_trainer(tmp_path / str(size), data=examples(), model=pair, max_steps=1, **batches)
        trainer.train()
        logs.append([trainer.state.log_history[0][name] for name in ("loss", "grad_norm")])
    assert logs[0] == pytest.approx(logs[1], rel=1e-3)


def test_data_that_the_pool_cannot_hold_is_reported(parts, tmp_path):
    pair = tiny_cue_model(parts, max_answers=2)
    with pytest.warns(UserWarning, match="2 of the 8 questions of 'data' have no answer in the model's pool of 2"):
        make_trainer(tmp_path, data=examples(), model=pair)
    with pytest.raises(ValueError, match="No answer of 'data' is in the model's pool"):
        make_trainer(tmp_path, data=examples()[3:4], model=pair)
    with pytest.raises(ValueError, match="It is a caption"):
        make_trainer(tmp_path, data=captions(), model=pair)


def test_one_command_trains_an_ensemble_that_the_others_take(parts, tmp_path, qavit):
    data, image, out = tmp_path / "signs.jsonl", tmp_path / "0.png", tmp_path / "ensemble"
    for n in range(3):
        tiny.picture(n).save(tmp_path / f"{n}.png")
    rows = [{"image": f"{n}.png", "question": "what?", "answer": answer} for n, answer in enumerate(tiny.ANSWERS)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    cues = ["--cue", "objects", "--cue", "reference", "--cue-settings", json.dumps(tiny_settings(parts))]
    train = ["train", "--model", save_bert(parts), *cues, "--layers", 1, "--data", data, "--out", out, "--max-steps", 2]
    result = json.loads(qavit(*train, "--eval-data", data, "--load-best-model-at-end").out)
    assert json.loads(qavit(*train, "--resume").out)["steps"] == 2

    scores = json.loads(qavit("eval", "--model", out, "--data", data, "--out", tmp_path / "all", "--json").out)
    assert scores["score"] == result["eval_score"]
    assert scores["settings"]["members"] == ["objects"] * 3 + ["reference"] * 3
    alone = qavit("eval", "--model", out, "--member", 4, "--data", data, "--out", tmp_path / "one", "--json")
    assert json.loads(alone.out)["settings"]["members"] == ["reference"]
    assert set(qavit("ask", image, "what?", "--model", out, "--top-k", 3).out.strip().split("\t")) == set(tiny.ANSWERS)

    refusals = {
        "cannot write captions": ["caption", image],
        "no vision tower": ["explain", image, "what?", "--out", tmp_path / "maps.png"],
        "--prompt does not apply": ["ask", image, "what?", "--prompt", "{question}"],
        "Choose among them with --member": ["ask", image, "what?", "--cue", "ocr"],
        "--layers is for a new cue model": ["train", "--data", data, "--out", tmp_path / "more", "--layers", 1],
    }
    for message, command in refusals.items():
        assert message in qavit(*command, "--model", out, status=1).err


@pytest.mark.parametrize("user", ["pipeline", "trainer", "evaluation"])
def test_the_detector_runs_where_the_model_does(tmp_path, monkeypatch, user):
    # The meta device stands for an accelerator that was not asked for: nothing can be read from it.
    monkeypatch.setattr("qavit_hf.cues.pretrained.default_device", lambda: torch.device("meta"))
    model, processor = tiny_cue_model(tmp_path, ["objects"])
    if user == "pipeline":
        pipeline("visual-question-answering", model=model, processor=processor, device="cpu")
    elif user == "evaluation":
        evaluate(model, processor, examples(2))
    else:
        QAViTTrainer(model, QAViTTrainingArguments(tmp_path, use_cpu=True), None, examples(), None, processor)
    processor.update(cue_settings={"objects": {"threshold": 0.4}})
    assert processor(tiny.picture(9), "what?")["region_features"].isfinite().all()
