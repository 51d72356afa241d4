"""Compiles for sm_90 whatever the CUDA backend launches, with no GPU, and prints what came of it as JSON.

It is a program of its own, since a process that has imported Triton for its interpreter cannot compile.
"""

import json
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda.attention import TritonAttention
from kvbaton_engine.backends.cuda.batch import Batch, Room
from kvbaton_engine.backends.cuda.device import Pulse
from kvbaton_engine.backends.cuda.kernels import sampling
from kvbaton_engine.backends.cuda.kernels.matmul import Matrix, matmul
from kvbaton_engine.backends.cuda.model import CudaModel
from kvbaton_engine.backends.cuda.ops import CudaOps
from kvbaton_engine.models.registry import forward, read_architecture

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
SHAPE = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
QWEN3 = read_architecture(SHAPE | {"model_type": "qwen3", "num_hidden_layers": 2, "vocab_size": 9000})
LLAMA = read_architecture(SHAPE | {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 9000, "head_dim": 64})

binaries = defaultdict(dict)  # by what they were compiled for, and then by their hashes
stage = ""


def compile_only(function, *arguments, grid, warmup, run=triton.JITFunction.run, **options):
    kernel = run(function, *arguments, grid=grid, warmup=True, **options)
    if not any(kernel.hash in earlier for earlier in binaries.values()):
        binaries[stage][kernel.hash] = {"name": kernel.name, "shared": kernel.metadata.shared, "ptx": kernel.asm["ptx"]}


def matrix(parts, inputs, bias, gated):
    outputs = sum(columns.width for _, columns in parts)
    if "_proj" not in parts[0][0]:
        return Matrix(torch.empty(outputs, inputs, dtype=BF16))
    return Matrix(torch.empty(outputs, inputs, dtype=FP8), torch.empty(inputs // 128, outputs), None, gated)


def model(function, arch, dtype, tokens_per_block):
    kv = torch.empty(200, arch.layers, 2, arch.kv_heads, tokens_per_block, arch.head_dim, dtype=dtype)
    weights = SimpleNamespace(
        matrix=matrix,
        table=lambda name, rows, columns: torch.empty(rows.width, columns.width, dtype=BF16),
        gain=lambda name, width: torch.empty(width, dtype=BF16),
        kv_scales=lambda layer: (1.0, 0.5),
    )
    batch = Batch(kv, Room(tokens=201, spans=17, positions=200))
    return CudaModel(function, CudaOps(batch, weights, kv, TritonAttention, Pulse(kv.device), 0), batch, "", None)


def bf16_attention(ops):
    qkv = torch.empty(1, (LLAMA.heads + 2 * LLAMA.kv_heads) * 64)
    return {"y": ops.attention(qkv, torch.empty(1, 64), 0)}


def sample(draws):
    logits, ids, settings = torch.zeros(draws, 9000), torch.arange(draws), torch.empty(draws, 4, dtype=torch.float64)
    sampling.masked_copy(logits, ids, ids, torch.empty(1, 282, dtype=torch.int32))
    sampling.edit(logits, settings)
    sampling.cut(logits, ids, settings, ids)
    sampling.race(logits, settings, ids, ids)
    sampling.weigh(logits, settings, ids)
    sampling.log_totals(logits)


if __name__ == "__main__":
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    triton.JITFunction.run = compile_only

    stage = "at start"
    model(partial(forward, arch=QWEN3), QWEN3, FP8, 32)
    model(bf16_attention, LLAMA, BF16, 32)
    x, bias = torch.empty(1, 1024, dtype=BF16), torch.empty(512, dtype=BF16)
    matmul(x, Matrix(torch.empty(512, 1024, dtype=BF16), None, bias, gated=True))
    matmul(x, Matrix(torch.empty(512, 1024, dtype=FP8), torch.empty(1, 512), bias))
    sample(1)

    stage = "for other batches"
    for tokens_per_block in (1, 37):
        loaded = model(partial(forward, arch=QWEN3), QWEN3, FP8, tokens_per_block)
        for spans, length in [(1, 1), (16, 1), (17, 3), (1, 64), (1, 199)]:
            loaded.run([Span([0] * length, 1, [range(200)], 1)] * spans)
    for draws in (3, 16):
        sample(draws)
    print(json.dumps({when: list(found.values()) for when, found in binaries.items()}))
