"""Follows one choice through its grammar, with the rules about special tokens and `start_after` that engines share."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from grpc import StatusCode
from numpy.typing import NDArray

from kvbaton.errors import InvalidRequest, RequestError
from kvbaton.text.vocabulary import Vocabulary
from kvbaton_engine.grammar.expressions import GrammarError

Mask = NDArray[np.int32]  # token i is bit i % 32 of word i // 32


def has(mask: Mask, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


class Automaton(Protocol):
    """An engine's state in a grammar. It sees `Tokens.spellings`, and raises GrammarError at a limit of its own."""

    def fork(self) -> "Automaton": ...

    def mask(self) -> Mask:
        """A new array, at least as long as the vocabulary's mask. Only the bits of text tokens mean anything."""

    def accept(self, token: int) -> bool: ...

    def may_end(self) -> bool: ...


class Tokens:
    """A vocabulary as grammars see it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        eos_ids = [i for i in vocabulary.eos_ids if i < len(vocabulary)]
        hidden = vocabulary.special_ids.union(eos_ids)
        # Empty for all that is not text. An engine gets one more token as its end token, so it treats no real one so.
        self.spellings = [b"" if i in hidden else text for i, text in enumerate(vocabulary.token_bytes)]
        self.text = self.mask(i for i, text in enumerate(self.spellings) if text)
        self.eos = self.mask(eos_ids)

    def mask(self, ids: Iterable[int]) -> Mask:
        bits = np.zeros(-(-len(self.vocabulary) // 32) * 32, dtype=bool)
        bits[np.fromiter(ids, np.intp)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)


class Marker:
    """The free text that `start_after` ends. Its state is how many of the marker's bytes the text ends with."""

    def __init__(self, text: str, tokens: Tokens) -> None:
        self.text = marker = text.encode()
        self._token_bytes = tokens.vocabulary.token_bytes
        suspects = [(i, spelling) for i, spelling in enumerate(self._token_bytes) if marker[-1] in spelling[:-1]]
        everything = tokens.mask(range(len(self._token_bytes))) & ~tokens.eos
        self.masks = []
        for state in range(len(marker)):
            # The constrained text starts with a token of its own, so none may run past the marker.
            overshooting = tokens.mask(i for i, spelling in suspects if marker in marker[:state] + spelling[:-1])
            self.masks.append(everything & ~overshooting)
            if state:
                # A special token may be left out of the text, which would then show a marker where we saw none.
                self.masks[state] &= tokens.text | tokens.mask(self._special_spellings(tokens))

    def _special_spellings(self, tokens: Tokens) -> Iterable[int]:
        special = (i for i in tokens.vocabulary.special_ids if i < len(self._token_bytes))
        return (i for i in special if self._token_bytes[i] == self.text)

    def after(self, state: int, token: int) -> int:
        text = self.text[:state] + self._token_bytes[token]
        return next(length for length in range(len(self.text), -1, -1) if text.endswith(self.text[:length]))


@dataclass(frozen=True)
class CompiledGrammar:
    _tokens: Tokens
    _start: Automaton
    _marker: Marker | None

    def matcher(self) -> "Matcher":
        return Matcher(self._tokens, self._start.fork(), self._marker)


class Matcher:
    """The masks are a function of the tokens so far, whether or not `allowed` was called on the way."""

    def __init__(self, tokens: Tokens, automaton: Automaton, marker: Marker | None) -> None:
        self._tokens = tokens
        self._automaton = automaton
        self._marker = marker  # None once it has been passed
        self._marker_state = 0
        self._mask: Mask | None = None

    def fork(self) -> "Matcher":
        """An independent copy."""
        fork = copy(self)
        fork._automaton = self._automaton.fork()
        return fork

    def allowed(self) -> Mask:
        """The tokens that may come next. Not to be changed, and valid until `advance`."""
        if self._marker is not None:
            return self._marker.masks[self._marker_state]
        if self._mask is None:
            try:
                mask = self._automaton.mask()[: len(self._tokens.text)] & self._tokens.text
                if self._automaton.may_end():
                    mask |= self._tokens.eos
            except GrammarError as error:
                raise InvalidRequest(f"the grammar cannot be followed: {error}") from None
            if not mask.any():
                raise InvalidRequest("the grammar cannot be followed: none of the model's tokens can continue it")
            self._mask = mask
        return self._mask

    def advance(self, token: int) -> None:
        """Takes any allowed token but an EOS, which ends the choice instead."""
        if not (0 <= token < len(self._tokens.spellings) and self._accept(token)):
            raise RequestError(StatusCode.INTERNAL, f"the grammar does not allow token {token} here")

    def _accept(self, token: int) -> bool:
        if (marker := self._marker) is not None:
            if not has(marker.masks[self._marker_state], token):
                return False
            self._marker_state = marker.after(self._marker_state, token)
            self._marker = None if self._marker_state == len(marker.text) else marker
            return True
        self._mask = None
        return bool(self._tokens.spellings[token]) and self._automaton.accept(token)
