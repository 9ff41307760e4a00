"""The plug-in under the real lmms-eval."""

import json

import pytest

pytest.importorskip("lmms_eval", reason="lmms-eval is not installed; docs/lmms-eval.md says how")

from lmms_eval.evaluator import simple_evaluate
from lmms_eval.models import get_model
from lmms_eval.tasks import TaskManager

from qavit_hf.cli import main
from tests import tiny
from tests.lmms_eval_plugin.local_task import read_lines, write_task


@pytest.fixture(scope="module", params=["llava", "vit_t5"])
def folder(request, tmp_path_factory):
    """A briefly trained model, and questions about drawn pictures."""
    folder, rows = tmp_path_factory.mktemp(request.param), []
    model, processor = tiny.tiny_model(request.param)
    tiny.train_steps(model.requires_grad_(True), tiny.tiny_batch(processor), steps=25)
    for part in (model, processor):
        part.save_pretrained(folder / "model")
    for seed in range(3):
        tiny.picture(seed).save(folder / f"{seed}.png")
    for question in tiny.QUESTIONS:
        answers = ["red"] * 8 + ["blue sign"] * 2
        rows += [{"image": f"{seed}.png", "question": question, "answers": answers} for seed in range(3)]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def run(folder, name, arguments="", **config):
    write_task(folder, folder / "data.jsonl", name, **config)
    manager = TaskManager(include_path=str(folder), include_defaults=False, model_name="qavit")
    arguments = f"pretrained={folder / 'model'}{arguments}"
    results = simple_evaluate("qavit", arguments, tasks=[name], batch_size="4", task_manager=manager, bootstrap_iters=0)
    return results["results"][name], results["samples"][name]


def test_answers_and_score_agree_with_qavit_eval(folder):
    main(["eval", f"--model={folder}/model", f"--data={folder}/data.jsonl", f"--out={folder}/eval", "--metric=vqa"])
    expected = [row["prediction"] for row in read_lines(folder / "eval/predictions.jsonl")]
    score = json.loads((folder / "eval/scores.json").read_text())["score"]
    assert 0 < score < 1

    prompt = json.loads((folder / "model/processor_config.json").read_text())["qavit"]["prompt"]
    same = run(folder, "same", doc_to_text=prompt.replace("{question}", "{{question}}"))
    other = run(folder, "other", ",own_prompt=true", doc_to_text="Look. {{question}} Be brief.")
    for scores, samples in (same, other):
        assert [sample["filtered_resps"][0] for sample in samples] == expected
        assert scores["exact_match,none"] == pytest.approx(score)


def test_multiple_choice_picks_the_trained_answer(folder):
    _, samples = run(
        folder,
        "choice",
        ",own_prompt=true",
        output_type="multiple_choice",
        doc_to_choice=tiny.ANSWERS,
        doc_to_target=f"{{{{ {tiny.QUESTIONS}.index(question) }}}}",
        metric_list=[{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    )
    # These two documents are training examples, with different answers.
    assert samples[0]["acc"] == samples[6]["acc"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "pretrained=out"),
        ("pretrained=out,tiles=2", "'tiles'.*max_tiles"),
        ("pretrained=out,batch_size=0", "batch_size must be"),
        ("pretrained=out,own_prompt=no", "true or false"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        get_model("qavit").create_from_arg_string(arguments)
