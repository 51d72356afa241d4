"""Bytes over a gRPC stream between two sidecars: slower than NIXL, but it runs anywhere."""

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvbaton.errors import Unavailable
from kvbaton.v1.transfer_pb2 import TRANSPORT_GRPC, TRANSPORT_GRPC_STAGED, ReadRequest, ReadResponse, SignedLease
from kvbaton_sidecar.memory import Memory
from kvbaton_sidecar.ranges import Column, Copies, in_batches, size_of

if TYPE_CHECKING:
    from kvbaton.v1.transfer_pb2_grpc import TransferServiceAsyncStub

# Both ends cut the ranges alike, so this size is part of the protocol.
_MESSAGE_BYTES = 1 << 20


def messages(memory: Memory, offsets: Column, lengths: Column) -> Iterator[ReadResponse]:
    for batch in in_batches(offsets, lengths, _MESSAGE_BYTES):
        yield ReadResponse(data=memory.gather(batch))


class GrpcLink:
    def __init__(self, stub: "TransferServiceAsyncStub", incarnation: str, memory: Memory, *, staged: bool) -> None:
        self.transport = TRANSPORT_GRPC_STAGED if staged else TRANSPORT_GRPC
        self._stub = stub
        self._incarnation = incarnation
        self._memory = memory

    async def read(self, lease: SignedLease, copies: Copies, deadline: float) -> None:
        request = ReadRequest(
            incarnation=self._incarnation, offsets=copies.sources.tolist(), lengths=copies.lengths.tolist(), lease=lease
        )
        call = self._stub.Read(request)
        responses = aiter(call)
        try:
            async with asyncio.timeout_at(deadline):
                for batch in in_batches(copies.destinations, copies.lengths, _MESSAGE_BYTES):
                    data = (await anext(responses, ReadResponse())).data
                    if len(data) != size_of(batch):
                        raise Unavailable("the source did not send the number of bytes that was asked for")
                    self._memory.scatter(batch, data)
        finally:
            call.cancel()

    def close(self) -> None:
        """Does nothing, since `Peers` owns the channel and closes it."""
