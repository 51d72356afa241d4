"""The CUDA backend's speed, with no server around it: python benchmarks/cuda_backend.py [MODEL]

It prints one stream's share of the measured memory bandwidth, prefill against the same pass on cuBLAS and torch's fused
attention, and the time of other steps. A step is a pass, a greedy sample, and the host's read of that. Each figure is
the best of several rounds, in which the cases alternate.
"""

import argparse
import logging
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from native_backend import SAMPLERS, best_seconds
from torch import Tensor
from torch.nn import functional

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import Architecture, CacheGroup, LatentGroup, StateGroup
from kvbaton.model.hub import fetch_model
from kvbaton.model.sharding import WHOLE
from kvbaton_engine.backends.base import Draw, Model, Span, Trial
from kvbaton_engine.backends.choice import wanted_attention
from kvbaton_engine.backends.cuda import CudaBackend
from kvbaton_engine.backends.cuda.attention import AttentionSpec
from kvbaton_engine.backends.cuda.batch import Batch
from kvbaton_engine.backends.cuda.chip import Chip
from kvbaton_engine.backends.cuda.device import Heartbeat, wait
from kvbaton_engine.backends.cuda.graphs import GraphSizes
from kvbaton_engine.backends.cuda.kernels.matmul import matmul
from kvbaton_engine.backends.cuda.kernels.matrix import Matrix
from kvbaton_engine.backends.cuda.kernels.moe import grouped_matmul
from kvbaton_engine.backends.cuda.launcher import Choices, Launcher
from kvbaton_engine.backends.cuda.model import CudaModel
from kvbaton_engine.backends.cuda.ops import CudaOps
from kvbaton_engine.backends.cuda.tables import BatchLimits
from kvbaton_engine.backends.cuda.weights import Weights
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.decoder import EMBEDDING
from kvbaton_engine.models.registry import forward, load_architecture

TOKENS_PER_BLOCK = 32
STEPS = {  # sequences, tokens of context, new tokens
    "decode": (1, 150, 1),
    "verify 4": (1, 150, 4),
    "decode at 16,000": (1, 16000, 1),
    "decode 32 at 1,000": (32, 1000, 1),
    "prefill 512": (1, 0, 512),
    "prefill 2,048": (1, 0, 2048),
    "2,048 more at 14,000": (1, 14000, 2048),
}
SMALL_STEPS = {"decode": (1, 15, 1), "prefill 20": (1, 0, 20)}  # for Triton's interpreter


class VendorLauncher(Launcher):
    """Gives dense bf16 products to cuBLAS, and counts the bytes of weights that a token reads."""

    def __init__(self, chip: Chip) -> None:
        super().__init__(chip, Choices())
        self.weight_bytes = 0
        self._halves = cache(lambda weight: (weight[::2].contiguous(), weight[1::2].contiguous()))

    def multiply(
        self, kernel: Callable[..., Tensor], rows: int, x: Tensor, matrix: Matrix, extra: Any, *more: Any
    ) -> Tensor:
        held = sum(part.nbytes for part in (matrix.weight, matrix.scales, matrix.zeros) if part is not None)
        self.weight_bytes += held * extra.experts.shape[1] // len(matrix.weight) if kernel is grouped_matmul else held
        if kernel is not matmul or matrix.format != "bf16":
            return super().multiply(kernel, rows, x, matrix, extra, *more)
        if matrix.activation == "silu" and matrix.bias is None:
            gate, up = (functional.linear(x, half) for half in self._halves(matrix.weight))
            return functional.silu(gate, inplace=True).mul_(up)
        if matrix.activation:
            return super().multiply(kernel, rows, x, matrix, extra, *more)
        result = functional.linear(x, matrix.weight, matrix.bias)
        return result if extra is None else extra + result


class VendorOps(CudaOps):
    """Gives one prompt's full attention to torch. Norms, rope and the KV write stay our fused kernels."""

    def linear(self, x: Tensor, widths: Mapping[str, Any], *more: Any, **keys: Any) -> Tensor:
        result = super().linear(x, widths, *more, **keys)
        return result.float() if widths.keys() & {EMBEDDING, "lm_head"} else result  # the sampler takes only fp32

    def _attend(self, queries: Tensor, spec: AttentionSpec, layer: int, sinks: Tensor | None) -> Tensor:
        tables = self._batch.groups[spec.group]
        if spec.sinks or spec.shared or tables.group.window or isinstance(tables.group, LatentGroup):
            return super()._attend(queries, spec, layer, sinks)
        blocks = tables.kv[: -(-len(queries) // TOKENS_PER_BLOCK), self._places[layer][1]]
        keys, values = blocks.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, : len(queries)].bfloat16()
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, is_causal=True, scale=spec.scale, enable_gqa=True
        )
        return attended[0].transpose(0, 1).flatten(1)


def region(group: CacheGroup, blocks: int, sequences: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Laid out as a pool is."""
    tokens = TOKENS_PER_BLOCK
    if isinstance(group, StateGroup):
        blocks, tokens, dtype = 2 * sequences, 1, torch.float32
    shape = (blocks, group.kv_heads, len(group.layers), group.vectors, tokens, group.head_dim)
    return torch.randn(shape, dtype=torch.bfloat16, device=device).to(dtype).permute(0, 2, 3, 1, 4, 5)


def batch(arch: Architecture, sequences: int, context: int, new: int) -> list[Span]:
    random, each = np.random.default_rng(0), -(-(context + new) // TOKENS_PER_BLOCK)

    def span(n: int) -> Span:
        states, blocks = [2 * n, *[-1] * (new - 1), 2 * n + 1], range(n * each, (n + 1) * each)
        tables: list[Sequence[int]] = [states if isinstance(g, StateGroup) else blocks for g in arch.cache_groups]
        return Span(random.integers(arch.vocab_size, size=new).tolist(), context, tables, new if new <= 8 else 1)

    return [span(n) for n in range(sequences)]


def step(model: Model, spans: list[Span]) -> None:
    trials = [Trial(row, draws=[Draw(row, SAMPLERS["greedy"], 0, 0)]) for row in range(len(spans))]
    model.forward(spans).verify(trials)


def finished(action: Callable[[], object], device: torch.device) -> None:
    action()
    wait(device)


def memory_bandwidth(device: torch.device, rounds: int) -> float:
    """Bytes a second: the better of summing an array that is far larger than the caches, and of copying it."""
    source = torch.ones(1 << (29 if device.type == "cuda" else 22), device=device)
    actions: dict[str, Callable[[], object]] = {"sum": source.sum, "copy": partial(source.clone().copy_, source)}
    cases = {name: partial(finished, action, device) for name, action in actions.items()}
    best = best_seconds(dict(cases), rounds, time.perf_counter)
    return source.nbytes / min(best["sum"], best["copy"] / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="hub name or folder")
    parser.add_argument("--device", default="cuda:0", help="`cpu` only tries this program, under TRITON_INTERPRET=1")
    parser.add_argument("--quantization", choices=["fp8", "int8", "int4"])
    parser.add_argument("--fp8-kv", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    device = torch.device("cuda:0" if arguments.device == "cuda" else arguments.device)
    steps, rounds = (STEPS, arguments.rounds) if device.type == "cuda" else (SMALL_STEPS, 1)
    if device.type == "cpu":  # the interpreter needs the tests' mends to run our kernels
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        import_module("support.interpreter")

    folder = fetch_model(arguments.model)
    arch, config = load_architecture(folder, arguments.quantization), WorkerConfig(max_batch_size=32)
    blocks = max(count * -(-(context + new) // TOKENS_PER_BLOCK) for count, context, new in steps.values())
    dtype, max_tokens = torch.float8_e4m3fn if arguments.fp8_kv else torch.bfloat16, max(s[2] for s in steps.values())
    kv = [region(group, blocks, config.max_batch_size, dtype, device) for group in arch.cache_groups]
    graphs = GraphSizes.of(config) if device.type == "cuda" else GraphSizes()
    backend = CudaBackend(str(device), config, graphs, wanted_attention())
    ours = backend.load(folder, arch, kv, max_tokens, lambda _: None)
    print(backend.summary, backend.name, sep="\n")

    # The vendor's pass has the checkpoint's own weights. A model's first pass is of one token, so that does the count.
    def vendor_model(arch: Architecture) -> tuple[CudaModel, int]:
        tables, launcher = (
            Batch(list(zip(arch.cache_groups, kv, strict=True)), BatchLimits(max_tokens, 1)),
            VendorLauncher(Chip.of(device)),
        )
        ops = VendorOps(tables, Weights(open_checkpoint(folder, arch), device), WHOLE, launcher, Heartbeat(device))
        model = CudaModel(lambda ops: {"logits": forward(ops, arch)["logits"].float()}, ops, tables, "", None)
        return model, launcher.weight_bytes

    vendor, weight_bytes = vendor_model(load_architecture(folder))
    if arguments.quantization:
        weight_bytes = vendor_model(arch)[1]
    cases = {name: partial(step, ours, batch(arch, *shape)) for name, shape in steps.items()}
    prefills = [name for name in steps if name.startswith("prefill")]
    cases |= {f"vendor {name}": partial(step, vendor, batch(arch, *steps[name])) for name in prefills}
    for case in cases.values():  # the first of each may compile
        case()
    best, bandwidth = best_seconds(dict(cases), rounds, time.perf_counter), memory_bandwidth(device, rounds)

    read = weight_bytes / best["decode"]
    print(f"\nOne stream reads {weight_bytes / 1e9:.2f} GB of weights a step, at {read / 1e9:.0f} GB/s: ", end="")
    print(f"{read / bandwidth:.0%} of the measured memory bandwidth, {bandwidth / 1e9:.0f} GB/s.")
    for name in prefills:
        share = best[f"vendor {name}"] / best[name]
        print(f"A {name} runs at {share:.0%} of the speed of cuBLAS and torch's fused attention.")
    print(f"\n{'':22}{'ms':>9}{'tokens/s':>10}")
    for name, (sequences, _, new) in steps.items():
        print(f"{name:22}{best[name] * 1e3:9.2f}{sequences * new / best[name]:10.0f}")


if __name__ == "__main__":
    main()
