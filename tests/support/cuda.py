"""Runs the CUDA backend: on the GPU under `make test-gpu`, and otherwise on CPU tensors in Triton's interpreter."""

import math
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from queue import Queue
from threading import Barrier, Lock
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from kvbaton.config import WorkerConfig
from kvbaton.model.architecture import CacheGroup, StateGroup
from kvbaton.model.sharding import WHOLE
from kvbaton_engine.backends.base import Trial
from kvbaton_engine.backends.cuda import CudaBackend
from kvbaton_engine.backends.cuda.graphs import GraphSizes, graph_capture
from kvbaton_engine.backends.cuda.logits import CudaLogits
from kvbaton_engine.backends.cuda.pending import read_pending
from kvbaton_engine.backends.cuda.weights import Weights
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.weights.checkpoint import Checkpoint
from support.native import save_weights

ON_GPU = os.environ["KVBATON_BACKEND"] == "cuda"
DEVICE = "cuda:0" if ON_GPU else "cpu"
FP8 = torch.float8_e4m3fn

if os.environ.get("TRITON_INTERPRET") == "1":
    import support.interpreter  # noqa: F401


def backend(graphs=(), attention="auto", checks=False, **keys):
    """Its graphs are of these sizes. The interpreter has their padding and buffers, but reruns the Python."""
    made = CudaBackend(DEVICE, WorkerConfig(**keys), GraphSizes(graphs), attention)
    made.checks_itself = checks
    return made


def stale_region(group, blocks, tokens_per_block=32, dtype=torch.bfloat16):
    """For any kind of cache group. It is full of NaN, and has a gap after each block, as if others' KV lay there."""
    if isinstance(group, StateGroup):
        tokens_per_block, dtype = 1, torch.float32
    shape = (group.kv_heads, len(group.layers), group.vectors, tokens_per_block, group.head_dim)
    pool = torch.full((blocks, math.prod(shape) + 32), torch.nan).to(dtype).to(DEVICE)
    return pool[:, : math.prod(shape)].unflatten(1, shape).permute(0, 2, 3, 1, 4, 5)


def stale_cache(tokens, tokens_per_block=32, layers=1, kv_heads=1, head_dim=16, dtype=torch.bfloat16):
    group = CacheGroup(tuple(range(layers)), None, kv_heads, head_dim)
    return stale_region(group, math.ceil(tokens / tokens_per_block), tokens_per_block, dtype)


def compile_function(
    function, weights, kv=None, max_tokens=320, window=None, links=None, graphs=(), group=None, rules=(), choices=None
):
    with tempfile.TemporaryDirectory() as folder:
        save_weights(weights, folder)
        kv = stale_cache(max_tokens) if kv is None else kv
        loaded, group = Weights(Checkpoint(Path(folder), rules=rules), kv.device), group or CacheGroup((0,), window)
        model = backend().compile(function, loaded, [(group, kv)], max_tokens, links=links, choices=choices)
    if graphs:
        model.capture(GraphSizes(graphs), graph_capture(kv.device))
    return model


def stale_caches(arch, tokens, tokens_per_block=32, dtype=torch.bfloat16, shard=WHOLE):
    """One for each cache group."""
    blocks = math.ceil(tokens / tokens_per_block)
    return [stale_region(group, blocks, tokens_per_block, dtype) for group in shard.cache_groups(arch)]


def load_model(
    folder, tokens_per_block=32, pool_tokens=512, dtype=torch.bfloat16, on=None, quantize=None, sliding=None, **options
):
    """The model, and its KV cache for each cache group. `sliding` gives a window to layers that have none."""
    arch = load_architecture(folder, quantize)
    arch = replace(arch, sliding=sliding or arch.sliding)
    kv = stale_caches(
        arch, pool_tokens, tokens_per_block, dtype, options["links"].shard if "links" in options else WHOLE
    )
    return (on or backend()).load(folder, arch, kv, 320, lambda _: None, **options), kv


class ReadLogits(CudaLogits):
    """Answers single questions on the host, as the native backend's logits do."""

    def sample(self, draws):
        return [token if token >= 0 else None for token in read_pending(super().sample(draws))]

    def distribution(self, draw):
        return read_pending(self.distributions([draw]))[0]

    def score(self, rows, tokens, top):
        trials = [Trial(row, [token], prompt_top=count) for row, token, count in zip(rows, tokens, top, strict=True)]
        return [ruling.prompt[0] for ruling in self.verify(trials)]


def given_logits(rows):
    return ReadLogits(torch.from_numpy(np.atleast_2d(np.array(rows, np.float32))).to(DEVICE))


@contextmanager
def noted_launches(run=True):
    """Lists the interpreter's launches, each with its `tensors` and with what of it is `frozen` in a graph."""
    from triton.runtime.interpreter import InterpretedFunction

    launches, launch = [], InterpretedFunction.run

    def note(function, *arguments, grid, **options):
        frozen = (function.__name__, grid, options, [a.shape if torch.is_tensor(a) else a for a in arguments])
        launches.append(SimpleNamespace(frozen=frozen, tensors=list(filter(torch.is_tensor, arguments))))
        if run:
            launch(function, *arguments, grid=grid, **options)

    # Kernels that do not run leave their outputs as the allocator gave them, and the sampler's warm-up reads those.
    unread = nullcontext() if run else mock.patch("kvbaton_engine.backends.cuda.warm_up")
    with mock.patch.object(InterpretedFunction, "run", note), unread:
        yield launches


class ThreadLinks:
    """Ranks as threads. The interpreter runs one kernel at a time, so a rank gives up its turn only to wait."""

    def __init__(self, shard, turn, meetings, parts, queues):
        self.shard, self.turn, self.meeting, self.parts, self.queues = shard, turn, meetings[shard.stage], parts, queues

    def waiting(self, wait):
        self.turn.release()
        try:
            return wait(timeout=120)
        finally:
            self.turn.acquire()

    def gather(self, x, out):
        self.parts[self.shard.rank] = x
        self.waiting(self.meeting.wait)
        first = self.shard.rank - self.shard.tensor_rank
        out.copy_(torch.cat([self.parts[first + rank] for rank in range(self.shard.tensor_size)], 1))
        self.waiting(self.meeting.wait)

    def send(self, x):
        self.queues[self.shard.rank - self.shard.tensor_size].put(x)

    def receive(self, out):
        out.copy_(self.waiting(self.queues[self.shard.rank].get))


def on_ranks(split, work):
    """Calls `work` with each shard's links, all at once, and lists what it returns."""
    turn, meetings = Lock(), [Barrier(split[0].tensor_size) for _ in range(split[0].stages)]
    parts, queues = {}, [Queue() for _ in split]

    def rank(shard):
        with turn:
            return work(ThreadLinks(shard, turn, meetings, parts, queues))

    with ThreadPoolExecutor(len(split)) as threads:
        return list(threads.map(rank, split))
