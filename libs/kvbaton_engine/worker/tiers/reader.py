"""A tier, as a source of prefixes. It reads the blocks of any worker that has the same fingerprint."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from kvbaton.v1.tier_pb2 import LoadRequest, StoredLayout
from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.kv_cache.stored_layout import StoredBlocks, stored_layout
from kvbaton_engine.kv_cache.stored_prefix import Question, StoredPrefix
from kvbaton_engine.worker.core import Core
from kvbaton_engine.worker.fetch.source import FetchFailed, Wanted
from kvbaton_engine.worker.tiers.link import TierLink

log = logging.getLogger(__name__)

SURVEY_EVERY_S = 2


class TierReader:
    def __init__(self, link: TierLink, core: Core, always: bool) -> None:
        self.origin = link.name
        self.id = f"its {link.name} tier"
        self.always = always
        self._link = link
        self._pools = core.layouts
        self._manager = core.engine.scheduler.block_manager
        # This worker's own comes first; empty while the tier does not answer.
        self._layouts: dict[bytes, StoredBlocks] = {}
        self._surveyed = asyncio.Event()

    async def survey(self, patience_s: float) -> None:
        """Polls the tier for the layouts that it stores. That also detects a hung disk before a request waits on it."""
        own = stored_layout(self._pools, self._manager.blocking.lookahead).SerializeToString(deterministic=True)
        while True:
            try:
                async with asyncio.timeout(patience_s):
                    layouts = await self._link.share_layout(own)
            except (TimeoutError, FetchFailed):
                if self._layouts or not self._surveyed.is_set():
                    log.warning("%s does not answer, and will be passed over until it does", self.id)
                layouts = []
            self._layouts = {layout: self._layouts.get(layout) or self._parse(layout) for layout in layouts}
            self._surveyed.set()
            await asyncio.sleep(SURVEY_EVERY_S)

    async def find(self, wanted: Wanted) -> int:
        await self._surveyed.wait()
        start = wanted.start - wanted.start % self._manager.tokens_per_block
        starts = {group.name: start for group in self._manager.groups if group.required}
        layouts = self._layouts.values() if self._link.is_up else ()
        prefixes = await asyncio.gather(*(self._look_up(stored, wanted, starts, wanted.limit) for stored in layouts))
        return max((prefix.longest(wanted.whole_blocks) for prefix in prefixes), default=0)

    async def fill(self, wanted: Wanted, end: int, allocation: Allocation) -> Mapping[str, range]:
        async with asyncio.timeout(wanted.patience_s):
            stored, prefix = await self._find_again(wanted, end, allocation)
        filled: dict[str, range] = {}
        reads: dict[int, list[LoadRequest.Block]] = defaultdict(list)  # by rank
        for table in allocation.tables:
            if (name := table.group.name) in stored.groups:
                filled[name], entries = prefix.entries(table.group, end)
                if filled[name]:
                    for rank, read in stored.reads(name, entries, table.slots_of(filled[name]), table.blocks):
                        reads[rank].append(read)
        loads = (self._link.load(rank, blocks, wanted.patience_s) for rank, blocks in reads.items())
        for error in filter(None, await asyncio.gather(*loads, return_exceptions=True)):
            raise error
        return filled

    async def _find_again(self, wanted: Wanted, end: int, allocation: Allocation) -> tuple[StoredBlocks, StoredPrefix]:
        """Repeats the look-up, since the pool and the tier may have changed while the request waited for blocks."""
        starts = {table.group.name: table.computed for table in allocation.tables}
        for stored in self._layouts.values():
            if (prefix := await self._look_up(stored, wanted, starts, end)).reaches(end):
                return stored, prefix
        raise FetchFailed("it no longer has the blocks")

    async def _look_up(
        self, stored: StoredBlocks, wanted: Wanted, starts: Mapping[str, int], limit: int
    ) -> StoredPrefix:
        groups = [group for group in self._manager.groups if group.name in stored.groups and group.name in starts]
        size = self._manager.tokens_per_block
        prefix = StoredPrefix(groups, starts, wanted.tokens, wanted.scope, limit, stored.blocking, size)
        for questions in prefix.questions():
            prefix.found |= await self._ask(stored, questions)
        return prefix

    async def _ask(self, stored: StoredBlocks, questions: Sequence[Question]) -> set[Question]:
        """The entries for which every rank finds all the parts that it would read."""
        keys: dict[int, dict[bytes, Question]] = defaultdict(dict)  # by rank
        for question in questions:
            for rank, key in stored.keys(*question):
                keys[rank][key] = question
        answers = await asyncio.gather(*(self._link.probe(rank, list(asked)) for rank, asked in keys.items()))
        found = set(questions)
        for asked, answer in zip(keys.values(), answers, strict=True):
            found -= {question for question, is_stored in zip(asked.values(), answer, strict=True) if not is_stored}
        return found

    def _parse(self, layout: bytes) -> StoredBlocks:
        return StoredBlocks(self._link.fingerprint, StoredLayout.FromString(layout), self._pools)
