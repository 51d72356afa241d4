"""The CUDA backend's speed, with no server around it: python benchmarks/cuda_backend.py [MODEL]

A step is a pass and a greedy sample. Each figure is the best of several rounds, in which the cases alternate.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from native_backend import BLOCKS, PASSES, SAMPLERS, TOKENS_PER_BLOCK, batch, best_seconds, report_sampling, trials

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import Architecture
from kvbaton.model.hub import fetch_model
from kvbaton_engine.backends.base import Model, Span
from kvbaton_engine.backends.cuda import CudaBackend
from kvbaton_engine.backends.cuda.device import wait
from kvbaton_engine.backends.cuda.graphs import GraphSizes
from kvbaton_engine.backends.cuda.kernels.matmul import Matrix, matmul
from kvbaton_engine.models.registry import load_architecture

CONFIG = WorkerConfig(max_batch_size=32)
GRAPHS = GraphSizes.of(CONFIG)
VARIANTS = {  # attention, graphs, whether weights and KV are FP8
    "default": ("auto", GRAPHS, False),
    "no graphs": ("auto", GraphSizes(), False),
    "Triton attention": ("triton", GRAPHS, False),
    "FP8": ("auto", GRAPHS, True),
}


def load(folder: Path, arch: Architecture, device: str, variant: str) -> Model:
    attention, graphs, fp8 = VARIANTS[variant]
    shape = (BLOCKS, arch.layers, 2, arch.kv_heads, TOKENS_PER_BLOCK, arch.head_dim)
    kv = torch.randn(shape, device=device).to(torch.float8_e4m3fn if fp8 else torch.bfloat16)
    arch = replace(arch, quantization=arch.quantization or "fp8 at load") if fp8 else arch
    backend = CudaBackend(device, CONFIG, graphs, attention)
    model = backend.load(folder, arch, [kv], 800, lambda _: None)
    print(f"{variant}: {backend.summary}")
    return model


def step(model: Model, spans: list[Span]) -> None:
    model.forward(spans).verify(trials(SAMPLERS["greedy"], len(spans)))


def report_steps(models: dict[str, Model], vocab_size: int, rounds: int) -> None:
    print(f"\n{'':18}{'ms':>9}{'tokens/s':>10}" + "".join(f"{f'x {variant}':>20}" for variant in list(models)[1:]))
    for name, shape in PASSES.items():
        cases = {variant: partial(step, model, batch(vocab_size, *shape)) for variant, model in models.items()}
        default, *others = best_seconds(dict(cases), rounds).values()
        ratios = "".join(f"{seconds / default:20.2f}" for seconds in others)
        print(f"{name:18}{default * 1e3:9.2f}{shape[0] * shape[2] / default:10.0f}{ratios}")


def report_matmul(arch: Architecture, device: str, rounds: int) -> None:
    """What the fixed order costs, against cuBLAS, which picks its order by the batch."""

    def repeated(product: Callable[[], object]) -> None:
        for _ in range(20):
            product()
        wait(torch.device(device))

    weight = torch.randn(2 * arch.intermediate_size, arch.hidden_size, device=device).bfloat16()
    for rows in (1, 64, 2048):
        x = torch.randn(rows, arch.hidden_size, device=device).bfloat16()
        products = {"ours": partial(matmul, x, Matrix(weight)), "cuBLAS": partial(torch.matmul, x, weight.T)}
        best = best_seconds({name: partial(repeated, product) for name, product in products.items()}, rounds)
        print(f"{f'matmul of {rows}':18}{best['ours'] / best['cuBLAS']:9.2f} x cuBLAS's time, launches included")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="hub name or folder")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    arch = load_architecture(folder := fetch_model(arguments.model))
    has_fp8 = arguments.device == "cpu" or torch.cuda.get_device_capability(arguments.device) >= (8, 9)
    models = {name: load(folder, arch, arguments.device, name) for name in VARIANTS if has_fp8 or name != "FP8"}
    report_steps(models, arch.vocab_size, arguments.rounds)
    report_sampling(models["default"], arch.vocab_size, arguments.rounds)
    report_matmul(arch, arguments.device, arguments.rounds)


if __name__ == "__main__":
    main()
