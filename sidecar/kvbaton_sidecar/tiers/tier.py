"""Moves blocks between a pool and one store.

Only the event loop touches the pool, and only threads touch the store. So a disk that hangs holds up nothing else, and
no byte lands once a load has been given up.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from kvbaton.errors import Unavailable
from kvbaton.v1.tier_pb2 import LoadRequest, SaveRequest, SaveResponse
from kvbaton_sidecar.memory import Memory
from kvbaton_sidecar.ranges import check_bounds, columns
from kvbaton_sidecar.tiers.record import seal, unseal
from kvbaton_sidecar.tiers.store import Store

Result = TypeVar("Result")
Copies = dict[int, bytes | None]  # by the block's index in its request. None for one that is stored already

_READERS = 4
_COPY_BYTES = 8 << 20  # how much is copied out of the pool at a time, unless one block is larger
_LAYOUTS = 32  # the most layouts that one fingerprint can have in a store


class Tier:
    def __init__(self, store: Store, memory: Memory) -> None:
        self._store = store
        self._memory: Memory | None = memory
        self._readers = ThreadPoolExecutor(_READERS, "tier-read")
        self._writer = ThreadPoolExecutor(1, "tier-write")
        self._layout_added: asyncio.Future[None] | None = None

    def close(self) -> None:
        """Stops all further access to the pool."""
        self._memory = None

    async def probe(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._read(lambda: [self._store.has(key) for key in keys])

    async def load(self, fingerprint: bytes, blocks: Sequence[LoadRequest.Block]) -> int:
        """Loads blocks into the pool, and returns how many were missing or damaged.

        It continues past those, so that one load removes all the damaged records.
        """
        failed = 0
        for first in range(0, len(blocks), _READERS):
            batch = blocks[first : first + _READERS]
            reads = (self._read(self._get, block.key, fingerprint) for block in batch)
            for block, payload in zip(batch, await asyncio.gather(*reads), strict=True):
                if payload is None:
                    failed += 1
                else:
                    self._scatter(block, payload)
        return failed

    async def save(self, request: SaveRequest, later: AsyncIterator[SaveRequest]) -> AsyncIterator[SaveResponse]:
        blocks, done = request.blocks, SaveResponse.Done()
        offsets, lengths = columns([block.offset for block in blocks], [block.length for block in blocks])
        check_bounds(offsets, lengths, self._pool().size, "source")
        for copies in self._copy(blocks, await self.probe([block.key for block in blocks])):
            yield SaveResponse()
            if (verdict := await anext(later, None)) is None:
                return
            await asyncio.get_running_loop().run_in_executor(
                self._writer, self._write, request, copies, set(verdict.stale), done
            )
            if done.problem:
                break
        yield SaveResponse(done=done)

    async def share_layout(self, fingerprint: bytes, own: bytes) -> list[bytes]:
        """Stores this worker's layout, and returns all the layouts that are stored for its fingerprint, its own first.

        Layouts are records under numbered keys. The write is not awaited, so this never waits for another sidecar's
        lock.
        """
        keys = [hashlib.sha256(b"layout %d" % number + fingerprint).digest() for number in range(_LAYOUTS)]
        found = await self._read(lambda: {key: self._get(key, fingerprint) for key in keys if self._store.has(key)})
        layouts = {bytes(layout): key for key, layout in found.items() if layout}
        key = layouts.get(own) or next((key for key in keys if not found.get(key)), None)

        def add(key: bytes) -> None:
            with suppress(OSError):  # a failing disk is reported when a block is saved
                self._store.add(key, seal(key, fingerprint, own))
            self._store.touch(key)

        if key and (self._layout_added is None or self._layout_added.done()):
            self._layout_added = asyncio.get_running_loop().run_in_executor(self._writer, add, key)
        return [own, *(layout for layout in layouts if layout != own)]

    def _read(self, function: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._readers, function, *arguments)

    def _get(self, key: bytes, fingerprint: bytes) -> memoryview | None:
        payload = unseal(key, fingerprint, self._store.get(key) or b"")
        if payload is None:
            self._store.remove(key)  # so that a sound one can take its place
        return payload

    def _scatter(self, block: LoadRequest.Block, payload: memoryview) -> None:
        sources, destinations, lengths = columns(block.source_offsets, block.destination_offsets, block.lengths)
        check_bounds(sources, lengths, len(payload), "stored")
        check_bounds(destinations, lengths, self._pool().size, "destination")
        data = b"".join(payload[part] for part in _slices(block.source_offsets, block.lengths))
        self._pool().scatter(_slices(block.destination_offsets, block.lengths), data)

    def _copy(self, blocks: Sequence[SaveRequest.Block], stored: Sequence[bool]) -> Iterator[Copies]:
        copies: Copies = {}
        size = 0
        for index, block in enumerate(blocks):
            copies[index] = None if stored[index] else self._pool().gather(_slices([block.offset], [block.length]))
            size += len(copies[index] or b"")
            if size >= _COPY_BYTES or index == len(blocks) - 1:
                yield copies
                copies, size = {}, 0

    def _write(self, request: SaveRequest, copies: Copies, stale: Container[int], done: SaveResponse.Done) -> None:
        try:
            for index, copy in copies.items():
                key = request.blocks[index].key
                if copy is None:
                    self._store.touch(key)
                elif index not in stale:
                    self._store.add(key, seal(key, request.tier.fingerprint, copy))
                    done.written_bytes += len(copy)
        except OSError as error:
            done.problem = error.strerror or str(error)

    def _pool(self) -> Memory:
        if self._memory is None:
            raise Unavailable("the pool has been dropped")
        return self._memory


def _slices(offsets: Sequence[int], lengths: Sequence[int]) -> list[slice]:
    return [slice(offset, offset + length) for offset, length in zip(offsets, lengths, strict=True) if length]
