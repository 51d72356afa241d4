"""Works out which tokens may follow a set of states.

Most tokens lie within one part, and are found in bulk. The few that might run on into the next part are tried singly.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache

import numpy as np

from kvbaton_engine.grammar.parts import Delegated, InFree, InLeaf, InLiteral, State, follow, marker_of, may_end
from kvbaton_engine.grammar.tokens import BYTES, Ids, Mask, Tokens, flags

# Of the tokens that run on from one part into the next, only this many are tried, lowest ids first. The rest are left
# out, and their text takes two tokens. Only a space before a part that takes almost any word comes near it.
_MAX_SPANNING = 4_096
_CACHED_MASKS = 256


class MaskMaker:
    """Computes the masks of one grammar. `specials` are the special tokens that it names, each with its text."""

    def __init__(self, tokens: Tokens, specials: dict[int, bytes]) -> None:
        self.tokens = tokens
        self._specials = specials
        # Free text stays in one state for most of its tokens, so its masks cost a look-up.
        self._outside_leaves = lru_cache(_CACHED_MASKS)(self._mask_outside_leaves)
        self._exits = cache(self._tokens_that_may_leave)

    def mask(self, states: Sequence[State]) -> Mask:
        in_leaves = [state for state in states if isinstance(state, InLeaf)]
        mask = self._outside_leaves(frozenset(state for state in states if not isinstance(state, InLeaf)))
        insides = [self._inside(state) for state in in_leaves]
        for inside in insides:
            mask = mask | inside
        for state, inside in zip(in_leaves, insides, strict=True):
            if leaving := self._leaving(state, inside, mask):
                mask |= self.tokens.mask(leaving)
        return mask

    def after(self, states: Iterable[State], token: int) -> list[State]:
        if token in self._specials:
            return follow(states, self._specials[token], as_token=True, special=True)
        if text := self.tokens.spellings[token]:
            return follow(states, text, as_token=True)
        # Any other special token may be left out of the answer's text, so a trigger can be completed across it.
        return [state for state in states if isinstance(state, InFree)]

    def _mask_outside_leaves(self, states: frozenset[State]) -> Mask:
        tokens = self.tokens
        allowed = [token for token in self._specials if self.after(states, token)]
        for state in states:
            if isinstance(state, InLiteral):
                allowed += self._in_literal(state)
        mask = tokens.mask(allowed)
        for state in states:
            if isinstance(state, InFree):
                suspects = {*self._specials, *self._ending_free_text(state)}
                mask |= tokens.all_but_eos & ~tokens.mask(token for token in suspects if not self.after([state], token))
        return mask | tokens.eos if any(map(may_end, states)) else mask

    def _in_literal(self, state: InLiteral) -> Iterator[int]:
        tokens, rest = self.tokens, state.part.text[state.written :]
        if marker_of(state):
            yield from tokens.spelled(rest)
            return
        yield from tokens.starts_of(rest)
        if not tokens.starting_with(rest):
            return  # before `first_bytes`, which would compile the schema that comes next
        spanning = (token for byte in state.part.then.first_bytes for token in tokens.starting_with(rest + BYTES[byte]))
        yield from self._fitting(state, spanning)

    def _ending_free_text(self, state: InFree) -> Iterator[int]:
        """The tokens that may complete a trigger or a banned opening."""
        for trigger in state.part.triggers:
            yield from self.tokens.containing(trigger)
            for length in range(1, len(trigger)):
                if state.tail.endswith(trigger[:length]):
                    yield from self.tokens.starting_with(trigger[length:])
        if state.opening is not None:
            for banned in state.part.banned_openings:
                if banned.startswith(state.opening):
                    yield from self.tokens.containing(banned[len(state.opening) :])

    def _inside(self, state: InLeaf) -> Mask:
        mask = state.own.mask() if state.own else state.part.leaf.first_mask
        return mask[: len(self.tokens.text)] & self.tokens.text

    def _leaving(self, state: InLeaf, inside: Mask, known: Mask) -> list[int]:
        """The tokens that finish a leaf and go on, as `"}}` ends both a call's arguments and the call."""
        tokens, heads = self._exits(state.part)
        if not len(tokens):
            return []
        likely = flags(inside)[heads] & ~flags(known)[tokens]
        tokens, heads = tokens[likely], heads[likely]
        finishing = [head for head in set(heads.tolist()) if state.automaton.peek(self.tokens.spellings[head])[1]]
        return self._fitting(state, tokens[np.isin(heads, finishing)].tolist())

    def _tokens_that_may_leave(self, part: Delegated) -> tuple[Ids, Ids]:
        if not part.then.first_bytes:
            return np.empty(0, np.intp), np.empty(0, np.intp)
        return self.tokens.split_between(part.leaf.last_bytes, part.then.first_bytes)

    def _fitting(self, state: State, candidates: Iterable[int]) -> list[int]:
        return [token for token in sorted(set(candidates))[:_MAX_SPANNING] if self.after([state], token)]
