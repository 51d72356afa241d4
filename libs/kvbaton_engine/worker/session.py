"""One router's stream to a worker, and the jobs that came by it."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, NamedTuple

from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.v1.cache_pb2 import CacheNews
from kvbaton.v1.job_pb2 import Job, Update
from kvbaton.v1.worker_pb2 import Outlook
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from kvbaton_engine.scheduling.scheduler import Scheduler
from kvbaton_engine.worker.cache_feed import CacheFeed
from kvbaton_engine.worker.telemetry import JobPhaseTracer

log = logging.getLogger(__name__)


class Message(NamedTuple):
    updates: list[Update]
    with_status: bool
    cache: CacheNews | None
    outlook: Outlook | None


class Session:
    """Collects what is to be sent to one router, so that each step sends one message rather than one for each token."""

    def __init__(self) -> None:
        self.closed = False
        self._updates: list[Update] = []
        self._status_due = True
        self._outlook: Outlook | None = None
        self._feed: CacheFeed | None = None
        self._due = asyncio.Event()
        self._due.set()

    def send(self, update: Update) -> None:
        self._updates.append(update)
        self._due.set()

    def send_status(self) -> None:
        self._status_due = True
        self._due.set()

    def send_outlook(self, outlook: Outlook) -> None:
        self._outlook = outlook
        self._due.set()

    def beat(self) -> None:
        self._due.set()

    def watch(self, scheduler: Scheduler | None) -> None:
        """Starts reporting this scheduler's prefix cache to the router. None stops the reports."""
        if self._feed:
            self._feed.close()
        self._feed = None
        if scheduler:
            self._feed = CacheFeed(scheduler.block_manager, scheduler.limits.max_seq_len, self._due.set)

    def close(self) -> None:
        self.closed = True
        self.watch(None)
        self._due.set()

    async def next_message(self) -> Message:
        await self._due.wait()
        self._due.clear()
        message = Message(self._updates, self._status_due, self._feed.take() if self._feed else None, self._outlook)
        self._updates, self._status_due, self._outlook = [], False, None
        return message


class Ticket:
    """A job's state on this worker, from its first Submit until its router cancels it or disconnects."""

    def __init__(self, job: Job, session: Session, role: str) -> None:
        self.job = job
        self.session = session
        self.prepared: PreparedJob | None = None  # from its first Submit
        self.preparing = asyncio.Lock()
        self.answers: list[Answer] = []
        self.phases = JobPhaseTracer(job, role, self.answers)
        self.turn = asyncio.Lock()  # for work that the job's choices should do one after another
        self._tasks: list[asyncio.Task[None]] = []

    def send(self, update: Update) -> None:
        if self.phases.awaits_token:
            self.phases.on_update(update)
        self.session.send(update)

    def spawn(self, work: Coroutine[Any, Any, None], choice: int) -> None:
        """Runs `work` for as long as the job lasts. If it raises, the job fails, and nothing else does."""
        task = asyncio.create_task(work)
        self._tasks.append(task)
        task.add_done_callback(lambda _: self._finish(task, choice))

    def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    def cancel(self) -> None:
        self.phases.end()
        self.cancel_tasks()
        if self.prepared and self.prepared.guide:
            self.prepared.guide.close()

    def _finish(self, task: asyncio.Task[None], choice: int) -> None:
        self._tasks.remove(task)
        if task.cancelled() or (error := task.exception()) is None:
            return
        if not isinstance(error, RequestError):
            log.error("a request failed in the worker", exc_info=error)
            error = RequestError(StatusCode.INTERNAL, f"the worker failed on this request: {error}")
        self.session.send(Update(job_id=self.job.id, choice=choice, failure=error.to_failure()))
