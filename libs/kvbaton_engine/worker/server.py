"""A worker process: it takes jobs from routers, gives them to its role, and sends back what the engine makes."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from typing import Generic, TypeVar

import grpc

from kvbaton.config import ClusterConfig
from kvbaton.errors import InvalidRequest, Unavailable
from kvbaton.launch import WorkerLaunch
from kvbaton.rpc import listen
from kvbaton.v1.context_pb2 import PrefillRequest
from kvbaton.v1.generation_pb2 import DecodeRequest
from kvbaton.v1.job_pb2 import Job, Update
from kvbaton.v1.worker_pb2 import (
    WORKER_STATE_READY,
    WORKER_STATE_STARTING,
    GetStatusRequest,
    GetStatusResponse,
    WorkerStatus,
)
from kvbaton.v1.worker_pb2_grpc import WorkerServiceServicer, add_WorkerServiceServicer_to_server
from kvbaton_engine.answer import Answer
from kvbaton_engine.scheduler import Chunk
from kvbaton_engine.worker.session import Session, Ticket
from kvbaton_engine.worker.sidecar import Sidecar
from kvbaton_engine.worker.startup import Core, start_up

Submit = PrefillRequest.Submit | DecodeRequest.Submit


class Role:
    """A policy around the engine: what becomes of a job's answers. This one computes them from start to end."""

    def __init__(self, core: Core, sidecar: Sidecar, timeout_ms: int) -> None:
        self.core = core
        self.sidecar = sidecar
        self.timeout_ms = timeout_ms  # of a transfer, and of a lease

    def tokens_to_generate(self, job: Job) -> int:
        return job.stop.max_tokens

    def begin(self, ticket: Ticket, answers: Sequence[Answer], submit: Submit) -> None:
        self.core.engine.add(answers)

    def after_step(self, chunks: Sequence[Chunk]) -> None:
        pass

    def end(self, ticket: Ticket) -> None:
        for answer in ticket.answers:
            self.core.engine.abort(answer)


SomeRole = TypeVar("SomeRole", bound=Role)


class Worker(WorkerServiceServicer, Generic[SomeRole]):
    """It listens from the start of the process, so that its loading can be watched. It has a role once loaded."""

    def __init__(self, name: str, role_type: type[SomeRole]) -> None:
        self.role: SomeRole | None = None
        self._name = name
        self._role_type = role_type
        self._incarnation = secrets.token_hex(8)
        self._detail = ""
        self._sessions: set[Session] = set()
        self._tickets: dict[str, Ticket] = {}

    async def serve(
        self, config: ClusterConfig, launch: WorkerLaunch, services: Mapping[str, Callable[[grpc.aio.Server], None]]
    ) -> None:
        """Runs until cancelled. A fault of the engine ends it, and with it health and every router's stream."""
        services = {**services, "kvbaton.v1.WorkerService": partial(add_WorkerServiceServicer_to_server, self)}
        async with listen(launch.listen, services) as listener:
            core, sidecar = await start_up(config, self._name, launch, self._report)
            timeout_ms = config.section(self._name).cache_transceiver_config.kv_transfer_timeout_ms
            self.role = self._role_type(core, sidecar, timeout_ms)
            await listener.set_serving(True)
            for session in self._sessions:
                session.send_status()
            await asyncio.gather(core.engine.run(self._deliver, self.role.after_step), sidecar.stay_attached())

    async def GetStatus(self, request: GetStatusRequest, context: object) -> GetStatusResponse:
        return GetStatusResponse(status=self._status())

    async def converse(
        self, requests: AsyncIterator[PrefillRequest] | AsyncIterator[DecodeRequest]
    ) -> AsyncIterator[tuple[list[Update], WorkerStatus | None]]:
        """Serves one router's stream, and yields the contents of each response."""
        session = Session()
        self._sessions.add(session)
        reader = asyncio.create_task(self._read(requests, session))
        reader.add_done_callback(lambda _: self._close(session))
        try:
            while not session.closed:
                updates, with_status = await session.next_message()
                yield updates, self._status() if with_status else None
        finally:
            reader.cancel()

    async def _read(
        self, requests: AsyncIterator[PrefillRequest] | AsyncIterator[DecodeRequest], session: Session
    ) -> None:
        async for request in requests:
            if request.HasField("cancel"):
                self._end(request.cancel.job_id)
            elif request.submit.choices:
                job = request.submit.job
                ticket = self._tickets.setdefault(job.id, Ticket(job, session))
                ticket.spawn(self._accept(ticket, request.submit), request.submit.choices[0].index)

    async def _accept(self, ticket: Ticket, submit: Submit) -> None:
        if self.role is None:
            raise Unavailable(f"the {self._name} worker is still starting")
        core, job = self.role.core, submit.job
        _check(job, self.role.tokens_to_generate(job), core)
        grammar = await core.grammars.compile(job.grammar) if job.HasField("grammar") else None
        answers = [Answer(job, choice, core.vocabulary, grammar and grammar.matcher()) for choice in submit.choices]
        ticket.answers += answers
        ticket.session.send(Update(job_id=job.id, choice=answers[0].index))
        self.role.begin(ticket, answers, submit)

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if ticket := self._tickets.get(update.job_id):
                ticket.session.send(update)

    def _end(self, job_id: str) -> None:
        if ticket := self._tickets.pop(job_id, None):
            ticket.cancel()
            if self.role:
                self.role.end(ticket)

    def _close(self, session: Session) -> None:
        session.close()
        self._sessions.remove(session)
        for ticket in [ticket for ticket in self._tickets.values() if ticket.session is session]:
            self._end(ticket.job.id)

    def _report(self, detail: str) -> None:
        self._detail = detail

    def _status(self) -> WorkerStatus:
        if self.role is None:
            return WorkerStatus(
                state=WORKER_STATE_STARTING, detail=self._detail, incarnation=self._incarnation, pids=[os.getpid()]
            )
        core, sidecar, scheduler = self.role.core, self.role.sidecar, self.role.core.engine.scheduler
        return WorkerStatus(
            state=WORKER_STATE_READY,
            incarnation=self._incarnation,
            fingerprint=core.fingerprint,
            max_seq_len=scheduler.limits.max_seq_len,
            pids=[os.getpid()],
            sidecar_pids=[sidecar.identity.pid],
            transport=sidecar.transport,
            blocks_total=scheduler.pool.size,
            blocks_in_use=scheduler.pool.in_use,
            requests_waiting=scheduler.waiting,
            requests_running=scheduler.running,
            counters=core.counters,
        )


def _check(job: Job, new_tokens: int, core: Core) -> None:
    """What can never fit is refused at once."""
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
