"""The native backend's speed, with no server around it: python benchmarks/native_backend.py [MODEL]

Each figure is the best of several rounds. The cases alternate, so that the ratios hold on a machine whose speed drifts.
KVBATON_ISA and KVBATON_THREADS apply.
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from kvbaton.v1.job_pb2 import Sampling
from kvbaton_engine.backends.base import Draw, Model, Span, Trial
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.models.registry import load_architecture

Clock = Callable[[], float]

TOKENS_PER_BLOCK = 32
BLOCKS = 256
PASSES = {  # sequences, tokens of context, new tokens, rows of logits
    "decode": (1, 150, 1, 1),
    "verify 2": (1, 150, 2, 2),
    "verify 4": (1, 150, 4, 4),
    "verify 8": (1, 150, 8, 8),
    "decode at 800": (1, 800, 1, 1),
    "decode 8 at 800": (8, 800, 1, 1),
    "decode 32": (32, 150, 1, 1),
    "prefill 800": (1, 0, 800, 1),
}
SAMPLERS = {
    "greedy": Sampling(top_p=1),
    "temperature 1": Sampling(temperature=1, top_p=1),
    "top_k 50": Sampling(temperature=1, top_k=50, top_p=1),
    "top_p 0.9": Sampling(temperature=1, top_p=0.9),
}


def batch(vocab_size: int, sequences: int, context: int, new: int, logit_rows: int) -> list[Span]:
    random = np.random.default_rng(0)
    each = math.ceil((context + new) / TOKENS_PER_BLOCK)
    tables = random.permutation(BLOCKS)[: sequences * each].reshape(sequences, each).tolist()
    return [Span(random.integers(vocab_size, size=new).tolist(), context, [blocks], logit_rows) for blocks in tables]


def best_seconds(cases: dict[str, Callable[[], object]], rounds: int, clock: Clock) -> dict[str, float]:
    best = dict.fromkeys(cases, math.inf)
    for _ in range(rounds):
        for name, case in cases.items():
            deadline = clock() + 0.1
            while (start := clock()) < deadline:
                case()
                best[name] = min(best[name], clock() - start)
    return best


def report_passes(model: Model, vocab_size: int, rounds: int, clock: Clock) -> None:
    cases = {name: partial(model.forward, batch(vocab_size, *shape)) for name, shape in PASSES.items()}
    best = best_seconds(dict(cases), rounds, clock)
    for name, (sequences, _, new, _) in PASSES.items():
        seconds = best[name]
        print(f"{name:18}{seconds * 1e3:9.1f} ms{sequences * new / seconds:8.0f} tokens/s", end="")
        print(f"{seconds / best['decode']:8.2f} x decode")


def trials(sampling: Sampling, rows: int) -> list[Trial]:
    return [Trial(row, draws=[Draw(row, sampling, 0, 0)]) for row in range(rows)]


def report_sampling(model: Model, vocab_size: int, rounds: int, clock: Clock) -> None:
    logits = model.forward(batch(vocab_size, *PASSES["decode 32"]))
    cases = {name: partial(logits.verify, trials(s, 32)) for name, s in SAMPLERS.items()}
    for name, seconds in best_seconds(dict(cases), rounds, clock).items():
        print(f"{name:18}{seconds * 1e3:9.1f} ms for 32 rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="hub name or folder")
    parser.add_argument("--quantization", choices=["fp8", "int8", "int4"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time on one thread, for a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    folder = Path(arguments.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(arguments.model, allow_patterns=["config.json", "model*.safetensors*"]))

    arch = load_architecture(folder, arguments.quantization)
    # Written once, as pages that were never touched would all be the same page of zeros.
    kv = np.full((BLOCKS, arch.layers, 2, arch.kv_heads, TOKENS_PER_BLOCK, arch.head_dim), 0x3C00, np.uint16)
    backend = NativeBackend(1 if arguments.cpu_time else None)
    model = backend.load(folder, arch, [kv], 800, lambda _: None)
    print(f"{arguments.model}, {backend.isa}, {backend.threads} threads")
    report_passes(model, arch.vocab_size, arguments.rounds, clock)
    report_sampling(model, arch.vocab_size, arguments.rounds, clock)


if __name__ == "__main__":
    main()
