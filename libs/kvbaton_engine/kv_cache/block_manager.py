"""Gives sequences their blocks in every cache group, from the prefix cache where it can. No bytes are touched here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kvbaton.kv.block_hash import TOKEN_BYTES, Blocking, chain
from kvbaton_engine.kv_cache.allocator import BlockAllocator
from kvbaton_engine.kv_cache.block_table import NO_BLOCK, Allocation, BlockCopy, BlockTable
from kvbaton_engine.kv_cache.groups import KvGroup
from kvbaton_engine.kv_cache.prefix_match import Match, PrefixMatcher
from kvbaton_engine.kv_cache.sizing import Demand


@dataclass(frozen=True, slots=True)
class BlockRequest:
    """What a sequence asks for as it is admitted."""

    tokens: Sequence[int]
    scope: str  # only sequences of one scope share blocks
    reuse: int  # the most tokens whose KV may come from the cache
    slots: int = 0  # the tokens to make room for
    partial: bool = False  # reuse may end inside a block, which is then copied
    # A handoff brings whatever KV is not cached. Nothing is computed, so each group reuses what it can on its own.
    pulled: bool = False


@dataclass(frozen=True, slots=True)
class _Claim:
    """What a request would take of one group. `BlockTable` explains the fields."""

    match: Match
    lasting: int
    quota: int
    cost: int  # in available blocks


class BlockManager:
    """What is in the prefix cache is never overwritten: a block's holder only appends, and others write to a copy.

    `lookahead` is for a drafter whose KV at one position depends on the next token. That token is then part of a
    block's key, so a match steps back by one.
    """

    def __init__(self, groups: Sequence[KvGroup], blocks: Sequence[int], demand: Demand, lookahead: int = 0) -> None:
        self.groups = groups
        self.allocators = [BlockAllocator(size) for size in blocks]
        self.demand = demand
        self.tokens_per_block = demand.tokens_per_block
        self.blocking = Blocking(demand.tokens_per_block, lookahead)
        self._groups = list(zip(groups, self.allocators, strict=True))
        self._required = {allocator.index: group.kind for group, allocator in self._groups if group.required}

    @property
    def total(self) -> int:
        """Blocks of the required groups."""
        return sum(allocator.size for group, allocator in self._groups if group.required)

    @property
    def in_use(self) -> int:
        """Those of them that are held, and not merely cached."""
        return sum(allocator.in_use for group, allocator in self._groups if group.required)

    def match_prefix(self, request: BlockRequest) -> int:
        """How many leading tokens would need no computing."""
        return self._matcher(request).longest_prefix(self._required)

    def can_allocate(self, request: BlockRequest, keep_free: float = 0) -> bool:
        """Whether it fits, and leaves that share of every group's blocks available."""
        spare = [allocator.available - keep_free * allocator.size for allocator in self.allocators]
        # Matching walks the whole prompt, and is often needless: no claim costs as much as twice the prompt's blocks.
        if not 0 <= min(spare) < 2 * self.demand.blocks_for(request.slots):
            return min(spare) >= 0
        request = replace(request, partial=False)
        claims = self._claims(request, self._matcher(request))
        return claims is not None and all(claim.cost <= blocks for claim, blocks in zip(claims, spare, strict=True))

    def allocate(self, request: BlockRequest) -> Allocation | None:
        """Blocks or a quota for the whole request, so that a prefill never waits for more. None if they do not fit."""
        matcher = self._matcher(request)
        if (claims := self._claims(request, matcher)) is None:
            # A copy holds one more block for a step, and that may be just what is lacking.
            return self.allocate(replace(request, partial=False)) if request.partial else None
        length = self.demand.blocks_for(request.slots)
        tables = [_take(*group, claim, length) for group, claim in zip(self._groups, claims, strict=True)]
        computed = min(table.computed for table in tables if table.group.required)
        return Allocation(tables, matcher.prefixes[: 1 + max(table.cached for table in tables)], computed)

    def grow(self, allocation: Allocation, slots: int) -> bool:
        """Makes room for `slots` tokens in all, or changes nothing."""
        length = self.demand.blocks_for(slots)
        if (needed := length - len(allocation.tables[0].blocks)) > 0:
            if any(allocator.available < needed for allocator in self.allocators):
                return False
            for table in allocation.tables:
                table.grow(length)
        return True

    def prepare(self, allocation: Allocation, end: int) -> None:
        """Takes, out of their quotas, the blocks that a prefill's next chunk will write. That cannot fail."""
        for table in allocation.tables:
            table.fill(self.demand.blocks_for(end))

    def pending_copies(self, allocation: Allocation) -> list[BlockCopy]:
        """What must be copied before the first chunk runs."""
        return [
            BlockCopy(table.group.name, table.copy_from, table.blocks[table.computed // self.tokens_per_block])
            for table in allocation.tables
            if table.copy_from is not None
        ]

    def advance(self, allocation: Allocation, tokens: Sequence[int], computed: int, *, tail: bool) -> None:
        """Takes in a step: caches the blocks that it has filled, and frees those that no later step will read.

        With `tail`, the last block is cached too, though it is only partly filled.
        """
        size, allocation.computed = self.tokens_per_block, computed
        for table in allocation.tables:
            table.end_copy()
            if table.group.required:
                table.computed = computed
            if tail or (table.cached + 1) * size <= computed:
                self._cache(allocation, table, tokens, tail)
            # One token back, because that is where a job's other choices start.
            table.free_before(table.group.kind.first_needed(computed - 1) // size)

    def receive(self, allocation: Allocation, tokens: Sequence[int], pulled: Mapping[str, range]) -> None:
        """Takes in a handoff, which has brought these positions of each group that it names."""
        for table in allocation.tables:
            if (positions := pulled.get(table.group.name)) is not None:
                # A block whose start did not come serves this sequence, but no other.
                table.computed, table.cached = positions.stop, self.demand.blocks_for(positions.start)
        computed = min(table.computed for table in allocation.tables if table.group.required)
        self.advance(allocation, tokens, computed, tail=True)

    def free(self, allocation: Allocation, tokens: Sequence[int] = ()) -> None:
        """Given the sequence's `tokens`, it first caches all that has been computed."""
        for table in allocation.tables:
            if tokens and table.copy_from is None:  # else its last block is still to be filled
                self._cache(allocation, table, tokens, tail=True)
            table.free()

    def _matcher(self, request: BlockRequest) -> PrefixMatcher:
        return PrefixMatcher(request.tokens, request.scope, request.reuse, request.partial, self.blocking)

    def _claims(self, request: BlockRequest, matcher: PrefixMatcher) -> list[_Claim] | None:
        position = request.reuse if request.pulled else matcher.longest_prefix(self._required)
        claims = []
        for group, allocator in self._groups:
            claims.append(self._claim(request, group, allocator, matcher.match(allocator.index, group.kind, position)))
            if claims[-1].cost > allocator.available:
                return None
        return claims

    def _claim(self, request: BlockRequest, group: KvGroup, allocator: BlockAllocator, match: Match) -> _Claim:
        length, matched = len(request.tokens), match.first + len(match.blocks)
        lasting = max(match.first, group.kind.first_needed(length - 1) // self.tokens_per_block)
        quota = self.demand.prefill_quota(group.kind, length)
        copied = [] if match.copy_from is None else [match.copy_from]
        if lasting - match.first <= quota:  # then it is cheaper to take them all now
            cost = self.demand.blocks_for(request.slots) - matched + allocator.cost_to_hold([*match.blocks, *copied])
            return _Claim(match, lasting, 0, cost)
        # Matched blocks that nobody else holds are charged to the quota, and so cost nothing more.
        shared = [block for block in match.blocks if allocator.holders[block]]
        cost = quota + self.demand.blocks_for(request.slots) - lasting + allocator.cost_to_hold([*shared, *copied])
        return _Claim(match, lasting, quota, cost)

    def _cache(self, allocation: Allocation, table: BlockTable, tokens: Sequence[int], tail: bool) -> None:
        size, prefixes = self.tokens_per_block, allocation.prefixes
        end = min(table.computed, allocation.computed)
        while (start := table.cached * size) + (1 if tail else size) <= end:
            while len(prefixes) <= table.cached:
                prefixes.append(chain(prefixes[-1], self.blocking.key(tokens, (len(prefixes) - 1) * size, end)))
            prefix, key = prefixes[table.cached], self.blocking.key(tokens, start, end)
            name = chain(prefix, key) if len(key) == (size + self.blocking.lookahead) * TOKEN_BYTES else None
            table.allocator.index.add(table.blocks[table.cached], prefix + key, name)
            if name is None:
                return
            table.cached += 1
            if len(prefixes) == table.cached:
                prefixes.append(name)


def _take(group: KvGroup, allocator: BlockAllocator, claim: _Claim, length: int) -> BlockTable:
    match, matched = claim.match, claim.match.first + len(claim.match.blocks)
    for block in match.blocks:
        allocator.hold(block)
    if match.copy_from is not None:
        allocator.hold(match.copy_from)
    table = BlockTable(
        group,
        allocator,
        blocks=[NO_BLOCK] * match.first + match.blocks + [NO_BLOCK] * (claim.lasting - matched),
        first=match.first,
        filled=min(matched, claim.lasting),
        lasting=claim.lasting,
        computed=match.end,
        cached=matched,
        quota=claim.quota,
        copy_from=match.copy_from,
    )
    if claim.quota:
        allocator.quotas += claim.quota
        allocator.charged.update(block for block in match.blocks if allocator.holders[block] == 1)
    else:
        table.fill(claim.lasting)
    table.grow(length)
    return table
