"""The ranks that one process starts on its own host."""

import asyncio
import socket
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

from kvbaton.runtime.supervisor import Child, Supervisor
from kvbaton.v1.ranks_pb2 import RankStatus
from kvbaton_engine.ranks.messages import Assignment


class ChildRanks:
    def __init__(self, freeze_s: float, on_status: Callable[[RankStatus], None]) -> None:
        self._supervisor = Supervisor(freeze_s)
        self._on_status = on_status
        self._children: list[Child] = []
        self._connections: list[Connection] = []
        self._assigned = asyncio.Event()
        # A rank reads only between its passes, so a write can block. Writes go through this thread, to spare the event
        # loop.
        self._post = ThreadPoolExecutor(1, thread_name_prefix="ranks")

    async def run(self) -> None:
        """Supervises the ranks, once `start` has added any. If one dies or hangs, it ends them all and raises."""
        await self._assigned.wait()
        await self._supervisor.run_as_one(self._children)

    def start(self, worker: str, assignments: Sequence[Assignment]) -> None:
        for assignment in assignments:
            ours, theirs = (end.detach() for end in socket.socketpair())
            connection = Connection(ours)
            connection.send(assignment)
            asyncio.get_running_loop().add_reader(ours, self._hear, connection)
            self._connections.append(connection)
            name = f"{worker}.{assignment.shard.rank}"
            command = [sys.executable, "-P", "-m", "kvbaton_engine.ranks", name, f"--control={theirs}"]
            inherited = [fd for fd in (theirs, assignment.pool, assignment.cores_fd) if isinstance(fd, int)]
            self._children.append(Child(name, command, inherited))
            self._assigned.set()

    def tell(self, step: bytes) -> None:
        """Queues an encoded pass on each rank. Any thread may call it."""
        self._post.submit(self._send, step)

    def _send(self, step: bytes) -> None:
        for connection in reversed(self._connections):  # the first stage first
            connection.send_bytes(step)

    def _hear(self, connection: Connection) -> None:
        # This never meets the end of the stream, since we keep the other end open too.
        self._on_status(RankStatus.FromString(connection.recv_bytes()))
