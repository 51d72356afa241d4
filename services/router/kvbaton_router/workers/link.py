"""A router's one stream to one worker, reopened for as long as the worker is listed."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Protocol, TypeAlias

import grpc

from kvbaton.net.rpc import dial
from kvbaton.runtime.liveness import Watchdog, race
from kvbaton.v1.cache_pb2 import WatchCache
from kvbaton.v1.context_pb2 import PrefillRequest
from kvbaton.v1.context_pb2_grpc import ContextServiceStub
from kvbaton.v1.generation_pb2 import DecodeRequest
from kvbaton.v1.generation_pb2_grpc import GenerationServiceStub
from kvbaton.v1.job_pb2 import Cancel, Choice, Job, Peer, Reserve, Suspend, Update
from kvbaton.v1.worker_pb2 import (
    WORKER_STATE_DOWN,
    WORKER_STATE_DRAINING,
    WORKER_STATE_READY,
    WORKER_STATE_STARTING,
    CountCachedRequest,
    GetStatusRequest,
    Outlook,
    WorkerStatus,
)
from kvbaton.v1.worker_pb2_grpc import WorkerServiceStub
from kvbaton_router.workers.cache_index import CacheIndex

log = logging.getLogger(__name__)

RECONNECT_S = 0.2
UNARY_TIMEOUT_S = 2.0

Call: TypeAlias = "grpc.aio.StreamStreamCall[Any, Any]"


class JobListener(Protocol):
    """Whoever submitted a job."""

    def on_update(self, link: "Link", update: Update) -> None: ...

    def on_lost(self, link: "Link", planned: bool) -> None:
        """The worker's stream has ended, and the job's work there is lost. `planned` means a drain or an unlisting."""


class Link:
    role: ClassVar[str]
    _request: ClassVar[type[PrefillRequest] | type[DecodeRequest]]

    def __init__(self, index: int, address: str, freeze_s: float, on_change: Callable[[], None]) -> None:
        self.id = f"{self.role}-{index}"
        self.address = address
        self.status = WorkerStatus(state=WORKER_STATE_STARTING, detail="not reached yet")  # the last that it sent
        self.load = 0  # work sent and not yet done, as routing.py counts it
        self.backlog = 0  # prefill work sent and not yet done, as placement.py counts it
        self.outlook = Outlook()  # the last that it sent
        self.cache = CacheIndex()
        self.listed = True  # an unlisted worker gets no new jobs, and its stream closes after the last one
        self._watching = False
        self._freeze_s = freeze_s
        self._on_change = on_change
        self._channel = dial(address)
        self._listeners: dict[str, JobListener] = {}
        self._outbox: asyncio.Queue[PrefillRequest | DecodeRequest] = asyncio.Queue()

    @property
    def ready(self) -> bool:
        return self.listed and self.status.state == WORKER_STATE_READY

    @property
    def draining(self) -> bool:
        return self.status.state == WORKER_STATE_DRAINING

    def as_peer(self, tokens: int) -> Peer:
        return Peer(address=self.address, incarnation=self.status.incarnation, tokens=tokens)

    def cancel(self, job_id: str) -> None:
        if self._listeners.pop(job_id, None):
            self._outbox.put_nowait(self._request(cancel=Cancel(job_id=job_id)))

    def watch_cache(self, wanted: bool) -> None:
        """Turns the worker's cache reports on or off. Each change empties the index, so no restart leaves it stale."""
        if self._watching != (on := wanted and self.ready):
            self._watching = on
            self.cache.forget()
            self._outbox.put_nowait(self._request(watch_cache=WatchCache(on=on)))

    async def current_status(self) -> WorkerStatus:
        if self.status.pids:  # with no pids it is not connected, and asking would only delay the caller
            try:
                stub = WorkerServiceStub(self._channel)
                return (await stub.GetStatus(GetStatusRequest(), timeout=UNARY_TIMEOUT_S)).status
            except grpc.aio.AioRpcError:
                return WorkerStatus(state=WORKER_STATE_DOWN, detail="it does not answer")
        return self.status

    async def count_cached(self, job: Job) -> int:
        with suppress(grpc.aio.AioRpcError):
            stub = WorkerServiceStub(self._channel)
            return (await stub.CountCached(CountCachedRequest(job=job), timeout=UNARY_TIMEOUT_S)).tokens
        return 0

    async def keep_open(self) -> None:
        try:
            while self.listed:
                self._on_stream_lost(await self._run_stream())
                await self._diagnose()
                await asyncio.sleep(RECONNECT_S)
        finally:
            await self._channel.close()

    async def _diagnose(self) -> None:
        """Finds out why the worker cannot be reached, with a unary call.

        The stream just waits for a connection, so a wrong secret or certificate would look like a slow start.
        """
        try:
            await WorkerServiceStub(self._channel).GetStatus(GetStatusRequest(), timeout=UNARY_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            reason = error.details() or ""
            if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                if self.status.detail != reason:
                    log.error("%s at %s refuses this router: %s", self.id, self.address, reason)
                self.status = WorkerStatus(state=WORKER_STATE_DOWN, detail=reason)
            elif self.status.state == WORKER_STATE_STARTING:
                self.status.detail = f"not reached yet: {reason}"

    async def _run_stream(self) -> str:
        """Returns why the stream ended."""
        call, watchdog = self._open(), Watchdog(self._freeze_s)
        try:
            if await race(self._read(call, watchdog), self._write(call), watchdog.expiry()) == 2:
                return f"it has been silent for {self._freeze_s:g} seconds"
            return "it closed the stream"
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            return await call.details()
        except Exception:  # else the worker would stay ready with nobody reading it, and its jobs would hang
            log.exception("unexpected error on the stream to %s", self.id)
            return "the router failed while handling its stream"
        finally:
            call.cancel()

    async def _read(self, call: Call, watchdog: Watchdog) -> None:
        async for response in call:
            watchdog.feed()
            if self._watching and response.HasField("cache"):
                self.cache.apply(response.cache)
            if response.HasField("outlook"):
                self.outlook = response.outlook
            for update in response.updates:
                if listener := self._listeners.get(update.job_id):
                    listener.on_update(self, update)
            if response.HasField("status"):
                self.status = response.status
                self._on_change()
            if not self.listed and not self._listeners:
                return

    async def _write(self, call: Call) -> None:
        while True:
            await call.write(await self._outbox.get())

    def _on_stream_lost(self, reason: str) -> None:
        planned = self.draining or not self.listed
        if self.status.pids:
            log.log(logging.INFO if planned else logging.WARNING, "lost %s at %s: %s", self.id, self.address, reason)
            self.status = WorkerStatus(state=WORKER_STATE_DOWN, detail=reason)
        self.watch_cache(False)
        self._outbox = asyncio.Queue()
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener.on_lost(self, planned)
        self._on_change()

    def _open(self) -> Call:
        raise NotImplementedError


class CtxLink(Link):
    role = "ctx"
    _request = PrefillRequest

    def prefill(self, listener: JobListener, job: Job, choices: Sequence[Choice]) -> None:
        self._listeners[job.id] = listener
        self._outbox.put_nowait(PrefillRequest(submit=PrefillRequest.Submit(job=job, choices=choices)))

    def _open(self) -> Call:
        return ContextServiceStub(self._channel).Prefill(wait_for_ready=True)


class GenLink(Link):
    role = "gen"
    _request = DecodeRequest

    def reserve(self, listener: JobListener, job_id: str) -> None:
        self._listeners[job_id] = listener
        self._outbox.put_nowait(DecodeRequest(reserve=Reserve(job_id=job_id)))

    def suspend(self, job_id: str) -> None:
        self._outbox.put_nowait(DecodeRequest(suspend=Suspend(job_id=job_id)))

    def redirect(self, job_id: str, listener: JobListener) -> None:
        self._listeners[job_id] = listener

    def decode(self, listener: JobListener, job: Job, choices: Sequence[Choice], ctx_address: str) -> None:
        self._listeners[job.id] = listener
        submit = DecodeRequest.Submit(job=job, choices=choices, ctx_address=ctx_address)
        self._outbox.put_nowait(DecodeRequest(submit=submit))

    def _open(self) -> Call:
        return GenerationServiceStub(self._channel).Decode(wait_for_ready=True)
