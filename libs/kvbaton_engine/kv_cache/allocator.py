"""One cache group's blocks: which are held, which are only cached, and which are empty."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from kvbaton.kv.block_hash import Name
from kvbaton_engine.kv_cache.prefix_index import Entry, PrefixIndex


class BlockAllocator:
    """Blocks are reference-counted. One that nobody holds stays in the index until it is the least recently used.

    Blocks that were freed because a sliding window `passed` them have a separate LRU list, and eviction takes from the
    longer of the two lists. So however many tokens are computed, passed blocks push out at most half of the blocks from
    which prompts are likely to resume.

    A sequence that frees blocks as fast as it takes them can be given a quota: the right to hold so many at a time,
    whatever others take meanwhile. A block is `charged` to a quota only while that sequence is its one holder, since
    only then does dropping it give a block back.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.index = PrefixIndex()
        self.first_untouched = 0  # blocks from here on have never been used, and are taken in order
        self.quotas = 0  # the sum of all sequences' quotas, in blocks
        self.charged: set[int] = set()
        self.holders = [0] * size  # by block
        self.watchers: list[Callable[[int], None]] = []  # called with a block when it is cached or dropped
        self._empty = list(reversed(range(size)))
        # In the index and not held, the least recently used first.
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._passed: OrderedDict[int, None] = OrderedDict()

    @property
    def in_use(self) -> int:
        return self.size - len(self._empty) - len(self._cached) - len(self._passed)

    @property
    def available(self) -> int:
        """Blocks that are neither held nor promised to a quota."""
        return self.size - self.in_use - self.quotas + len(self.charged)

    def cost_to_hold(self, blocks: Iterable[int]) -> int:
        """How far `available` would fall if these cached blocks were held."""
        return sum(not self.holders[block] or block in self.charged for block in blocks)

    def take(self) -> int:
        """A block to write to: an empty one, or else the cached one that was used least recently."""
        line = self._passed if len(self._passed) >= len(self._cached) else self._cached
        block = self._empty.pop() if self._empty else next(iter(line))
        self.index.remove(block)
        self.hold(block)
        self.first_untouched = max(self.first_untouched, block + 1)
        return block

    def hold(self, block: int) -> None:
        self._leave_line(block)
        self.charged.discard(block)
        self.holders[block] += 1

    def drop(self, block: int, passed: bool = False) -> None:
        self.charged.discard(block)
        self.holders[block] -= 1
        if self.holders[block] == 0:
            if block in self.index:
                (self._passed if passed else self._cached)[block] = None
            else:
                self._empty.append(block)
        self._tell(block)

    def cache(self, block: int, entry: Entry, name: Name | None) -> None:
        """Offers a held block to the index.

        It replaces an unheld block with the same tokens, which would be evicted first.
        """
        if (twin := self.index.blocks.get(entry)) is not None and not self.holders[twin]:
            self._leave_line(twin)
            self.index.remove(twin)
            self._empty.append(twin)
        self.index.add(block, entry, name)
        self._tell(block)

    def _tell(self, block: int) -> None:
        for watcher in self.watchers:
            watcher(block)

    def _leave_line(self, block: int) -> None:
        self._cached.pop(block, None)
        self._passed.pop(block, None)
