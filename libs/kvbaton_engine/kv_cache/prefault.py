"""Touches the pages of a pool in host memory shortly before their blocks are needed, to take the page faults early.

The first touch of a page is slow: in a virtual machine, slower than the copy that it is for. Left to a transfer, it
would fall between an answer's first two tokens. A pool that has never been used is left alone.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from mmap import PAGESIZE

from kvbaton_engine.kv_cache.allocator import BlockAllocator
from kvbaton_engine.kv_cache.pool import KvPool, Region

# How far ahead pages are touched. More would take time from requests, for pages that may never be needed.
AHEAD_TOKENS = 2048
MOST_BYTES = 256 << 20
AFTER_PREFILL_S = 0.25  # the handoff that follows a prefill needs the cores
SLICE_BYTES = 4 << 20  # enough pages that numpy lets go of the GIL


@dataclass
class _Progress:
    region: Region
    allocator: BlockAllocator
    ahead: int  # blocks
    touched: int = 0  # blocks


class PagePrefaulter:
    def __init__(self, allocators: Sequence[BlockAllocator], kv: KvPool) -> None:
        blocks, share = AHEAD_TOKENS // kv.tokens_per_block, MOST_BYTES // len(allocators)
        self._groups = [
            _Progress(region, allocator, min(blocks, share // region[0].nbytes))
            for region, allocator in zip(kv.stored.values(), allocators, strict=True)
        ]
        self._allowed = False
        self._task: asyncio.Task[None] | None = None
        self._wait_s = 0.0

    def allow(self, allowed: bool) -> None:
        """Starts or pauses the prefaulting.

        It pauses during a prefill, which takes its own page faults just as cheaply.
        """
        self._allowed = allowed
        if not allowed:
            self._wait_s = AFTER_PREFILL_S
        elif (self._task is None or self._task.done()) and self._next_blocks():
            self._task = asyncio.create_task(self._work())

    def _next_blocks(self) -> tuple[_Progress, slice] | None:
        for group in self._groups:
            used = group.allocator.first_untouched
            if used and (start := max(group.touched, used)) < min(used + group.ahead, group.allocator.size):
                return group, slice(start, start + -(-SLICE_BYTES // group.region[0].nbytes))
        return None

    async def _work(self) -> None:
        while self._allowed and (found := self._next_blocks()):
            if wait_s := self._wait_s:
                self._wait_s = 0
                await asyncio.sleep(wait_s)
            else:
                group, blocks = found
                group.touched = blocks.stop
                await asyncio.to_thread(_touch, group.region[blocks])


def _touch(blocks: Region) -> None:
    """Reads one element of each page. Nothing is written, so the blocks may safely come into use meanwhile."""
    blocks.ravel()[:: PAGESIZE // blocks.itemsize].max()
