import dataclasses
import json
import shutil

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModel, AutoProcessor, TrainerCallback

import qavit_hf
from tests.tiny import picture, tiny_host, tiny_model
from tests.training.runs import captions, examples, launch, make_trainer, weights

RUN = {"num_train_epochs": 3, "save_steps": 1, "lora_dropout": 0.3, "learning_rate": 0.01}


class StoppedError(Exception):
    pass


class At(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step == self.step:
            self.action(model)


def interrupt(model):
    raise StoppedError


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


@pytest.fixture(scope="module")
def host_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    for part in tiny_host("idefics3"):
        part.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("step", "small"), [(0, False), (2, False), (3, False), (3, True)])
def test_resumes_to_the_weights_of_an_unbroken_run(tmp_path, host_folder, step, small):
    def trainer(out, **options):
        model = qavit_hf.retrofit(host_folder, dtype=torch.bfloat16) if small else None
        tasks = {"signs": examples(6), "captions": captions(2)}
        batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        return make_trainer(tmp_path / out, data=tasks, model=model, **RUN, **batches, **options)

    trainer("whole").train()
    with pytest.raises(StoppedError):
        trainer("broken", callbacks=[At(step, interrupt)]).train()
    trainer("broken").train(resume_from_checkpoint=True)
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
    checkpoint = tmp_path / "broken/checkpoint-6"
    assert (checkpoint / "model.safetensors").exists() != small
    inputs = AutoProcessor.from_pretrained(checkpoint)([picture()], ["what?"])
    # Left to widen on a CPU without bfloat16, the small form would fold LoRA in without the full one's rounding.
    dtype = torch.bfloat16 if small else None
    torch.testing.assert_close(
        *(AutoModel.from_pretrained(path, dtype=dtype)(**inputs).logits for path in (checkpoint, checkpoint.parent))
    )


def test_resuming_a_finished_run_takes_no_further_step(tmp_path):
    make_trainer(tmp_path / "a", max_steps=2).train()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/model.safetensors").unlink()
    assert make_trainer(tmp_path / "b", max_steps=2).train(resume_from_checkpoint=True).global_step == 2
    assert_same_weights(tmp_path / "a", tmp_path / "b")


def test_a_run_is_neither_overwritten_nor_resumed_as_another(tmp_path):
    make_trainer(tmp_path, max_steps=2).train()
    before = weights(tmp_path)
    with pytest.raises(FileExistsError, match="resume"):
        make_trainer(tmp_path, max_steps=1).train()
    with pytest.raises(ValueError, match="its data"):
        make_trainer(tmp_path, data=examples(start=1), max_steps=3).train(resume_from_checkpoint=True)
    with pytest.raises(ValueError, match="batch size"):
        make_trainer(tmp_path, per_device_train_batch_size=2, max_steps=3).train(resume_from_checkpoint=True)
    trained = (AutoModel.from_pretrained(tmp_path), AutoProcessor.from_pretrained(tmp_path))
    with pytest.raises(ValueError, match="its model"):
        make_trainer(tmp_path, model=trained, max_steps=3).train(resume_from_checkpoint=True)
    torch.testing.assert_close(weights(tmp_path), before, rtol=0, atol=0)
    make_trainer(tmp_path, max_steps=1, overwrite_output_dir=True).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


@pytest.mark.parametrize(
    "change",
    [{"question_encoder": "encoder"}, {"fusion_layers": "all"}, {"fixed_prompt": "red"}, {"question_strength": 2.0}],
)
def test_a_run_is_not_resumed_with_other_fusion_settings(tmp_path, change):
    make_trainer(tmp_path, "vit_t5", max_steps=1).train()
    with pytest.raises(ValueError, match=f"its {next(iter(change))}"):
        make_trainer(tmp_path, model=tiny_model("vit_t5", **change), max_steps=2).train(resume_from_checkpoint=True)


def test_a_run_is_not_resumed_on_other_features(tmp_path):
    make_trainer(tmp_path, "clip_t5", max_steps=1).train()
    model, processor = tiny_model("clip_t5")
    model.config.host_config.keep_class_token = False
    with pytest.raises(ValueError, match="its keep_class_token"):
        make_trainer(tmp_path, model=(model, processor), max_steps=2).train(resume_from_checkpoint=True)


def test_a_peft_run_is_not_resumed_on_another_question_encoder(tmp_path):
    def trainer(encoder):
        model, processor = tiny_model("vit_t5", question_encoder=encoder)
        model.save_pretrained(tmp_path / encoder, processor=processor)
        model = AutoModel.from_pretrained(tmp_path / encoder)
        return make_trainer(
            tmp_path / "run", model=(get_peft_model(model, model.lora_config()), processor), max_steps=1
        )

    trainer("encoder").train()
    with pytest.raises(ValueError, match="its question_encoder"):
        trainer("embeddings").train(resume_from_checkpoint=True)


def test_a_blind_run_resumes_whatever_its_question_encoder(tmp_path):
    for steps, encoder in enumerate(("encoder", "embeddings"), 1):
        model = tiny_model("vit_t5", fusion="none", question_encoder=encoder)
        assert make_trainer(tmp_path, model=model, max_steps=steps).train(True).global_step == steps


def test_a_non_finite_loss_stops_with_the_last_checkpoint_intact(tmp_path):
    poison = At(2, lambda model: next(model.fusion.parameters()).data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match="step 3"):
        make_trainer(tmp_path, callbacks=[poison], save_total_limit=1, **RUN).train()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]
    assert all(weight.isfinite().all() for weight in weights(tmp_path / "checkpoint-2").values())


@pytest.mark.parametrize("processes", [1, 2])
def test_a_kill_in_the_middle_of_a_save_loses_nothing(tmp_path, processes):
    settings = RUN | {"num_train_epochs": 2, "save_total_limit": 1, "use_cpu": True, "processes": processes}
    step = 8 // processes - 1 + (processes == 2)  # within the second epoch
    assert (whole := launch(tmp_path / "whole", **settings)).returncode == 0, whole.stderr
    assert launch(tmp_path / "broken", kill_while_saving=step, **settings).returncode != 0
    assert (tmp_path / f"broken/checkpoint-{step}").is_dir()
    assert (resumed := launch(tmp_path / "broken", **settings)).returncode == 0, resumed.stderr
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")


def test_two_processes_give_the_update_and_scores_of_one(tmp_path):
    settings = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "eval_strategy": "epoch", "use_cpu": True}
    tasks = {"signs": examples(), "captions": captions()}
    one = make_trainer(tmp_path / "one", data=tasks, eval_data=examples(5), per_device_train_batch_size=8, **settings)
    one.train()
    two = launch(tmp_path / "two", 2, per_device_train_batch_size=2, gradient_accumulation_steps=2, **settings)
    assert two.returncode == 0, two.stderr
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"))
    logs = json.loads((tmp_path / "two/log.json").read_text())
    for name in ("loss", "grad_norm", "loss/captions", "share/signs", "eval_score"):
        expected = [log[name] for log in one.state.log_history if name in log]
        assert expected
        assert [log[name] for log in logs if name in log] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("resume", [False, True])
def test_another_programs_checkpoints_are_left_alone(tmp_path, resume):
    (tmp_path / "checkpoint-500").mkdir()
    (tmp_path / "checkpoint-500/weights.bin").touch()
    with pytest.raises(FileExistsError, match="checkpoint-500 of another program"):
        make_trainer(tmp_path, max_steps=1).train(resume_from_checkpoint=resume)
    assert (tmp_path / "checkpoint-500/weights.bin").exists()


def test_a_named_checkpoint_does_not_overwrite_another_run(tmp_path):
    for name in "ab":
        make_trainer(tmp_path / name, max_steps=1).train()
    with pytest.raises(FileExistsError):
        make_trainer(tmp_path / "b", max_steps=2).train(tmp_path / "a/checkpoint-1")
    assert make_trainer(tmp_path / "c", max_steps=2).train(tmp_path / "a/checkpoint-1").global_step == 2


def test_overwriting_clears_the_old_model_but_never_the_runs_own_source(tmp_path, host_folder):
    make_trainer(tmp_path, model=qavit_hf.retrofit(host_folder), max_steps=1).train()
    for source in (tmp_path, tmp_path / "checkpoint-1"):
        model = (AutoModel.from_pretrained(source), AutoProcessor.from_pretrained(source))
        with pytest.raises(ValueError, match="would replace"):
            make_trainer(tmp_path, model=model, overwrite_output_dir=True).train()
    small = {"overwrite_output_dir": True, "save_trained_only": True}
    make_trainer(tmp_path, model=qavit_hf.retrofit(host_folder), max_steps=1, **small).train()
    assert [file.name for file in tmp_path.glob("*.safetensors")] == ["trained.safetensors"]


def test_resuming_takes_a_new_learning_rate(tmp_path):
    steady = {"lr_scheduler_type": "constant"}
    make_trainer(tmp_path, max_steps=1, learning_rate=0.1, **steady).train()
    trainer = make_trainer(tmp_path, max_steps=3, learning_rate=0.001, **steady)
    trainer.train(resume_from_checkpoint=True)
    assert [group["lr"] for group in trainer.optimizer.param_groups][:2] == pytest.approx([0.001, 0.008])


def test_a_damaged_evaluation_image_does_not_cost_the_run(tmp_path):
    (tmp_path / "damaged.png").write_bytes(b"not a picture")
    held_out = [dataclasses.replace(examples(1)[0], image=str(tmp_path / "damaged.png"))]
    with pytest.raises(ValueError, match=r"damaged\.png"):
        make_trainer(tmp_path / "run", eval_data=held_out, max_steps=2, eval_strategy="steps", eval_steps=2).train()
    assert (tmp_path / "run/checkpoint-2/run.json").exists()


def test_changed_frozen_weights_rule_out_a_small_checkpoint(tmp_path, host_folder):
    model, _ = qavit_hf.retrofit(host_folder)
    model.load_state_dict({name: weight * 1.1 for name, weight in model.state_dict().items()})
    with pytest.raises(ValueError, match="in full"):
        model.save_pretrained(tmp_path, trained_only=True)
