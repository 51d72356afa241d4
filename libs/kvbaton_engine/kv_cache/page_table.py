"""One sequence's blocks in a group that keeps KV for each token."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvbaton.kv.block_hash import TOKEN_BYTES
from kvbaton_engine.kv_cache.block_table import NO_BLOCK, BlockCopy, BlockTable


@dataclass(eq=False, slots=True)
class PageTable(BlockTable):
    """Its `blocks` are indexed by position // block size.

        freed       held              still to be taken   held from the start
        -1 -1 -1    7 3 9             -1 -1 -1 -1 -1      4 5 8
                    ^ first           ^ filled            ^ lasting

    A group that keeps every token has only the last part, and so has a sliding window once its prompt is computed.
    """

    first: int
    filled: int
    cached: int  # the blocks before this one have been offered to the prefix index
    resume_points: Sequence[int]  # the positions from which later sequences are likely to go on
    quota: int = 0  # the most blocks before `lasting` that it holds at a time, while some are still to be taken
    # For partial reuse: a cached block whose first tokens match the block in which `computed` lies. It is held until a
    # step has copied it.
    copy_from: int | None = None

    @property
    def held(self) -> list[int]:
        copied = [] if self.copy_from is None else [self.copy_from]
        return [block for block in self.blocks[self.first :] if block != NO_BLOCK] + copied

    @property
    def _size(self) -> int:
        return self.names.blocking.tokens_per_block

    def for_span(self, start: int, tokens: int) -> Sequence[int]:
        return self.blocks

    def for_scratch(self, position: int) -> Sequence[int]:
        return [self.blocks[position // self._size]]

    def slots_of(self, positions: range) -> range:
        return positions

    def lacks(self, length: int) -> int:
        return length - len(self.blocks)

    def grow(self, length: int) -> None:
        self.blocks += [self.allocator.take() for _ in range(self.lacks(length))]

    def prepare(self, end: int) -> None:
        """Takes the blocks that are missing before `end`, within the quota."""
        while self.filled < self.lasting and self.filled * self._size < end:
            self.blocks[self.filled] = block = self.allocator.take()
            self.filled += 1
            if self.quota:
                self.allocator.charged.add(block)
        if self.filled == self.lasting:
            self._end_quota()

    def pending_copies(self) -> list[BlockCopy]:
        if self.copy_from is None:
            return []
        return [BlockCopy(self.group.name, self.copy_from, self.blocks[self.computed // self._size])]

    def receive(self, positions: range) -> None:
        # A block whose first tokens were not transferred is usable by this sequence, but must not be cached.
        self.computed, self.cached = positions.stop, -(-positions.start // self._size)

    def advance(self, tokens: Sequence[int], computed: int, tail: bool) -> None:
        size = self._size
        self._end_copy()
        if self.group.required:
            self.computed = computed
        if tail or (self.cached + 1) * size <= computed:
            self._cache(tokens, computed, tail)
        # Free the blocks that the window has passed, but keep those needed one token back, where a job's other choices
        # start.
        while self.first < self.group.kind.first_needed(computed - 1) // size:
            self.allocator.drop(self.blocks[self.first], passed=not self._serves_a_resume_point(self.first))
            self.blocks[self.first] = NO_BLOCK
            self.first += 1

    def cache_tail(self, tokens: Sequence[int], computed: int) -> None:
        if self.copy_from is None:  # else its last block is still to be filled
            self._cache(tokens, computed, tail=True)

    def keep_for_handoff(self) -> None:
        """Frees nothing, since every block that is still held is part of the handoff."""

    def free(self) -> None:
        self._end_copy()
        self._end_quota()
        for block in reversed(self.held):  # last first, so that a prefix stays cached longer than what follows it
            self.allocator.drop(block)
        self.blocks.clear()

    def _cache(self, tokens: Sequence[int], computed: int, tail: bool) -> None:
        size, blocking, end = self._size, self.names.blocking, min(self.computed, computed)
        while (start := self.cached * size) + (1 if tail else size) <= end:
            key = blocking.key(tokens, start, end)
            whole = len(key) == (size + blocking.lookahead) * TOKEN_BYTES
            name = self.names.before(tokens, self.cached + 1) if whole else None
            self.allocator.cache(self.blocks[self.cached], self.names.before(tokens, self.cached) + key, name)
            if not whole:
                return
            self.cached += 1

    def _serves_a_resume_point(self, number: int) -> bool:
        start, first_needed = number * self._size, self.group.kind.first_needed
        return any(start < position and first_needed(position) < start + self._size for position in self.resume_points)

    def _end_copy(self) -> None:
        if self.copy_from is not None:
            self.allocator.drop(self.copy_from)
            self.copy_from = None

    def _end_quota(self) -> None:
        if self.quota:
            self.allocator.charged.difference_update(self.blocks[self.first : self.filled])
            self.allocator.quotas -= self.quota
            self.quota = 0
