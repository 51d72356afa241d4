"""The cached blocks that a tier has yet to hear of. None of them is held, so a tier never costs the pool a block."""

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
        """Whether it has stayed in the index all along, and so has not been overwritten.

        Identity shows that, where equality would not: a block that is evicted and cached again has a new entry object.
        """
        return self.cache.entry_of(self.block) is self.entry

    @property
    def marker(self) -> Entry | None:
        """What must be stored beside a snapshot, for it to be found."""
        return None if isinstance(self.group.kind, Paged) else marker_of(self.entry)


class StoreQueue:
    """A whole block joins as it is cached, and again each time that a sequence lets go of it.

    So a tier learns what is in use even if it is never read. Sequences let go of their last blocks first, which makes
    a tier evict a prefix later than what follows it.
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
        # A partly filled page is worth its room only as the way to a snapshot. Its holder may still write to it.
        if whole or (self._has_states and not allocator.holders[block]):
            self._blocks[index, block] = CachedBlock(group, index, block, entry, index.name_of(block))
            self._blocks.move_to_end((index, block))
            self._on_news()
