"""The sidecar: serves one worker at a time with a pool, and moves bytes between that pool and others."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, closing, suppress
from functools import partial
from mmap import mmap
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from kvbaton.errors import RequestError
from kvbaton.kv.gpu_memory import Gpu, GpuError
from kvbaton.kv.shared_memory import Connection, allocate, listen_for_workers
from kvbaton.kv.transports import TRANSPORT_NAMES
from kvbaton.net.interfaces import advertised
from kvbaton.net.rpc import Listener, join_address, listen
from kvbaton.setup_error import SetupError
from kvbaton.telemetry import tracing
from kvbaton.v1 import transfer_pb2 as pb
from kvbaton.v1.tier_pb2_grpc import add_TierServiceServicer_to_server
from kvbaton.v1.transfer_pb2_grpc import TransferServiceServicer, add_TransferServiceServicer_to_server
from kvbaton_sidecar import nixl_transport
from kvbaton_sidecar.answering import Context, answering
from kvbaton_sidecar.link import GRACE_SECONDS
from kvbaton_sidecar.memory import HostMemory, Memory, Vram
from kvbaton_sidecar.pool import Pool, open_pool
from kvbaton_sidecar.telemetry import measured
from kvbaton_sidecar.tiers.service import TierService, open_stores

logger = logging.getLogger(__name__)


async def serve(socket: Path, host: str, port: int, health_port: int | None = None) -> None:
    """Runs until it is cancelled. Workers attach at `socket`; pulls and other sidecars arrive at `host`:`port`."""
    service, tiers = TransferService(), TierService()
    services = {
        "kvbaton.v1.TransferService": partial(add_TransferServiceServicer_to_server, service),
        "kvbaton.v1.TierService": partial(add_TierServiceServicer_to_server, tiers),
    }
    with listen_for_workers(socket) as door:
        listening = listen(join_address(host, port), services, health_port=health_port)
        async with listening as listener:
            own_host = advertised(host)
            nixl_transport.set_defaults(own_host)
            workers = _Workers(service, tiers, listener, join_address(own_host, listener.port))
            async with asyncio.TaskGroup() as tasks:
                while True:
                    accepted, _ = await asyncio.get_running_loop().sock_accept(door)
                    tasks.create_task(workers.serve(Connection(accepted)))


class TransferService(TransferServiceServicer):
    def __init__(self) -> None:
        self.pool: Pool | None = None

    async def Pull(self, request: pb.PullRequest, context: Context) -> pb.PullResponse:
        async with answering(context):
            return await measured(self._pool().pull, request)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        async with answering(context):
            return self._pool(request.incarnation).describe(request)

    async def Read(self, request: pb.ReadRequest, context: Context) -> AsyncIterator[pb.ReadResponse]:
        async with answering(context):
            for message in self._pool(request.incarnation).read(request):
                yield message

    async def Stage(
        self, requests: AsyncIterator[pb.StageRequest], context: Context
    ) -> AsyncIterator[pb.StageResponse]:
        async with answering(context):
            first = await anext(requests, pb.StageRequest())
            async with aclosing(self._pool(first.batch.incarnation).stage(first, requests)) as responses:
                async for response in responses:
                    yield response

    async def EndLease(self, request: pb.EndLeaseRequest, context: Context) -> pb.EndLeaseResponse:
        async with answering(context):
            self._pool(request.incarnation).leases.end(request.lease)
            return pb.EndLeaseResponse()

    def _pool(self, incarnation: str | None = None) -> Pool:
        if self.pool is None:
            raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, "the sidecar has no worker, and so no pool")
        if incarnation not in (None, self.pool.incarnation):
            raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, "that incarnation of the pool has been replaced")
        return self.pool


class _Workers:
    """Gives the service a pool for as long as a worker is attached."""

    def __init__(self, service: TransferService, tiers: TierService, listener: Listener, address: str) -> None:
        self._service = service
        self._tiers = tiers
        self._listener = listener
        self._address = address
        self._turn = asyncio.Lock()

    async def serve(self, connection: Connection) -> None:
        # The socket closes last, since the worker takes that to mean that no more bytes can land.
        with closing(connection), suppress(ConnectionError, DecodeError):
            async with AsyncExitStack() as stack:
                try:
                    await self._attach(connection, stack)
                except SetupError as error:
                    logger.warning("refused a worker: %s", error)
                    connection.send(pb.AttachResponse(error=str(error)))
                    return
                await connection.closed()
                logger.info("the worker has gone; dropping its pool")

    async def _attach(self, connection: Connection, stack: AsyncExitStack) -> None:
        request = pb.AttachRequest()
        adopted = await connection.receive(request)
        if adopted is not None:
            stack.callback(os.close, adopted)
            if (size := os.fstat(adopted).st_size) != request.pool_bytes:
                raise SetupError(f"the pool to adopt has {size} bytes, not {request.pool_bytes}")
        tracing.send_to(request.otlp_traces_endpoint)
        # A worker that brings its own pool is already serving, so a bad disk must not stop it from attaching.
        stores = await asyncio.to_thread(open_stores, request.tiers, check=adopted is None)
        await self._take_turn()
        stack.callback(self._turn.release)
        response, fd, where = pb.AttachResponse(pid=os.getpid()), None, ""
        memory: Memory
        try:
            if request.gpu:
                # The driver can take many seconds to start, and a sidecar that is silent so long is taken for hung.
                allocated = await asyncio.to_thread(lambda: Gpu(request.gpu).allocate(request.pool_bytes))
                allocated.gpu.use()
                memory = vram = stack.enter_context(closing(Vram(allocated)))
                shared = pb.GpuPool(gpu=request.gpu, pool_bytes=memory.size, ipc_handle=vram.ipc_handle)
                response.gpu_pool.CopyFrom(shared)
                where = f" on the GPU {request.gpu}"
            else:
                if (held := adopted) is None:
                    held = fd = allocate(request.pool_bytes)
                    stack.callback(os.close, fd)
                memory = stack.enter_context(closing(HostMemory(mmap(held, request.pool_bytes))))
        except (OSError, OverflowError, ValueError, GpuError) as error:
            raise SetupError(f"cannot map a pool of {request.pool_bytes} bytes: {error}") from None
        pool = await stack.enter_async_context(open_pool(memory, request.transport))
        stack.enter_context(self._tiers.serving(pool.incarnation, stores, memory))
        stack.push_async_callback(self._offer, None)
        await self._offer(pool)
        sidecar = pb.SidecarAddress(address=self._address, incarnation=pool.incarnation)
        response.MergeFrom(pb.AttachResponse(sidecar=sidecar, transport=pool.transport, lease_key=pool.leases.key))
        connection.send(response, fd)
        mib, way = memory.size / 2**20, TRANSPORT_NAMES[pool.transport]
        logger.info("serving a pool of %.0f MiB%s at %s over %s", mib, where, self._address, way)

    async def _take_turn(self) -> None:
        """Waits until no worker is attached. A restarted one can arrive while the old pool is still being dropped."""
        try:
            async with asyncio.timeout(GRACE_SECONDS + 1):
                await self._turn.acquire()
        except TimeoutError:
            raise SetupError("another worker is attached to it") from None

    async def _offer(self, pool: Pool | None) -> None:
        self._service.pool = pool
        await self._listener.set_serving(pool is not None)
