"""One worker's KV pool, from attach to drop."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress

from grpc import StatusCode

from kvbaton.errors import InvalidRequest, RequestError, Unavailable
from kvbaton.v1 import transfer_pb2 as pb
from kvbaton_sidecar import grpc_transport
from kvbaton_sidecar.leases import Leases, NotLeased, check_covered
from kvbaton_sidecar.link import GRACE_SECONDS, exit_to_stop_transfers
from kvbaton_sidecar.memory import Memory, Vram
from kvbaton_sidecar.nixl_transport import NixlAgent
from kvbaton_sidecar.peers import Peers
from kvbaton_sidecar.ranges import Column, Copies, check_bounds, columns, in_batches
from kvbaton_sidecar.staging import SLOT_BYTES, Staging

logger = logging.getLogger(__name__)

_CUDA_HINT = "UCX_TLS, if set, must include cuda, and NIXL_LOG_LEVEL=WARN shows more"


class Pool:
    def __init__(self, incarnation: str, memory: Memory, agent: NixlAgent | None, staging: Staging | None) -> None:
        staged = memory.gpu is not None and (agent is None or staging is not None)
        self.incarnation = incarnation
        if agent is None:
            self.transport = pb.TRANSPORT_GRPC_STAGED if staged else pb.TRANSPORT_GRPC
        else:
            self.transport = pb.TRANSPORT_NIXL_STAGED if staged else pb.TRANSPORT_NIXL
        self.leases = Leases()
        self._description = pb.DescribeResponse(
            pool_bytes=memory.size, nixl=agent.endpoint if agent else None, staged=staged
        )
        if isinstance(memory, Vram) and not staged:
            self._description.ipc_handle = memory.ipc_handle
        self._memory = memory
        self._staging = staging
        self._dropped = False
        self._peers = Peers(memory, agent, staging)
        self._pulls: set[asyncio.Task[pb.PullResponse]] = set()

    async def pull(self, request: pb.PullRequest) -> pb.PullResponse:
        if not request.source.address or not request.timeout_ms:
            raise InvalidRequest("a pull needs source.address and timeout_ms")
        copies = Copies(*columns(request.source_offsets, request.destination_offsets, request.lengths))
        check_bounds(copies.destinations, copies.lengths, self._memory.size, "destination")
        # A task of its own, so that `drain` can stop it and still let the call answer.
        task = asyncio.create_task(self._peers.pull(request.source, copies, request.timeout_ms, request.patience_ms))
        self._pulls.add(task)
        task.add_done_callback(self._ended)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise Unavailable("the pool was dropped during the pull")
        return task.result()

    def _ended(self, task: "asyncio.Task[pb.PullResponse]") -> None:
        self._pulls.remove(task)
        if not task.cancelled() and (error := task.exception()):
            # It is normal for a lease to end during a pull when a client hangs up. The worker logs the cases that
            # matter.
            logger.log(logging.DEBUG if isinstance(error, NotLeased) else logging.WARNING, "a pull failed: %s", error)

    def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        self.leases.check(request.lease)
        return self._description

    def read(self, request: pb.ReadRequest) -> Iterator[pb.ReadResponse]:
        for message in grpc_transport.messages(self._memory, *self._leased(request)):
            self.leases.check_live(request.lease.serial)
            yield message
            self._check_open()

    async def stage(
        self, first: pb.StageRequest, later: AsyncIterator[pb.StageRequest]
    ) -> AsyncGenerator[pb.StageResponse]:
        if self._staging is None:
            raise InvalidRequest("this pool is not staged for NIXL")
        self.leases.check(first.batch.lease)  # before it gets a slot
        request: pb.StageRequest | None = first
        async with self._staging.slot() as slot:
            while request:
                self._check_open()
                offsets, lengths = self._leased(request.batch)
                if lengths.sum() > SLOT_BYTES:
                    raise InvalidRequest(f"a batch of {lengths.sum()} bytes does not fit a slot of {SLOT_BYTES}")
                self._staging.fill(slot, next(in_batches(offsets, lengths, SLOT_BYTES), []))
                yield pb.StageResponse(slot=slot)
                request = await anext(later, None)

    def _leased(self, request: pb.ReadRequest) -> tuple[Column, Column]:
        self.leases.check(request.lease)
        offsets, lengths = columns(request.offsets, request.lengths)
        check_bounds(offsets, lengths, self._memory.size, "source")
        check_covered(request.lease, offsets, lengths)
        return offsets, lengths

    def _check_open(self) -> None:
        if self._dropped:
            raise RequestError(StatusCode.FAILED_PRECONDITION, "the pool was dropped during the read")

    async def drain(self) -> None:
        """Cancels all pulls, and returns once nothing more can be written to the pool."""
        self._dropped = True
        for task in self._pulls:
            task.cancel()
        if self._pulls and (await asyncio.wait(self._pulls, timeout=GRACE_SECONDS))[1]:
            exit_to_stop_transfers("a transfer is still in progress, into a pool that must be dropped")
        await self._peers.close()


@asynccontextmanager
async def open_pool(memory: Memory, transport: pb.Transport.ValueType) -> AsyncIterator[Pool]:
    """Serves `memory` as a pool. After the context exits, nothing can read or write that memory any more."""
    async with AsyncExitStack() as stack:
        incarnation = secrets.token_hex(16)
        agent, staging = None, None
        if transport != pb.TRANSPORT_GRPC:
            agent, staging = await asyncio.to_thread(_start_nixl, incarnation, memory)  # registering can take seconds
        if staging is not None:
            stack.callback(staging.close)
        if agent is not None:
            stack.push_async_callback(agent.close)
        pool = Pool(incarnation, memory, agent, staging)
        stack.push_async_callback(pool.drain)
        yield pool


def _start_nixl(incarnation: str, memory: Memory) -> tuple[NixlAgent | None, Staging | None]:
    if memory.gpu:
        memory.gpu.use()
    try:
        return NixlAgent(incarnation, memory), None
    except Exception as error:  # NIXL's exceptions have no narrower base
        cause = str(error)
    if isinstance(memory, Vram):
        cause += f"; {_CUDA_HINT}"
        with suppress(Exception), ExitStack() as on_failure:
            staging = on_failure.enter_context(closing(Staging(memory)))
            agent = NixlAgent(incarnation, staging)  # a new agent: peers cannot load one that failed to register
            on_failure.pop_all()
            logger.warning("NIXL cannot register VRAM (%s), so KV will be staged through host memory", cause)
            return agent, staging
    logger.warning("NIXL cannot start (%s), so KV will travel over gRPC, which is slower", cause)
    return None, None
