"""Two real processes on the CPU. The test runs this module in each."""

import json
import sys
from pathlib import Path

import pytest
import torch

from qavit_hf.cli import main
from qavit_hf.data import load_examples
from qavit_hf.evaluation import Evaluation, evaluate
from qavit_hf.inference.predictor import Predictor
from tests.processes import run_module
from tests.tiny import tiny_model

OPTIONS = {"batch_size": 2, "max_new_tokens": 2, "progress": False}


def test_two_processes_answer_each_question_once_and_agree(data_file, tmp_path):
    model, processor = tiny_model("idefics3")
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    result = run_module("tests.evaluation.test_processes", process_count=2, working_directory=tmp_path)
    assert result.returncode == 0, result.stderr

    alone = evaluate(model, processor, data_file, **OPTIONS)
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first["asked"] and second["asked"]
    assert sorted(first["asked"] + second["asked"]) == sorted(row.question for row in alone.predictions)
    assert first["probabilities"] == second["probabilities"]
    assert first["probabilities"] == pytest.approx([row.probability for row in alone.predictions], rel=1e-3)
    assert first["one question"] == second["one question"] == 1
    assert "Process 1" in first["bad image"] and "Cannot read image" in second["bad image"]
    assert "different data" in first["shards"] and "different data" in second["shards"]

    assert json.loads(result.stdout.splitlines()[-1])["settings"]["processes"] == 2
    assert result.stdout.count('"metric"') == 1
    saved = Evaluation.load(tmp_path / "out")
    assert [row.prediction for row in saved.predictions] == [row.prediction for row in alone.predictions]


def each_process():
    from transformers import AutoModel, AutoProcessor

    torch.distributed.init_process_group("gloo")
    rank, examples = torch.distributed.get_rank(), list(load_examples("questions.jsonl"))
    model = torch.nn.parallel.DistributedDataParallel(AutoModel.from_pretrained("model"))
    processor = AutoProcessor.from_pretrained("model")
    asked, predict_batches = [], Predictor.predict_batches

    def spy(predictor, batches):
        for result in predict_batches(predictor, batches):
            asked.append(result.request.chat.question)
            yield result

    def error_of(data):
        with pytest.raises((ValueError, OSError)) as error:
            evaluate(model, processor, data, **OPTIONS | {"batch_size": 1})
        return str(error.value)

    Predictor.predict_batches = spy
    evaluation = evaluate(model, processor, examples, **OPTIONS)
    report = {
        "asked": list(asked),
        "probabilities": [row.probability for row in evaluation.predictions],
        "one question": len(evaluate(model, processor, examples, limit=1, **OPTIONS).predictions),
        "bad image": error_of([{"image": image, "question": "what"} for image in ("0.png", b"not an image")]),
        "shards": error_of(examples[rank::2]),
    }
    Path(f"rank{rank}.json").write_text(json.dumps(report))
    arguments = "eval --model model --data questions.jsonl --out out --batch-size 2 --max-new-tokens 2 --json"
    return main(arguments.split())


if __name__ == "__main__":
    status = each_process()
    # Only now that the DDP wrapper is gone: as the group's last owner, it can deadlock with gloo's threads.
    torch.distributed.destroy_process_group()
    sys.exit(status)
