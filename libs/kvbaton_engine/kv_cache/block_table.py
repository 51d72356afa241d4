"""One sequence's blocks: a table for each cache group."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvbaton_engine.kv_cache.allocator import BlockAllocator
from kvbaton_engine.kv_cache.groups import KvGroup
from kvbaton_engine.kv_cache.prefix_index import PrefixNames

NO_BLOCK = -1


class BlockCopy(NamedTuple):
    group: str
    source: int
    destination: int


@dataclass(eq=False, slots=True)
class BlockTable(ABC):
    """One sequence's blocks in one group. Only `for_span` and `for_scratch` may be called on the compute thread."""

    group: KvGroup
    allocator: BlockAllocator
    names: PrefixNames  # shared by the sequence's tables
    blocks: list[int]
    lasting: int  # the index of the first block that is still needed at the prompt's end; a handoff starts there
    computed: int  # the KV in the blocks is valid up to this position

    @property
    @abstractmethod
    def held(self) -> list[int]:
        """The blocks that it will drop when it is freed."""

    @abstractmethod
    def for_span(self, start: int, tokens: int) -> Sequence[int]:
        """This group's entry in `Span.blocks`, for a pass over `tokens` tokens from position `start`."""

    @abstractmethod
    def for_scratch(self, position: int) -> Sequence[int]:
        """This group's entry in `Span.blocks` for the runner's self-test, a pass over one token at position 0.

        That pass writes only to the last block listed. No other sequence or transfer writes to that block while a step
        from `position` is in flight.
        """

    @abstractmethod
    def slots_of(self, positions: range) -> range:
        """The slots of `blocks` that a handoff can copy once these positions are computed."""

    @abstractmethod
    def lacks(self, length: int) -> int:
        """How many blocks `grow` would take."""

    @abstractmethod
    def grow(self, length: int) -> None:
        """Makes room for `length` blocks' worth of tokens."""

    @abstractmethod
    def prepare(self, end: int) -> None:
        """Readies what a prefill's next chunk will write. That cannot fail."""

    @abstractmethod
    def receive(self, positions: range) -> None:
        """Records that a transfer has written these positions. `advance` is called next."""

    @abstractmethod
    def advance(self, tokens: Sequence[int], computed: int, tail: bool) -> None:
        """After a step, caches what it has finished, and frees what no later step will read."""

    @abstractmethod
    def cache_tail(self, tokens: Sequence[int], computed: int) -> None:
        """Caches all that has been computed, as the sequence leaves the batch with no step in flight."""

    @abstractmethod
    def keep_for_handoff(self) -> None:
        """No step will follow, so it lets go of the blocks that only steps use."""

    @abstractmethod
    def free(self) -> None: ...

    def pending_copies(self) -> list[BlockCopy]:
        """What must be copied before its first chunk runs."""
        return []

    def snapshots_due(self) -> list[int]:
        """The positions ahead at which its prefill will cache a state."""
        return []


@dataclass(eq=False)
class Allocation:
    """All of one sequence's blocks. It has one owner at a time, who must free it."""

    tables: list[BlockTable]
    length: int  # it has room for so many blocks' worth of tokens
    computed: int = 0  # the position up to which every required group is valid
    draft_blocks: list[list[int]] = field(init=False)  # the drafter's tables, as `Span.blocks` takes them

    def __post_init__(self) -> None:
        self.draft_blocks = [table.blocks for table in self.tables if not table.group.required]

    def span_blocks(self, start: int, tokens: int) -> list[Sequence[int]]:
        """`Span.blocks` for the target model."""
        return [table.for_span(start, tokens) for table in self.tables if table.group.required]

    def scratch_blocks(self, position: int) -> dict[str, Sequence[int]]:
        """`for_scratch` of each of the target's groups, by name."""
        return {table.group.name: table.for_scratch(position) for table in self.tables if table.group.required}

    @property
    def snapshots_due(self) -> list[int]:
        return [position for table in self.tables for position in table.snapshots_due()]

    @property
    def drafted(self) -> int:
        """The position up to which the drafter's groups are valid. The drafter keeps it up to date."""
        return min(table.computed for table in self.tables if not table.group.required)

    @drafted.setter
    def drafted(self, position: int) -> None:
        for table in self.tables:
            if not table.group.required:
                table.computed = position
