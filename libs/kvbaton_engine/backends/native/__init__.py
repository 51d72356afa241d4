"""The CPU backend: C++ kernels on plain buffers, with the same bits on every instruction set and thread count."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from mmap import mmap
from pathlib import Path

from kvbaton.model.architecture import Architecture, CacheGroup
from kvbaton.model.sharding import WHOLE
from kvbaton.setup_error import SetupError
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine import _native
from kvbaton_engine.backends.base import HeadFunction, KvCache, Links
from kvbaton_engine.backends.native.head import NativeHead
from kvbaton_engine.backends.native.host import usable_cores
from kvbaton_engine.backends.native.model import ModelFunction, NativeModel
from kvbaton_engine.kv_cache.pool import KvPool
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.head_files import HeadFiles
from kvbaton_engine.models.registry import forward
from kvbaton_engine.weights.checkpoint import Checkpoint

_MOST_THREADS = 1024


class NativeBackend:
    """The CPU backend. Its models take turns on one pool of threads.

    `cores_fd` is a zero-filled file of 4096 bytes that all workers on the host share. Through it, those that are busy
    divide the cores among themselves.
    """

    name, device, asynchronous = "native", "cpu", False
    # Raise it with any change that moves a bit of any result: workers that differ in it refuse to pair.
    numerics = 1

    def __init__(self, threads: int | None = None, cores_fd: int | None = None, isa: str | None = None) -> None:
        cores = usable_cores()
        self.isa = isa or _instruction_set()
        self.threads = threads if threads is not None else _forced_threads() or cores
        self.pool = _native.Pool(self.isa, self.threads, cores, cores_fd)
        self.summary = f"{self.isa} kernels on {self.threads} threads"

    def progress(self) -> int:
        return self.pool.progress

    def gpu(self, rank: int) -> str:
        return ""

    def gpu_share(self, ranks_on_host: int) -> None:
        return None

    def kv_pool(self, layout: KvLayout, memory: mmap) -> KvPool:
        return KvPool(layout, memory)

    def load(
        self,
        folder: Path,
        architecture: Architecture,
        kv: Sequence[KvCache],
        max_tokens: int,
        progress: Callable[[float], None],
        capture: Sequence[int] = (),
        links: Links | None = None,
    ) -> NativeModel:
        """The input of each layer N in `capture` is kept, as the model's result `hidden.N`."""
        shard = links.shard if links else WHOLE
        function = partial(forward, arch=architecture, capture=capture, shard=shard)
        checkpoint, groups = open_checkpoint(folder, architecture), shard.cache_groups(architecture)
        return NativeModel(self.pool, function, checkpoint, kv, groups, max_tokens, progress, links)

    def load_head(
        self, head: HeadFiles, functions: Sequence[HeadFunction], kv: Sequence[KvCache], max_tokens: int
    ) -> NativeHead:
        return NativeHead(self.pool, head, functions, kv, max_tokens)

    def compile(
        self,
        function: ModelFunction,
        checkpoint: Checkpoint,
        kv: KvCache,
        max_tokens: int,
        progress: Callable[[float], None],
        group: CacheGroup | None = None,
        links: Links | None = None,
    ) -> NativeModel:
        """Loads any model that is written in `Ops`, and whose layers make one cache group: by default, of plain KV."""
        group = group or CacheGroup(tuple(range(kv.shape[1])), None, kv.shape[3], kv.shape[5])
        return NativeModel(self.pool, function, checkpoint, [kv], [group], max_tokens, progress, links)


def _instruction_set() -> str:
    present = _native.instruction_sets()
    isa = os.environ.get("KVBATON_ISA") or present[0]
    if isa not in present:
        raise SetupError(f"KVBATON_ISA is {isa}, but this processor runs only {', '.join(present)}")
    return isa


def _forced_threads() -> int | None:
    text = os.environ.get("KVBATON_THREADS", "").strip()
    if text and not (text.isdecimal() and 1 <= int(text) <= _MOST_THREADS):
        raise SetupError(f"KVBATON_THREADS must be a number from 1 to {_MOST_THREADS}, not {text!r}")
    return int(text) if text else None
