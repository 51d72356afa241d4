"""A worker process: it takes jobs from routers, gives them to its role, and sends back what the engine makes."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

import grpc
from prometheus_client import Metric

from kvbaton.config import ClusterConfig
from kvbaton.errors import InvalidRequest, Unavailable
from kvbaton.net.rpc import Listener, listen
from kvbaton.runtime import process
from kvbaton.runtime.launch import WorkerLaunch
from kvbaton.runtime.liveness import BEATS_PER_TIMEOUT, Watchdog, race
from kvbaton.setup_error import SetupError
from kvbaton.telemetry import tracing
from kvbaton.telemetry.metrics import collecting
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.cache_pb2 import CacheNews
from kvbaton.v1.context_pb2 import PrefillRequest
from kvbaton.v1.generation_pb2 import DecodeRequest
from kvbaton.v1.job_pb2 import Job, Update
from kvbaton.v1.peer_pb2_grpc import add_PeerServiceServicer_to_server
from kvbaton.v1.ranks_pb2_grpc import add_RankServiceServicer_to_server
from kvbaton.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from kvbaton_engine.backends.choice import usable_gpus
from kvbaton_engine.ranks.leader import Ranks
from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.sampling.prepared_job import PreparedJob
from kvbaton_engine.scheduling.chunk import Chunk
from kvbaton_engine.scheduling.step_timer import StepTimer
from kvbaton_engine.worker.core import Core
from kvbaton_engine.worker.fetch.fetcher import PrefixFetcher
from kvbaton_engine.worker.fetch.peers import PeerReader
from kvbaton_engine.worker.lender import Lender
from kvbaton_engine.worker.outlook import outlook_of
from kvbaton_engine.worker.reservations import Reservations
from kvbaton_engine.worker.role import Role, Submit
from kvbaton_engine.worker.session import Session, Ticket
from kvbaton_engine.worker.sidecar import Sidecar
from kvbaton_engine.worker.startup import start_up
from kvbaton_engine.worker.telemetry import expert_metric, outlook_metrics, read_metrics, start_counts
from kvbaton_engine.worker.tiers.tiers import Tiers

log = logging.getLogger(__name__)

SomeRole = TypeVar("SomeRole", bound=Role)
Requests = AsyncIterator[PrefillRequest] | AsyncIterator[DecodeRequest]
Response = tuple[list[Update], pb.WorkerStatus | None, CacheNews | None, pb.Outlook | None]

OUTLOOK_EVERY_S = 0.1  # at most


class Worker(WorkerServiceServicer, Generic[SomeRole]):
    """A ctx or gen server. It listens while the model loads, so that routers see its progress; `role` is set after."""

    def __init__(self, name: str, role_type: type[SomeRole], config: ClusterConfig) -> None:
        self.role: SomeRole | None = None
        self._name = name
        self._role_type = role_type
        self._config = config
        self._freeze_s = config.freeze_timeout_ms / 1000
        usable_gpus()  # may import torch, which blocks for seconds: once listening, that would look like a freeze
        self._ranks = Ranks(config.section(name), self._freeze_s)
        self._incarnation = secrets.token_hex(8)
        self._progress = ""  # the latest progress message of start-up
        self._draining = False
        self._changed = asyncio.Event()
        self._load_changed = asyncio.Event()
        self._outlook: pb.Outlook | None = None  # the latest
        self._tiers: Tiers | None = None
        self._sessions: list[Session] = []
        self._tickets: dict[str, Ticket] = {}
        self._reservations = Reservations(self._evict_all, self._announce)
        self._stepped = asyncio.Event()  # wakes its waiters after each step
        self.lender = Lender(lambda: self.role, self._stepped)

    async def serve(self, launch: WorkerLaunch, services: Mapping[str, Callable[[grpc.aio.Server], None]]) -> None:
        """Runs until it is cancelled or has drained.

        A fault of the engine or of a rank ends the process. Its health check then fails and its streams close, so the
        routers move its requests to other workers, and its supervisor starts a new process.
        """

        async def load_and_work() -> None:
            core, sidecars = await start_up(self._config, self._name, launch, self._ranks, self._report)
            await race(self.work(core, sidecars), self._drain_when_told())

        services = {
            **services,
            "kvbaton.v1.WorkerService": partial(add_WorkerServiceServicer_to_server, self),
            "kvbaton.v1.PeerService": partial(add_PeerServiceServicer_to_server, self.lender),
        }
        if launch.leader:
            services["kvbaton.v1.RankService"] = partial(add_RankServiceServicer_to_server, self._ranks.hosts)
        async with listen(launch.listen, services, health_port=launch.health_port) as listener:
            start_counts(self._name)
            with collecting(self._metrics):
                await race(load_and_work(), self._ranks.run(), self.beat(), self._report_health(listener))
            self._end_sessions()
            self._ranks.hosts.dismiss()
            await listener.finish()

    async def work(self, core: Core, sidecars: Sequence[Sidecar]) -> None:
        timeout_ms = self._config.section(self._name).cache_transceiver_config.kv_transfer_timeout_ms
        peers = PeerReader(core, sidecars, timeout_ms, always=self._config.peer_reads == "always")
        fetcher = PrefixFetcher(core, peers.sources, self._freeze_s, timeout_ms / 1000)
        cache = self._config.section(self._name).kv_cache_config
        tiers = self._tiers = Tiers(cache, core, sidecars, peers.always, self._freeze_s)
        fetcher.tiers += tiers.readers
        role = self.role = self._role_type(core, sidecars, timeout_ms, fetcher)
        engine, stages = core.engine, core.engine.scheduler.limits.stages
        timer = engine.timer = StepTimer(self._config.latency_targets, engine.costs, self._name == "gen", stages)
        engine.scheduler.batch.on_move = self._note_move
        self._announce()

        def after_step(chunks: list[Chunk]) -> None:
            role.after_step(chunks)
            self._stepped.set()
            self._stepped.clear()
            self._load_changed.set()

        await race(
            engine.run(self._deliver, after_step),
            self._report_outlook(lambda: outlook_of(engine, timer.targets)),
            *(sidecar.stay_attached(self._freeze_s, self._announce) for sidecar in sidecars),
            self._watch_steps(core),
            *tiers.loops(),
        )

    async def beat(self) -> None:
        while True:
            await asyncio.sleep(self._freeze_s / BEATS_PER_TIMEOUT)
            for session in self._sessions:
                session.beat()

    async def drain(self) -> None:
        """Takes no new jobs, and waits up to `drain_timeout_ms` for the current ones to end, or to be moved."""
        self._draining = True
        self._announce()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._config.drain_timeout_ms / 1000):
                await asyncio.sleep(0.1)  # for jobs that were sent before the routers heard
                while self._tickets:
                    await asyncio.sleep(0.05)
                if self._tiers:
                    await self._tiers.flush()

    async def GetStatus(self, request: pb.GetStatusRequest, context: object) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(status=self._status())

    async def CountCached(self, request: pb.CountCachedRequest, context: object) -> pb.CountCachedResponse:
        tokens = self.role.core.engine.scheduler.count_cached(request.job) if self.role else 0
        return pb.CountCachedResponse(tokens=tokens)

    async def converse(self, requests: Requests) -> AsyncIterator[Response]:
        """Serves one router's stream, and yields the contents of each response."""
        session = Session()
        self._sessions.append(session)
        if self._outlook:
            session.send_outlook(self._outlook)
        reader = asyncio.create_task(self._read(requests, session))
        reader.add_done_callback(lambda _: self._close(session))
        try:
            while not session.closed:
                updates, with_status, news, outlook = await session.next_message()
                yield updates, self._status() if with_status else None, news, outlook
        finally:
            reader.cancel()

    async def _read(self, requests: Requests, session: Session) -> None:
        async for request in requests:
            if request.HasField("cancel"):
                self._end(request.cancel.job_id)
                self._reservations.cancel(request.cancel.job_id)
            elif isinstance(request, DecodeRequest) and request.HasField("reserve"):
                self._reservations.add(request.reserve.job_id, session)
            elif isinstance(request, DecodeRequest) and request.HasField("suspend"):
                if (ticket := self._tickets.get(request.suspend.job_id)) and self.role:
                    ticket.cancel_tasks()
                    ticket.spawn(self._suspend(ticket, self.role), 0)
            elif request.HasField("watch_cache") and self.role:
                scheduler = self.role.core.engine.scheduler
                session.watch(scheduler if request.watch_cache.on and scheduler.limits.block_reuse else None)
            elif not self._reservations.admits(request.submit.job.id):
                session.send(Update(job_id=request.submit.job.id, evicted=True))
            elif request.submit.choices:
                job = request.submit.job
                ticket = self._tickets.setdefault(job.id, Ticket(job, session, self._name))
                ticket.spawn(self._accept(ticket, request.submit), request.submit.choices[0].index)

    async def _accept(self, ticket: Ticket, submit: Submit) -> None:
        if self.role is None:
            raise Unavailable(f"the {self._name} worker is still starting")
        async with ticket.preparing:
            ticket.prepared = ticket.prepared or await _prepare(submit, self.role)
        answers = []
        for choice in submit.choices:
            answers.append(Answer(ticket.prepared, choice))
            if choice.output:
                await asyncio.sleep(0)  # replaying many long outputs at once would hold up every stream
        ticket.answers += answers
        ticket.session.send(Update(job_id=ticket.job.id, choice=answers[0].index))
        self.role.begin(ticket, answers, submit)

    async def _suspend(self, ticket: Ticket, role: Role) -> None:
        """Stops a job's answers and leaves their KV cached, so that another worker can fetch it and continue them.

        The ticket stays until the router cancels it, which keeps a draining worker alive during that fetch.
        """
        scheduler = role.core.engine.scheduler
        while True:  # a step that retires may queue the job's other choices
            for answer in ticket.answers:
                scheduler.suspend(answer)
            if not any(answer in scheduler.batch.running for answer in ticket.answers):
                break
            await self._stepped.wait()
        role.end(ticket)
        ticket.phases.end()
        ticket.session.send(Update(job_id=ticket.job.id, suspended=True))

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if ticket := self._tickets.get(update.job_id):
                ticket.send(update)

    def _note_move(self, answer: Answer, phase: str) -> None:
        if self.role and (ticket := self._tickets.get(answer.job.id)):
            ticket.phases.on_move(answer, phase)
            if phase == "queue":
                self.role.on_queued(answer)
            elif phase == "prefill":
                ticket.phases.on_admitted(answer, self.role.core.engine.scheduler.batch.running[answer].position)

    def _end(self, job_id: str) -> None:
        if ticket := self._tickets.pop(job_id, None):
            ticket.cancel()
            if self.role:
                self.role.end(ticket)
            self._load_changed.set()

    async def _evict_all(self) -> None:
        """Ends every job, and tells the routers once the running step is over.

        If that step hangs, the jobs count as lost.
        """
        evicted = list(self._tickets.values())
        for ticket in evicted:
            self._end(ticket.job.id)
        try:
            while self.role and self.role.core.engine.stepping:
                await asyncio.sleep(0.005)
        finally:
            for ticket in evicted:
                ticket.session.send(Update(job_id=ticket.job.id, evicted=True))

    def _close(self, session: Session) -> None:
        session.close()
        self._reservations.cancel_all(session)
        self._sessions.remove(session)
        for ticket in [ticket for ticket in self._tickets.values() if ticket.session is session]:
            self._end(ticket.job.id)

    def _end_sessions(self) -> None:
        for session in self._sessions:
            session.close()

    async def _drain_when_told(self) -> None:
        await race(process.terminated(), self._ranks.hosts.drain_asked.wait())
        log.info("draining %d jobs", len(self._tickets))
        await self.drain()

    async def _watch_steps(self, core: Core) -> None:
        """Ends the worker if a step hangs.

        Kernels report their progress, so a long step is not mistaken for a hung one.
        """
        watchdog = Watchdog(self._freeze_s)

        async def feed() -> None:
            seen = -1
            while True:
                await asyncio.sleep(self._freeze_s / BEATS_PER_TIMEOUT)
                progress = core.progress() + self._ranks.progress()
                if not core.engine.stepping or progress != seen:
                    seen = progress
                    watchdog.feed()

        await race(feed(), watchdog.expiry())
        raise SetupError(f"its step loop has made no progress for {self._freeze_s:g} seconds")

    def _report(self, progress: str) -> None:
        self._progress = progress

    def _announce(self) -> None:
        self._changed.set()
        for session in self._sessions:
            session.send_status()
        if self._status().state == pb.WORKER_STATE_DOWN:
            self._end_sessions()  # so that the routers move its jobs

    async def _report_outlook(self, read: Callable[[], pb.Outlook]) -> None:
        while True:
            self._load_changed.clear()
            self._outlook = read()
            for session in self._sessions:
                session.send_outlook(self._outlook)
            await asyncio.sleep(OUTLOOK_EVERY_S)
            await self._load_changed.wait()

    async def _report_health(self, listener: Listener) -> None:
        while await self._changed.wait():
            self._changed.clear()
            await listener.set_serving(self._status().state == pb.WORKER_STATE_READY)

    def _metrics(self) -> Iterator[Metric]:
        queued_tokens = self.role.core.engine.scheduler.queued_tokens if self.role else 0
        yield from read_metrics(self._name, self._config.section(self._name), self._status(), queued_tokens)
        if self._outlook:
            yield from outlook_metrics(self._name, self._outlook)
        if self.role and (load := {**self._ranks.expert_load(), **self.role.core.expert_load()}):
            yield expert_metric(self._name, load)

    def _status(self) -> pb.WorkerStatus:
        status = pb.WorkerStatus(
            state=pb.WORKER_STATE_STARTING, detail=self._progress, incarnation=self._incarnation, pids=self._ranks.pids
        )
        if self.role is None:
            return status
        core, sidecars, scheduler = self.role.core, self.role.sidecars, self.role.core.engine.scheduler
        status.detail = next((sidecar.trouble.result() for sidecar in sidecars if sidecar.trouble.done()), "")
        if self._draining:
            status.state = pb.WORKER_STATE_DRAINING
        else:
            status.state = pb.WORKER_STATE_DOWN if status.detail and self.role.needs_sidecar else pb.WORKER_STATE_READY
        status.MergeFrom(
            pb.WorkerStatus(
                fingerprint=core.fingerprint,
                max_seq_len=scheduler.limits.max_seq_len,
                sidecar_pids=[sidecar.identity.pid for sidecar in sidecars],
                transport=max(sidecar.transport for sidecar in sidecars),  # gRPC, if any of them has to use it
                blocks_total=scheduler.block_manager.total,
                blocks_in_use=scheduler.block_manager.in_use,
                fullness=scheduler.block_manager.fullness,
                requests_waiting=scheduler.waiting,
                requests_running=scheduler.running,
                counters=core.counters,
                reserved=bool(self._reservations),
            )
        )
        return status


async def _prepare(submit: Submit, role: Role) -> PreparedJob:
    core, job, guide = role.core, submit.job, None
    _check(job, role.output_length(submit), core)
    if job.HasField("grammar"):
        with tracing.span("grammar", job.trace):
            guide = await core.grammars.open(job.grammar)
    return PreparedJob(job, core.vocabulary, guide)


def _check(job: Job, new_tokens: int, core: Core) -> None:
    """Refuses a job that is too long for this worker, or whose prompt has an unknown token id."""
    limit = core.engine.scheduler.limits.max_seq_len
    if len(job.prompt) + new_tokens > limit:
        raise InvalidRequest(
            f"This model's maximum context length is {limit} tokens on one of its workers, but the prompt has "
            f"{len(job.prompt)} and the completion needs {new_tokens} there.",
            param="prompt",
            code="context_length_exceeded",
        )
    if not job.prompt or not 0 <= min(job.prompt) <= max(job.prompt) < len(core.vocabulary):
        raise InvalidRequest(f"a prompt is one or more token ids below {len(core.vocabulary)}", param="prompt")
