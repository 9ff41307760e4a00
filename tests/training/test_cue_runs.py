"""Training and evaluating a generative host that reads cues."""

import dataclasses
import json

import pytest
from transformers import AutoProcessor

from qavit_hf import Example, QAViTCollator, load_examples
from qavit_hf.cli import main
from qavit_hf.cues.objects import ObjectCue
from qavit_hf.evaluation import Evaluation, evaluate
from tests import tiny
from tests.tiny_cue_models import examples
from tests.tiny_cues import cue_cache, tiny_settings  # noqa: F401
from tests.training.runs import make_trainer
from tests.training.test_resuming import At, StoppedError, assert_same_weights, interrupt


@pytest.fixture
def cued(tmp_path):
    return lambda *cues, **options: tiny.tiny_model("llava", cues=cues, cue_settings=tiny_settings(tmp_path), **options)


def with_other_ocr(data):
    return [dataclasses.replace(data[0], cues={"ocr": ("other",)}), *data[1:]]


def test_cues_are_extracted_before_training_and_never_give_an_example_its_own_answer(cued, tmp_path, monkeypatch):
    model, processor = cued("ocr", "objects", "reference")
    trainer = make_trainer(tmp_path / "out", data=examples(), model=(model, processor), max_steps=2)
    monkeypatch.setenv("QAVIT_CUE_CACHE", str(tmp_path / "empty"))
    processor.update(cues=processor.cues)
    monkeypatch.setattr(ObjectCue, "analyse", None)
    trained = []
    trainer.data_collator = lambda rows: trained.extend(rows) or QAViTCollator(processor)(rows)
    trainer.train()
    assert sorted(example.id for example in trained) == list(range(8))
    for example in trained:
        assert example.cues["ocr"] == ("a",) * example.id and example.cues["objects"]
        assert len(example.cues["reference"]) == 2 and example.question not in " ".join(example.cues["reference"])
    assert len(AutoProcessor.from_pretrained(tmp_path / "out").cue_extractor.index) == 4


def test_a_run_with_cues_resumes_exactly_and_only_as_itself(cued, tmp_path):
    def trainer(out, data=None, model=None, **options):
        run = {"max_steps": 3, "save_steps": 1, "lora_dropout": 0.3} | options
        return make_trainer(tmp_path / out, data=data or examples(), model=model or cued("ocr", "reference"), **run)

    trainer("whole").train()
    with pytest.raises(StoppedError):
        trainer("broken", callbacks=[At(1, interrupt)]).train()
    with pytest.raises(ValueError, match="its data was"):
        trainer("broken", data=with_other_ocr(examples())).train(resume_from_checkpoint=True)
    with pytest.raises(ValueError, match="its processor was"):
        trainer("broken", model=cued("ocr", "reference", max_cue_tokens=9)).train(resume_from_checkpoint=True)
    grown = cued("ocr", "reference")
    grown[1].cue_extractor.build_index([Example(0, tiny.picture(77), "what?", ("red",))])
    with pytest.raises(ValueError, match="its reference index was"):
        trainer("broken", model=grown).train(resume_from_checkpoint=True)
    trainer("broken").train(resume_from_checkpoint=True)
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")


def test_a_stream_needs_an_index_for_the_reference_cue(cued, tmp_path):
    model, processor = cued("reference")
    options = {"data": load_examples(examples(), streaming=True), "model": (model, processor), "max_steps": 1}
    with pytest.raises(ValueError, match="Give an index"):
        make_trainer(tmp_path / "out", **options)
    processor.cue_extractor.build_index(examples())
    with pytest.warns(UserWarning, match="is not indexed"):
        assert make_trainer(tmp_path / "out", **options).train().global_step == 1


def test_a_saved_index_serves_a_command_and_is_not_trained_over(cued, tmp_path, capsys):
    model, processor = cued("reference")
    model.save_pretrained(tmp_path / "model")
    processor.cue_extractor.build_index(examples()).save(tmp_path / "index")
    tiny.picture(9).save(tmp_path / "new.png")
    ask = ["ask", str(tmp_path / "new.png"), "what?", "--model", str(tmp_path / "model"), "--max-new-tokens", "1"]
    assert main(ask) == 1 and "--index DIR" in capsys.readouterr().err
    assert not main([*ask, "--index", str(tmp_path / "index")])
    with pytest.raises(FileExistsError, match="holds a reference index"):
        make_trainer(tmp_path / "index", data=examples(), model=(model, processor)).train()


def test_an_evaluation_records_its_cues_and_is_not_taken_for_one_with_others(cued, tmp_path):
    model, processor = cued("ocr", "reference")
    processor.cue_extractor.build_index(examples(2))
    out, data = tmp_path / "scores", examples(4)

    def run(data=data, out=out):
        return evaluate(model, processor, data, out=out, max_new_tokens=1, progress=False)

    result = run()
    assert Evaluation.load(out) == result and result.settings["processor"]["cues"] == ["ocr", "reference"]
    assert result.predictions[2].cues == {"ocr": ["a", "a"], "reference": ["what is 0? red", "what is the 1? blue"]}
    with pytest.raises(FileExistsError, match="other cues"):
        run(with_other_ocr(data))
    processor.cue_extractor.build_index(examples(4))
    with pytest.raises(FileExistsError, match="other cues"):
        run()
    processor.update(cue_settings={"reference": {"threshold": 0.5}})
    with pytest.raises(FileExistsError, match="other prompt settings"):
        run()
    with pytest.raises(ValueError, match="a setting of the processor"):
        evaluate(model, processor, data, cues=[])
    processor.update(cues=[])
    assert run(out=tmp_path / "off").predictions[2].probability != result.predictions[2].probability
    assert "cues" not in json.loads((tmp_path / "off/predictions.jsonl").read_text().splitlines()[2])
