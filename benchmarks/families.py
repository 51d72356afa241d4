"""The native backend on each family, beside this machine's limits and transformers: python benchmarks/families.py

docs/performance.md has the method. The checkpoints are written to build/families. They take 12 GB,
and as much again in the weight cache.
"""

import argparse
import math
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil
import torch
from family_shapes import SHAPES, in_transformers, write

from kvbaton.model.architecture import Architecture, CacheGroup, StateGroup
from kvbaton_engine._native import Program
from kvbaton_engine.backends.base import KvCache, Span
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.backends.native.packing import Weight
from kvbaton_engine.backends.native.recorder import Recorder
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.registry import forward, load_architecture

BUILD = Path(__file__).parent.parent / "build"
TOKENS_PER_BLOCK, CHUNK = 32, 512
SHORT, LONG = CHUNK, 10 * CHUNK


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    flops_per_s: float

    @staticmethod
    def measure() -> "Limits":
        read, multiplied = re.findall(r"([\d.]+) G", subprocess.check_output([_limits_program()], text=True))
        return Limits(float(read) * 1e9, float(multiplied) * 1e9)

    def seconds(self, read: float, flops: float) -> float:
        return max(read / self.bytes_per_s, flops / self.flops_per_s)


@cache
def _limits_program() -> Path:
    source, program = Path(__file__).with_name("limits.cpp"), BUILD / "limits"
    subprocess.run(["c++", "-O3", "-march=native", "-pthread", source, "-o", program], check=True)
    return program


class Work:
    """What a model must read and multiply, counted from the steps that it records."""

    def __init__(self, folder: Path, arch: Architecture) -> None:
        self._groups = arch.cache_groups
        forward(recorder := Recorder(self._groups, open_checkpoint(folder, arch)), arch)
        steps = [step for step in recorder.steps if step.op is not Program.embed]
        self._attention = [step.arguments for step in steps if step.op is Program.attend]
        self.active_bytes = self._prefill_flops = 0.0
        for step in steps:
            share = arch.moe.top_k / arch.moe.experts if arch.moe and step.op is Program.expert_linear else 1
            for weight in step.weights():
                self.active_bytes += share * weight.size
                if isinstance(weight, Weight) and weight.inputs and not step.arguments["out"].selected:
                    self._prefill_flops += share * 2 * weight.outputs * weight.inputs.width

    def decode_seconds(self, context: int, limits: Limits) -> float:
        """At best."""
        states = sum(2 * _state_bytes(group) for group in self._groups if isinstance(group, StateGroup))
        attention = sum(limits.seconds(*each) for each in self._attended(context, prefill=False))
        return limits.seconds(self.active_bytes + states, 0) + attention

    def prefill_flops(self, tokens: int) -> float:
        """For each token."""
        attention = sum(flops for context in range(tokens) for _, flops in self._attended(context, prefill=True))
        return self._prefill_flops + attention / tokens

    def _attended(self, context: int, prefill: bool) -> Iterator[tuple[int, int]]:
        """The bytes and the operations of each layer's attention, for one token."""
        for step in self._attention:
            if not (prefill and step["out"].selected):
                group = self._groups[step["group"]]
                seen, kept = min(context + 1, group.window or LONG + 1), group.vectors * group.kv_heads * group.head_dim
                yield 2 * seen * kept, 2 * seen * (step["queries"].width + step["out"].width)


def _state_bytes(group: StateGroup) -> int:
    return 4 * len(group.layers) * group.kv_heads * group.head_dim


class Stream:
    """One sequence. Its cache has only what its kind needs: two states, or a ring of a window and a chunk."""

    def __init__(self, backend: NativeBackend, folder: Path, arch: Architecture) -> None:
        self._groups, self._turn = arch.cache_groups, 0
        self._tokens = np.random.default_rng(0).integers(arch.vocab_size, size=2 * LONG).tolist()
        self._kv = [self._region(group) for group in self._groups]
        self._model = backend.load(folder, arch, self._kv, CHUNK, lambda _: None)

    def prefill(self, tokens: int) -> None:
        for start in range(0, tokens, CHUNK):
            self._run(self._tokens[start : start + CHUNK], start, logit_rows=int(start + CHUNK >= tokens))

    def decode(self, context: int) -> None:
        """With another token each time, and so with other experts."""
        self._run([self._tokens[self._turn % len(self._tokens)]], context, logit_rows=1)

    def _run(self, tokens: list[int], start: int, logit_rows: int) -> None:
        self._turn += 1
        states = [self._turn % 2, *[-1] * (len(tokens) - 1), 1 - self._turn % 2]
        blocks = np.arange(math.ceil((start + len(tokens)) / TOKENS_PER_BLOCK))
        tables = [states if region.dtype == np.float32 else (blocks % len(region)).tolist() for region in self._kv]
        self._model.run([Span(tokens, start, tables, logit_rows)])

    @staticmethod
    def _region(group: CacheGroup) -> KvCache:
        """Written once, so that its pages are in the process's memory from the start."""
        heads = (len(group.layers), group.vectors, group.kv_heads)
        if isinstance(group, StateGroup):
            return np.ones((2, *heads, 1, group.head_dim), np.float32)
        blocks = ((group.window or LONG) + CHUNK) // TOKENS_PER_BLOCK + 1
        return np.ones((blocks, *heads, TOKENS_PER_BLOCK, group.head_dim), np.uint16)


def best_seconds(rounds: int, *calls: Callable[[], object]) -> list[float]:
    """The calls take turns, so that their ratios hold on a machine whose speed drifts."""
    best = [math.inf] * len(calls)
    for _ in range(rounds):
        for i, call in enumerate(calls):
            began = time.perf_counter()
            call()
            best[i] = min(best[i], time.perf_counter() - began)
    return best


def report_decode(stream: Stream, work: Work) -> None:
    stream.prefill(SHORT)
    rounds = [(best_seconds(30, partial(stream.decode, SHORT))[0], Limits.measure().bytes_per_s) for _ in range(5)]
    least, *_, most = shares = sorted(work.active_bytes / seconds / limit for seconds, limit in rounds)
    seconds, limit = np.median(rounds, axis=0)
    print(f"  decode   {work.active_bytes / 1e6:.0f} MB in {seconds * 1e3:.1f} ms: ", end="")
    print(f"{np.median(shares):.0%} ({least:.0%} to {most:.0%}) of {limit / 1e9:.0f} GB/s")


def report_prefill(stream: Stream, name: str) -> None:
    model, tokens = in_transformers(SHAPES[name]), torch.randint(1000, (1, SHORT))
    with torch.inference_mode():
        ours, theirs = best_seconds(3, partial(stream.prefill, SHORT), partial(model, tokens, logits_to_keep=1))
    print(f"  prefill  {SHORT / ours:.0f} tokens/s, transformers {SHORT / theirs:.0f}: {theirs / ours:.2f} times")


def report_growth(stream: Stream, work: Work) -> None:
    stream.prefill(SHORT)
    before = private_bytes()
    short, long = best_seconds(2, partial(stream.prefill, SHORT), partial(stream.prefill, LONG))
    needed = work.prefill_flops(LONG) / work.prefill_flops(SHORT)
    print(f"  growth   a prefilled token {long / LONG / (short / SHORT):.2f}, of which the model needs {needed:.2f}")

    short, long = best_seconds(30, partial(stream.decode, SHORT), partial(stream.decode, LONG))
    limits = Limits.measure()
    needed = work.decode_seconds(LONG, limits) / work.decode_seconds(SHORT, limits)
    print(f"           a decode {long / short:.2f}, of which the model needs {needed:.2f}")
    print(f"           {(private_bytes() - before) / 1e6:+.1f} MB beside the cache")


def private_bytes() -> int:
    """Which leaves out the mapped weights."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def main() -> None:
    reports = ["decode", "prefill", "growth"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--reports", nargs="*", choices=reports, default=reports)
    arguments, backend = parser.parse_args(), NativeBackend()
    print(backend.summary)
    for name in arguments.models:
        folder = BUILD / "families" / name
        if not (folder / "config.json").exists():
            write(SHAPES[name], folder)
        arch = load_architecture(folder)
        stream, work = Stream(backend, folder, arch), Work(folder, arch)
        print(name)
        if "decode" in arguments.reports:
            report_decode(stream, work)
        if "prefill" in arguments.reports:
            report_prefill(stream, name)
        if "growth" in arguments.reports:
            report_growth(stream, work)


if __name__ == "__main__":
    main()
