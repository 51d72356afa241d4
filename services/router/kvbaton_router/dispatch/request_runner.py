"""Runs an admitted request's jobs, for as long as its client keeps reading."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from typing import Self

from kvbaton.config import ClusterConfig
from kvbaton.errors import RequestError, Unavailable
from kvbaton.v1.job_pb2 import Job, Update
from kvbaton.v1.worker_pb2 import Fingerprint
from kvbaton_router.dispatch.blame import Trials
from kvbaton_router.dispatch.job_runner import JobRunner
from kvbaton_router.dispatch.request_log import RequestLog
from kvbaton_router.workers.fleet import Fleet
from kvbaton_router.workers.link import GenLink

# How many updates a client may leave unread. Beyond that its jobs are suspended, until it catches up.
BACKLOG = 2048


class RequestRunner:
    """Yields (a job's number, an Update of that job) until every choice has finished."""

    def __init__(
        self,
        fleet: Fleet,
        trials: Trials,
        config: ClusterConfig,
        jobs: Sequence[Job],
        n: int,
        on_pending_change: Callable[[int], None],
        request_log: RequestLog,
    ) -> None:
        self._fleet = fleet
        self._trials = trials
        self._config = config
        self.request_log = request_log
        self.id = secrets.token_hex(16)  # not the log's id, which a client can choose
        self._job_numbers = {JobRunner(self, fleet, trials, config, job, n): i for i, job in enumerate(jobs)}
        self._unaccepted = set(self._job_numbers)
        self._suspended = dict.fromkeys(self._job_numbers)  # the jobs to launch, in order
        self._unfinished = len(jobs) * n
        self.fingerprint = Fingerprint()
        self._has_output = False  # from the first token on, the fingerprint cannot change
        self.pending = 0  # the number of its unfinished choices, or 0 while it is paused
        self.updates_read = 0
        self._on_pending_change = on_pending_change
        self._updates: deque[tuple[int, Update]] = deque()
        self._error: RequestError | None = None
        self._wake = asyncio.Event()
        self._open_gen_deadline: float | None = None  # set while it waits because every gen is reserved

    async def start(self) -> None:
        await self._run_until(lambda: not self._unaccepted)

    def stop(self) -> None:
        for job_runner in self._job_numbers:
            job_runner.stop()

    def reconsider(self) -> None:
        """Called when workers or trials change: a suspended job may now be able to run, or a running one to move."""
        for job_runner in self._job_numbers:
            job_runner.leave_draining_gen()
        if self._suspended:
            self._wake.set()
            if not self._every_gen_is_reserved():
                self._open_gen_deadline = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Update]:
        if not self._updates:
            await self._run_until(lambda: bool(self._updates) or not self._unfinished)
            if not self._updates:
                raise StopAsyncIteration
        self.updates_read += 1
        return self._updates.popleft()

    def on_accepted(self, job_runner: JobRunner) -> None:
        self._unaccepted.discard(job_runner)
        self._wake.set()

    def on_update(self, job_runner: JobRunner, update: Update) -> None:
        self._has_output = True
        if update.finish_reason:
            self._unfinished -= 1
            self._set_pending(self._unfinished)
        self._updates.append((self._job_numbers[job_runner], update))
        self.on_accepted(job_runner)
        if len(self._updates) > BACKLOG and not self._unaccepted:
            self._set_pending(0)
            self._suspend_all()

    def on_suspended(self, job_runner: JobRunner) -> None:
        self._suspended[job_runner] = None
        self._wake.set()

    def on_failed(self, error: RequestError) -> None:
        self.stop()
        self._error = self._error or error
        self._wake.set()

    async def _run_until(self, done: Callable[[], bool]) -> None:
        """Launches suspended jobs until `done()`. Only this launches them, so they start only while a client reads."""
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
                await self._next_wake()

    async def _next_wake(self) -> None:
        self._wake.clear()
        await self._wake.wait()

    async def _launch_next(self) -> None:
        """Launches a suspended job, or waits for a change if none can run."""
        if not self._fleet.gens(self.fingerprint):
            await self._find_workers()
            return
        job_runner = next((each for each in self._suspended if self._trials.may_run(each.suspicion)), None)
        if job_runner is None:  # they all wait for their trials
            await self._next_wake()
        elif job_runner.suspicion.alone or not self._every_gen_is_reserved():
            await self._launch(job_runner)
        else:
            await self._wait_for_open_gen()

    async def _launch(self, job_runner: JobRunner) -> None:
        await job_runner.prompt.hash_blocks(self._fleet.blockings())
        within_limit = await self._within_local_limit(job_runner.job)
        del self._suspended[job_runner]
        if not self._error:
            job_runner.launch(self.fingerprint, within_limit)

    async def _wait_for_open_gen(self) -> None:
        """Waits for an unreserved gen, and raises Unavailable after `worker_wait_ms`.

        It returns at any change, so that updates still reach the client. The deadline carries over to the next call.
        """
        seconds = self._config.worker_wait_ms / 1000
        self._open_gen_deadline = self._open_gen_deadline or asyncio.get_running_loop().time() + seconds
        try:
            async with asyncio.timeout_at(self._open_gen_deadline):
                await self._next_wake()
        except TimeoutError:
            trial = "a trial of a request that may crash workers"
            raise Unavailable(f"for {seconds:g} seconds, every gen worker has been reserved for {trial}") from None

    async def _find_workers(self) -> None:
        """Waits for a gen. Before the first token any will do, and after it only one with the same fingerprint."""
        seconds = self._config.worker_wait_ms / 1000
        try:
            async with asyncio.timeout(seconds):
                while not (gens := self._fleet.gens(self.fingerprint if self._has_output else None)):
                    await self._fleet.next_change()
        except TimeoutError:
            which = "that can continue this answer " * self._has_output
            raise Unavailable(f"no gen worker {which}has been ready for {seconds:g} seconds") from None
        if not self._fleet.gens(self.fingerprint):
            self.fingerprint = min(gens, key=lambda link: link.load).status.fingerprint
            self._suspend_all()

    async def _within_local_limit(self, job: Job) -> list[GenLink]:
        """The gens that have so much of the prompt cached that `conditional_disagg_config` lets them prefill it."""
        if (conditional := self._config.conditional_disagg_config) is None:
            return []
        gens, excess = self._fleet.gens(self.fingerprint), len(job.prompt) - conditional.max_local_prefill_length
        if excess <= 0:
            return gens
        if not conditional.max_local_prefill_length:  # the last token is computed even if it is cached
            return []
        cached = await asyncio.gather(*(link.count_cached(job) for link in gens))
        return [link for link, tokens in zip(gens, cached, strict=True) if tokens >= excess]

    def _every_gen_is_reserved(self) -> bool:
        return bool(self._fleet.gens(self.fingerprint)) and not self._fleet.open_gens(self.fingerprint)

    def _set_pending(self, choices: int) -> None:
        self._on_pending_change(choices - self.pending)
        self.pending = choices

    def _suspend_all(self) -> None:
        for job_runner in self._job_numbers:
            job_runner.suspend()
