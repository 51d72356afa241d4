"""Admits requests, and sees the last of them out when the router drains."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from grpc import StatusCode

from kvbaton.config import ClusterConfig
from kvbaton.errors import RequestError, Unavailable
from kvbaton.v1.job_pb2 import Job
from kvbaton_router.fleet import Fleet
from kvbaton_router.record import Record
from kvbaton_router.run import Run

Result = TypeVar("Result")


class Dispatcher:
    def __init__(self, fleet: Fleet, config: ClusterConfig) -> None:
        self.fleet = fleet
        self.draining = False
        self._config = config
        self._runs: set[Run] = set()
        self._pending = 0  # their unfinished choices, but for those of paused runs
        self._preparing = 0
        self._idle = asyncio.Event()
        self._idle.set()

    async def prepare(self, work: Callable[[], Result]) -> Result:
        """Parses or tokenises on a thread. The queue for those is bounded too, and nothing joins it in vain."""
        self._check_room(1, self._preparing)
        self._preparing += 1
        try:
            return await asyncio.to_thread(work)
        finally:
            self._preparing -= 1

    def _check_room(self, choices: int, preparing: int = 0) -> None:
        """Raises unless so many more choices may come in. An idle router takes any one request."""
        if self.draining:
            raise Unavailable("this router is shutting down")
        pending, most = preparing + self._pending, self._config.max_pending_choices
        if pending and pending + choices > most:
            message = f"the server is overloaded: {pending} choices are pending, and max_pending_choices is {most}"
            raise RequestError(StatusCode.RESOURCE_EXHAUSTED, message)

    def _count(self, choices: int) -> None:
        self._pending += choices

    @asynccontextmanager
    async def run(self, jobs: Sequence[Job], n: int, record: Record | None = None) -> AsyncIterator[Run]:
        """Enters once workers have accepted every job, or raises RequestError. Leaving cancels what is left."""
        self._check_room(len(jobs) * n)
        run = Run(self.fleet, self._config, jobs, n, self._count, record or Record())
        self._runs.add(run)
        self._idle.clear()
        try:
            await run.start()
            yield run
        finally:
            run.stop()
            self._pending -= run.pending
            self._runs.remove(run)
            if not self._runs:
                self._idle.set()

    async def drain(self) -> None:
        """Takes no more requests, and returns when the last has ended or has been told that its time is up."""
        self.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(self._config.drain_timeout_ms / 1000):
                await self._idle.wait()
        for run in self._runs:
            run.on_failed(Unavailable("this router has shut down"))
