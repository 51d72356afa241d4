"""Admits or refuses requests, and waits for the admitted ones when the router drains."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from grpc import StatusCode

from kvbaton.config import ClusterConfig
from kvbaton.errors import RequestError, Unavailable
from kvbaton.runtime.liveness import BEATS_PER_TIMEOUT, Watchdog, race
from kvbaton.v1.job_pb2 import Job
from kvbaton_router.dispatch.blame import Trials
from kvbaton_router.dispatch.request_log import RequestLog
from kvbaton_router.dispatch.request_runner import RequestRunner
from kvbaton_router.dispatch.shares import Shares
from kvbaton_router.request import limits
from kvbaton_router.threads import Threads
from kvbaton_router.workers.fleet import Fleet

Result = TypeVar("Result")


class Dispatcher:
    def __init__(self, fleet: Fleet, config: ClusterConfig) -> None:
        self.fleet = fleet
        self.draining = False
        self._config = config
        self._runners: set[RequestRunner] = set()
        self._trials = Trials(config, self._reconsider)
        fleet.on_change(self._reconsider)
        self._pending = Shares(config.max_pending_choices)  # unfinished choices, except those of paused requests
        # One request counts for no more than this, so that it cannot fill the router alone.
        self._request_cap = max(1, min(limits.N, config.max_pending_choices - 1))
        self._computing = Shares(config.max_pending_choices)  # requests that are on a thread, or wait for one
        self._threads = Threads()
        self._idle = asyncio.Event()
        self._idle.set()

    async def compute(self, work: Callable[[], Result], tenant: str, size: int = 0) -> Result:
        """Runs parsing or tokenising on a thread. It is refused if too much of that waits, but not for busy workers."""
        self._check_room(self._computing, tenant, 1, "requests are waiting to be parsed")
        self._computing.add(tenant, 1)
        try:
            return await self._threads.run(work, tenant, size)
        finally:
            self._computing.add(tenant, -1)

    async def prepare(self, work: Callable[[], Result], tenant: str, size: int = 0) -> Result:
        """Like `compute`, for a request that will need workers: refuses it at once if there is no room for a choice."""
        self._check_room(self._pending, tenant, 1, "choices are pending")
        return await self.compute(work, tenant, size)

    @asynccontextmanager
    async def run(
        self, jobs: Sequence[Job], n: int, request_log: RequestLog | None = None, tenant: str = ""
    ) -> AsyncIterator[RequestRunner]:
        """Admits the jobs and starts them on the workers, or raises RequestError.

        The `with` block is entered once workers have accepted every job. Leaving it cancels any unfinished work.
        """
        self._check_room(self._pending, tenant, min(len(jobs) * n, self._request_cap), "choices are pending")
        choices = 0

        def on_pending_change(change: int) -> None:
            nonlocal choices
            self._pending.add(tenant, min(choices + change, self._request_cap) - min(choices, self._request_cap))
            choices += change

        runner = RequestRunner(
            self.fleet, self._trials, self._config, jobs, n, on_pending_change, request_log or RequestLog()
        )
        self._runners.add(runner)
        self._idle.clear()
        try:
            await runner.start()
            yield runner
        finally:
            runner.stop()
            on_pending_change(-choices)
            self._runners.remove(runner)
            if not self._runners:
                self._idle.set()

    async def drain(self) -> bool:
        """Takes no more requests, and returns True when the last has ended.

        If none has made progress for `drain_timeout_ms`, it fails those that are left, and returns False.
        """
        self.draining = True
        await race(self._idle.wait(), self._stalled(self._config.drain_timeout_ms / 1000))
        for runner in self._runners:
            runner.on_failed(Unavailable("this router has shut down"))
        return not self._runners

    def _reconsider(self) -> None:
        for runner in self._runners:
            runner.reconsider()

    def _check_room(self, shares: Shares, tenant: str, amount: int, what: str) -> None:
        if self.draining:
            raise Unavailable("this router is shutting down")
        if not shares.has_room(tenant, amount):
            message = f"the server is overloaded: {shares.total} {what}, and max_pending_choices is {shares.limit}"
            raise RequestError(StatusCode.RESOURCE_EXHAUSTED, message)

    async def _stalled(self, seconds: float) -> None:
        watchdog, period = Watchdog(seconds), seconds / BEATS_PER_TIMEOUT

        async def watch_clients() -> None:
            while True:
                before = {runner: runner.updates_read for runner in self._runners}
                await asyncio.sleep(period)
                if before != {runner: runner.updates_read for runner in self._runners}:
                    watchdog.feed()

        async def watch_workers() -> None:
            """Counts a busy worker as progress, since a request in a queue or a long prefill produces no tokens.

            This cannot wait for ever, because a worker whose steps hang exits.
            """
            while True:
                if self._pending.total and any(worker["requests_running"] for worker in await self.fleet.describe()):
                    watchdog.feed()
                await asyncio.sleep(period)

        await race(watchdog.expiry(), watch_clients(), watch_workers())
