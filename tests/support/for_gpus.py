"""Compiles the CUDA backend's kernels with no GPU, at the shapes of published models, and prints a JSON line for each.

    python tests/support/for_gpus.py CAPABILITY [--every-tile] [--only TEXT]

It is a program of its own, since a process that has imported Triton for its interpreter cannot compile.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import traceback
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvbaton.model.architecture import CacheGroup, LatentGroup, StateGroup
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda.attention import AttentionSpec, TritonAttention
from kvbaton_engine.backends.cuda.batch import Batch
from kvbaton_engine.backends.cuda.checks.tuner import candidates
from kvbaton_engine.backends.cuda.chip import H100, Chip
from kvbaton_engine.backends.cuda.kernels import delta, kv_write, rows, sampling
from kvbaton_engine.backends.cuda.kernels.attention import Layer
from kvbaton_engine.backends.cuda.kernels.matmul import head_matmul, matmul
from kvbaton_engine.backends.cuda.kernels.matrix import PLAIN_TILE, Matrix
from kvbaton_engine.backends.cuda.kernels.moe import combine, grouped_matmul
from kvbaton_engine.backends.cuda.kernels.routing import Router, route
from kvbaton_engine.backends.cuda.launcher import BATCH_SIZES
from kvbaton_engine.backends.cuda.tables import BatchLimits
from kvbaton_engine.models.ops import ClampedSwiglu

CHIPS = {80: Chip(80, 163 << 10, 108), 89: Chip(89, 99 << 10, 128), 90: H100, 100: Chip(100, 227 << 10, 148)}
BF16, FP8, F32, I32, U8 = torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.int32, torch.uint8
# Unless every tile is asked for, these products are compiled: in the tile for decoding, for prefill, or both.
DECODE, PREFILL, BOTH = slice(1), slice(1, 2), slice(2)
SAMPLED = {
    "bf16 gate and up": PREFILL,
    "bf16 down": BOTH,
    "int4 down": DECODE,
    "int8 gate and up": PREFILL,
    "fp8 channel gate and up": DECODE,
    "mxfp4 experts": DECODE,
    "fp8 experts": PREFILL,
    "bf16 heads": DECODE,
}
MMA = r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*"


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype)


def matrix(kind, outputs, inputs, *stack, **more):
    def plane(dtype, block):
        return empty(dtype, *stack, inputs // block, outputs)

    def held(dtype, bits):
        return empty(dtype, *stack, outputs, inputs // 2 if bits == 4 else inputs)

    kinds = {
        "bf16": lambda: Matrix(held(BF16, 16)),
        "fp8 block": lambda: Matrix(held(FP8, 8), plane(F32, 128), format="fp8", bits=8),
        "fp8 channel": lambda: Matrix(held(FP8, 8), plane(F32, inputs), format="fp8", bits=8),
        "mxfp4": lambda: Matrix(held(U8, 4), plane(U8, 32), format="mxfp4", bits=4),
        "int8": lambda: Matrix(held(U8, 8), plane(BF16, 32), format="integer", bits=8, block=32),
        "int4": lambda: Matrix(held(U8, 4), plane(F32, 128), format="integer", bits=4, block=128, zeros=plane(U8, 128)),
    }
    return replace(kinds[kind](), unsharded_outputs=0 if stack else outputs, **more)


def routed(count, experts, router):
    return route(empty(F32, count, experts), router, empty(I32, count), empty(torch.int64, experts))


def dense(held, residual, tile, count):
    product = held.product
    matmul(tile, empty(BF16, count, product.inputs), held, empty(F32, count, product.outputs) if residual else None)


def grouped(stack, tile, count):
    x = empty(BF16, count * (1 if stack.activation else 8), stack.product.inputs)
    grouped_matmul(tile, x, stack, routed(count, 128, Router(8, True)), 0)


def by_head(stack, tile, count):
    head_matmul(tile, empty(BF16, count, 16 * 192), stack, 64)


def products(chip):
    """Each one's name, its matrix, and how it is launched."""
    for kind in ["bf16", "int4", "int8"] + ["fp8 block", "fp8 channel"] * (chip.capability >= 89):
        wide, narrow = matrix(kind, 24576, 4096, activation="silu"), matrix(kind, 4096, 12288)
        yield f"{kind} gate and up", wide, partial(dense, wide, False)
        yield f"{kind} down", narrow, partial(dense, narrow, True)
    stacks = [
        matrix("bf16", 1408, 2816, 2, activation="gelu_tanh"),
        matrix("mxfp4", 5760, 2880, 2, activation=ClampedSwiglu(1.702, 7.0), bias=empty(BF16, 2, 5760)),
        *[matrix("fp8 block", 7168, 2048, 2)] * (chip.capability >= 89),
    ]
    for stack in stacks:
        yield f"{stack.format} experts", stack, partial(grouped, stack)
    yield "bf16 heads", (stack := matrix("bf16", 512, 128, 16)), partial(by_head, stack)


def attention(chip, group, heads, dtype, sinks, count):
    kv = empty(dtype, 64, group.kv_heads, 2, group.vectors, 32, group.head_dim).permute(0, 2, 3, 1, 4, 5)
    batch = Batch([(group, kv)], BatchLimits(tokens=256, spans=4))
    kernel = TritonAttention(batch, AttentionSpec(0, heads, 0.1), chip)
    # A graph has every launch. An eager pass must find its binaries among those.
    batch.load([Span([0] * count, 1000, [range(64)], 0)], 1, padded_to=64 * (count == 1))
    kernel.plan()
    layer = Layer(kv[:, 1], sinks=empty(F32, heads) if sinks else None)
    kernel.run(empty(BF16, batch.rows, heads, group.head_dim), layer)


def attentions(chip):
    yield "heads of 128", CacheGroup((0, 1), None, 8, 128), 32, BF16, False
    yield "heads of 64, with a window and sinks", CacheGroup((0, 1), 128, 8, 64), 64, BF16, True
    yield "heads of 256", CacheGroup((0, 1), None, 2, 256), 16, BF16, False
    yield "heads of 512", CacheGroup((0, 1), None, 4, 512), 32, BF16, False
    yield "a latent", LatentGroup((0, 1), head_dim=576, value_dim=512), 16, BF16, False
    if chip.capability >= 89:
        yield "heads of 128 in FP8", CacheGroup((0, 1), None, 8, 128), 32, FP8, False


def row_kernels(chip, count):
    x, ids, dtype = empty(F32, count, 4096), empty(I32, count), FP8 if chip.capability >= 89 else BF16
    rows.rms_norm(x, 4096, empty(BF16, 4096), 1e-6, 1.0)
    rows.gate(x, x, "sigmoid")
    rows.soft_cap(x, 30.0)
    angles = rows.angles(ids, empty(torch.float64, 32), 1.0)
    gains, page = kv_write.HeadGains(empty(BF16, 128), empty(BF16, 128), 1e-6, 0.0), 32 * count
    kv_write.store_kv(
        x, 128, gains, angles, kv_write.Slots(empty(dtype, 2, 2, 1 + count % 8, page, 128), ids, ids, (1.0, 0.5))
    )
    latent = kv_write.Slots(empty(BF16, 2, 1, 1, page, 576), ids, ids, (1.0, 1.0))
    kv_write.store_kv(empty(BF16, count, 17 * 576), 576, None, angles, latent)
    routing = routed(count, 256, Router(8, True, empty(F32, 256), empty(F32, 256), groups=8, top_groups=4))
    combine(empty(F32, 8 * count, 4096), routing.weights)
    group = StateGroup((0,), kv_heads=16, key_dim=128, value_dim=128, values_per_key=2, taps=4)
    states = delta.States(empty(F32, 2, 16, group.head_dim), empty(I32, count, 3), empty(I32, count, 2), ids)
    weights = delta.Weights(empty(F32, 4 * 8192), empty(F32, 32), empty(F32, 32))
    delta.gated_delta(empty(F32, count, 8192), empty(F32, count, 64), group, weights, states)


def sampler(count):
    logits, ids, settings = torch.zeros(count, 9000), torch.arange(count), empty(torch.float64, count, 4)
    sampling.masked_copy(logits, ids, ids, empty(I32, 1, 282))
    sampling.penalize(logits, settings, ids.int(), ids[:, None].repeat(1, count))
    sampling.edit(logits, settings)
    sampling.cut(logits, ids, settings, ids)
    sampling.race(logits, settings, ids, ids)
    sampling.weigh(logits, settings, ids)
    sampling.log_totals(logits)


def cases(chip, every_tile):
    """Each one's name, and what launches it for some number of rows."""
    for name, held, launch in products(chip):
        by_size = [candidates(held.product, size, chip) or [PLAIN_TILE] for size in BATCH_SIZES]
        tiles = [by_size[0][0], by_size[-1][-1]]  # the least that is tried for decoding, and the largest for prefill
        if every_tile:
            tiles = [PLAIN_TILE, *(tile for each in by_size for tile in each)]
        elif name not in SAMPLED:
            continue
        else:
            tiles = tiles[SAMPLED[name]]
        for tile in dict.fromkeys(tiles):
            yield f"{name}, {tile}", partial(launch, tile)
    for name, *shape in attentions(chip):
        yield name, partial(attention, chip, *shape)
    yield "rows", partial(row_kernels, chip)
    yield "sampler", sampler


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "target": re.search(r"\.target (\w+)", ptx)[1],
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "mma": sorted(set(re.findall(MMA, ptx))),
        "copies": sorted({int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\S* \[.*?\], \[.*?\], (\w+)", ptx)}),
        "instructions": sorted(set(re.findall(r"\s((?:div|rcp|fma|cvt|atom|red)\.\S+)", ptx))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=CHIPS)
    parser.add_argument("--every-tile", action="store_true", help="all that the tuner may try")
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    arguments = parser.parse_args()
    target, seen, now = GPUTarget("cuda", arguments.capability, 32), set(), {}

    def compile_only(function, *given, grid, warmup, run=triton.JITFunction.run, **options):
        kernel = run(function, *given, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps(now | describe(kernel)), flush=True)

    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    triton.JITFunction.run = compile_only
    failed = False
    for name, launch in cases(CHIPS[arguments.capability], arguments.every_tile):
        for count in (1, 16, 199) if re.search(arguments.only, name) else ():
            now.update(case=name, rows=count)
            try:
                launch(count)
            except triton.TritonError:  # the other cases may still tell something
                traceback.print_exc(limit=0)
                failed = True
                break
    sys.exit(failed)


if __name__ == "__main__":
    main()
