"""Bytes over a gRPC stream between two sidecars: slower than NIXL, but it runs anywhere."""

import asyncio
from collections.abc import Iterator
from mmap import mmap
from typing import TYPE_CHECKING

from kvbaton.errors import Unavailable
from kvbaton.v1.transfer_pb2 import TRANSPORT_GRPC, ReadRequest, ReadResponse, SignedLease
from kvbaton_sidecar.ranges import Column, Copies, in_batches

if TYPE_CHECKING:
    from kvbaton.v1.transfer_pb2_grpc import TransferServiceAsyncStub

# Both ends cut the ranges alike, so this size is part of the protocol.
_MESSAGE_BYTES = 1 << 20


def messages(memory: mmap, offsets: Column, lengths: Column) -> Iterator[ReadResponse]:
    for batch in in_batches(offsets, lengths, _MESSAGE_BYTES):
        yield ReadResponse(data=b"".join(memory[part] for part in batch))


class GrpcLink:
    transport = TRANSPORT_GRPC

    def __init__(self, stub: "TransferServiceAsyncStub", incarnation: str, memory: mmap) -> None:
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
                    self._scatter((await anext(responses, ReadResponse())).data, batch)
        finally:
            call.cancel()

    def _scatter(self, data: bytes, batch: list[slice]) -> None:
        if len(data) != sum(part.stop - part.start for part in batch):
            raise Unavailable("the source sent other bytes than were asked for")
        view, at = memoryview(data), 0
        for part in batch:
            end = at + part.stop - part.start
            self._memory[part] = view[at:end]
            at = end

    def close(self) -> None:
        """The channel is the peer's."""
