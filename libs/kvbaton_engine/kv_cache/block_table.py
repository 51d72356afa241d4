"""One sequence's blocks: a table for each cache group."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton.kv.block_hash import Name
from kvbaton_engine.kv_cache.allocator import BlockAllocator
from kvbaton_engine.kv_cache.groups import KvGroup

NO_BLOCK = -1


class BlockCopy(NamedTuple):
    group: str
    source: int
    destination: int


@dataclass(eq=False, slots=True)
class BlockTable:
    """One sequence's blocks in one group, indexed by position // block size.

        freed       held              still to be taken   held from the start
        -1 -1 -1    7 3 9             -1 -1 -1 -1 -1      4 5 8
                    ^ first           ^ filled            ^ lasting

    A group that keeps every token has only the last part. So has any other, once its prompt is computed.
    """

    group: KvGroup
    allocator: BlockAllocator
    blocks: list[int]
    first: int
    filled: int
    lasting: int  # the blocks from here on are still needed at the prompt's end, so these are what a handoff offers
    computed: int  # the KV that is held is valid up to this position
    cached: int  # the blocks before this one have been offered to the prefix index
    quota: int = 0  # the most blocks before `lasting` that it holds at a time, while some are still to be taken
    # A cached block that holds the start of the one in which `computed` lies. It is held until a step has copied it.
    copy_from: int | None = None

    @property
    def held(self) -> list[int]:
        return [block for block in self.blocks[self.first :] if block != NO_BLOCK]

    def grow(self, length: int) -> None:
        self.blocks += [self.allocator.take() for _ in range(length - len(self.blocks))]

    def fill(self, length: int) -> None:
        """Takes the blocks that are missing from the first `length`, within the quota."""
        while self.filled < min(length, self.lasting):
            self.blocks[self.filled] = block = self.allocator.take()
            self.filled += 1
            if self.quota:
                self.allocator.charged.add(block)
        if self.filled == self.lasting:
            self._end_quota()

    def free_before(self, first: int) -> None:
        while self.first < first:
            self.allocator.drop(self.blocks[self.first])
            self.blocks[self.first] = NO_BLOCK
            self.first += 1

    def end_copy(self) -> None:
        if self.copy_from is not None:
            self.allocator.drop(self.copy_from)
            self.copy_from = None

    def free(self) -> None:
        self.end_copy()
        self._end_quota()
        for block in reversed(self.held):  # last first, so that a prefix stays cached longer than what follows it
            self.allocator.drop(block)
        self.blocks.clear()

    def _end_quota(self) -> None:
        if self.quota:
            self.allocator.charged.difference_update(self.blocks[self.first : self.filled])
            self.allocator.quotas -= self.quota
            self.quota = 0


@dataclass(eq=False)
class Allocation:
    """All of one sequence's blocks. It has one owner at a time, who must free it."""

    tables: list[BlockTable]
    prefixes: list[Name]  # prefixes[i] names all the tokens before block i, as far as has been worked out
    computed: int = 0  # the position up to which every required group is valid
    # The tables as `Span.blocks` takes them, for the target model and for the drafter.
    target_blocks: list[list[int]] = field(init=False)
    draft_blocks: list[list[int]] = field(init=False)

    def __post_init__(self) -> None:
        self.target_blocks = [table.blocks for table in self.tables if table.group.required]
        self.draft_blocks = [table.blocks for table in self.tables if not table.group.required]

    @property
    def drafted(self) -> int:
        """The position up to which the drafter's groups are valid. The drafter keeps it up to date."""
        return min(table.computed for table in self.tables if not table.group.required)

    @drafted.setter
    def drafted(self, position: int) -> None:
        for table in self.tables:
            if not table.group.required:
                table.computed = position
