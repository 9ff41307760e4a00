import json
import os
from dataclasses import replace

import datasets
import peft
import pytest
import torch
from PIL import Image

from qavit_hf.data import load_examples
from qavit_hf.data.captions import caption_prompt
from qavit_hf.evaluation import Evaluation, evaluate, evaluate_all
from qavit_hf.examples import Example
from qavit_hf.inference.predictor import Predictor
from qavit_hf.locking import lock_directory
from tests.answers import predict_answers
from tests.tiny import tiny_model

FAST = {"max_new_tokens": 2, "progress": False}


@pytest.fixture
def tiny():
    return tiny_model("idefics3")


class Batches(list):
    """The batches that were answered. After `stop_after` of them, the next is interrupted."""

    stop_after = None

    def record(self, predictor, batches):
        for batch in batches:
            if len(self) == self.stop_after:
                self.stop_after = None
                raise KeyboardInterrupt
            images, questions = [row.chat.images[0] for row in batch], [row.chat.question for row in batch]
            state = {"training": predictor.model.training, "brief": batch[0].brief}
            self.append({"images": images, "questions": questions, **state, **batch[0].options})
            yield from Predictor.predict_batches(predictor, [batch])

    @property
    def questions(self):
        return sorted(question for batch in self for question in batch["questions"])


@pytest.fixture
def batches(monkeypatch):
    spy = Batches()

    class RecordingPredictor(Predictor):
        def predict_batches(self, batches):
            return spy.record(self, batches)

    monkeypatch.setattr("qavit_hf.evaluation.runner.Predictor", RecordingPredictor)
    return spy


@pytest.fixture
def interrupted(tiny, data_file, batches, tmp_path):
    batches.stop_after = 1
    with pytest.raises(KeyboardInterrupt):
        evaluate(*tiny, data_file, out=tmp_path / "out", batch_size=3, **FAST)
    return tmp_path / "out"


@pytest.mark.parametrize("host", ["idefics3", "vit_t5"])
def test_each_question_gets_the_answer_that_it_gets_alone(host, data_file):
    model, processor = tiny_model(host)
    examples = load_examples(data_file)
    alone = [predict_answers(model, processor, [row.image], [row.question], max_new_tokens=2)[0][0] for row in examples]
    examples = [
        Example(row.id, row.image, row.question, (best.text,)) for row, best in zip(examples, alone, strict=True)
    ]
    evaluation = evaluate(model, processor, examples, batch_size=4, **FAST)
    assert (evaluation.metric, evaluation.score) == ("exact_match", 1)
    assert [row.id for row in evaluation.predictions] == list(range(10, 17))
    assert [row.probability for row in evaluation.predictions] == pytest.approx([b.score for b in alone], rel=1e-3)


@pytest.mark.parametrize(
    ("size", "shape"), [(2, [(2, 1), (1, 1), (2, 1), (2, 1)]), (4, [(3, 1), (4, 2)]), (8, [(7, 3)])]
)
def test_an_images_questions_share_a_batch(tiny, data_file, batches, size, shape):
    evaluate(*tiny, data_file, batch_size=size, **FAST)
    assert [(len(batch["images"]), len(set(batch["images"]))) for batch in batches] == shape


def test_training_finds_everything_as_it_left_it(tiny, data_file, batches, tmp_path, monkeypatch):
    model, processor = tiny
    monkeypatch.chdir(tmp_path)
    model.train()
    next(model.children()).eval()

    def state():
        return [m.training for m in model.modules()], torch.get_rng_state().tolist(), sorted(tmp_path.rglob("*"))

    before = state()
    evaluate(model, processor, data_file, do_sample=True, **FAST)
    assert state() == before
    assert not batches[0]["training"]


def test_the_folder_records_the_prompt_scorer_and_settings(tiny, data_file, tmp_path):
    evaluation = evaluate(*tiny, data_file, out=tmp_path / "out", benchmark="docvqa", num_beams=2, **FAST)
    scores = json.loads((tmp_path / "out" / "scores.json").read_text())
    assert (scores["metric"], scores["questions"], scores["images"]) == ("anls", 7, 3)
    assert "Robust Reading" in scores["scorer"]
    assert scores["settings"]["processor"] == json.loads(json.dumps(tiny[1].settings()))
    assert scores["settings"]["generation"] == {"max_new_tokens": 2, "num_beams": 2}
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "predictions.jsonl",
        "scores.json",
        "submission.json",
    }
    assert Evaluation.load(tmp_path / "out") == evaluation


def test_captions_get_seeded_prompts_and_no_call_for_brevity(tiny, pictures, batches):
    examples = [Example(number, path, None, ("a cat", "the dog")) for number, path in enumerate(pictures)]
    evaluation = evaluate(*tiny, examples, seed=3, **FAST)
    assert evaluation.metric == "cider"
    assert [row.question for row in evaluation.predictions] == [caption_prompt(3, number) for number in range(3)]
    evaluate(*tiny, [*examples, Example(3, pictures[0], "what", ("cat",))], metric="anls", **FAST)
    assert [(len(batch["images"]), batch["brief"]) for batch in batches] == [(3, False), (1, True), (3, False)]


def test_questions_can_be_chosen_by_id_type_and_number(tiny, data_file):
    evaluation = evaluate(*tiny, data_file, ids=range(11, 17), types=["even"], limit=2, subsets={"x": ["14"]}, **FAST)
    assert [row.id for row in evaluation.predictions] == [12, 14]
    assert evaluation.subsets["x"].questions == 1


def test_questions_without_references_are_answered_but_not_scored(tiny, pictures):
    labelled = load_examples([Example(0, pictures[0], "what", ("red",))])
    examples = labelled + load_examples([Example(1, pictures[0], "why")])
    with pytest.warns(UserWarning, match="1 of 2 questions have no reference"):
        evaluation = evaluate(*tiny, examples, **FAST)
    assert [row.score is None for row in evaluation.predictions] == [False, True]


def test_joined_data_sets_must_not_repeat_ids(tiny, data_file):
    with pytest.raises(ValueError, match="these repeat: '10'"):
        evaluate(*tiny, load_examples(data_file) + load_examples(data_file)[:1], **FAST)


@pytest.mark.parametrize("streamed", [False, True])
def test_images_inside_a_data_set_are_grouped_by_content(tiny, pictures, tmp_path, streamed):
    images = [{"bytes": pictures[number].read_bytes(), "path": None} for number in (0, 1, 0)]
    data = datasets.Dataset.from_dict({"image": images, "question": ["what", "why", "how"], "answer": ["red"] * 3})
    data = data.cast_column("image", datasets.Image())
    evaluation = evaluate(*tiny, data.to_iterable_dataset() if streamed else data, out=tmp_path / "out", **FAST)
    assert [(row.image, row.image_index) for row in evaluation.predictions] == [(None, 0), (None, 1), (None, 0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "vqa"}, "one reference"),
        ({"metric": "bleu"}, "Unknown metric"),
        ({"benchmark": "gqa"}, "Unknown benchmark"),
        ({"subsets": {"read": [99]}}, "id '99'"),
        ({"batch_size": 0}, "batch_size"),
        ({"limit": 0}, "limit"),
    ],
)
def test_bad_settings_stop_the_run_before_it_starts(tiny, data_file, batches, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(*tiny, data_file, out=tmp_path / "out", **options)
    assert not batches and not (tmp_path / "out").exists()


def test_all_bad_questions_of_a_suite_are_reported_before_any_answer(tiny, data_file, pictures, batches):
    bad = [Example(key, pictures[0], "what " * length) for key, length in (("a", 9000), ("b", 1), ("c", 9001))]
    with pytest.raises(ValueError, match=r"(?s)long: 2 of 3 questions.*id a: .*id c: "):
        evaluate_all(*tiny, {"good": data_file, "long": bad})
    assert not batches


def test_a_run_killed_while_writing_resumes_to_the_unbroken_result(tiny, data_file, batches, tmp_path):
    options = {"batch_size": 2, "do_sample": True, **FAST}
    for stop_after in (1, 3):
        batches.stop_after = stop_after
        with pytest.raises(KeyboardInterrupt):
            evaluate(*tiny, data_file, out=tmp_path / "out", **options)
        with (tmp_path / "out" / "unfinished.jsonl").open("a") as file:
            file.write('[[5, "half an ans')
    resumed = evaluate(*tiny, data_file, out=tmp_path / "out", **options)
    assert batches.questions == sorted(row.question for row in resumed.predictions)
    assert resumed == evaluate(*tiny, data_file, out=tmp_path / "unbroken", **options)


def test_a_run_resumes_with_a_smaller_batch(tiny, data_file, batches, interrupted):
    resumed = evaluate(*tiny, data_file, out=interrupted, batch_size=1, **FAST)
    assert batches.questions == sorted(row.question for row in resumed.predictions)


@pytest.mark.parametrize(
    "change",
    [
        *("model weights", "model settings", "generation settings", "questions", "images"),
        *("chat template", "tokenizer", "image settings", "prompt settings"),
    ],
)
def test_an_interrupted_run_refuses_other_inputs_until_told_to_restart(
    tiny, data_file, pictures, batches, interrupted, change
):
    options = dict(FAST)
    match change:
        case "model weights":
            list(tiny[0].parameters())[-1].data.view(-1)[-1] += 1e-3
        case "model settings":
            tiny[0].generation_config.repetition_penalty = 1.5
        case "generation settings":
            options["max_new_tokens"] = 3
        case "chat template":
            tiny[1].chat_template += "The answer is"
        case "tokenizer":
            tiny[1].tokenizer.add_tokens(["unused"])
        case "image settings":
            tiny[1].image_processor.image_mean = [0.1, 0.2, 0.3]
        case "prompt settings":
            tiny[1].update(prompt="Answer: {question}")
        case "questions":
            data_file.write_text(data_file.read_text().replace("color", "name", 1))
        case "images":
            Image.new("RGB", (40, 40)).save(pictures[0])
    with pytest.raises(FileExistsError, match=f"interrupted evaluation with other {change}\\."):
        evaluate(*tiny, data_file, out=interrupted, **options)
    batches.clear()
    evaluate(*tiny, data_file, out=interrupted, overwrite=True, **options)
    assert len(batches.questions) == 7


def test_finished_results_are_returned_and_never_overwritten_unasked(tiny, data_file, batches, tmp_path):
    out = tmp_path / "out"
    first = evaluate(*tiny, data_file, out=out, benchmark="textvqa", **FAST)
    with pytest.warns(UserWarning, match="already holds this evaluation"):
        assert evaluate(*tiny, data_file, out=out, benchmark="textvqa", **FAST) == first
    for other in ({"metric": "anls"}, {"limit": 2}):
        with pytest.raises(FileExistsError, match="--overwrite"):
            evaluate(*tiny, data_file, out=out, benchmark="textvqa", **other, **FAST)
    assert Evaluation.load(out) == first
    assert len(batches) == 1

    evaluate(*tiny, data_file, out=out, limit=2, overwrite=True, **FAST)
    assert len(Evaluation.load(out).predictions) == 2
    assert not (out / "submission.json").exists()


def test_switching_an_adapter_off_makes_another_run(tiny, data_file, tmp_path):
    model = peft.get_peft_model(tiny[0], peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    evaluate(model, tiny[1], data_file, out=tmp_path / "out", limit=1, **FAST)
    with model.disable_adapter(), pytest.raises(FileExistsError, match="other model weights"):
        evaluate(model, tiny[1], data_file, out=tmp_path / "out", limit=1, **FAST)


@pytest.mark.parametrize("name", ["predictions.jsonl", "scores.json"])
def test_another_programs_files_are_left_alone(tiny, data_file, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match=name):
        evaluate(*tiny, data_file, out=tmp_path, **FAST)
    assert (tmp_path / name).read_text() == "{}"


@pytest.mark.filterwarnings("ignore:.*already holds this evaluation")
def test_a_suite_resumes_where_it_stopped_and_keeps_its_summary(tiny, data_file, batches, tmp_path):
    data, out = {"one": data_file, "../two": data_file}, tmp_path / "out"
    batches.stop_after = 1
    with pytest.raises(KeyboardInterrupt):
        evaluate_all(*tiny, data, out=out, metric={"one": "anls"}, **FAST)
    suite = evaluate_all(*tiny, data, out=out, metric={"one": "anls"}, **FAST)
    assert {name: run.metric for name, run in suite.items()} == {"one": "anls", "../two": "exact_match"}
    assert len(batches) == 2
    assert {path.name for path in out.iterdir()} == {"one", "_two", "scores.json"}
    with pytest.raises(FileExistsError, match="other data sets"):
        evaluate_all(*tiny, {"three": data_file}, out=out, **FAST)
    with pytest.raises(ValueError, match="several data sets"):
        Evaluation.load(out)


@pytest.mark.parametrize("remedy", ["repair", "skip", "delete row"])
def test_a_corrupt_image_discards_no_answer(tiny, pictures, batches, tmp_path, remedy):
    rows = [{"image": str(path), "question": f"what {n}", "answer": "red"} for n, path in enumerate(pictures)]
    # The row between the two questions about the first image shifts an answered question when it is removed.
    rows.append(rows[0] | {"question": "what 3"})
    content, options = pictures[1].read_bytes(), {"out": tmp_path / "out", "batch_size": 2, **FAST}
    pictures[1].write_bytes(content[:100])
    with pytest.raises(ValueError, match=r"1\.png"):
        evaluate(*tiny, rows, **options)
    if remedy == "repair":
        pictures[1].write_bytes(content)
    elif remedy == "skip":
        with pytest.warns(UserWarning, match=r"1\.png"):
            rows = load_examples(rows, check_images="decode", skip_bad_rows=True)
    else:
        del rows[1]
    batches.clear()
    resumed = evaluate(*tiny, rows, **options)
    assert batches.questions == (["what 1", "what 2"] if remedy == "repair" else ["what 2"])
    assert resumed.predictions == evaluate(*tiny, rows, **options | {"out": None}).predictions


def test_a_changed_image_at_a_url_is_another_evaluation(tiny, pictures, image_server, tmp_path):
    rows = [{"image": f"{image_server}/0.png", "question": "what", "answer": "red"}]
    evaluate(*tiny, rows, out=tmp_path / "out", **FAST)
    pictures[0].write_bytes(pictures[1].read_bytes())
    with pytest.raises(FileExistsError, match=r"other images\."):
        evaluate(*tiny, rows, out=tmp_path / "out", **FAST)


@pytest.mark.parametrize("locked", ["out", "out/one"])
def test_a_second_writer_fails_and_names_the_first(tiny, data_file, tmp_path, locked):
    evaluate_all(*tiny, {"one": data_file}, out=tmp_path / "out", **FAST)
    message = f"in use by the first run .*PID {os.getpid()}"
    with lock_directory(tmp_path / locked, "the first run"):
        with pytest.raises(FileExistsError, match=message):
            evaluate(*tiny, data_file, out=tmp_path / locked, overwrite=True, **FAST)
        with pytest.raises(FileExistsError, match=message):
            evaluate_all(*tiny, {"one": data_file}, out=tmp_path / "out", overwrite=True, **FAST)
    assert len(Evaluation.load(tmp_path / "out/one").predictions) == 7


def test_the_generation_limit_fits_the_references(tiny, pictures, batches, tmp_path):
    reference = "the red sign " * 40
    token_count = len(tiny[1].tokenizer(reference)["input_ids"])
    examples = [Example(0, pictures[0], "what", (reference,)), Example(1, pictures[0], None, ("a cat",))]
    options = {"metric": "anls", "progress": False, "max_time": 0}
    evaluation = evaluate(*tiny, examples, **options)
    limits = [batch["max_new_tokens"] for batch in batches]
    assert limits[0] > token_count > 96 == limits[1]
    assert evaluation.settings["max_new_tokens"] == {"questions": limits[0], "captions": 96}
    evaluate(*tiny, examples, **options, max_new_tokens=3)
    assert [batch["max_new_tokens"] for batch in batches[2:]] == [3, 3]


def test_predictions_that_reach_the_limit_are_counted(tiny, data_file, tmp_path):
    examples = load_examples(data_file)
    first_tokens = [
        predict_answers(*tiny, [row.image], [row.question], max_new_tokens=1)[0][0].token_ids[0] for row in examples
    ]
    expected = [token != first_tokens[0] for token in first_tokens]
    assert any(expected)
    options = {"max_new_tokens": 1, "eos_token_id": first_tokens[0], "progress": False}
    with pytest.warns(UserWarning, match=f"{sum(expected)} of 7 predictions reached .*max_new_tokens"):
        evaluation = evaluate(*tiny, examples, out=tmp_path / "out", **options)
    assert [row.truncated for row in evaluation.predictions] == expected
    assert json.loads((tmp_path / "out/scores.json").read_text())["truncated"] == sum(expected)


def test_truncated_answers_are_generated_again_under_a_higher_limit(tiny, pictures, batches, tmp_path):
    examples = [Example(n, path, f"what {n}", ("red",)) for n, path in enumerate(pictures[:2])]
    tiny[0].generation_config.update(max_new_tokens=8, min_new_tokens=8)
    options = {"out": tmp_path / "out", "batch_size": 1, "progress": False}
    batches.stop_after = 1
    with pytest.raises(KeyboardInterrupt):
        evaluate(*tiny, examples, **options)
    batches.clear()
    evaluate(*tiny, [examples[0], replace(examples[1], answers=("the red sign " * 4,))], **options)
    assert batches.questions == ["what 0", "what 1"]


@pytest.fixture
def vqav2_directory(tmp_path, pictures):
    """Test-dev has the ids 1000 and 1002, and test2015 also 1001."""
    (tmp_path / "images").mkdir()
    pictures[0].rename(tmp_path / "images/COCO_test2015_000000000001.jpg")
    for split, ids in (("test-dev2015", [1000, 1002]), ("test2015", [1000, 1001, 1002])):
        questions = [{"image_id": 1, "question": "what", "question_id": key} for key in ids]
        content = json.dumps({"data_subtype": split, "questions": questions})
        (tmp_path / f"v2_OpenEnded_mscoco_{split}_questions.json").write_text(content)
    return tmp_path


@pytest.mark.parametrize("preloaded", [False, True])
def test_a_test_dev_submission_has_every_test_id(tiny, vqav2_directory, preloaded):
    data = vqav2_directory / "v2_OpenEnded_mscoco_test-dev2015_questions.json"
    evaluate(*tiny, load_examples(data) if preloaded else data, out=vqav2_directory / "out", **FAST)
    entries = json.loads((vqav2_directory / "out/submission.json").read_text())
    assert [entry["question_id"] for entry in entries] == [1000, 1002, 1001]
    assert entries[2]["answer"] == ""


def test_test_dev_without_the_test_ids_fails_before_answering(tiny, vqav2_directory, batches):
    (vqav2_directory / "v2_OpenEnded_mscoco_test2015_questions.json").unlink()
    data, out = vqav2_directory / "v2_OpenEnded_mscoco_test-dev2015_questions.json", vqav2_directory / "out"
    with pytest.raises(ValueError, match="--submission-ids"):
        evaluate(*tiny, data, out=out, **FAST)
    assert not batches
    evaluate(*tiny, data, out=out, submission_ids=["1000", 7], **FAST)
    assert [entry["question_id"] for entry in json.loads((out / "submission.json").read_text())] == [1000, 1002, 7]
