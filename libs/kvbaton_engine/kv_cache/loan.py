"""The cached blocks of one prefix, held so that something other than a step can read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton_engine.kv_cache.allocator import BlockAllocator
from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.kv_cache.groups import KvGroup
from kvbaton_engine.kv_cache.kinds import Paged
from kvbaton_engine.kv_cache.prefix_match import PrefixMatcher


class Run(NamedTuple):
    """One group's part of a prefix."""

    group: KvGroup
    allocator: BlockAllocator
    skipped: int  # how many earlier blocks are left out, since a sliding window does not need them
    blocks: list[int]
    end: int  # the position that they reach


@dataclass(frozen=True, eq=False)
class Loan:
    """The cached blocks of a prefix of `end` tokens.

    Until `hold` is called, any change to the pool may invalidate it.
    """

    end: int
    runs: Sequence[Run]

    def fits(self, spare: int) -> bool:
        """Whether holding it would leave `spare` blocks available in each group whose sequences grow."""
        costs = ((run, run.allocator.cost_to_hold(run.blocks)) for run in self.runs)
        return all(
            not cost or cost + spare * isinstance(run.group.kind, Paged) <= run.allocator.available
            for run, cost in costs
        )

    def ends_in_last_block(self, allocation: Allocation) -> bool:
        """Whether the loan's last block is one that this sequence is still writing to."""
        for run, table in zip(self.runs, allocation.tables, strict=True):
            last = table.computed // table.names.blocking.tokens_per_block
            paged = run.group.required and isinstance(run.group.kind, Paged)
            if paged and run.blocks and run.blocks[-1] in table.blocks[last : last + 1]:
                return True
        return False

    def hold(self) -> None:
        for run in self.runs:
            for block in run.blocks:
                run.allocator.hold(block)

    def free(self) -> None:
        for run in self.runs:
            for block in reversed(run.blocks):  # last first, so that a prefix stays cached longer than what follows it
                run.allocator.drop(block)


def cached_run(matcher: PrefixMatcher, group: KvGroup, allocator: BlockAllocator, end: int, align: int) -> Run:
    """What one group has of the first `end` tokens. A window's run begins no later than a multiple of `align`."""
    if isinstance(group.kind, Paged):
        match = matcher.match(allocator.index, group.kind, end, align)
        in_part = [] if match.copy_from is None else [match.copy_from]
        return Run(group, allocator, match.first, match.blocks + in_part, match.end)
    snapshot = matcher.snapshot(allocator.index, end)
    return Run(group, allocator, 0, [], 0) if snapshot is None else Run(group, allocator, 0, [snapshot], end)
