import dataclasses

import datasets
import pytest
import torch
import transformers
from peft import get_peft_model
from transformers import AutoModel, Trainer, TrainingArguments, pipeline

from qavit_hf import Example, QAViTCollator, QAViTTrainer, QAViTTrainingArguments, retrofit
from qavit_hf.data import DataError
from tests.tiny import picture, tiny_host, tiny_model
from tests.training.runs import captions, examples, make_trainer, weights

FAMILIES = ["idefics3", "llava", "blip2_t5", "blip2_opt", "instructblip_t5", "blip_vqa", "qwen2_5_vl", "vit_t5"]
PLAIN_STEP = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 1, "max_grad_norm": 0}


def logits(model, processor):
    with torch.no_grad():
        return model(**processor([picture(1)], ["what is the sign?"], ["red"])).logits


@pytest.mark.parametrize("host", ["idefics3", "vit_t5"])
def test_learns_and_answers_through_the_pipeline(tmp_path, host):
    rows = [
        {"image": picture(n), "question": question, "answer": answer}
        for n, (question, answer) in enumerate([("what colour?", "red"), ("how many?", "7"), ("what is it?", "sign")])
    ]
    model = tiny_model(host, opened=False)
    trainer = make_trainer(
        tmp_path, data=datasets.Dataset.from_list(rows), model=model, max_steps=50, learning_rate=2e-2
    )
    assert trainer.evaluate(rows)["eval_score"] == 0
    trainer.train()
    assert trainer.evaluate(rows)["eval_exact_match"] == 1
    assert [best["answer"] for (best,) in pipeline("vqa", model=str(tmp_path))(rows)] == ["red", "7", "sign"]


@pytest.mark.parametrize("host", FAMILIES)
def test_accumulation_gives_the_same_update(tmp_path, host):
    logs = []
    for batch, steps in ((8, 1), (2, 4)):
        settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": steps}
        trainer = make_trainer(tmp_path / str(batch), host, **settings, **PLAIN_STEP)
        trainer.train()
        logs.append(trainer.state.log_history[0])
    assert logs[1]["loss"] == pytest.approx(logs[0]["loss"], rel=1e-5)
    assert logs[1]["grad_norm"] == pytest.approx(logs[0]["grad_norm"], rel=1e-4)
    torch.testing.assert_close(weights(tmp_path / "2"), weights(tmp_path / "8"))


@pytest.mark.parametrize("host", ["idefics3", "blip2_t5"])
@pytest.mark.parametrize("train_tower", [False, True])
def test_bfloat16_host_trains_in_float32_and_reloads_exactly(tmp_path, host, train_tower):
    for part in tiny_host(host):
        part.save_pretrained(tmp_path / "host")
    model, processor = retrofit(tmp_path / "host", dtype=torch.bfloat16, train_tower=train_tower)
    tower = {name: weight.clone() for name, weight in model.get_tower().named_parameters()}
    trainer = make_trainer(
        tmp_path, model=(model, processor), eval_data=examples(2), max_steps=2, eval_strategy="epoch", learning_rate=0.1
    )
    trainer.train()
    moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
    assert {moment.dtype for moment in moments} == {torch.float32}
    moved = any(not torch.equal(weight, tower[name]) for name, weight in model.get_tower().named_parameters())
    assert moved == train_tower
    loaded = AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16).to(model.device)
    assert torch.equal(logits(loaded, processor), logits(model, processor))


def test_each_part_has_its_rate_and_ends_at_one_percent(tmp_path):
    rates = {"lora": 1e-3, "projector": 2e-3, "fusion": 3e-3, "gate": 4e-3}
    settings = {f"{part}_learning_rate".removeprefix("lora_"): rate for part, rate in rates.items()}
    trainer = make_trainer(tmp_path, model=tiny_model(fusion="paper"), max_steps=4, warmup_steps=2, **settings)
    trainer.train()
    groups = trainer.optimizer.param_groups
    assert {group["part"]: group["initial_lr"] for group in groups} == rates
    assert [group["lr"] for group in groups] == pytest.approx([0.01 * group["initial_lr"] for group in groups])
    assert [log["learning_rate"] for log in trainer.state.log_history[:3]] == pytest.approx([0, 5e-4, 1e-3])


def test_lora_reaches_only_the_language_model(tmp_path):
    model = make_trainer(tmp_path).model
    adapted = [name for name, _ in model.named_parameters() if "lora_" in name]
    assert adapted
    assert all("text_model" in name and ("q_proj" in name or "v_proj" in name) for name in adapted)


def test_evaluates_each_task_with_its_metric_and_keeps_the_best(tmp_path):
    class Scripted(QAViTTrainer):
        def predict(self, data):
            result = super().predict(data, max_new_tokens=2)
            return dataclasses.replace(result, score=float(self.state.global_step == 2))

    model, processor = tiny_model()
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
    args = QAViTTrainingArguments(str(tmp_path), max_steps=4, load_best_model_at_end=True, **every_step)
    single = [dataclasses.replace(row, answers=row.answers[:1]) for row in examples(2)]
    trainer = Scripted(model, args, None, examples(), {"signs": single, "captions": captions(2)}, processor)
    trainer.train()
    assert {"eval_signs_exact_match", "eval_captions_cider", "eval_score"} < trainer.state.log_history[0].keys()
    assert trainer.state.best_global_step == 2
    torch.testing.assert_close(weights(tmp_path), weights(tmp_path / "checkpoint-2"), rtol=0, atol=0)


def test_bad_rows_are_reported_together_before_training(tmp_path):
    rows = [
        Example(1, picture(), "is a < b?", ("red",)),
        Example(2, picture(), "what?", ("red",)),
        Example(3, picture(), "what?", ("猫",)),
        Example(4, picture(), "what " * 300, ("red",)),
    ]
    with pytest.raises(DataError) as caught:
        make_trainer(tmp_path, "vit_t5", rows)
    assert len(caught.value.problems) == 3
    assert all(cause in str(caught.value) for cause in ("<", "猫", "over the limit"))


def test_long_answers_raise_the_generation_limit(tmp_path):
    make_trainer(tmp_path, data=[Example(1, picture(), "what?", ("x" * 60,))], max_steps=1).train()
    assert AutoModel.from_pretrained(tmp_path).generation_config.max_new_tokens == 96


def test_float16_t5_is_refused(tmp_path):
    model, processor = tiny_model("vit_t5")
    with pytest.raises(ValueError, match="float16"):
        make_trainer(tmp_path, model=(model.half(), processor))


def test_takes_plain_arguments_and_refuses_a_stock_model(tmp_path):
    model, processor = tiny_model()
    trainer = QAViTTrainer(model, TrainingArguments(str(tmp_path), max_steps=1), None, examples(), None, processor)
    assert trainer.train().global_step == 1
    assert trainer.args.learning_rate == 5e-5
    with pytest.raises(TypeError, match="retrofit"):
        QAViTTrainer(tiny_host("idefics3")[0], train_dataset=examples(), processing_class=processor)


@pytest.mark.parametrize("host", ["idefics3", "vit_t5"])
@pytest.mark.parametrize("peft", [False, True])
def test_plain_trainer_is_the_same_under_accumulation(tmp_path, host, peft):
    logs = []
    for batch, steps in ((8, 1), (2, 4)):
        model, processor = tiny_model(host)
        torch.manual_seed(0)
        model = get_peft_model(model, model.lora_config()) if peft else model
        split = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": steps}
        args = TrainingArguments(str(tmp_path), logging_steps=1, save_strategy="no", **split, **PLAIN_STEP)
        trainer = Trainer(model, args, QAViTCollator(processor), examples(8))
        trainer.train()
        logs.append([trainer.state.log_history[0][name] for name in ("loss", "grad_norm")])
    assert logs[1] == pytest.approx(logs[0], rel=1e-4)


@pytest.mark.parametrize("host", ["llava", "plain_vit_t5"])
def test_plain_trainer_resumes_hosts_with_legacy_weight_names(tmp_path, host):
    def run(out, resume=None):
        model, processor = tiny_model(host)
        model.requires_grad_(True)
        args = TrainingArguments(str(out), max_steps=2, save_steps=1, learning_rate=0.01)
        Trainer(model, args, QAViTCollator(processor), examples(16)).train(resume)
        return model.state_dict()

    whole = run(tmp_path / "a")
    torch.testing.assert_close(run(tmp_path / "b", str(tmp_path / "a/checkpoint-1")), whole)


def test_collator_weighs_answers_by_annotator_share():
    _, processor = tiny_model()
    batch = QAViTCollator(processor)([Example(1, picture(), "what?", ("a", "b", "a", "a"), 0.2), *examples(1, start=5)])
    assert batch["answer_index"].tolist() == [0, 0, 1]
    assert batch["answer_weights"].tolist() == pytest.approx([0.15, 0.05, 1.0])
    assert len(batch["pixel_values"]) == 2
    with pytest.raises(ValueError, match="remove_unused_columns"):
        QAViTCollator(processor)([{}])


@pytest.mark.parametrize("name", ["_save", "_save_checkpoint", "_load_from_checkpoint", "_load_best_model"])
def test_the_private_methods_that_we_override_still_exist(name):
    assert callable(getattr(transformers.Trainer, name))


def test_what_would_fail_later_is_refused_at_the_start(tmp_path):
    unlabelled = [Example(1, picture(), "what?")]
    model, processor = tiny_model()
    for settings, cause in [
        ({"eval_data": unlabelled}, "no answers"),
        ({"eval_data": examples(2), "metric_for_best_model": "accuracy"}, "evaluation gives"),
        ({"lora_targets": ["q", "vv"]}, "no module 'vv'"),
        ({"model": tiny_model(question_strength=0)}, "cannot learn"),
        ({"model": (get_peft_model(model, model.lora_config()), processor)}, "no saved base"),
    ]:
        with pytest.raises(ValueError, match=cause):
            make_trainer(tmp_path, **settings)


def test_a_step_with_no_weight_has_no_loss(tmp_path):
    weightless = [dataclasses.replace(row, weight=0.0) for row in examples(4)]
    assert make_trainer(tmp_path, data=weightless, max_steps=1).train().training_loss == 0


def test_dict_rows_get_different_caption_prompts():
    _, processor = tiny_model()
    batch = QAViTCollator(processor)([{"image": picture(), "caption": f"sign {n}"} for n in range(8)])
    assert len(batch["question_input_ids"].unique(dim=0)) > 3


def test_a_nonfinite_loss_in_an_accumulated_batch_stops_before_the_update(tmp_path):
    trainer = make_trainer(tmp_path, gradient_accumulation_steps=2, max_steps=1)
    factors, compute_loss = iter([float("nan"), 1.0]), trainer.compute_loss
    trainer.compute_loss = lambda *args, **kwargs: compute_loss(*args, **kwargs) * next(factors)
    with pytest.raises(FloatingPointError, match="not finite at step 1"):
        trainer.train()
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
