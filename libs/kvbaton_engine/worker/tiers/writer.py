"""Has the sidecars copy cached blocks to a tier. No step waits for that: a block that is evicted first is skipped."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Sequence

from kvbaton.kv.block_hash import Name
from kvbaton.v1.tier_pb2 import SaveRequest, SaveResponse
from kvbaton_engine.kv_cache.store_queue import CachedBlock, StoreQueue
from kvbaton_engine.kv_cache.stored_layout import StoredBlocks, stored_layout
from kvbaton_engine.worker.core import Core
from kvbaton_engine.worker.tiers.link import TierLink

log = logging.getLogger(__name__)

GATHER_S = 0.02  # how long to wait for more blocks, so that one call saves many
BLOCKS_PER_SAVE = 256
WARN_EVERY_S = 60
MOST_ANNOUNCED = 1 << 16  # the most block names that a tier adds to each router's index


class TierWriter:
    def __init__(self, link: TierLink, core: Core, size: int) -> None:
        manager = core.engine.scheduler.block_manager
        self.idle = asyncio.Event()  # set while no block waits to be saved
        self._link = link
        self._pools = core.layouts
        self._counters = core.counters
        self._news = asyncio.Event()
        self._queue = StoreQueue(manager, self._wake)
        layout = stored_layout(core.layouts, manager.blocking.lookahead)
        self._stored = StoredBlocks(link.fingerprint, layout, core.layouts)
        self._quiet_until = 0.0
        self._index, _ = manager.deciding_group
        self._announced: OrderedDict[Name, None] = OrderedDict()  # the least recently saved first
        block_bytes = sum(region.block_bytes for pool in core.layouts for region in pool.regions)
        self._most_announced = min(size // block_bytes, MOST_ANNOUNCED)

    async def run(self) -> None:
        while True:
            self._news.clear()
            self.idle.set()
            await self._news.wait()
            await asyncio.sleep(GATHER_S)
            while self._queue:
                if (blocks := self._queue.take(BLOCKS_PER_SAVE)) and self._link.is_up:
                    await self._save(blocks)

    def _wake(self) -> None:
        self.idle.clear()
        self._news.set()

    async def _save(self, blocks: Sequence[CachedBlock]) -> None:
        outcomes = await asyncio.gather(*(self._save_rank(rank, blocks) for rank in range(len(self._pools))))
        self._counters.tier_bytes_written += sum(outcome.written_bytes for outcome in outcomes)
        if problem := next((outcome.problem for outcome in outcomes if outcome.problem), ""):
            self._counters.tier_writes_failed += 1
            if (now := asyncio.get_running_loop().time()) >= self._quiet_until:
                log.warning("some blocks were not saved to its %s tier: %s", self._link.name, problem)
                self._quiet_until = now + WARN_EVERY_S
        else:
            self._announce([block.name for block in blocks if block.name and block.cache is self._index])

    async def _save_rank(self, rank: int, blocks: Sequence[CachedBlock]) -> SaveResponse.Done:
        regions = {region.name: region for region in self._pools[rank].regions if region.block_bytes}
        saves: list[tuple[CachedBlock, SaveRequest.Block]] = []
        for block in blocks:
            if region := regions.get(block.group.name):
                key, size = self._stored.key(region.name, rank, block.entry), region.block_bytes
                saves.append(
                    (block, SaveRequest.Block(key=key, offset=region.offset + block.block * size, length=size))
                )
                if block.marker:
                    saves.append((block, SaveRequest.Block(key=self._stored.key(region.name, rank, block.marker))))
        return await self._link.save(
            rank, [save for _, save in saves], lambda: [i for i, (block, _) in enumerate(saves) if not block.intact]
        )

    def _announce(self, names: Sequence[Name]) -> None:
        """Tells routers that this worker still has its latest saved blocks, about as many as the tier can hold."""
        for name in names:
            if name not in self._announced:
                self._index.announce(name)
            self._announced[name] = None
            self._announced.move_to_end(name)
        while len(self._announced) > self._most_announced:
            self._index.retract(self._announced.popitem(last=False)[0])
