"""A worker's other ranks, as rank 0 sees them. It sends them each step, and exits if one of them dies."""

import asyncio
import gc
import os
from collections.abc import Sequence
from importlib import import_module

from kvbaton.config import WorkerConfig
from kvbaton.runtime.liveness import race
from kvbaton.setup_error import SetupError
from kvbaton.v1.ranks_pb2 import RankStatus
from kvbaton.v1.worker_pb2 import Fingerprint
from kvbaton_engine.backends.base import Span
from kvbaton_engine.kv_cache.block_table import BlockCopy
from kvbaton_engine.ranks.children import ChildRanks
from kvbaton_engine.ranks.hosts import OtherHosts
from kvbaton_engine.ranks.messages import encode_pass


class Ranks:
    def __init__(self, config: WorkerConfig, freeze_s: float) -> None:
        if config.ranks > 1:
            # Importing torch blocks every thread for seconds. If that happened later, the worker would look frozen.
            import_module("kvbaton_engine.ranks.links")
            gc.freeze()  # or every full collection would walk all that torch has made
        self.children = ChildRanks(freeze_s, self._note)
        self.hosts = OtherHosts(config.num_hosts, freeze_s, self._note)
        self._others = config.ranks - 1
        self._statuses: dict[int, RankStatus] = {}  # by rank
        self._loaded = asyncio.Event()

    @property
    def pids(self) -> list[int]:
        return [os.getpid(), *(status.pid for _, status in sorted(self._statuses.items()))]

    def progress(self) -> int:
        """A counter that rises while any other rank makes progress in a pass."""
        return sum(status.progress for status in self._statuses.values())

    def expert_load(self) -> dict[int, Sequence[int]]:
        """The tokens routed to each expert, by layer, as the earlier stages last reported them."""
        return {layer: load.tokens for status in self._statuses.values() for layer, load in status.expert_load.items()}

    async def run(self) -> None:
        """Raises when a rank or a host dies or hangs, after ending the ranks on this host."""
        await race(self.children.run(), self.hosts.run())

    async def loaded(self, ours: Fingerprint) -> None:
        """Waits for all ranks to load, and checks that their backends and weights match rank 0's fingerprint."""
        await self._loaded.wait()
        for rank, status in self._statuses.items():
            if status.backend != ours.backend:
                raise SetupError(f"rank {rank} runs on {status.backend!r}, but rank 0 on {ours.backend!r}")
            if status.numerics != ours.numerics:
                raise SetupError(f"ranks 0 and {rank} have different kernels: give every host the same release")
            if status.weights != ours.weights:
                raise SetupError(
                    f"ranks 0 and {rank} have different weights: "
                    "the checkpoint changed while it was being loaded, or is not the same on their hosts"
                )

    def tell(self, copies: Sequence[BlockCopy], spans: Sequence[Span]) -> None:
        """Queues a pass on every rank.

        Rank 0 must then run the same passes, in the same order. Any thread may call it.
        """
        step = encode_pass(copies, spans)
        self.hosts.tell(step)
        self.children.tell(step)

    def _note(self, status: RankStatus) -> None:
        self._statuses[status.rank] = status
        if sum(each.loaded for each in self._statuses.values()) == self._others:
            self._loaded.set()
