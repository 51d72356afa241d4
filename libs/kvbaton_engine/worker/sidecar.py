"""A worker's links to its sidecars."""

import asyncio
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cached_property
from mmap import mmap
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import grpc
import numpy as np
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from numpy.typing import NDArray

from kvbaton.config import WorkerConfig
from kvbaton.kv.gpu_memory import GpuMemory
from kvbaton.kv.shared_memory import Attachment, attach, map_pool
from kvbaton.kv.signed_lease import sign
from kvbaton.net.rpc import LIVENESS, dial
from kvbaton.runtime.launch import rank_socket
from kvbaton.runtime.liveness import BEATS_PER_TIMEOUT, race
from kvbaton.setup_error import SetupError
from kvbaton.telemetry import tracing
from kvbaton.v1.tier_pb2_grpc import TierServiceStub
from kvbaton.v1.transfer_pb2 import (
    TRANSPORT_GRPC,
    TRANSPORT_NIXL,
    AttachRequest,
    AttachResponse,
    EndLeaseRequest,
    PullRequest,
    PullResponse,
    SidecarAddress,
    Transport,
)
from kvbaton.v1.transfer_pb2_grpc import TransferServiceStub
from kvbaton_engine.backends.base import Backend

if TYPE_CHECKING:
    from kvbaton.v1.tier_pb2_grpc import TierServiceAsyncStub

log = logging.getLogger(__name__)

Response = TypeVar("Response")


def transport_of(config: WorkerConfig) -> Transport.ValueType:
    return TRANSPORT_GRPC if config.cache_transceiver_config.backend == "GRPC" else TRANSPORT_NIXL


class Sidecar(ABC):
    """What a worker can ask of any rank's sidecar, on whichever host."""

    def __init__(self, identity: AttachResponse) -> None:
        # This future is done, with the reason as its result, for as long as the sidecar is dead or frozen.
        self.trouble: asyncio.Future[str] = asyncio.Future()
        self._recalls: set[asyncio.Task[None]] = set()
        self._adopt(identity)

    @property
    def tiers(self) -> "TierServiceAsyncStub":
        return TierServiceStub(self._channel)

    @abstractmethod
    async def stay_attached(self, freeze_s: float, on_change: Callable[[], None]) -> None:
        """Keeps `trouble` and `identity` up to date. Raises if the worker cannot go on."""

    def lend(self, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> SidecarAddress:
        """Signs a lease on these byte ranges of the pool, and returns the address from which others can pull them."""
        own = self.identity.sidecar
        lease = sign(self.identity.lease_key, next(self._serials), starts, ends)
        return SidecarAddress(address=own.address, incarnation=own.incarnation, lease=lease)

    def recall(self, source: SidecarAddress) -> None:
        """Tells the sidecar, in the background, that a lease has ended.

        Nothing needs to wait for that, since readers rely on this worker's confirmation of the lease, not the
        sidecar's.
        """

        async def tell() -> None:
            request = EndLeaseRequest(incarnation=source.incarnation, lease=source.lease)
            with suppress(grpc.aio.AioRpcError):  # a sidecar that has gone took its leases with it
                await TransferServiceStub(self._channel).EndLease(request)

        task = asyncio.create_task(tell())
        self._recalls.add(task)
        task.add_done_callback(self._recalls.remove)

    async def pull(
        self, source: SidecarAddress, ranges: NDArray[np.int64], timeout_ms: int, patience_ms: int = 0
    ) -> PullResponse:
        """Copies rows of (source offset, destination offset, length).

        Once it returns or raises, nothing more is written.
        """
        sources, destinations, lengths = ranges.T.tolist()
        request = PullRequest(
            source=source,
            source_offsets=sources,
            destination_offsets=destinations,
            lengths=lengths,
            timeout_ms=timeout_ms,
            patience_ms=patience_ms,
            trace=tracing.carrier(),
        )
        response: PullResponse = await self.until_landed(TransferServiceStub(self._channel).Pull(request))
        self.transport = response.transport
        return response

    async def until_landed(self, call: Awaitable[Response]) -> Response:
        """Awaits a call that writes to the pool. Once this returns or raises, the call will write nothing more."""
        return await call  # within a host, a connection breaks only when the sidecar's process ends

    def _report(self, trouble: str, on_change: Callable[[], None]) -> None:
        if trouble == (self.trouble.result() if self.trouble.done() else ""):
            return
        if self.trouble.done():
            self.trouble = asyncio.Future()
        if trouble:
            log.warning("%s; there will be no handoffs here until it is back", trouble)
            self.trouble.set_result(trouble)
        else:
            log.info("its sidecar is back")
        on_change()

    def _adopt(self, identity: AttachResponse) -> None:
        self.identity = identity
        self._serials = itertools.count(1)
        self._channel = dial(identity.sidecar.address, patient=True)
        self.transport = identity.transport  # each pull updates this to the transport that it used


class LocalSidecar(Sidecar):
    """A sidecar on this host, whose pool this process also holds."""

    def __init__(self, socket: Path, request: AttachRequest, attachment: Attachment) -> None:
        super().__init__(attachment.response)
        self.pool = attachment.pool
        self.gone = False  # its process has ended, and no other has yet taken its place
        self._socket = socket
        self._request = request
        self._attachment = attachment

    @staticmethod
    async def connect(socket: Path, pool_bytes: int, transport: Transport.ValueType, gpu: str = "") -> "LocalSidecar":
        """`gpu` is the UUID of the GPU that the pool is to be on, if any."""
        request = AttachRequest(
            pool_bytes=pool_bytes, transport=transport, gpu=gpu, otlp_traces_endpoint=tracing.configured_endpoint
        )
        return LocalSidecar(socket, request, await attach(socket, request))

    @cached_property
    def memory(self) -> mmap | GpuMemory:
        return map_pool(self.pool)

    async def stay_attached(self, freeze_s: float, on_change: Callable[[], None]) -> None:
        """Watches the sidecar, and attaches to its replacement if it dies.

        A pool in host memory outlives its sidecar, so running requests go on. A pool on a GPU does not, and this
        raises.
        """
        while True:
            await race(self._attachment.closed(), self._ping(freeze_s, on_change))
            self._attachment.close()
            if not isinstance(self.pool, int):
                raise SetupError("its sidecar has gone, and with it the KV pool on the GPU")
            self.gone = True
            self._report("its sidecar has gone", on_change)
            self._attachment = await attach(self._socket, self._request, self.pool)
            self._adopt(self._attachment.response)
            self.gone = False
            self._report("", on_change)

    async def _ping(self, freeze_s: float, on_change: Callable[[], None]) -> None:
        period = freeze_s / BEATS_PER_TIMEOUT
        check = HealthStub(self._channel).Check  # type: ignore[attr-defined]
        while True:
            await asyncio.sleep(period)
            try:
                await check(HealthCheckRequest(service=LIVENESS), timeout=freeze_s - period)
                self._report("", on_change)
            except grpc.aio.AioRpcError:
                self._report("its sidecar does not answer", on_change)


async def connect_sidecars(socket: Path, pools: Sequence[AttachRequest], backend: Backend) -> list[LocalSidecar]:
    """Gets a pool for each of this host's ranks."""

    async def connect(rank: int, pool: AttachRequest) -> LocalSidecar:
        request = AttachRequest(gpu=backend.gpu(rank), otlp_traces_endpoint=tracing.configured_endpoint)
        request.MergeFrom(pool)
        return LocalSidecar(path := rank_socket(socket, rank), request, await attach(path, request))

    return await asyncio.gather(*itertools.starmap(connect, enumerate(pools)))
