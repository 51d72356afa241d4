"""A router's one stream to one worker, kept open for as long as the router runs."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import grpc

from kvbaton.rpc import dial
from kvbaton.v1.context_pb2 import PrefillRequest
from kvbaton.v1.context_pb2_grpc import ContextServiceStub
from kvbaton.v1.generation_pb2 import DecodeRequest
from kvbaton.v1.generation_pb2_grpc import GenerationServiceStub
from kvbaton.v1.job_pb2 import Cancel, Choice, Job, Update
from kvbaton.v1.worker_pb2 import (
    WORKER_STATE_DOWN,
    WORKER_STATE_READY,
    WORKER_STATE_STARTING,
    GetStatusRequest,
    WorkerStatus,
)
from kvbaton.v1.worker_pb2_grpc import WorkerServiceStub

log = logging.getLogger(__name__)

RECONNECT_S = 0.2
STATUS_TIMEOUT_S = 2.0


class Follower(Protocol):
    """Whoever submitted a job."""

    def on_update(self, link: "Link", update: Update) -> None: ...

    def on_lost(self, link: "Link") -> None:
        """The stream has ended, and the job's work on that worker with it."""


class Link:
    role: ClassVar[str]
    _request: ClassVar[type[PrefillRequest] | type[DecodeRequest]]

    def __init__(self, index: int, address: str, on_change: Callable[[], None]) -> None:
        self.id = f"{self.role}-{index}"
        self.address = address
        self.status = WorkerStatus(state=WORKER_STATE_STARTING, detail="not reached yet")  # as last heard
        self.load = 0  # work sent and not yet done: prompt tokens on ctx, choices on gen
        self._on_change = on_change
        self._channel = dial(address)
        self._followers: dict[str, Follower] = {}
        self._outbox: asyncio.Queue[PrefillRequest | DecodeRequest] = asyncio.Queue()

    @property
    def ready(self) -> bool:
        return self.status.state == WORKER_STATE_READY

    def cancel(self, job_id: str) -> None:
        if self._followers.pop(job_id, None):
            self._outbox.put_nowait(self._request(cancel=Cancel(job_id=job_id)))

    async def current_status(self) -> WorkerStatus:
        try:
            answer = await WorkerServiceStub(self._channel).GetStatus(GetStatusRequest(), timeout=STATUS_TIMEOUT_S)
        except grpc.aio.AioRpcError:
            return WorkerStatus(state=WORKER_STATE_DOWN, detail="does not answer") if self.ready else self.status
        return answer.status

    async def keep_open(self) -> None:
        async with self._channel:
            while True:
                await self._converse()
                self._lose()
                await asyncio.sleep(RECONNECT_S)

    async def _converse(self) -> None:
        await self._channel.channel_ready()
        call = self._open()
        writer = asyncio.create_task(self._write(call))
        try:
            async for response in call:
                for update in response.updates:
                    if follower := self._followers.get(update.job_id):
                        follower.on_update(self, update)
                if response.HasField("status"):
                    self.status = response.status
                    self._on_change()
        except grpc.aio.AioRpcError as error:
            if self.status.state != WORKER_STATE_DOWN:
                log.warning("lost %s at %s: %s", self.id, self.address, error.details())
        finally:
            call.cancel()
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)  # a failed write is a failed read too

    async def _write(self, call: grpc.aio.StreamStreamCall[Any, Any]) -> None:
        while True:
            await call.write(await self._outbox.get())

    def _lose(self) -> None:
        self.status = WorkerStatus(state=WORKER_STATE_DOWN, detail="the connection was lost")
        self._outbox = asyncio.Queue()
        followers, self._followers = self._followers, {}
        for follower in followers.values():
            follower.on_lost(self)
        self._on_change()

    def _open(self) -> grpc.aio.StreamStreamCall[Any, Any]:
        raise NotImplementedError


class CtxLink(Link):
    role = "ctx"
    _request = PrefillRequest

    def prefill(self, follower: Follower, job: Job, choices: Sequence[Choice]) -> None:
        self._followers[job.id] = follower
        self._outbox.put_nowait(PrefillRequest(submit=PrefillRequest.Submit(job=job, choices=choices)))

    def _open(self) -> grpc.aio.StreamStreamCall[Any, Any]:
        return ContextServiceStub(self._channel).Prefill()


class GenLink(Link):
    role = "gen"
    _request = DecodeRequest

    def decode(self, follower: Follower, job: Job, choices: Sequence[Choice], ctx_address: str) -> None:
        self._followers[job.id] = follower
        submit = DecodeRequest.Submit(job=job, choices=choices, ctx_address=ctx_address)
        self._outbox.put_nowait(DecodeRequest(submit=submit))

    def _open(self) -> grpc.aio.StreamStreamCall[Any, Any]:
        return GenerationServiceStub(self._channel).Decode()
