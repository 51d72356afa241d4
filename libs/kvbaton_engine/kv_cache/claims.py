"""Works out what admitting a sequence would take from one cache group, before any block is taken."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kvbaton_engine.kv_cache.allocator import BlockAllocator
from kvbaton_engine.kv_cache.block_table import NO_BLOCK, BlockTable
from kvbaton_engine.kv_cache.demand import Demand
from kvbaton_engine.kv_cache.forks import likely_forks
from kvbaton_engine.kv_cache.groups import KvGroup
from kvbaton_engine.kv_cache.kinds import Paged
from kvbaton_engine.kv_cache.page_table import PageTable
from kvbaton_engine.kv_cache.prefix_index import PrefixNames
from kvbaton_engine.kv_cache.prefix_match import PrefixMatcher
from kvbaton_engine.kv_cache.state_table import StateTable


@dataclass(frozen=True, slots=True)
class BlockRequest:
    """What a sequence asks for as it is admitted."""

    tokens: Sequence[int]
    scope: str  # only sequences of one scope share blocks
    reuse: int  # the most tokens whose KV may come from the cache
    slots: int = 0  # the tokens to make room for
    partial: bool = False  # reuse may end inside a block, which is then copied
    # A handoff or a fetch brings whatever KV is not cached. Nothing is computed, so each group reuses what it can.
    pulled: bool = False


@dataclass(frozen=True, slots=True)
class Lookup:
    """A request, and what the prefix cache has of it."""

    request: BlockRequest
    demand: Demand
    matcher: PrefixMatcher
    position: int  # the position from which the sequence will be computed

    def forks(self) -> list[int]:
        if self.request.pulled:  # a handoff brings only what is needed at the prompt's end
            return []
        return likely_forks(len(self.request.tokens), self.position, self.matcher.shared, self.demand.tokens_per_block)


class Claim(Protocol):
    cost: int  # in available blocks

    def take(self, names: PrefixNames) -> BlockTable: ...


def claim(lookup: Lookup, group: KvGroup, allocator: BlockAllocator) -> Claim:
    if isinstance(group.kind, Paged):
        return _PageClaim(lookup, group, group.kind, allocator)
    return _StateClaim(lookup, group, allocator)


class _PageClaim:
    """A claim on a group that keeps KV for each token. `PageTable` explains the fields."""

    def __init__(self, lookup: Lookup, group: KvGroup, kind: Paged, allocator: BlockAllocator) -> None:
        demand, tokens = lookup.demand, len(lookup.request.tokens)
        self._lookup, self._group, self._allocator = lookup, group, allocator
        self._match = match = lookup.matcher.match(allocator.index, kind, lookup.position)
        self._length = demand.blocks_for(lookup.request.slots)
        self._matched = match.first + len(match.blocks)
        self._lasting = max(match.first, kind.first_needed(tokens - 1) // demand.tokens_per_block)
        self._quota = kind.prefill_quota(demand, tokens)
        copied = [] if match.copy_from is None else [match.copy_from]
        if self._lasting - match.first <= self._quota:  # then it is cheaper to take them all now
            self._quota = 0
            self.cost = self._length - self._matched + allocator.cost_to_hold([*match.blocks, *copied])
        else:  # matched blocks that nobody else holds are charged to the quota, and so cost nothing more
            shared = [block for block in match.blocks if allocator.holders[block]]
            self.cost = self._quota + self._length - self._lasting + allocator.cost_to_hold([*shared, *copied])

    def take(self, names: PrefixNames) -> BlockTable:
        lookup, match, allocator = self._lookup, self._match, self._allocator
        table = PageTable(
            self._group,
            allocator,
            names,
            blocks=[NO_BLOCK] * match.first + match.blocks + [NO_BLOCK] * (self._lasting - self._matched),
            lasting=self._lasting,
            computed=match.end,
            first=match.first,
            filled=min(self._matched, self._lasting),
            cached=self._matched,
            resume_points=[lookup.position, *lookup.forks(), len(lookup.request.tokens)],
            quota=self._quota,
            copy_from=match.copy_from,
        )
        for block in table.held:
            allocator.hold(block)
        if self._quota:
            allocator.quotas += self._quota
            allocator.charged.update(block for block in match.blocks if allocator.holders[block] == 1)
        else:
            table.prepare(self._lasting * names.blocking.tokens_per_block)
        table.grow(self._length)
        return table


class _StateClaim:
    """A claim on a recurrent group.

    It takes every block that the sequence will need, so states never cause preemption.
    """

    def __init__(self, lookup: Lookup, group: KvGroup, allocator: BlockAllocator) -> None:
        self._lookup, self._group, self._allocator = lookup, group, allocator
        self._length = length = len(lookup.request.tokens)
        snapshot = lookup.matcher.snapshot(allocator.index, lookup.position)
        self._start, self._found = (0, {}) if snapshot is None else (lookup.position, {lookup.position: snapshot})
        # The last token is computed again for its logits: by a repeated prompt, by a job's other choices, and after a
        # late mask. So the state before it is kept too.
        ends = [length] if lookup.request.pulled else [length - 1, length]
        self._ends = [position for position in ends if position > self._start]
        self._ring = group.kind.decoding(lookup.demand, length)
        self.cost = self._ring + len(self._ends) + allocator.cost_to_hold(self._found.values())

    def take(self, names: PrefixNames) -> BlockTable:
        allocator = self._allocator
        for block in self._found.values():
            allocator.hold(block)
        ring = [allocator.take() for _ in range(self._ring)]
        kept = self._found | {position: allocator.take() for position in self._ends}
        kept |= {position: allocator.take() for position in self._lookup.forks()[: allocator.available]}
        blocks = [kept[self._length]]
        return StateTable(self._group, allocator, names, blocks, 0, self._start, self._length, ring, kept)
