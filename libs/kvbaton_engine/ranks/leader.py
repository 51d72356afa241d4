"""A worker's other ranks, as rank 0 sees them: it starts them, tells them each step, and ends when one does."""

import asyncio
import gc
import os
import pickle
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from multiprocessing.connection import Connection

from kvbaton.runtime.supervisor import Child, Supervisor
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.base import Span
from kvbaton_engine.kv_cache.block_table import BlockCopy
from kvbaton_engine.ranks.messages import Assignment, Pass, RankStatus


class Ranks:
    def __init__(self, count: int, freeze_s: float) -> None:
        if count > 1:
            # Loading torch holds up every thread for seconds. Later than this, the worker would be taken for frozen.
            import_module("kvbaton_engine.ranks.links")
            gc.freeze()  # or every full collection would walk all that torch has made
        self._supervisor = Supervisor(freeze_s)
        self._children: list[Child] = []
        self._connections: list[Connection] = []
        self._statuses: dict[int, RankStatus] = {}  # by rank
        self._assigned, self._loaded = asyncio.Event(), asyncio.Event()
        # A rank reads only between its passes, so a write can block. This thread waits in the event loop's place.
        self._post = ThreadPoolExecutor(1, thread_name_prefix="ranks")

    @property
    def pids(self) -> list[int]:
        return [os.getpid(), *(status.pid for _, status in sorted(self._statuses.items()))]

    def progress(self) -> int:
        """Rises while any of them gets on with a pass."""
        return sum(status.progress for status in self._statuses.values())

    def expert_load(self) -> dict[int, Sequence[int]]:
        """The tokens routed to each expert, by layer, as the earlier stages last reported them."""
        return {layer: load for status in self._statuses.values() for layer, load in status.expert_load.items()}

    async def run(self) -> None:
        """Runs those that `start` names, if it is ever called. Raises when one dies or hangs, and leaves none."""
        await self._assigned.wait()
        await self._supervisor.run_as_one(self._children)

    def start(self, worker: str, assignments: Sequence[Assignment]) -> None:
        for assignment in assignments:
            rank = assignment.shard.rank
            ours, theirs = (end.detach() for end in socket.socketpair())
            connection = Connection(ours)
            connection.send(assignment)
            asyncio.get_running_loop().add_reader(ours, self._hear, rank, connection)
            self._connections.append(connection)
            name = f"{worker}.{rank}"
            command = [sys.executable, "-P", "-m", "kvbaton_engine.ranks", name, f"--control={theirs}"]
            inherited = [fd for fd in (theirs, assignment.pool, assignment.cores_fd) if isinstance(fd, int)]
            self._children.append(Child(name, command, inherited))
        self._assigned.set()

    async def loaded(self, backend: str, weights: str) -> None:
        """Only rank 0's `backend` and `weights` are in the fingerprint, so all must have come to the same."""
        await self._loaded.wait()
        for rank, status in self._statuses.items():
            if status.backend != backend:
                raise SetupError(f"rank {rank} runs on {status.backend!r}, but rank 0 on {backend!r}")
            if status.weights != weights:
                raise SetupError(f"the checkpoint changed while it was being loaded: ranks 0 and {rank} differ")

    def tell(self, copies: Sequence[BlockCopy], spans: Sequence[Span]) -> None:
        """Queues a pass on every rank. Rank 0 must then run the same one, in the same turn. Any thread may call."""
        self._post.submit(self._send, pickle.dumps(Pass(copies, spans)))

    def _send(self, message: bytes) -> None:
        for connection in reversed(self._connections):  # the first stage first
            connection.send_bytes(message)

    def _hear(self, rank: int, connection: Connection) -> None:
        self._statuses[rank] = connection.recv()  # never the end of the stream, since we keep the other end open too
        if sum(status.loaded for status in self._statuses.values()) == len(self._children):
            self._loaded.set()
