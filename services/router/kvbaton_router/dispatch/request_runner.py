"""One admitted request: keeps its jobs flying for as long as its client keeps reading."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self

from kvbaton.config import ClusterConfig
from kvbaton.errors import RequestError, Unavailable
from kvbaton.v1.job_pb2 import Job, Update
from kvbaton.v1.worker_pb2 import Fingerprint
from kvbaton_router.dispatch.job_runner import JobRunner
from kvbaton_router.dispatch.request_log import RequestLog
from kvbaton_router.workers.fleet import Fleet
from kvbaton_router.workers.link import GenLink

# Updates that a client may leave unread. Past that its work stops, and resumes from the journal when it catches up.
BACKLOG = 2048


class RequestRunner:
    """One request. Yields (the number of a job, an Update of it) until every choice has finished."""

    def __init__(
        self,
        fleet: Fleet,
        config: ClusterConfig,
        jobs: Sequence[Job],
        n: int,
        count: Callable[[int], None],
        request_log: RequestLog,
    ) -> None:
        """`count` is told of every change to `pending`."""
        self._fleet = fleet
        self._config = config
        self.request_log = request_log
        self.id = secrets.token_hex(16)  # unlike the request_log's, which a client may choose
        self._numbers = {JobRunner(self, fleet, config, job, n): number for number, job in enumerate(jobs)}
        self._unaccepted = set(self._numbers)
        self._suspended = dict.fromkeys(self._numbers)  # in order
        self._unfinished = len(jobs) * n
        self.fingerprint = Fingerprint()
        self._spoken = False  # from the first token on, the fingerprint cannot change
        self.pending = 0  # its unfinished choices, or none while it is paused
        self.updates_read = 0
        self._count = count
        self._updates: deque[tuple[int, Update]] = deque()
        self._error: RequestError | None = None
        self._news = asyncio.Event()

    async def start(self) -> None:
        await self._until(lambda: not self._unaccepted)

    def stop(self) -> None:
        for job_runner in self._numbers:
            job_runner.stop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Update]:
        if not self._updates:
            await self._until(lambda: bool(self._updates) or not self._unfinished)
            if not self._updates:
                raise StopAsyncIteration
        self.updates_read += 1
        return self._updates.popleft()

    def on_accepted(self, job_runner: JobRunner) -> None:
        self._unaccepted.discard(job_runner)
        self._news.set()

    def on_update(self, job_runner: JobRunner, update: Update) -> None:
        self._spoken = True
        if update.finish_reason:
            self._unfinished -= 1
            self._set_pending(self._unfinished)
        self._updates.append((self._numbers[job_runner], update))
        self.on_accepted(job_runner)
        if len(self._updates) > BACKLOG and not self._unaccepted:
            self._set_pending(0)
            self._suspend_all()

    def on_suspended(self, job_runner: JobRunner) -> None:
        self._suspended[job_runner] = None
        self._news.set()

    def on_failed(self, error: RequestError) -> None:
        self.stop()
        self._error = self._error or error
        self._news.set()

    async def _until(self, done: Callable[[], bool]) -> None:
        """Jobs are launched only from here, so only while the client is waiting for more."""
        if not self.pending:
            self._set_pending(self._unfinished)
        while not done():
            if self._error:
                raise self._error
            if self._suspended:
                await self._launch_next()
                if self._suspended:
                    await asyncio.sleep(0)  # a thousand launches in a row would hold up every other request
            else:
                self._news.clear()
                await self._news.wait()

    async def _launch_next(self) -> None:
        if not self._fleet.gens(self.fingerprint):
            await self._find_workers()
            return
        job_runner = next(iter(self._suspended))
        if not job_runner.suspicion.trial_due and not self._fleet.open_gens(self.fingerprint):
            await self._fleet.next_change()  # trials are short, so this wait needs no limit of its own
            return
        await job_runner.prompt.cut(self._fleet.blockings())
        local = await self._would_prefill_locally(job_runner.job)
        del self._suspended[job_runner]
        if not self._error:
            job_runner.launch(self.fingerprint, local)

    async def _find_workers(self) -> None:
        """An answer is wholly of one fingerprint: until it has begun any will do, and after that only its own."""
        seconds = self._config.worker_wait_ms / 1000
        try:
            async with asyncio.timeout(seconds):
                while not (gens := self._fleet.gens(self.fingerprint if self._spoken else None)):
                    await self._fleet.next_change()
        except TimeoutError:
            which = "that can continue this answer " * self._spoken
            raise Unavailable(f"no gen worker {which}has been ready for {seconds:g} seconds") from None
        if not self._fleet.gens(self.fingerprint):
            self.fingerprint = min(gens, key=lambda link: link.load).status.fingerprint
            self._suspend_all()

    async def _would_prefill_locally(self, job: Job) -> list[GenLink]:
        """The gen workers to which little enough of the prompt is new, under `conditional_disagg_config`."""
        if (conditional := self._config.conditional_disagg_config) is None:
            return []
        gens, excess = self._fleet.gens(self.fingerprint), len(job.prompt) - conditional.max_local_prefill_length
        if excess <= 0:
            return gens
        cached = await asyncio.gather(*(link.count_cached(job) for link in gens))
        return [link for link, tokens in zip(gens, cached, strict=True) if tokens >= excess]

    def _set_pending(self, choices: int) -> None:
        self._count(choices - self.pending)
        self.pending = choices

    def _suspend_all(self) -> None:
        for job_runner in self._numbers:
            job_runner.suspend()
