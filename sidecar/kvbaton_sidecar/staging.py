"""NIXL for a pool in VRAM that it cannot register: the bytes pass through host memory, a slot at a time.

Either end of a transfer may need this, or both. A one-sided read cannot make the source copy anything, so the reader
asks for each batch on a Stage call, which holds one of the source's slots.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from mmap import mmap
from typing import TYPE_CHECKING

import grpc

from kvbaton.errors import Unavailable
from kvbaton.v1.transfer_pb2 import TRANSPORT_NIXL_STAGED, ReadRequest, SignedLease, StageRequest, StageResponse
from kvbaton_sidecar.link import GRACE_SECONDS, Link
from kvbaton_sidecar.memory import Vram, address_of, exit_on_gpu_error
from kvbaton_sidecar.ranges import Copies, columns, end_to_end, in_batches

if TYPE_CHECKING:
    from kvbaton.v1.transfer_pb2_grpc import TransferServiceAsyncStub

SLOT_BYTES = 4 << 20  # part of the protocol
SLOTS = 16


class Staging:
    """Pinned host memory, which NIXL registers in the pool's place. A slot is named by its offset."""

    gpu = None
    size = SLOTS * SLOT_BYTES

    def __init__(self, pool: Vram) -> None:
        self._pool = pool
        self._mapping = mmap(-1, self.size)
        self.address = address_of(self._mapping)
        pool.gpu.pin(self.address, self.size)
        self._free = list(range(0, self.size, SLOT_BYTES))
        self._room = asyncio.Semaphore(SLOTS)

    @asynccontextmanager
    async def slot(self, deadline: float | None = None) -> AsyncIterator[int]:
        async with asyncio.timeout_at(deadline):
            await self._room.acquire()
        slot = self._free.pop()
        try:
            yield slot
        finally:
            self._free.append(slot)
            self._room.release()

    def fill(self, slot: int, parts: list[slice]) -> None:
        self._pool.download(parts, self.address + slot)

    def empty(self, slot: int, parts: list[slice]) -> None:
        self._pool.upload(parts, self.address + slot)

    def close(self) -> None:
        with exit_on_gpu_error():
            self._pool.gpu.unpin(self.address)
        self._mapping.close()


class StagedLink:
    transport = TRANSPORT_NIXL_STAGED

    def __init__(
        self, nixl: Link, ours: Staging | None, theirs: "TransferServiceAsyncStub | None", incarnation: str
    ) -> None:
        """`ours` is given if this pool is staged, and `theirs` if the source's is."""
        self._nixl = nixl
        self._ours = ours
        self._theirs = theirs
        self._incarnation = incarnation

    async def read(self, lease: SignedLease, copies: Copies, deadline: float) -> None:
        async with AsyncExitStack() as stack:
            slot = await stack.enter_async_context(self._ours.slot(deadline)) if self._ours else 0
            call = None
            if self._theirs:
                # With a timeout, so that the source gets its slot back even if this process freezes.
                call = self._theirs.Stage(timeout=deadline - asyncio.get_running_loop().time() + GRACE_SECONDS)
                stack.callback(call.cancel)

            for there, here in zip(
                in_batches(copies.sources, copies.lengths, SLOT_BYTES),
                in_batches(copies.destinations, copies.lengths, SLOT_BYTES),
                strict=True,
            ):
                offsets, sizes = [part.start for part in there], [part.stop - part.start for part in there]
                sources, destinations, lengths = columns(offsets, [part.start for part in here], sizes)
                if call:
                    batch = ReadRequest(incarnation=self._incarnation, offsets=offsets, lengths=sizes, lease=lease)
                    sources = end_to_end(await _stage(call, batch, deadline), lengths)
                if self._ours:
                    destinations = end_to_end(slot, lengths)
                await self._nixl.read(lease, Copies(sources, destinations, lengths).merged(), deadline)
                if (task := asyncio.current_task()) and task.cancelling():  # the NIXL read ignores cancellation
                    raise asyncio.CancelledError
                if self._ours:
                    self._ours.empty(slot, here)

            if call:
                # Each response confirms that the source still held the slot for us during the previous read. The last
                # read needs such a confirmation too.
                await _stage(call, ReadRequest(incarnation=self._incarnation, lease=lease), deadline)

    def close(self) -> None:
        self._nixl.close()


async def _stage(
    call: "grpc.aio.StreamStreamCall[StageRequest, StageResponse]", batch: ReadRequest, deadline: float
) -> int:
    """Has the source copy a batch to its slot, and returns where that is."""
    async with asyncio.timeout_at(deadline):
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # if the call has ended, the read says why
            await call.write(StageRequest(batch=batch))
        response = await call.read()
    if not isinstance(response, StageResponse):
        raise Unavailable("the source stopped staging before the pull was over")
    return response.slot
