"""A file of questions as an lmms-eval task, laid out and scored as its own `vqav2_val` is."""

import json

import datasets
import yaml

from qavit_hf import load_examples


def write_task(folder, data, name, **config):
    """Write the task `name` in `folder`, for `--include_path`. `config` replaces parts of its YAML."""
    rows = [
        {
            "question_id": example.id,
            "image": str(example.image),
            "question": example.question,
            "answers": [{"answer": text, "answer_id": number} for number, text in enumerate(example.answers)],
        }
        for example in load_examples(data)
    ]
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    datasets.DatasetDict(validation=table).save_to_disk(folder / name)
    task = {
        "task": name,
        "dataset_path": str(folder / name),
        "dataset_kwargs": {"load_from_disk": True},
        "test_split": "validation",
        "doc_to_visual": "image",
        "doc_to_text": "question",
        "doc_to_target": "question_id",
    }
    text = ""
    if "output_type" not in config:
        task["metric_list"] = [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}]
        text = "process_results: !function scoring.vqav2_process_results_val\n"
        (folder / "scoring.py").write_text("from lmms_eval.tasks.vqav2.utils import vqav2_process_results_val\n")
    (folder / f"{name}.yaml").write_text(text + yaml.safe_dump(task | config))


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]
