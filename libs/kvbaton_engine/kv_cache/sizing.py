"""How many blocks of each cache group a sequence needs, and how a pool's memory is divided between the groups."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvbaton_engine.kv_cache.kinds import CacheKind


@dataclass(frozen=True)
class Demand:
    """What the scheduler's limits mean for the blocks of one sequence."""

    tokens_per_block: int
    rows_in_flight: int  # the most of its tokens that are being computed at a time
    draft_slots: int = 0  # that a drafter may write past those

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)

    def prefill_quota(self, kind: CacheKind, length: int) -> int:
        """The most blocks that the chunks in flight read or write at a time. They may begin anywhere in a block."""
        return self.blocks_for(kind.most_needed(length) + self.rows_in_flight) + 1

    def decoding(self, kind: CacheKind, length: int) -> int:
        """The blocks that a sequence holds between two decodes."""
        return min(self.blocks_for(length), self.blocks_for(kind.most_needed(length) + self.draft_slots) + 1)

    def peak(self, kind: CacheKind, length: int) -> int:
        """A prefill holds its quota, and from its start also the blocks that will be left at its end."""
        return min(self.blocks_for(length), self.prefill_quota(kind, length) + self.decoding(kind, length))

    def longest_sequence(self, kinds: Sequence[CacheKind], blocks: Sequence[int], max_seq_len: int) -> int:
        """The longest that can always finish, if it has so many blocks of each group to itself."""
        return _largest(max_seq_len, lambda n: all(self.peak(k, n) <= b for k, b in zip(kinds, blocks, strict=True)))


def divide_pool(
    kinds: Sequence[CacheKind],
    even_blocks: int,
    cost: Callable[[Sequence[int]], int],
    demand: Demand,
    max_batch_size: int,
    max_seq_len: int,
) -> list[int]:
    """Each group's blocks, within the memory that `even_blocks` of every group would `cost`.

    Groups that keep every token get just that many. Otherwise the memory goes, in this order:
    1. up to half of it, to the longest sequence that fits;
    2. evenly to all the groups, but to none beyond what a full batch of the longest sequences holds;
    3. evenly to all the groups, where it keeps prefixes cached.
    """
    budget = cost([even_blocks] * len(kinds))

    def one_sequence(length: int) -> list[int]:
        return [demand.peak(kind, length) for kind in kinds]

    def raise_evenly(floors: Sequence[int], ceilings: Sequence[int]) -> list[int]:
        def at(level: int) -> list[int]:
            return [max(floor, min(level, ceiling)) for floor, ceiling in zip(floors, ceilings, strict=True)]

        return at(_largest(max(ceilings), lambda level: cost(at(level)) <= budget))

    blocks = one_sequence(_largest(max_seq_len, lambda length: 2 * cost(one_sequence(length)) <= budget))
    full_batch = [demand.peak(k, max_seq_len) + (max_batch_size - 1) * demand.decoding(k, max_seq_len) for k in kinds]
    return raise_evenly(raise_evenly(blocks, full_batch), [even_blocks] * len(kinds))


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest number from 1 to `most` that fits, or 0. If one fits, so must all smaller ones."""
    return bisect_right(range(1, most + 1), False, key=lambda number: not fits(number))
