"""Follows one choice through its grammar."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from grpc import StatusCode

from kvbaton.errors import InvalidRequest, RequestError
from kvbaton_engine.grammar.expressions import GrammarError
from kvbaton_engine.grammar.masks import MaskMaker
from kvbaton_engine.grammar.parts import InFree, InLeaf, State, follow
from kvbaton_engine.grammar.tokens import BYTES, Mask, has

__all__ = ["CompiledGrammar", "Mask", "Matcher", "has"]

_PART_OF_A_CHARACTER = re.compile(rb"([\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")
_MOST_MISSING_BYTES = 3


class _Spent(NamedTuple):
    """What has been written in free text that has `max_tokens`. It is not part of a state, so masks stay cached."""

    tokens: int = 0
    last_bytes: bytes = b""

    def states_after(self, state: State) -> list[State]:
        """Once a free text has had its tokens, what follows it must begin, or go on if it has begun."""
        if not isinstance(state, InFree) or state.part.max_tokens is None:
            return [state]
        grace = _MOST_MISSING_BYTES if _PART_OF_A_CHARACTER.search(self.last_bytes) else 0
        if self.tokens < state.part.max_tokens + grace:
            return [state]
        return follow(state.part.then.states, state.tail) or state.part.then.states


class Matcher:
    """One choice's state in a grammar.

    Its masks depend only on the tokens so far, not on earlier calls of `allowed`.
    """

    def __init__(self, masks: MaskMaker, states: list[State]) -> None:
        self._masks = masks
        self._states = states
        self._mask: Mask | None = None
        self._spent = _Spent()

    def fork(self) -> "Matcher":
        """An independent copy."""
        states = [s._replace(own=s.own.fork()) if isinstance(s, InLeaf) and s.own else s for s in self._states]
        fork = Matcher(self._masks, states)
        fork._spent = self._spent
        return fork

    def allowed(self) -> Mask:
        """The tokens that may come next. Not to be changed, and valid until `advance`."""
        if self._mask is None:
            with _following():
                if not (mask := self._masks.mask(self._states)).any():
                    raise GrammarError("none of the model's tokens can continue it")
            self._mask = mask
        return self._mask

    def advance(self, token: int) -> None:
        """Moves past a token, which must be allowed. It must not be an EOS, which ends the choice instead."""
        tokens = self._masks.tokens
        is_token = 0 <= token < len(tokens.spellings) and has(tokens.all_but_eos, token)
        with _following():
            states = self._masks.after(self._states, token) if is_token else []
            if states and any(isinstance(state, InFree) and state.part.max_tokens for state in self._states):
                last_bytes = (self._spent.last_bytes + tokens.spellings[token])[-_MOST_MISSING_BYTES:]
                self._spent = _Spent(self._spent.tokens + 1, last_bytes)
                states = list({new: None for state in states for new in self._spent.states_after(state)})
            if not self._move(states):
                raise RequestError(StatusCode.INTERNAL, f"the grammar does not allow token {token} here")

    def resume(self, written: bytes) -> None:
        """Moves past text that the prompt ends with.

        JSON in it may have more white space than the grammar would allow.
        """
        for at, byte in enumerate(written):
            if self._move(follow(self._states, BYTES[byte])):
                continue
            if byte not in b" \t\r\n" or not any(isinstance(s, InLeaf) and s.part.leaf.is_json for s in self._states):
                rest = written[at : at + 20].decode(errors="replace")
                raise InvalidRequest(f"the text to be continued does not fit the grammar, from {rest!r}")

    def _move(self, states: list[State]) -> bool:
        if states:
            self._states = [state.committed() if isinstance(state, InLeaf) else state for state in states]
            self._mask = None
        return bool(states)


@dataclass(frozen=True)
class CompiledGrammar:
    _start: Matcher

    def matcher(self) -> Matcher:
        return self._start.fork()


@contextmanager
def _following() -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise InvalidRequest(f"the grammar cannot be followed: {error}") from None
