"""One worker's KV pool, from attach to drop."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from mmap import mmap

from grpc import StatusCode

from kvbaton.errors import InvalidRequest, RequestError, Unavailable
from kvbaton.v1 import transfer_pb2 as pb
from kvbaton_sidecar import grpc_transport
from kvbaton_sidecar.leases import Leases, NotLeased, check_covered
from kvbaton_sidecar.link import GRACE_SECONDS, exit_to_stop_transfers
from kvbaton_sidecar.nixl_transport import NixlAgent
from kvbaton_sidecar.peers import Peers
from kvbaton_sidecar.ranges import Copies, check_bounds, columns

logger = logging.getLogger(__name__)


class Pool:
    def __init__(self, incarnation: str, memory: mmap, agent: NixlAgent | None) -> None:
        self.incarnation = incarnation
        self.transport = pb.TRANSPORT_GRPC if agent is None else pb.TRANSPORT_NIXL
        self.leases = Leases()
        self._description = pb.DescribeResponse(pool_bytes=len(memory), nixl=agent.endpoint if agent else None)
        self._memory = memory
        self._peers = Peers(memory, agent)
        self._pulls: set[asyncio.Task[pb.Transport.ValueType]] = set()

    async def pull(self, request: pb.PullRequest) -> pb.PullResponse:
        if not request.source.address or not request.timeout_ms:
            raise InvalidRequest("a pull needs source.address and timeout_ms")
        copies = Copies(*columns(request.source_offsets, request.destination_offsets, request.lengths))
        check_bounds(copies.destinations, copies.lengths, len(self._memory), "destination")
        # A task of its own, so that `drain` can stop it and still let the call answer.
        task = asyncio.create_task(self._peers.pull(request.source, copies, request.timeout_ms))
        self._pulls.add(task)
        task.add_done_callback(self._ended)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise Unavailable("the pool was dropped during the pull")
        return pb.PullResponse(transport=task.result())

    def _ended(self, task: "asyncio.Task[pb.Transport.ValueType]") -> None:
        self._pulls.remove(task)
        if not task.cancelled() and (error := task.exception()):
            # A lease ends under a pull whenever a client hangs up. If it matters, the worker says so.
            logger.log(logging.DEBUG if isinstance(error, NotLeased) else logging.WARNING, "a pull failed: %s", error)

    def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        self.leases.check(request.lease)
        return self._description

    def read(self, request: pb.ReadRequest) -> Iterator[pb.ReadResponse]:
        self.leases.check(request.lease)
        offsets, lengths = columns(request.offsets, request.lengths)
        check_bounds(offsets, lengths, len(self._memory), "source")
        check_covered(request.lease, offsets, lengths)
        for message in grpc_transport.messages(self._memory, offsets, lengths):
            self.leases.check_live(request.lease.serial)
            yield message
            if self._memory.closed:
                raise RequestError(StatusCode.FAILED_PRECONDITION, "the pool was dropped during the read")

    async def drain(self) -> None:
        """Returns once no more bytes can land."""
        for task in self._pulls:
            task.cancel()
        if self._pulls and (await asyncio.wait(self._pulls, timeout=GRACE_SECONDS))[1]:
            exit_to_stop_transfers("a transfer is still in progress, into a pool that must be dropped")
        await self._peers.close()


@asynccontextmanager
async def open_pool(fd: int, transport: pb.Transport.ValueType) -> AsyncIterator[Pool]:
    """Maps the pool behind `fd`. It is unmapped only when nothing can read or write it any more."""
    async with AsyncExitStack() as stack:
        incarnation = secrets.token_hex(16)
        memory = stack.enter_context(mmap(fd, os.fstat(fd).st_size))
        agent = None if transport == pb.TRANSPORT_GRPC else _start_nixl(incarnation, memory)
        if agent is not None:
            stack.push_async_callback(agent.close)
        pool = Pool(incarnation, memory, agent)
        stack.push_async_callback(pool.drain)
        yield pool


def _start_nixl(incarnation: str, memory: mmap) -> NixlAgent | None:
    # This blocks the event loop for a moment, but without a pool there is nothing else to serve.
    try:
        return NixlAgent(incarnation, memory)
    except Exception as error:  # NIXL's exceptions have no narrower base
        logger.warning("NIXL cannot start (%s), so KV will travel over gRPC, which is slower", error)
        return None
