"""The CPU time that a router and a worker spend on each token or request, at one size and at ten times that size.

    python benchmarks/scaling.py [router|worker]

A ratio near 1 is a cost that grows as the job does. The router is a real process, with two fake ctx and two fake gen,
so it hashes prompts and keeps an index. The worker is the real engine around a very small random model. The model's
own time, in which attention must grow with length, is shown apart. It needs Linux.
"""

import argparse
import asyncio
import json
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from itertools import count, product
from mmap import mmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvloop
from fake_fleet import MODEL, Rig, relayed
from safetensors.numpy import save_file

from kvbaton.config import WorkerConfig
from kvbaton.model.hub import fetch_model
from kvbaton.v1.job_pb2 import Choice, Job, Update
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.backends.native.model import NativeModel
from kvbaton_engine.kv_cache.block_manager import BlockRequest
from kvbaton_engine.kv_cache.layout import pool_bytes
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from kvbaton_engine.worker.core import build
from kvbaton_engine.worker.plan import plan_worker

VOCAB, WIDTH, BLOCK = 49152, 16, 32
STOPS = ["\n\nUser:", "\nObservation:"]
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2}


class Load(NamedTuple):
    requests: int  # all at once
    prompt: int
    output: int
    cached_blocks: int = 0


Measure = Callable[[Load], Awaitable[list[float]]]  # seconds of CPU time, for each part
Prepare = Callable[[Load], AbstractAsyncContextManager[Measure]]


class Case(NamedTuple):
    grown: str  # the field of Load that is multiplied by ten
    per: str
    router: Load
    worker: Load

    def units(self, load: Load) -> int:
        return load.requests * {"request": 1, "prompt token": load.prompt, "output token": load.output}[self.per]


CASES = [
    Case("prompt", "prompt token", router=Load(32, 800, 2), worker=Load(4, 800, 1)),
    Case("prompt", "output token", router=Load(8, 800, 1000), worker=Load(2, 800, 1000)),
    Case("output", "output token", router=Load(8, 32, 200), worker=Load(4, 32, 200)),
    Case("requests", "request", router=Load(100, 64, 2), worker=Load(200, 64, 2)),
    Case("cached_blocks", "request", router=Load(200, 256, 2, 20_000), worker=Load(200, 256, 2, 10_000)),
]


def prompts(load: Load) -> list[list[int]]:
    return np.random.default_rng().integers(100, VOCAB, (load.requests, load.prompt)).tolist()


async def time_router(rig: Rig, load: Load) -> list[float]:
    cost = await rig.stream(prompts(load), load.output, stop=STOPS, **PENALTIES)
    return [cost.cpu_s]


class Worker:
    """With a drafter, its requests also have stop strings and penalties."""

    model_s = 0.0

    def __init__(self, folder: Path, cached_blocks: int, drafter: str | None) -> None:
        extras = drafter is not None
        config = WorkerConfig(
            kv_cache_config={"max_tokens": (cached_blocks or 2048) * BLOCK},
            speculative_config={"decoding_type": drafter, "adaptive": False} if extras else None,
        )
        plan = plan_worker(folder, config)
        memory = mmap(-1, pool_bytes(plan.layout))
        self._core = build(plan, NativeBackend(threads=1), KvPool(plan.layout, memory), lambda _: None)
        self._fields = {"sampling": {"top_p": 1, "repetition_penalty": 1} | (PENALTIES if extras else {})}
        self._stops, self._ids = STOPS * extras, map(str, count())
        # The worst case for a look-up: every cached block is the start of a prompt of its own.
        blocks = self._core.engine.scheduler.block_manager
        for tokens in prompts(Load(cached_blocks, BLOCK, 0)):
            allocation = blocks.allocate(BlockRequest(tokens, scope="", reuse=0, slots=BLOCK))
            blocks.advance(allocation, tokens, BLOCK, tail=False)
            blocks.free(allocation)

    async def time(self, load: Load) -> list[float]:
        """Seconds outside the model's passes, and in them."""
        stop = {"max_tokens": load.output, "strings": self._stops}
        jobs = [Job(id=next(self._ids), prompt=prompt, stop=stop, **self._fields) for prompt in prompts(load)]
        engine, ended = self._core.engine, asyncio.Semaphore(0)

        def on_updates(updates: list[Update]) -> None:
            for update in updates:
                if update.HasField("failure"):
                    raise SystemExit(update.failure.message)
                if update.finish_reason:
                    ended.release()

        Worker.model_s, began = 0.0, time.process_time()
        async with asyncio.TaskGroup() as tasks:
            stepping = tasks.create_task(engine.run(on_updates, lambda chunks: None))
            for job in jobs:
                engine.add([Answer(PreparedJob(job, self._core.vocabulary), Choice())])
            for _ in jobs:
                await ended.acquire()
            while engine.stepping:
                await asyncio.sleep(0.001)
            stepping.cancel()
        return [time.process_time() - began - Worker.model_s, Worker.model_s]


def timed_forward(self: NativeModel, spans, forward=NativeModel.forward):
    began = time.thread_time()
    logits = forward(self, spans)
    Worker.model_s += time.thread_time() - began
    return logits


def write_model(folder: Path) -> None:
    shutil.copyfile(fetch_model(MODEL, None, weights=False) / "tokenizer.json", folder / "tokenizer.json")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": False}
    config |= {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": WIDTH, "max_position_embeddings": 16384}
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "num_attention_heads": 1}))
    shapes = {"model.embed_tokens": (VOCAB, WIDTH), "lm_head": (VOCAB, WIDTH), "model.norm": (WIDTH,)}
    shapes |= {f"model.layers.0.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"model.layers.0.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    shapes |= {f"model.layers.0.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    rng = np.random.default_rng(0)
    weights = {f"{name}.weight": rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")


async def compare(case: Case, small: Load, parts: list[str], prepare: Prepare, rounds: int) -> None:
    large = small._replace(**{case.grown: 10 * getattr(small, case.grown)})
    async with prepare(small) as time_small, prepare(large) as time_large:
        seconds = np.median([[await time_small(small), await time_large(large)] for _ in range(rounds)], axis=0)
    costs = 1e6 * seconds / [[case.units(small)], [case.units(large)]]
    sizes = f"{case.grown} {getattr(small, case.grown)} to {getattr(large, case.grown)}"
    for part, before, after in zip(parts, *costs, strict=True):
        print(f"{part:15} {sizes:31} {case.per:13} {before:9.2f} {after:9.2f} {after / before:6.2f}", flush=True)


@asynccontextmanager
async def router(empty: Rig, load: Load) -> AsyncIterator[Measure]:
    async with relayed(2, load.cached_blocks) if load.cached_blocks else nullcontext(empty) as rig:
        yield partial(time_router, rig)


@asynccontextmanager
async def worker(folder: Path, drafter: str | None, load: Load) -> AsyncIterator[Measure]:
    loaded = Worker(folder, load.cached_blocks, drafter)
    await loaded.time(Load(2, 64, 4))
    yield loaded.time


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="?", choices=["router", "worker"])
    parser.add_argument("--rounds", type=int, default=3, help="alternating, of which the median is taken")
    options = parser.parse_args()

    print(f"{'':15} {'what grows':31} {'CPU µs per':13} {'1x':>9} {'10x':>9} {'ratio':>6}")
    if options.only != "worker":
        async with relayed(2) as rig:
            for case in CASES:
                await compare(case, case.router, ["router"], partial(router, rig), options.rounds)
    if options.only != "router":
        NativeModel.forward = timed_forward
        with tempfile.TemporaryDirectory() as os.environ["KVBATON_CACHE"]:
            write_model(folder := Path(os.environ["KVBATON_CACHE"]))
            for drafter, case in product((None, "NGram", "SA"), CASES):
                name = f"worker, {drafter}" if drafter else "worker"
                await compare(
                    case, case.worker, [name, "  its model"], partial(worker, folder, drafter), options.rounds
                )


if __name__ == "__main__":
    uvloop.run(main())
