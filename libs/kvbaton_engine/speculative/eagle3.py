"""Drafts with an EAGLE-3 head, which reads the target's hidden states.

The head's KV at position i comes from the target's state at i and token i + 1. States last for one step, so the head
follows every step of every sequence, whether or not drafts are wanted: what it misses, it cannot make up.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from kvbaton_engine.backends.base import HeadModel, Logits, Span, States
from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.sampling.proposal import Proposal
from kvbaton_engine.speculative.base import Ask, Guesses, guess_next


class Eagle3:
    """Where a sequence's KV has a gap, as when ctx has no head, the head takes the sequence to begin after it.

    KV made that way lies in the sequence's own blocks, and `drafted` does not count it, so it is never shared.
    """

    def __init__(self, model: HeadModel, tokens_per_block: int, rejection_sampling: bool) -> None:
        self._model = model
        self._tokens_per_block = tokens_per_block
        self._rejection_sampling = rejection_sampling
        # For a sequence with a gap: the position that the head takes for 0, and the one that it has reached.
        self._restarts: WeakKeyDictionary[Allocation, tuple[int, int]] = WeakKeyDictionary()

    def propose(self, asks: Sequence[Ask], active: bool) -> list[Proposal]:
        guesses = {ask: Guesses(ask) for ask in asks}
        origins = {ask: origin for ask in asks if (origin := self._origin(ask)) < ask.end and ask.start < ask.end}
        if origins:
            logits, states = self._follow(origins)
            going = [guesses[ask] for ask in origins if ask.width]
            while going and (wanting := guess_next(logits, going, self._rejection_sampling)):
                rows = {g: row for row, g in enumerate(going)}
                # The KV of drafts is scratch: those that are accepted come round again with the target's states.
                spans = [
                    self._span(g.ask.allocation, origins[g.ask], g.tokens[-1:], g.ask.end + len(g.tokens) - 1, 1)
                    for g in wanting
                ]
                logits, states = self._model.forward(spans, states[[rows[g] for g in wanting]])
                going = wanting
        return [guesses[ask].proposal() for ask in asks]

    def _origin(self, ask: Ask) -> int:
        if ask.allocation.drafted >= ask.start:
            return 0
        origin, reached = self._restarts.get(ask.allocation, (0, -1))
        if reached == ask.start:
            return origin
        # A block that holds any sound KV may be shared by now, so the restart waits for the next one.
        return max(ask.start, -(-ask.allocation.drafted // self._tokens_per_block) * self._tokens_per_block)

    def _follow(self, origins: dict[Ask, int]) -> tuple[Logits, States]:
        """One pass over what the target has just computed. Its last row gives each first draft."""
        spans, hidden = [], []
        for ask, origin in origins.items():
            start = max(ask.start, origin)
            spans.append(
                self._span(ask.allocation, origin, ask.answer.tokens[start + 1 : ask.end + 1], start, ask.width)
            )
            hidden.append(ask.hidden[start - ask.start :])
        results = self._model.forward(spans, self._model.fuse(spans, np.concatenate(hidden)))
        for ask, origin in origins.items():
            if origin:
                self._restarts[ask.allocation] = origin, ask.end
            else:
                ask.allocation.drafted = ask.end
        return results

    def _span(self, allocation: Allocation, origin: int, tokens: Sequence[int], start: int, width: int) -> Span:
        (blocks,) = allocation.draft_blocks
        return Span(tokens, start - origin, [blocks[origin // self._tokens_per_block :]], min(1, width))
