from collections import Counter

import datasets
import pytest
import torch

from qavit_hf import QAViTCollator
from qavit_hf.data import DataError
from qavit_hf.data.captions import CAPTION_PROMPTS
from tests.tiny import picture
from tests.training.runs import captions, examples, make_trainer, weights


def drawn(trainer):
    """Train, and give the examples in the order that the collator got them."""
    seen, collate = [], trainer.data_collator
    trainer.data_collator = lambda rows: seen.extend(rows) or collate(rows)
    trainer.train()
    return seen


def stream(count, bad=None):
    rows = [
        {"image": picture(n), "question": "猫" if n == bad else f"what {n}?", "answer": "red"} for n in range(count)
    ]
    return datasets.Dataset.from_list(rows).to_iterable_dataset()


@pytest.mark.parametrize(
    ("settings", "small"),
    [
        ({}, 4),
        ({"sampling_exponent": 0.5}, 10),
        ({"sampling_exponent": 0}, 20),
        ({"task_weights": "small=3, large=1"}, 30),
        ({"task_weights": {"small": 0, "large": 1}}, 0),
    ],
)
def test_tasks_get_their_shares_and_are_logged(tmp_path, settings, small):
    tasks = {"small": examples(4), "large": examples(36, start=100)}
    trainer = make_trainer(tmp_path, data=tasks, max_steps=1, per_device_train_batch_size=40, **settings)
    assert sum(row.id < 100 for row in drawn(trainer)) == small
    log = trainer.state.log_history[0]
    assert log["share/small"] == pytest.approx(small / 40)
    losses = [log[f"loss/{name}"] for name in tasks if log[f"share/{name}"]]
    assert min(losses) - 1e-4 <= log["loss"] <= max(losses) + 1e-4


def test_an_epoch_holds_each_example_once_in_a_new_order(tmp_path):
    tasks = {"a": examples(4), "b": examples(8, start=4)}
    ids = [row.id for row in drawn(make_trainer(tmp_path, data=tasks, num_train_epochs=2))]
    assert sorted(ids[:12]) == sorted(ids[12:]) == list(range(12))
    assert ids[:12] != ids[12:]


def test_captions_draw_from_all_the_prompts_without_asking_for_brevity(tmp_path):
    trainer = make_trainer(tmp_path, data=captions(1), max_steps=1, per_device_train_batch_size=100)
    batch = QAViTCollator(trainer.processing_class, trainer.args.seed)(drawn(trainer))
    decode = trainer.processing_class.batch_decode
    assert Counter(decode(batch["question_input_ids"], skip_special_tokens=True)).keys() == set(CAPTION_PROMPTS)
    assert not any("brief answer" in prompt for prompt in decode(batch["input_ids"]))


def test_workers_change_nothing(tmp_path):
    for workers in (0, 2):
        tasks = {"signs": examples(6), "captions": captions(2)}
        make_trainer(tmp_path / str(workers), data=tasks, dataloader_num_workers=workers).train()
    torch.testing.assert_close(weights(tmp_path / "2"), weights(tmp_path / "0"))


def test_a_stream_needs_weights_and_steps_and_starts_over(tmp_path):
    tasks = {"stream": stream(3), "signs": examples(4, start=100)}
    with pytest.raises(ValueError, match="task_weights"):
        make_trainer(tmp_path, data=tasks, max_steps=2)
    with pytest.raises(ValueError, match="max_steps"):
        make_trainer(tmp_path, data=tasks, task_weights="stream=3,signs=1")
    rows = drawn(make_trainer(tmp_path, data=tasks, task_weights="stream=3,signs=1", max_steps=2))
    assert Counter(row.question for row in rows if "sign" not in row.question) == {f"what {n}?": 2 for n in range(3)}


def test_a_stream_fails_at_its_bad_row(tmp_path):
    with pytest.raises(DataError, match="猫"):
        make_trainer(tmp_path, "vit_t5", stream(4, bad=2), max_steps=1).train()


@pytest.mark.parametrize("given", ["a=1", "a=1,b=-1", "a=0,b=0", "a=1,b=1,c=1", "a:1"])
def test_bad_weights_are_refused(tmp_path, given):
    with pytest.raises(ValueError, match="weights"):
        make_trainer(tmp_path, data={"a": examples(2), "b": examples(2)}, task_weights=given)


def test_a_streams_test_rows_are_not_trained_on(tmp_path):
    rows = [{"image": picture(), "question": f"{split}?", "answer": "a", "split": split} for split in ("train", "test")]
    mixed = datasets.Dataset.from_list(rows).to_iterable_dataset()
    assert {row.question for row in drawn(make_trainer(tmp_path, data=mixed, max_steps=1))} == {"train?"}


def test_an_images_questions_come_within_one_window_of_images(tmp_path, monkeypatch):
    monkeypatch.setattr("qavit_hf.training.sampling.WINDOW_IMAGES", 4)
    for number in range(12):
        picture(number).save(tmp_path / f"{number}.png")
    rows = [{"image": str(tmp_path / f"{n % 12}.png"), "question": f"what {n}?", "answer": "red"} for n in range(36)]
    seen = drawn(make_trainer(tmp_path / "out", data=rows, max_steps=3, per_device_train_batch_size=12))
    assert len({example.question for example in seen}) == 36
    assert [len({example.image for example in seen[first : first + 12]}) for first in (0, 12, 24)] == [4] * 3


def test_embedded_images_fall_into_windows_wherever_their_rows_are(tmp_path, monkeypatch):
    monkeypatch.setattr("qavit_hf.training.sampling.WINDOW_IMAGES", 4)
    pictures = [picture(number, (20 + number, 20)) for number in range(12)]
    rows = [{"image": pictures[n % 12], "question": f"what {n}?", "answer": "red"} for n in range(36)]
    data = datasets.Dataset.from_list(rows)
    seen = drawn(make_trainer(tmp_path, data=data, max_steps=3, per_device_train_batch_size=12))
    assert len({example.question for example in seen}) == 36
    assert [len({example.image.key() for example in seen[first : first + 12]}) for first in (0, 12, 24)] == [4] * 3


def test_a_thousand_images_are_shuffled_as_a_whole(tmp_path):
    for number in range(1000):
        picture(size=(4, 4)).save(tmp_path / f"{number}.png")
    rows = [{"image": str(tmp_path / f"{n // 2}.png"), "question": f"what {n}?", "answer": "red"} for n in range(2000)]
    seen = drawn(make_trainer(tmp_path / "out", data=rows, max_steps=10, per_device_train_batch_size=100))
    # Half of the questions reach three quarters of the images. From windows, they would reach half.
    assert 700 < len({example.image for example in seen}) < 800
