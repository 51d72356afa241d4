"""Gives sequences their blocks in every cache group, from the prefix cache where it can. No bytes are touched here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kvbaton.kv.block_hash import Blocking
from kvbaton_engine.kv_cache.allocator import BlockAllocator
from kvbaton_engine.kv_cache.block_table import Allocation, BlockCopy
from kvbaton_engine.kv_cache.claims import BlockRequest, Claim, Lookup, claim
from kvbaton_engine.kv_cache.demand import Demand
from kvbaton_engine.kv_cache.groups import KvGroup
from kvbaton_engine.kv_cache.kinds import CacheKind, Paged
from kvbaton_engine.kv_cache.loan import Loan, cached_run
from kvbaton_engine.kv_cache.prefix_index import PrefixIndex
from kvbaton_engine.kv_cache.prefix_match import PrefixMatcher


class BlockManager:
    """Allocates, caches and frees the blocks of all cache groups.

    KV in the prefix cache is never overwritten: a block's holder only appends to it, and others write to a copy.

    `lookahead` is for a drafter whose KV at one position depends on the next token. That token is then part of a
    block's key, so a match steps back by one.
    """

    def __init__(self, groups: Sequence[KvGroup], blocks: Sequence[int], demand: Demand, lookahead: int = 0) -> None:
        self.groups = groups
        self.allocators = [BlockAllocator(size) for size in blocks]
        self.demand = demand
        self.tokens_per_block = demand.tokens_per_block
        self.blocking = Blocking(demand.tokens_per_block, lookahead)
        self.most_drafts = min(group.kind.most_drafts(demand) for group in groups)  # that one step can verify
        self._groups = list(zip(groups, self.allocators, strict=True))
        self._required = {allocator: group.kind for group, allocator in self._groups if group.required}
        self._pages = {each.index: kind for each, kind in self._required.items() if isinstance(kind, Paged)}
        self._states = {each.index: kind for each, kind in self._required.items() if not isinstance(kind, Paged)}

    @property
    def total(self) -> int:
        """The number of blocks in the target model's groups."""
        return sum(allocator.size for allocator in self._required)

    @property
    def in_use(self) -> int:
        """How many of the target model's blocks are held, and not merely cached."""
        return sum(allocator.in_use for allocator in self._required)

    @property
    def fullness(self) -> float:
        """The share of its blocks that is held, in the group where that is highest."""
        return max(allocator.in_use / allocator.size for allocator in self._required)

    @property
    def deciding_group(self) -> tuple[PrefixIndex, CacheKind]:
        """The index and kind of the group that best shows what can be reused.

        That is a recurrent group if there is one, since snapshots are scarce. Otherwise it is the first group, which
        keeps the most tokens.
        """
        return next(iter(self._states.items() or self._pages.items()))

    def match_prefix(self, request: BlockRequest) -> int:
        """How many leading tokens would need no computing."""
        return self._matcher(request).longest_prefix(self._states)

    def match_pages(self, request: BlockRequest) -> int:
        """How many leading tokens have been computed here and are still cached, whether or not a snapshot follows."""
        return self._matcher(request).paged_prefix

    def find_loan(self, request: BlockRequest, reader_block: int, whole_blocks: bool = False) -> Loan | None:
        """The longest prefix that a pool with blocks of `reader_block` tokens could cache from this one, and resume."""
        matcher = self._matcher(request)
        end = matcher.longest_prefix(self._states)
        while whole_blocks and end % reader_block:
            matcher = self._matcher(replace(request, reuse=end - end % reader_block))
            end = matcher.longest_prefix(self._states)
        runs = [cached_run(matcher, group, allocator, end, reader_block) for group, allocator in self._groups]
        return Loan(end, runs) if end and all(run.end == end for run in runs if run.group.required) else None

    def can_allocate(self, request: BlockRequest, keep_free: float = 0) -> bool:
        """Whether the request fits, and leaves the fraction `keep_free` of every group's blocks available."""
        spare = [allocator.available - keep_free * allocator.size for allocator in self.allocators]
        # Matching walks the whole prompt, and is often needless: no claim costs as much as twice the sequence's peak.
        if min(spare) < 0:
            return False
        if all(
            n >= 2 * group.kind.peak(self.demand, request.slots) for group, n in zip(self.groups, spare, strict=True)
        ):
            return True
        request = replace(request, partial=False)
        claims = self._claims(request, self._matcher(request))
        return claims is not None and all(each.cost <= blocks for each, blocks in zip(claims, spare, strict=True))

    def allocate(self, request: BlockRequest) -> Allocation | None:
        """Blocks or a quota for the whole request, so that a prefill never waits for more. None if they do not fit."""
        matcher = self._matcher(request)
        if (claims := self._claims(request, matcher)) is None:
            # Partial reuse holds one extra block to copy from, so the request may fit without it.
            return self.allocate(replace(request, partial=False)) if request.partial else None
        names = matcher.names()
        tables = [each.take(names) for each in claims]
        computed = min(table.computed for table in tables if table.group.required)
        return Allocation(tables, self.demand.blocks_for(request.slots), computed)

    def grow(self, allocation: Allocation, slots: int) -> bool:
        """Makes room for `slots` tokens in all, or changes nothing."""
        if (length := self.demand.blocks_for(slots)) > allocation.length:
            if any(table.allocator.available < table.lacks(length) for table in allocation.tables):
                return False
            allocation.length = length
            for table in allocation.tables:
                table.grow(length)
        return True

    def prepare(self, allocation: Allocation, end: int) -> None:
        """Readies the blocks that a prefill's next chunk will write. That cannot fail."""
        for table in allocation.tables:
            table.prepare(end)

    def pending_copies(self, allocation: Allocation) -> list[BlockCopy]:
        """What must be copied before the first chunk runs."""
        return [copy for table in allocation.tables for copy in table.pending_copies()]

    def advance(self, allocation: Allocation, tokens: Sequence[int], computed: int, *, tail: bool) -> None:
        """After a step, caches the blocks that it has filled, and frees those that no later step will read.

        `tail` is set at the end of the prompt and of the answer. A partly filled last block is then cached too.
        """
        allocation.computed = computed
        for table in allocation.tables:
            table.advance(tokens, computed, tail)

    def receive(self, allocation: Allocation, tokens: Sequence[int], pulled: Mapping[str, range]) -> None:
        """Records the positions of each group that a handoff or a fetch has written, and caches them."""
        for table in allocation.tables:
            if (positions := pulled.get(table.group.name)) is not None:
                table.receive(positions)
        computed = min(table.computed for table in allocation.tables if table.group.required)
        self.advance(allocation, tokens, computed, tail=True)

    def keep_for_handoff(self, allocation: Allocation) -> None:
        """Frees what only further steps would use."""
        for table in allocation.tables:
            table.keep_for_handoff()

    def free(self, allocation: Allocation, tokens: Sequence[int] = ()) -> None:
        """Frees a sequence's blocks. If `tokens` is given, all that has been computed is cached first."""
        for table in allocation.tables:
            if tokens:
                table.cache_tail(tokens, allocation.computed)
            table.free()

    def _matcher(self, request: BlockRequest) -> PrefixMatcher:
        return PrefixMatcher(request.tokens, request.scope, request.reuse, request.partial, self.blocking, self._pages)

    def _claims(self, request: BlockRequest, matcher: PrefixMatcher) -> list[Claim] | None:
        position = request.reuse if request.pulled else matcher.longest_prefix(self._states)
        lookup, claims = Lookup(request, self.demand, matcher, position), []
        for group, allocator in self._groups:
            claims.append(claim(lookup, group, allocator))
            if claims[-1].cost > allocator.available:
                return None
        return claims
