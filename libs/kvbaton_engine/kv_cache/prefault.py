"""Takes the page faults of a pool in the host's memory a little before its blocks are needed.

A first touch is slow, and in a virtual machine slower than the copy that it is for. Left to a transfer, it would fall
between an answer's first two tokens. A pool that has never been used is left alone.
"""

import asyncio
from mmap import PAGESIZE

from kvbaton_engine.kv_cache.blocks import BlockPool
from kvbaton_engine.kv_cache.layout import pool_bytes
from kvbaton_engine.kv_cache.pool import KvPool

# What it keeps ready. More would take time from requests for pages that none may ever need.
AHEAD_TOKENS = 2048
MOST_BYTES = 256 << 20
AFTER_PREFILL_S = 0.25  # the handoff that follows one needs the cores
SLICE_BYTES = 4 << 20  # enough pages that numpy lets go of the GIL


class PagePrefaulter:
    def __init__(self, pool: BlockPool, kv: KvPool) -> None:
        self._pool = pool
        self._kv = kv
        block_bytes = pool_bytes(kv.layout) // pool.size
        self._ahead = min(AHEAD_TOKENS // pool.tokens_per_block, MOST_BYTES // block_bytes)
        self._slice = -(-SLICE_BYTES // block_bytes)
        self._warm = 0  # blocks
        self._allowed = False
        self._task: asyncio.Task[None] | None = None
        self._wait_s = 0.0

    def allow(self, allowed: bool) -> None:
        """Says whether it may work now. It would gain a prefill nothing, as that takes its own faults as cheaply."""
        self._allowed = allowed
        if not allowed:
            self._wait_s = AFTER_PREFILL_S
        elif (self._task is None or self._task.done()) and self._next_blocks():
            self._task = asyncio.create_task(self._work())

    def _next_blocks(self) -> slice | None:
        pool = self._pool
        start = max(self._warm, pool.reached)
        wanted = pool.reached and start < min(pool.reached + self._ahead, pool.size)
        return slice(start, start + self._slice) if wanted else None

    async def _work(self) -> None:
        while self._allowed and (blocks := self._next_blocks()):
            if wait_s := self._wait_s:
                self._wait_s = 0
                await asyncio.sleep(wait_s)
            else:
                self._warm = blocks.stop
                await asyncio.to_thread(self._touch, blocks)

    def _touch(self, blocks: slice) -> None:
        """It only reads, so the blocks may come into use meanwhile."""
        for region in self._kv.regions.values():
            region[blocks].reshape(-1, region[0].size)[:, :: PAGESIZE // region.itemsize].max()
