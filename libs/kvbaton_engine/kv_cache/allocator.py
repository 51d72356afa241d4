"""One cache group's blocks: which are held, which are only cached, and which are empty."""

from collections import OrderedDict
from collections.abc import Iterable

from kvbaton_engine.kv_cache.prefix_index import PrefixIndex


class BlockAllocator:
    """Blocks are reference-counted. One that nobody holds stays in the index until it is the least recently used.

    A sequence that frees blocks as fast as it takes them can be given a quota: the right to hold so many at a time,
    whatever others take meanwhile. A block is `charged` to a quota only while that sequence is its one holder, since
    only then does dropping it give a block back.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.index = PrefixIndex()
        self.first_untouched = 0  # blocks from here on have never been used, and are taken in order
        self.quotas = 0  # their sum
        self.charged: set[int] = set()
        self.holders = [0] * size  # by block
        self._empty = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # in the index and not held, least recently used first

    @property
    def in_use(self) -> int:
        return self.size - len(self._empty) - len(self._cached)

    @property
    def available(self) -> int:
        """Blocks that are neither held nor promised to a quota."""
        return len(self._empty) + len(self._cached) - self.quotas + len(self.charged)

    def cost_to_hold(self, blocks: Iterable[int]) -> int:
        """How far `available` would fall."""
        return sum(block in self._cached or block in self.charged for block in blocks)

    def take(self) -> int:
        """A block to write to: an empty one, or else the cached one that was used least recently."""
        block = self._empty.pop() if self._empty else next(iter(self._cached))
        self.index.remove(block)
        self.hold(block)
        self.first_untouched = max(self.first_untouched, block + 1)
        return block

    def hold(self, block: int) -> None:
        self._cached.pop(block, None)
        self.charged.discard(block)
        self.holders[block] += 1

    def drop(self, block: int) -> None:
        self.charged.discard(block)
        self.holders[block] -= 1
        if self.holders[block] == 0:
            if block in self.index:
                self._cached[block] = None
            else:
                self._empty.append(block)
