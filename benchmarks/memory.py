"""Memory for each host in answering and training, and over ten thousand pipeline calls.

    python benchmarks/memory.py hosts    # peak resident memory, on Linux
    python benchmarks/memory.py large    # hosts that are only counted, with no weights loaded
    python benchmarks/memory.py calls

Each measured figure comes from a process of its own, with the defaults: batches of 8 questions about 8 new images.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import speed
import torch
import transformers as hf
from workers import QUESTIONS, memory, new_photos

import qavit_hf

HOSTS = {
    "SmolVLM-256M": functools.partial(qavit_hf.retrofit, speed.SMOLVLM),
    "BLIP-VQA": functools.partial(qavit_hf.retrofit, "Salesforce/blip-vqa-base"),
    "SigLIP-B/16 + Flan-T5-small": functools.partial(
        qavit_hf.assemble, "google/siglip-base-patch16-224", "google/flan-t5-small"
    ),
    "ViT-L/14-336 + Flan-T5-base": lambda: speed.build({"model": "paper", "dtype": speed.native_precision()}),
}
T5_XL = {"model_type": "t5", "d_model": 2048, "d_ff": 5120, "num_layers": 24, "num_heads": 32}
T5_XL |= {"feed_forward_proj": "gated-gelu"}
QWEN_3B = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "vocab_size": 151936}
QWEN_3B |= {"num_attention_heads": 16, "num_key_value_heads": 2}
LARGE = {
    "LLaVA-1.5-7B": hf.LlavaConfig,
    "BLIP-2, Flan-T5-XL": lambda: hf.Blip2Config(text_config=T5_XL),
    "InstructBLIP, Flan-T5-XL": lambda: hf.InstructBlipConfig(text_config=T5_XL),
    "Qwen2.5-VL-3B": lambda: hf.Qwen2_5_VLConfig(
        text_config=QWEN_3B, vision_config={"hidden_size": 1280, "out_hidden_size": 2048}, tie_word_embeddings=True
    ),
}


def weight_cells(model) -> str:
    """Frozen weights in bfloat16; and what trains, with its gradients and Adam's two moments, in float32."""
    if not model.config.lora:
        model.add_lora()
    frozen, trained = (
        sum(weight.numel() for weight in model.parameters() if weight.requires_grad == trains) for trains in (0, 1)
    )
    return f"{2 * frozen / 1e9:.1f} | {16 * trained / 1e9:.1f}"


def measure(host: str, train: bool) -> None:
    model, processor = HOSTS[host]()
    with tempfile.TemporaryDirectory() as folder:
        images = new_photos(Path(folder), 16)
        rows = [{"image": image, "question": QUESTIONS[i % 5], "answers": ["two"]} for i, image in enumerate(images)]
        if train:
            args = qavit_hf.QAViTTrainingArguments(Path(folder, "out"), max_steps=2, save_strategy="no")
            qavit_hf.QAViTTrainer(model, args, train_dataset=rows, processing_class=processor).train()
        else:
            vqa = hf.pipeline("visual-question-answering", model=model, processor=processor, max_new_tokens=4)
            vqa(images, [row["question"] for row in rows])
    peak = f"{memory(kind='VmHWM') / 1e9:.1f}"
    print(peak if train else f"{weight_cells(model)} | {peak}")


def hosts() -> None:
    print("| Host | Frozen weights | Training state | Answering, peak | Training, peak |\n|---|---:|---:|---:|---:|")
    for host in HOSTS:
        commands = ([sys.executable, __file__, "one", host, *mode] for mode in ([], ["train"]))
        cells = [subprocess.check_output(command, text=True).splitlines()[-1] for command in commands]
        print(f"| {host} | {' | '.join(cells)} |", flush=True)


def large() -> None:
    print("| Host | Frozen weights | Training state |\n|---|---:|---:|")
    for host, config in LARGE.items():
        with torch.device("meta"):
            model = qavit_hf.QAViTForConditionalGeneration(qavit_hf.QAViTConfig(config()))
            print(f"| {host} | {weight_cells(model)} |", flush=True)


def calls() -> None:
    """On a random model that is just wide enough for the CPU kernels, so that every fast path is in use."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, processor = qavit_hf.assemble(
        hf.SiglipVisionModel(hf.SiglipVisionConfig(**sizes, image_size=64)),
        hf.T5ForConditionalGeneration(hf.T5Config(d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0)),
        image_processor=hf.SiglipImageProcessor(size={"height": 64, "width": 64}),
        tokenizer=hf.AutoTokenizer.from_pretrained("google/flan-t5-small"),
    )
    vqa = hf.pipeline("visual-question-answering", model=model, processor=processor, max_new_tokens=1)
    generator = np.random.default_rng(0)
    for call in range(1, 10_001):
        vqa(generator.integers(0, 256, (48, 64, 3), dtype=np.uint8), f"{QUESTIONS[call % 5]} {call}")
        if call in (100, 1000, 2000, 5000, 10_000):
            print(f"After {call:,} calls: {memory() / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    if sys.argv[1:2] == ["one"]:
        measure(sys.argv[2], train="train" in sys.argv)
    else:
        studies = {study.__name__: study for study in (hosts, large, calls)}
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("study", choices=studies)
        studies[parser.parse_args().study]()
