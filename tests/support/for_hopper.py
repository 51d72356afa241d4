"""Compiles for sm_90 whatever the CUDA backend launches, with no GPU, and prints what came of it as JSON.

It is a program of its own, since a process that has imported Triton for its interpreter cannot compile.
"""

import json
from collections import defaultdict
from functools import partial
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvbaton.model.architecture import CacheGroup
from kvbaton.model.sharding import WHOLE, Columns
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda.attention import TritonAttention
from kvbaton_engine.backends.cuda.batch import Batch, BatchLimits
from kvbaton_engine.backends.cuda.device import Heartbeat
from kvbaton_engine.backends.cuda.kernels import sampling
from kvbaton_engine.backends.cuda.kernels.matmul import Matrix, matmul
from kvbaton_engine.backends.cuda.kernels.moe import grouped_matmul, route
from kvbaton_engine.backends.cuda.model import CudaModel
from kvbaton_engine.backends.cuda.ops import CudaOps
from kvbaton_engine.models.ops import Experts, HeadNorms
from kvbaton_engine.models.registry import forward, read_architecture

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
SHAPE = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
QWEN3 = read_architecture(SHAPE | {"model_type": "qwen3", "num_hidden_layers": 2, "vocab_size": 9000})

binaries = defaultdict(dict)  # by what they were compiled for, and then by their hashes
stage = ""


def compile_only(function, *arguments, grid, warmup, run=triton.JITFunction.run, **options):
    kernel = run(function, *arguments, grid=grid, warmup=True, **options)
    if not any(kernel.hash in earlier for earlier in binaries.values()):
        binaries[stage][kernel.hash] = {
            "name": kernel.name,
            "integer": bool(options.get("BITS")),
            "shared": kernel.metadata.shared,
            "ptx": kernel.asm["ptx"],
        }


def matrix(parts, inputs, bias, gated):
    outputs = sum(columns.width for _, columns in parts)
    if "_proj" not in parts[0][0]:
        return Matrix(torch.empty(outputs, inputs, dtype=BF16))
    return Matrix(torch.empty(outputs, inputs, dtype=FP8), torch.empty(inputs // 128, outputs), None, gated)


def stacked(name, experts, parts, inputs, gated):
    shape = (len(experts), sum(columns.width for _, columns in parts), inputs)
    if gated:  # so that each format is compiled once
        return Matrix(torch.empty(shape, dtype=FP8), torch.empty(shape[0], inputs // 128, shape[1]), None, gated)
    return Matrix(torch.empty(shape, dtype=BF16))


def integers(bits, block, asymmetric=False, ordered=False, stack=()):
    planes = (*stack, 1024 // block, 512)
    return Matrix(
        torch.empty(*stack, 512, 1024 * bits // 8, dtype=torch.uint8),
        torch.empty(planes, dtype=torch.float32 if asymmetric else BF16),
        gated=bool(stack),
        bits=bits,
        block=block,
        zeros=torch.empty(planes, dtype=torch.uint8) if asymmetric else None,
        order=torch.empty(*stack, 1024, dtype=torch.int32) if ordered else None,
    )


def multiply_integers(rows):
    x, real = torch.empty(rows, 1024, dtype=BF16), torch.ones(rows, dtype=torch.int32)
    matmul(x, integers(8, 32))
    matmul(x, integers(8, 128, asymmetric=True, ordered=True))
    matmul(x, integers(4, 32))
    routing = route(torch.empty(rows, 60), 6, True, real, torch.zeros(60, dtype=torch.int64))
    grouped_matmul(x, integers(4, 128, asymmetric=True, ordered=True, stack=(rows,)), routing, 0)


def model(function, dtype, tokens_per_block, head_dim=128, window=None):
    kv = torch.empty(200, 2, 2, 2, tokens_per_block, head_dim, dtype=dtype)
    weights = SimpleNamespace(
        matrix=matrix,
        experts=stacked,
        table=lambda name, rows, columns: torch.empty(rows.width, columns.width, dtype=BF16),
        gain=lambda name, width: torch.empty(width, dtype=BF16),
        kv_scales=lambda layer: (1.0, 0.5),
    )
    batch = Batch([(CacheGroup((0, 1), window), kv)], BatchLimits(tokens=201, spans=17))
    return CudaModel(function, CudaOps(batch, weights, WHOLE, TritonAttention, Heartbeat(kv.device)), batch, "", None)


def what_qwen3_lacks(ops):
    """With a wide head, a window and bf16 KV."""
    x = ops.embed("embedding", 9000, 1024)
    normed = ops.rms_norm(ops.columns(torch.zeros(len(x), 1025), Columns(1, 1025, 1025)), "norm", 1e-6, offset=1.0)
    qkv = ops.norm_heads(torch.zeros(len(x), 6 * 256), HeadNorms("q", "k", 1e-6, offset=1.0))
    attended = ops.attend(ops.rotate(qkv, ops.angles([0.1] * 48, 1.2)), 0, 0.1)
    return {"y": attended, "moe": ops.moe(normed, Experts("mlp", count=60, top_k=6, width=1024, renormalise=True))}


def unrotated(ops):
    """With a head whose size is no power of two."""
    return {"y": ops.attend(torch.zeros(1, 6 * 80), 0, 0.1)}


def block_head(ops):
    """Attention that is not causal, and KV without queries."""
    ops.store_kv(ops.norm_heads(torch.zeros(1, 4 * 128), HeadNorms("q", "k", 1e-6)), 1)
    return {"y": ops.attend(torch.zeros(1, 6 * 128), 0, 0.1, causal=False)}


def sample(draws):
    logits, ids, settings = torch.zeros(draws, 9000), torch.arange(draws), torch.empty(draws, 4, dtype=torch.float64)
    sampling.masked_copy(logits, ids, ids, torch.empty(1, 282, dtype=torch.int32))
    sampling.penalize(logits, settings, ids.int(), ids[:, None].repeat(1, draws))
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
    model(partial(forward, arch=QWEN3), FP8, 32)
    model(what_qwen3_lacks, BF16, 32, head_dim=256, window=100)
    model(unrotated, BF16, 32, head_dim=80)
    model(block_head, BF16, 32, window=100)
    x, bias = torch.empty(1, 1024, dtype=BF16), torch.empty(512, dtype=BF16)
    matmul(x, Matrix(torch.empty(512, 1024, dtype=BF16), None, bias, gated=True), activation="gelu_tanh")
    matmul(x, Matrix(torch.empty(512, 1024, dtype=FP8), torch.empty(1, 512), bias))
    multiply_integers(1)
    sample(1)

    stage = "for other batches"
    for tokens_per_block, window in [(1, 1), (37, 4096)]:
        qwen3 = model(partial(forward, arch=QWEN3), FP8, tokens_per_block)
        other = model(what_qwen3_lacks, BF16, tokens_per_block, head_dim=256, window=window)
        for loaded, (spans, length) in product([qwen3, other], [(1, 1), (16, 1), (17, 3), (1, 64), (1, 199)]):
            loaded.run([Span([0] * length, 1, [range(200)], 1)] * spans)
    for rows in (3, 16):
        multiply_integers(rows)
        sample(rows)
    print(json.dumps({when: list(found.values()) for when, found in binaries.items()}))
