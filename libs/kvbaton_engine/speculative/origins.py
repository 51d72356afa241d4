"""Tracks the position at which each sequence begins, from a draft head's point of view.

The target's hidden states last for only one step. So a head must run on every step of every sequence, even if no drafts
are wanted, since it cannot catch up later. If its KV has a gap, as when ctx has no head, it treats the sequence as
beginning after the gap. KV made that way is in the sequence's own blocks, and `drafted` does not count it, so it is
never shared.
"""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from kvbaton_engine.backends.base import Span, TokenId
from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.speculative.base import Ask


class Origins:
    """A sequence's origin is the position that the head treats as 0. It is 0 unless the head's KV has a gap."""

    def __init__(self, tokens_per_block: int) -> None:
        self._tokens_per_block = tokens_per_block
        # For a sequence with a gap: its origin, and the position that the head has reached.
        self._restarts: WeakKeyDictionary[Allocation, tuple[int, int]] = WeakKeyDictionary()

    def to_follow(self, asks: Sequence[Ask]) -> dict[Ask, int]:
        """The asks whose steps have states for the head, each with its origin."""
        return {ask: origin for ask in asks if (origin := self._origin(ask)) < ask.end and ask.start < ask.end}

    def followed(self, origins: Mapping[Ask, int]) -> None:
        """Records that the head's KV now reaches the end of these asks."""
        for ask, origin in origins.items():
            if origin:
                self._restarts[ask.allocation] = origin, ask.end
            else:
                ask.allocation.drafted = ask.end

    def span(self, ask: Ask, origin: int, tokens: Sequence[TokenId], start: int, logit_rows: int = 0) -> Span:
        tables = ask.allocation.draft_blocks
        if origin:
            tables = [blocks[origin // self._tokens_per_block :] for blocks in tables]
        return Span(tokens, start - origin, tables, logit_rows)

    def room(self, ask: Ask) -> int:
        """How many positions may be written from the ask's end on, within the answer's blocks and its `max_length`."""
        return min(ask.answer.max_length, len(ask.allocation.draft_blocks[0]) * self._tokens_per_block) - ask.end

    def _origin(self, ask: Ask) -> int:
        if ask.allocation.drafted >= ask.start:
            return 0
        origin, reached = self._restarts.get(ask.allocation, (0, -1))
        if reached == ask.start:
            return origin
        # A block that holds any valid KV may be shared by now, so the restart begins no earlier than the next block.
        return max(ask.start, -(-ask.allocation.drafted // self._tokens_per_block) * self._tokens_per_block)
