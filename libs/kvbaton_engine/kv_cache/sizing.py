"""How a pool's memory is divided between the cache groups."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvbaton_engine.kv_cache.demand import Demand
from kvbaton_engine.kv_cache.kinds import CacheKind, Paged

SNAPSHOTS_PER_SEQUENCE = 3  # two at the end of its prompt, and one at the end of its answer


@dataclass(frozen=True)
class PoolSizer:
    """Chooses each group's number of blocks. A sequence needs more pages as it grows, but a fixed number of states."""

    kinds: Sequence[CacheKind]
    cost: Callable[[Sequence[int]], int]  # the bytes that a pool takes, given each group's number of blocks
    demand: Demand
    max_batch_size: int
    max_seq_len: int

    def page_bytes(self) -> int:
        """The bytes of one block from each paged group, added up."""
        return self.cost(self._pages(lambda kind: 1))

    def states(self, budget: int, most_sequences: int) -> list[int]:
        """The number of blocks for each recurrent group, and 0 for the paged groups.

        It is as many as `budget` bytes hold, but at least enough for one sequence, and at most what a full batch and
        its snapshots can use.
        """
        demand, length, sequences = self.demand, self.max_seq_len, min(self.max_batch_size, most_sequences)

        def count(kind: CacheKind, most: int) -> int:
            least = kind.peak(demand, length)
            full_batch = least + sequences * (kind.decoding(demand, length) + SNAPSHOTS_PER_SEQUENCE)
            return max(least, min(most, full_batch))

        most = budget // max(1, self.cost([int(not isinstance(kind, Paged)) for kind in self.kinds]))
        return [0 if isinstance(kind, Paged) else count(kind, most) for kind in self.kinds]

    def pages(self, even_blocks: int) -> list[int]:
        """Divides the memory of `even_blocks` blocks per paged group among those groups. Recurrent groups get 0.

        Groups that keep every token get just that many. Otherwise the memory goes, in this order:
        1. up to half of it, to the longest sequence that fits;
        2. evenly to all the groups, but to none beyond what a full batch of the longest sequences holds;
        3. evenly to all the groups, where it keeps prefixes cached.
        """
        demand, longest = self.demand, self.max_seq_len
        even = self._pages(lambda kind: even_blocks)
        budget = self.cost(even)

        def one_sequence(length: int) -> list[int]:
            return self._pages(lambda kind: kind.peak(demand, length))

        def raise_evenly(floors: Sequence[int], ceilings: Sequence[int]) -> list[int]:
            def at(level: int) -> list[int]:
                return [max(floor, min(level, ceiling)) for floor, ceiling in zip(floors, ceilings, strict=True)]

            return at(_largest(max(ceilings), lambda level: self.cost(at(level)) <= budget))

        blocks = one_sequence(_largest(longest, lambda length: 2 * self.cost(one_sequence(length)) <= budget))
        others = self.max_batch_size - 1
        full_batch = self._pages(lambda kind: kind.peak(demand, longest) + others * kind.decoding(demand, longest))
        return raise_evenly(raise_evenly(blocks, full_batch), even)

    def longest_sequence(self, blocks: Sequence[int]) -> int:
        """The length of the longest sequence that can always finish, if it has these blocks to itself."""
        groups = list(zip(self.kinds, blocks, strict=True))
        return _largest(self.max_seq_len, lambda length: all(kind.peak(self.demand, length) <= n for kind, n in groups))

    def _pages(self, count: Callable[[CacheKind], int]) -> list[int]:
        return [count(kind) if isinstance(kind, Paged) else 0 for kind in self.kinds]


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest number from 1 to `most` that fits, or 0. If one fits, so must all smaller ones."""
    return bisect_right(range(1, most + 1), False, key=lambda number: not fits(number))
