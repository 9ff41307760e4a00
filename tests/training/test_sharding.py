"""The shipped FSDP and DeepSpeed configurations, on up to two GPUs. DeepSpeed also runs in one CPU process."""

import importlib.util
import json
from pathlib import Path

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file

from tests.processes import find_unused_port
from tests.training.runs import captions, examples, launch, make_trainer, weights

CONFIGS = Path(__file__).parents[2] / "examples/accelerate"


@pytest.mark.parametrize(("name", "kind"), [("fsdp", "FSDP"), ("zero2", "DEEPSPEED")])
def test_accelerate_reads_the_configuration(name, kind):
    assert load_config_from_file(str(CONFIGS / f"{name}.yaml")).distributed_type == kind


def test_a_model_sharded_over_two_processes_has_the_same_gradients_and_answers(tmp_path):
    done = launch(tmp_path, processes=2, module="sharded")
    assert done.stdout.count("sharded equals plain") == 2, done.stderr[-6000:]


@pytest.mark.slow
def test_torchrun_gives_the_weights_of_forked_processes(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for name, launcher in (("torchrun", torchrun), ("forked", ())):
        result = launch(tmp_path / name, processes=2, launcher=launcher, max_steps=2, use_cpu=True)
        assert result.returncode == 0, result.stderr[-6000:]
    torch.testing.assert_close(weights(tmp_path / "torchrun"), weights(tmp_path / "forked"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fsdp", "zero2"])
def test_trains_evaluates_resumes_and_saves_as_one_process_does(tmp_path, name):
    if name == "zero2" and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs deepspeed")
    if name == "fsdp" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    count, bf16 = min(2, torch.cuda.device_count()) or 1, name == "zero2" and torch.cuda.is_available()
    launcher = ["-m", "accelerate.commands.launch", f"--config_file={CONFIGS / name}.yaml", f"--num_processes={count}"]
    launcher += [f"--main_process_port={find_unused_port()}", f"--mixed_precision={'bf16' if bf16 else 'no'}"]
    settings = {"max_steps": 4, "save_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "learning_rate": 0.01}
    sharded = settings | {"launcher": launcher, "per_device_train_batch_size": 4 // count, "bf16": bf16}
    assert (whole := launch(tmp_path / "whole", **sharded)).returncode == 0, whole.stderr[-6000:]
    assert launch(tmp_path / "broken", kill_while_saving=3, **sharded).returncode != 0
    assert (resumed := launch(tmp_path / "broken", **sharded)).returncode == 0, resumed.stderr[-6000:]
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0.01, atol=1e-3)

    plain = make_trainer(
        tmp_path / "plain", data={"signs": examples(), "captions": captions()}, max_steps=4, learning_rate=0.01
    )
    plain.train()
    assert weights(tmp_path / "whole").keys() == weights(tmp_path / "plain").keys()
    logs = json.loads((tmp_path / "whole/log.json").read_text())
    losses = [[log["loss"] for log in history if "loss" in log] for history in (logs, plain.state.log_history)]
    assert losses[0] == pytest.approx(losses[1], rel=0.03 if bf16 else 1e-3)
    assert sum("eval_score" in log for log in logs) == 2
