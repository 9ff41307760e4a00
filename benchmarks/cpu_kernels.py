"""Each CPU kernel beside the stock module, the same module under Inductor, and torchao's int8.

    python benchmarks/cpu_kernels.py

The modules have the shapes of SmolVLM-256M, ViT-L/14-336 and Flan-T5-base, with random weights. Inductor freezes the
weights for inference, and needs a C++ compiler. The torchao columns need `pip install torchao`.
"""

import copy
import importlib.util
import statistics
import time
from collections.abc import Callable

import torch
import torch._inductor.config
import transformers
from torch import nn
from transformers.models.clip.modeling_clip import CLIPMLP
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionAttention, Idefics3VisionMLP
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.t5.modeling_t5 import T5Attention, T5DenseGatedActDense

from qavit_hf.hardware import cpu_attention_is_slow, default_dtype
from qavit_hf.kernels.attention import TOWER_ATTENTION
from qavit_hf.kernels.modules import install_kernels

ROUND_COUNT = 15
DTYPE = default_dtype("cpu")
SDPA = {"attn_implementation": "sdpa"}
SMOLVLM = transformers.Idefics3VisionConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12, **SDPA)
CLIP = transformers.CLIPVisionConfig(hidden_size=1024, intermediate_size=4096, num_attention_heads=16)
LLAMA = transformers.LlamaConfig(hidden_size=576, intermediate_size=1536, num_attention_heads=9)
T5 = transformers.T5Config(d_model=768, d_ff=2048, num_heads=12, feed_forward_proj="gated-gelu", **SDPA)

# Name, module, input shape, and mode.
CASES = [
    ("SmolVLM tower MLP", lambda: Idefics3VisionMLP(SMOLVLM), (1, 1024, 768), "inference"),
    ("SmolVLM tower MLP", lambda: Idefics3VisionMLP(SMOLVLM), (1, 1024, 768), "int8"),
    ("SmolVLM tower attention", lambda: Idefics3VisionAttention(SMOLVLM), (1, 1024, 768), "inference"),
    ("CLIP MLP", lambda: CLIPMLP(CLIP), (1, 577, 1024), "inference"),
    ("Llama MLP, one token", lambda: LlamaMLP(LLAMA), (5, 1, 576), "inference"),
    ("T5 MLP", lambda: T5DenseGatedActDense(T5), (1, 585, 768), "inference"),
    ("T5 encoder attention", lambda: T5Attention(T5, has_relative_attention_bias=True), (1, 585, 768), "inference"),
    ("T5 encoder attention", lambda: T5Attention(T5, has_relative_attention_bias=True), (5, 585, 768), "training"),
    ("Dropout", lambda: nn.Dropout(0.1), (5, 585, 2048), "training"),
]


def build_variants(module: nn.Module, mode: str) -> dict[str, nn.Module]:
    ours = copy.deepcopy(module)
    int8_layers = set(ours.modules()) if mode == "int8" else set()
    install_kernels(ours, cpu=True, int8_layers=int8_layers, packed_bytes=2**30, recompute_mlp=False)
    if isinstance(ours, Idefics3VisionAttention) and cpu_attention_is_slow(DTYPE):
        ours.config._attn_implementation = TOWER_ATTENTION
    variants = {"ours": ours, "stock": module, "inductor": torch.compile(copy.deepcopy(module))}
    if mode == "int8" and importlib.util.find_spec("torchao"):
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        quantize_(quantized := copy.deepcopy(module), Int8DynamicActivationInt8WeightConfig())
        variants |= {"torchao": quantized, "torchao, compiled": torch.compile(copy.deepcopy(quantized))}
    return variants


def build_step(module: nn.Module, inputs: torch.Tensor, is_training: bool) -> Callable[[], None]:
    def run_step() -> None:
        with torch.set_grad_enabled(is_training):
            output = module(inputs)
            output = output[0] if isinstance(output, tuple) else output
            if is_training:
                torch.autograd.grad(output, inputs, output.detach())

    return run_step


def time_step(step: Callable[[], None]) -> float:
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


def main() -> None:
    torch._inductor.config.freezing = True
    columns = ("stock", "inductor", "torchao", "torchao, compiled")
    print(f"In {DTYPE}. Each column is its median time over ours, so a ratio above 1 means that ours is faster.\n")
    print(f"| Module | Mode | Ours, ms | {' | '.join(columns)} | Compilation, s |\n|---|---|{'---:|' * 6}")
    for name, build_module, shape, mode in CASES:
        torch.compiler.reset()
        is_training = mode == "training"
        module = build_module().to(DTYPE).requires_grad_(False).train(is_training)
        inputs = torch.randn(shape, dtype=DTYPE, requires_grad=is_training)
        steps = {key: build_step(variant, inputs, is_training) for key, variant in build_variants(module, mode).items()}
        first_seconds = {key: time_step(step) for key, step in steps.items()}
        rounds = [{key: time_step(step) for key, step in steps.items()} for _ in range(ROUND_COUNT)]
        medians = {key: statistics.median(seconds[key] for seconds in rounds) for key in steps}
        ratios = [f"{medians[key] / medians['ours']:.2f}" if key in medians else "" for key in columns]
        cells = [name, mode, f"{medians['ours'] * 1000:.2f}", *ratios, f"{first_seconds['inductor']:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
