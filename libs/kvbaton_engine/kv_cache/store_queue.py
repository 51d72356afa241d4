"""The cached blocks that are waiting to be saved to a tier. They are not held, so the pool can still evict them."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kvbaton.kv.block_hash import NAME_BYTES, TOKEN_BYTES, Name
from kvbaton_engine.kv_cache.allocator import BlockAllocator
from kvbaton_engine.kv_cache.block_manager import BlockManager
from kvbaton_engine.kv_cache.groups import KvGroup
from kvbaton_engine.kv_cache.kinds import Paged
from kvbaton_engine.kv_cache.prefix_index import Entry, PrefixIndex
from kvbaton_engine.kv_cache.stored_prefix import marker_of


class CachedBlock(NamedTuple):
    group: KvGroup
    cache: PrefixIndex
    block: int
    entry: Entry
    name: Name | None  # by which routers know it

    @property
    def intact(self) -> bool:
        """Whether the block has stayed in the index since it was queued, and so has not been overwritten.

        Identity shows that, where equality would not: a block that is evicted and cached again has a new entry object.
        """
        return self.cache.entry_of(self.block) is self.entry

    @property
    def marker(self) -> Entry | None:
        """For a snapshot, the marker that must be stored with it so that it can be found. Otherwise None."""
        return None if isinstance(self.group.kind, Paged) else marker_of(self.entry)


class StoreQueue:
    """A whole block is queued when it is cached, and again each time that a sequence releases it.

    Queuing it again refreshes the tier's LRU order, even if the tier is never read. Sequences release their last blocks
    first, so a tier evicts a prefix later than what follows it.
    """

    def __init__(self, block_manager: BlockManager, on_news: Callable[[], None]) -> None:
        self._blocks: OrderedDict[tuple[PrefixIndex, int], CachedBlock] = OrderedDict()
        self._on_news = on_news
        self._whole_entry_bytes = NAME_BYTES + sum(block_manager.blocking) * TOKEN_BYTES
        self._has_states = not all(isinstance(group.kind, Paged) for group in block_manager.groups)
        for group, allocator in zip(block_manager.groups, block_manager.allocators, strict=True):
            allocator.watchers.append(partial(self._note, group, allocator))

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def take(self, most: int) -> list[CachedBlock]:
        taken = (self._blocks.popitem(last=False)[1] for _ in range(min(most, len(self._blocks))))
        return [block for block in taken if block.intact]

    def _note(self, group: KvGroup, allocator: BlockAllocator, block: int) -> None:
        index = allocator.index
        if (entry := index.entry_of(block)) is None:
            return
        whole = isinstance(group.kind, Paged) and len(entry) == self._whole_entry_bytes
        # A partly filled page is worth storing only because a snapshot may need it, and only once nobody can write to
        # it.
        if whole or (self._has_states and not allocator.holders[block]):
            self._blocks[index, block] = CachedBlock(group, index, block, entry, index.name_of(block))
            self._blocks.move_to_end((index, block))
            self._on_news()
