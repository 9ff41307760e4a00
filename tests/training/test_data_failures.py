"""A run that unreadable data stops loses no step. As a script, this file makes such a run in each process."""

import json
import os
import pickle
import sys
from pathlib import Path

import datasets
import pytest
import torch

from qavit_hf.locking import lock_directory
from tests.tiny import picture, tiny_model
from tests.training.runs import examples, launch, make_trainer, weights

RUN = {"max_steps": 4, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "lora_dropout": 0.3}


def create_rows(directory, row_count=8):
    for number in range(row_count):
        picture(number).save(directory / f"{number}.png")
    return [{"image": str(directory / f"{n}.png"), "question": f"what {n}?", "answer": "red"} for n in range(row_count)]


def train_and_list_rows(trainer):
    """Return the indices of the rows in the order of training."""
    indices, collate = [], trainer.data_collator
    trainer.data_collator = lambda rows: indices.extend(row.id for row in rows) or collate(rows)
    trainer.train()
    return indices


@pytest.mark.parametrize("settings", [{"save_strategy": "no"}, {"dataloader_num_workers": 1}])
def test_a_corrupt_image_discards_no_step(tmp_path, settings):
    rows = create_rows(tmp_path)
    # The second batch of the third step.
    path = Path(rows[train_and_list_rows(make_trainer(tmp_path / "whole", data=rows, **RUN))[5]]["image"])
    content = path.read_bytes()
    path.write_bytes(content[:100])
    # The second attempt takes no step, and must leave the checkpoint as it is.
    for options in (settings, {}):
        with pytest.raises(ValueError, match=path.name):
            make_trainer(tmp_path / "run", data=rows, **RUN, **options).train(resume_from_checkpoint=True)
        assert [entry.name for entry in (tmp_path / "run").iterdir()] == ["checkpoint-2"]
    path.write_bytes(content)
    make_trainer(tmp_path / "run", data=rows, **RUN).train(resume_from_checkpoint=True)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_a_failed_evaluation_is_repeated_and_can_select_its_checkpoint(tmp_path):
    rows = create_rows(tmp_path, 1)
    path = Path(rows[0]["image"])
    content = path.read_bytes()
    path.write_bytes(content[:100])
    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    with pytest.raises(ValueError, match=path.name):
        make_trainer(tmp_path / "run", eval_data=rows, max_steps=2, **settings).train()
    path.write_bytes(content)
    trainer = make_trainer(tmp_path / "run", eval_data=rows, max_steps=2, **settings)
    trainer.train(resume_from_checkpoint=True)
    assert [log["step"] for log in trainer.state.log_history if "eval_score" in log] == [1, 2]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "run/checkpoint-1")


def test_repairing_an_embedded_image_keeps_the_order(tmp_path, monkeypatch):
    monkeypatch.setattr("qavit_hf.training.sampling.WINDOW_IMAGES", 2)
    rows = create_rows(tmp_path)
    # Images of one size in bytes form one group, until the repair separates the corrupt one.
    contents = [Path(row["image"]).read_bytes() for row in rows]
    contents = [content.ljust(20_000 + index // 2, b"\0") for index, content in enumerate(contents)]

    def create_trainer(name):
        cells = [row | {"image": {"bytes": data, "path": None}} for row, data in zip(rows, contents, strict=True)]
        table = datasets.Dataset.from_list(cells).cast_column("image", datasets.Image())
        return make_trainer(tmp_path / name, data=table, **RUN)

    index = train_and_list_rows(create_trainer("whole"))[4]
    content, contents[index] = contents[index], bytes(len(contents[index]))
    with pytest.raises(ValueError, match="Cannot read image"):
        create_trainer("run").train()
    contents[index] = content + bytes(100)
    create_trainer("run").train(resume_from_checkpoint=True)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize("streamed", [False, True])
def test_resuming_refuses_an_image_that_changed_after_it_was_trained_on(tmp_path, streamed):
    rows = create_rows(tmp_path, 4)
    data = datasets.Dataset.from_list(rows).to_iterable_dataset() if streamed else rows
    for max_steps in (1, 2):
        make_trainer(tmp_path / "run", data=data, max_steps=max_steps).train(resume_from_checkpoint=True)
    picture(99).save(rows[2]["image"])
    with pytest.raises(ValueError, match=r"data has changed.*2\.png"):
        make_trainer(tmp_path / "run", data=data, max_steps=3).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("change", ["model was", "chat template", "image settings", "model settings"])
def test_resuming_refuses_whatever_changes_the_result(tmp_path, change):
    make_trainer(tmp_path, max_steps=1).train()
    model, processor = tiny_model("idefics3")
    match change:
        case "model was":
            model.get_input_embeddings().weight.data[7, 1] += 1
        case "chat template":
            processor.chat_template += "The answer is"
        case "image settings":
            processor.image_processor.image_mean = [0.1, 0.2, 0.3]
        case "model settings":
            model.config.host_config.text_config.rms_norm_eps = 0.1
    with pytest.raises(ValueError, match=f"Cannot resume.*: its .*{change}"):
        make_trainer(tmp_path, model=(model, processor), max_steps=2).train(resume_from_checkpoint=True)


def test_a_second_run_fails_and_names_the_first(tmp_path):
    make_trainer(tmp_path, max_steps=1).train()
    with lock_directory(tmp_path, "the first run"), pytest.raises(FileExistsError, match=f"first run.*{os.getpid()}"):
        make_trainer(tmp_path, max_steps=2, overwrite_output_dir=True).train()
    assert (tmp_path / "checkpoint-1/run.json").is_file()
    assert not list(tmp_path.glob(".*"))


def test_workers_receive_indices(tmp_path):
    rows = [{"image": picture(number), "question": "what?", "answer": "red"} for number in range(64)]
    trainer = make_trainer(tmp_path, data=datasets.Dataset.from_list(rows), max_steps=1)
    trainer.state.max_steps = 1
    assert len(pickle.dumps(next(iter(trainer.get_train_dataloader().batch_sampler)))) < 500


@pytest.mark.parametrize(("eval_data", "strategy"), [(None, "no"), (None, "epoch"), (examples(2), "no")])
def test_selecting_the_best_model_requires_evaluation(tmp_path, eval_data, strategy):
    settings = {"load_best_model_at_end": True, "eval_strategy": strategy, "save_strategy": strategy}
    with pytest.raises(ValueError, match="load_best_model_at_end"):
        make_trainer(tmp_path, eval_data=eval_data, **settings)


def test_two_processes_share_the_lock_and_the_failure(tmp_path):
    create_rows(tmp_path, 16)
    result = launch(tmp_path, 2, module="test_data_failures", use_cpu=True, **RUN)
    assert result.returncode == 0, result.stderr
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), rtol=0, atol=0)


def run_process(directory, settings):
    rows = [{"image": str(directory / f"{n}.png"), "question": f"what {n}?", "answer": "red"} for n in range(16)]
    indices = train_and_list_rows(make_trainer(directory / "whole", data=rows, **settings))
    rank = torch.distributed.get_rank()

    def train_with(changed_rows):
        make_trainer(directory / "run", data=changed_rows, **settings).train(resume_from_checkpoint=True)

    with lock_directory(directory / ("run" if rank else "other"), "the first run"):
        torch.distributed.barrier()
        with pytest.raises(OSError, match="in use by the first run"):
            train_with(rows)
    torch.distributed.barrier()
    # Only rank 1 draws the corrupt image.
    path = Path(rows[indices[5]]["image"])
    content = path.read_bytes()
    if rank:
        path.write_bytes(content[:100])
    with pytest.raises((ValueError, OSError), match="Cannot read image"):
        train_with(rows)
    assert (directory / "run/checkpoint-2/rng_state_1.pth").is_file()
    if rank:
        path.write_bytes(content)
    torch.distributed.barrier()
    train_with(rows)


if __name__ == "__main__":
    run_process(Path(sys.argv[1]), json.loads(sys.argv[2]))
