"""Answering and training through the public interface, beside the stock host or another program.

    python benchmarks/speed.py smolvlm
    python benchmarks/speed.py paper --peer "COMMAND"
    python benchmarks/speed.py paper-training --peer "COMMAND"

`paper` is ViT-L/14-336, with random weights, and Flan-T5-base. All sides get the same precision, questions and number
of new tokens, and image files that they have not seen. The fusion's weights are moved off zero, as training does.
bfloat16 is left out where the CPU would emulate it. Against int8, the other side has the faster of the two precisions.

A peer is a worker as workers.py describes. Its job has `train`, `dtype`, `questions`, `answers`, `new_tokens`, and
`images`, a file for each round. Without a peer, `paper` is set beside the same model with the fast paths off.
"""

import argparse
import json
import shlex
import sys
import tempfile
import time
from pathlib import Path

from workers import QUESTIONS, WARM_UP_ROUNDS, new_photos, take_turns, turns

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ANSWERS = ["a red mug", "two", "dark blue"]
ANSWERING = [("bfloat16", 1), ("bfloat16", 5), ("float32", 1), ("float32", 5), ("int8", 5)]
CASES = {"smolvlm": ANSWERING, "paper": ANSWERING, "paper-training": [("bfloat16", 5), ("float32", 5)]}


def build(job: dict):
    import torch
    from transformers import AutoTokenizer, CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModel

    import qavit_hf

    if job["model"] == "smolvlm":
        model, processor = qavit_hf.retrofit(SMOLVLM, dtype=job["dtype"])
    else:
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
        config = CLIPVisionConfig(**sizes, image_size=336, patch_size=14)
        model, processor = qavit_hf.assemble(
            CLIPVisionModel._from_config(config, dtype=getattr(torch, job["dtype"])),
            "google/flan-t5-base",
            image_processor=CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336),
            tokenizer=AutoTokenizer.from_pretrained("google/flan-t5-base"),
            fusion="paper",
            embedding_update_rank=16,
        )
    for layer in model.fusion.layers.values():
        for weight in (layer.projection.weight, *([layer.gate] if hasattr(layer, "gate") else [])):
            torch.nn.init.normal_(weight, std=1e-2)
    return model, processor


def answerer(job: dict):
    from transformers import AutoProcessor, pipeline

    length = {"max_new_tokens": job["new_tokens"], "min_new_tokens": job["new_tokens"]}
    if job.get("side") == "stock":
        processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
        stock = pipeline("image-text-to-text", model=SMOLVLM, processor=processor, dtype=job["dtype"])
        texts = [{"type": "text", "text": f"{question}\nGive a very brief answer."} for question in job["questions"]]
        return lambda image: stock(
            text=[[{"role": "user", "content": [{"type": "image", "image": image}, text]}] for text in texts],
            batch_size=len(texts),
            generate_kwargs=length,
        )
    model, processor = build(job)
    model.set_speedups(**job["speedups"])
    ours = pipeline("visual-question-answering", model=model, processor=processor, **length)
    return lambda image: ours(image, job["questions"])


def train(job: dict) -> None:
    from transformers import TrainerCallback

    from qavit_hf import Example, QAViTTrainer, QAViTTrainingArguments

    turn = turns()

    class Waiting(TrainerCallback):
        def on_train_begin(self, *_, **__):
            next(turn)

        on_step_end = on_train_begin

    model, processor = build(job)
    model.set_speedups(**job["speedups"])
    pairs = [(image, question) for image in job["images"] for question in job["questions"]]
    examples = [Example(index, *pair, tuple(job["answers"])) for index, pair in enumerate(pairs)]
    size = {"per_device_train_batch_size": len(job["questions"]), "num_train_epochs": 1}
    dropout = {"lora_dropout": 0.05, "host_dropout": True}  # as in the authors' code
    args = QAViTTrainingArguments(Path(job["images"][0]).parent / job["side"], disable_tqdm=True, **size, **dropout)
    QAViTTrainer(model, args, train_dataset=examples, processing_class=processor, callbacks=[Waiting()]).train()


def work(job: dict) -> None:
    from transformers import logging

    sys.stdout = sys.stderr
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if job["train"]:
        train(job)
    answer = answerer(job)
    for _, image in zip(turns(), job["images"], strict=False):
        answer(image)


def needed_gflop(model: str, questions: int) -> float:
    """The matrix products that one round of answering cannot do without, at two operations for each weight."""

    def layers(count: int, tokens: int, width: int, weights: float) -> float:
        return count * tokens * (2 * weights + 4 * tokens * width) / 1e9

    if model == "smolvlm":
        half = layers(6, 1024, 768, 12 * 768**2)
        return half + questions * (half + layers(30, 90, 576, 3.54e6))
    half = layers(12, 577, 1024, 12 * 1024**2)
    return half + questions * (half + layers(12, 585, 768, 7.08e6) + 12 * 585 * 4 * 768**2 / 1e9)


def peak_gflops(dtype: str) -> float:
    """The machine's best rate on one large product, with the weight laid out beforehand where that is possible."""
    import torch

    from qavit_hf.hardware import default_device

    device = default_device()
    states, weight = (torch.randn(rows, 1024, device=device).to(getattr(torch, dtype)) for rows in (2308, 4096))
    products = [lambda: torch.nn.functional.linear(states, weight)]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(states))
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(states, packed, None, "none", [], ""))
    seconds = []
    for product in products * 8:
        started = time.perf_counter()
        product()[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * 2308 * 1024 * 4096 / min(seconds) / 1e9


def native_precision() -> str:
    from qavit_hf.hardware import default_dtype

    return str(default_dtype()).removeprefix("torch.")


def compare(study: str, precision: str, count: int, args: argparse.Namespace, folder: Path) -> str:
    dtype, rounds = native_precision() if precision == "int8" else precision, WARM_UP_ROUNDS + args.rounds
    job = {"model": study.split("-")[0], "train": study.endswith("training"), "dtype": dtype, "new_tokens": 4}
    job |= {"questions": QUESTIONS[:count], "answers": ANSWERS, "images": new_photos(folder, rounds, args.size)}
    worker = [sys.executable, __file__, "--work"]
    if args.peer:
        other = (shlex.split(args.peer), job)
    elif study == "smolvlm":
        other = (worker, job | {"side": "stock"})
    else:
        other = (worker, job | {"side": "plain", "speedups": {"kernels": False, "trunk_cache": 0}})
    ours = (worker, job | {"side": "ours", "speedups": {"int8": precision == "int8"}})
    theirs, mine = take_turns({"other": other, "ours": ours}, rounds).values()
    # In training, a step's trunk may have been run in an earlier one, so the steps count together.
    ratio = sum(theirs.seconds) / sum(mine.seconds) if job["train"] else theirs.median / mine.median
    share = ""
    if not job["train"] and precision != "int8":
        share = f"{needed_gflop(job['model'], count) / mine.median / peak_gflops(dtype):.0%}"
    peaks = f"{theirs.peak_bytes / 1e9:.1f} | {mine.peak_bytes / 1e9:.1f}"
    return f"| {precision} | {count} | {theirs.cell(count)} | {mine.cell(count)} | {ratio:.2f}x | {peaks} | {share} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=CASES)
    parser.add_argument("--peer", help="the command of another program's worker")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--size", type=int, nargs=2, default=(560, 425), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--only", nargs="+", help="precisions to run")
    args = parser.parse_args()
    print("Seconds a question: median (range). Peak resident memory in GB. Our share of the matrix-multiply peak.\n")
    print("| Precision | Questions an image | Other | qavit-hf | Ratio | Other, GB | qavit-hf, GB | Of peak |")
    print("|---|---:|---:|---:|---:|---:|---:|---:|")
    for precision, count in CASES[args.study]:
        if precision in (args.only or [native_precision(), "float32", "int8"]):
            with tempfile.TemporaryDirectory() as folder:
                print(compare(args.study, precision, count, args, Path(folder)), flush=True)


if __name__ == "__main__":
    work(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--work"] else main()
