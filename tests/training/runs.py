"""Small training runs for the tests. As a script, it makes one in each process of a launch."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from qavit_hf import Example, QAViTTrainer, QAViTTrainingArguments
from tests.processes import run_module
from tests.tiny import picture, tiny_model

ANSWERS = [("red",), ("blue", "blue", "the sign is blue"), ("how many",), ("a", "b", "c", "a"), ("7",)]


def examples(count=12, start=0):
    """Questions and answers of unequal lengths and weights, which is where normalisation goes wrong."""
    return [
        Example(n, picture(n % 5), "what is " + "the " * (n % 4) + f"sign {n}?", ANSWERS[n % 5], 1.0 if n % 3 else 0.2)
        for n in range(start, start + count)
    ]


def captions(count=4):
    return [Example(n, picture(n), None, ("the red sign", f"a sign {n}")) for n in range(count)]


def make_trainer(out, host="idefics3", data=None, eval_data=None, model=None, callbacks=None, **settings):
    model, processor = model or tiny_model(host)
    defaults = {"warmup_steps": 0, "disable_tqdm": True, "per_device_train_batch_size": 4, "logging_steps": 1}
    args = QAViTTrainingArguments(str(out), **defaults | settings)
    return QAViTTrainer(
        model, args, None, examples() if data is None else data, eval_data, processor, callbacks=callbacks
    )


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def launch(out, processes=1, launcher=(), module="runs", **settings):
    """Run this module, or another of this package, in new processes: forked, or else started by `launcher`."""
    module, arguments = f"tests.training.{module}", [str(out), json.dumps(settings)]
    if not launcher:
        return run_module(module, arguments, processes)
    command = [sys.executable, *launcher, "-m", module, *arguments]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=240, check=False)


def main(out, settings):
    doomed = settings.pop("kill_while_saving", None)
    save = torch.save

    def save_or_die(value, file, *args, **kwargs):
        if f"checkpoint-{doomed}" in str(file) and "rng_state" in str(file):
            os.kill(os.getpid(), signal.SIGKILL)
        save(value, file, *args, **kwargs)

    torch.save = save_or_die
    eval_data = examples(5) if "eval_strategy" in settings else None
    trainer = make_trainer(out, data={"signs": examples(), "captions": captions()}, eval_data=eval_data, **settings)
    trainer.train(resume_from_checkpoint=True)
    if trainer.is_world_process_zero():
        Path(out, "log.json").write_text(json.dumps(trainer.state.log_history))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
