"""A worker's link to its sidecar."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from mmap import mmap
from pathlib import Path
from typing import TYPE_CHECKING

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
    TierConfig,
    Transport,
)
from kvbaton.v1.transfer_pb2_grpc import TransferServiceStub

if TYPE_CHECKING:
    from kvbaton.v1.tier_pb2_grpc import TierServiceAsyncStub

log = logging.getLogger(__name__)


def transport_of(config: WorkerConfig) -> Transport.ValueType:
    return TRANSPORT_GRPC if config.cache_transceiver_config.backend == "GRPC" else TRANSPORT_NIXL


class Sidecar:
    def __init__(self, socket: Path, request: AttachRequest, attachment: Attachment) -> None:
        self.pool = attachment.pool
        # Done, with the reason, for as long as the sidecar is dead or frozen.
        self.trouble: asyncio.Future[str] = asyncio.Future()
        self._socket = socket
        self._request = request
        self._recalls: set[asyncio.Task[None]] = set()
        self._adopt(attachment)

    @staticmethod
    async def connect(
        socket: Path, pool_bytes: int, transport: Transport.ValueType, gpu: str = "", tiers: TierConfig | None = None
    ) -> "Sidecar":
        """`gpu` is the UUID of the GPU that the pool is to be on, if any."""
        request = AttachRequest(
            pool_bytes=pool_bytes,
            transport=transport,
            gpu=gpu,
            tiers=tiers,
            otlp_traces_endpoint=tracing.configured_endpoint,
        )
        return Sidecar(socket, request, await attach(socket, request))

    @cached_property
    def memory(self) -> mmap | GpuMemory:
        return map_pool(self.pool)

    @property
    def identity(self) -> AttachResponse:
        return self._attachment.response

    @property
    def tiers(self) -> "TierServiceAsyncStub":
        return TierServiceStub(self._channel)

    async def stay_attached(self, freeze_s: float, on_change: Callable[[], None]) -> None:
        """A pool in host memory is the worker's to keep, so a sidecar can be replaced under running requests.

        One on a GPU ends with its sidecar, and this then raises.
        """

        def report(trouble: str) -> None:
            if bool(trouble) == self.trouble.done():
                return
            if trouble:
                log.warning("%s; there will be no handoffs here until it is back", trouble)
                self.trouble.set_result(trouble)
            else:
                log.info("its sidecar is back")
                self.trouble = asyncio.Future()
            on_change()

        while True:
            await race(self._attachment.closed(), self._ping(freeze_s, report))
            self._attachment.close()
            if not isinstance(self.pool, int):
                raise SetupError("its sidecar has gone, and with it the KV pool on the GPU")
            report("its sidecar has gone")
            self._adopt(await attach(self._socket, self._request, self.pool))
            report("")

    def lend(self, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> SidecarAddress:
        """A source for other workers' pulls, which opens these byte ranges of the pool until it is recalled."""
        own = self.identity.sidecar
        lease = sign(self.identity.lease_key, next(self._serials), starts, ends)
        return SidecarAddress(address=own.address, incarnation=own.incarnation, lease=lease)

    def recall(self, source: SidecarAddress) -> None:
        """Nothing waits for this: gen trusts what it has read on ctx's word, not on the sidecar's."""

        async def tell() -> None:
            request = EndLeaseRequest(incarnation=source.incarnation, lease=source.lease)
            with suppress(grpc.aio.AioRpcError):  # a sidecar that has gone took its leases with it
                await TransferServiceStub(self._channel).EndLease(request)

        task = asyncio.create_task(tell())
        self._recalls.add(task)
        task.add_done_callback(self._recalls.remove)

    async def pull(self, source: SidecarAddress, ranges: NDArray[np.int64], timeout_ms: int) -> PullResponse:
        """Copies rows of (source offset, destination offset, length). When it ends, however, no more can land."""
        sources, destinations, lengths = ranges.T.tolist()
        request = PullRequest(
            source=source,
            source_offsets=sources,
            destination_offsets=destinations,
            lengths=lengths,
            timeout_ms=timeout_ms,
            trace=tracing.carrier(),
        )
        response: PullResponse = await TransferServiceStub(self._channel).Pull(request)
        self.transport = response.transport
        return response

    async def _ping(self, freeze_s: float, report: Callable[[str], None]) -> None:
        period = freeze_s / BEATS_PER_TIMEOUT
        check = HealthStub(self._channel).Check  # type: ignore[attr-defined]
        while True:
            await asyncio.sleep(period)
            try:
                await check(HealthCheckRequest(service=LIVENESS), timeout=freeze_s - period)
                report("")
            except grpc.aio.AioRpcError:
                report("its sidecar does not answer")

    def _adopt(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._serials = itertools.count(1)
        self._channel = dial(attachment.response.sidecar.address, patient=True)
        self.transport = attachment.response.transport  # then that of the last pull
