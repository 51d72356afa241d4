"""One sequence's blocks in a group that keeps a recurrent state."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvbaton_engine.kv_cache.block_table import NO_BLOCK, BlockTable
from kvbaton_engine.kv_cache.prefix_index import snapshot_entry


@dataclass(eq=False, slots=True)
class StateTable(BlockTable):
    """A block holds the state at one position, and the position alone decides which block that is.

    A step never writes the block that it starts from. So it can be run again, and the step after it can start from any
    position that it reached, however many of its drafts were refused. Nothing is copied to roll back, or to snapshot.

    Past the prompt, positions take turns in the `ring`, which is one longer than a step's writes. Within the prompt,
    a few positions are `kept` in blocks of their own, and the ends of other chunks alternate between two of the ring.
    `blocks` has only the state at the prompt's end, until the sequence is past it.
    """

    length: int  # the prompt's length, including any output that is being computed again
    ring: list[int]
    kept: dict[int, int]  # the block for each kept position, until the sequence is past it
    _chunk_ends: dict[int, int] = field(default_factory=dict)
    _chunks: int = 0  # how many prefill chunks have ended in a block of the ring
    _received: int = 0  # the position of the state that a handoff brought, if any
    _last_snapshot: int = field(init=False)

    def __post_init__(self) -> None:
        self._last_snapshot = self.computed

    @property
    def held(self) -> list[int]:
        return [*self.ring, *self.kept.values()]

    def for_span(self, start: int, tokens: int) -> Sequence[int]:
        return [self._block_at(position) for position in range(start, start + tokens + 1)]

    def for_scratch(self, position: int) -> Sequence[int]:
        return [NO_BLOCK, self.ring[0]]

    def slots_of(self, positions: range) -> range:
        return range(1 if self.length - 1 in positions else 0)

    def lacks(self, length: int) -> int:
        return 0

    def grow(self, length: int) -> None:
        """Does nothing, since a recurrent state has a fixed size."""

    def prepare(self, end: int) -> None:
        if end not in self.kept:
            self._chunk_ends[end] = self.ring[self._chunks % 2]
            self._chunks += 1

    def snapshots_due(self) -> list[int]:
        return [position for position in self.kept if self.computed < position < self.length]

    def receive(self, positions: range) -> None:
        self.computed = self._received = positions.stop

    def advance(self, tokens: Sequence[int], computed: int, tail: bool) -> None:
        for position in sorted(self.snapshots_due()):
            if position <= computed:
                self._snapshot(tokens, position)
        if computed > self.computed:
            self._chunk_ends.pop(self.computed, None)
        self.computed = computed
        if tail:
            self.cache_tail(tokens, computed)
        for position in [position for position in sorted(self.kept) if position < computed]:
            self.allocator.drop(self.kept.pop(position))
        if computed > self.length:
            self.blocks.clear()

    def cache_tail(self, tokens: Sequence[int], computed: int) -> None:
        if computed > self._last_snapshot + 1:  # one token's work is not worth a block
            self._snapshot(tokens, computed)

    def keep_for_handoff(self) -> None:
        while self.ring:
            self.allocator.drop(self.ring.pop())

    def free(self) -> None:
        for block in self.held:
            self.allocator.drop(block)
        self.blocks, self.ring, self.kept = [], [], {}

    def _block_at(self, position: int) -> int:
        if position > self.length:
            return self.ring[position % len(self.ring)]
        return self.kept.get(position, self._chunk_ends.get(position, NO_BLOCK))

    def _snapshot(self, tokens: Sequence[int], position: int) -> None:
        number, within = divmod(position, self.names.blocking.tokens_per_block)
        prefix = self.names.before(tokens, number)
        # Routers know a snapshot by its last whole block. After a handoff, that block must cover the whole prompt: the
        # next turn may rewrite the prompt's last tokens, and this worker has no earlier snapshot to fall back on.
        name = prefix if position - within >= max(1, self._received) else None
        entry = snapshot_entry(prefix, tokens[position - within : position])
        self.allocator.cache(self._block_at(position), entry, name)
        self._last_snapshot = position
