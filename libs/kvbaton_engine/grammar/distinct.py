"""Keeps the items of an array, or the keys of an object, distinct, where they are too many for a grammar to remember.

It reads the JSON as it is generated, and removes from the engine's mask each token that would complete a duplicate, or
after which only a duplicate could be completed. A token of the second kind must continue a prefix of an earlier item,
so a short search finds it.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from kvbaton_engine.grammar.expressions import GrammarError
from kvbaton_engine.grammar.llguidance_api import Recognizer
from kvbaton_engine.grammar.parts import Automaton
from kvbaton_engine.grammar.schema.json_lark import MARK
from kvbaton_engine.grammar.schema.shapes import identity
from kvbaton_engine.grammar.tokens import BYTES, Mask, Tokens, flags

# Texts are compared without the signs and final zeros of their numbers, since 1.50 is 1.5 and -0 is 0. Strings stay.
_NEEDLESS = re.compile(rb'("(?:[^"\\]|\\.)*"?)|(\.\d*[1-9])0*|\.0*|-')
_ENDLESS_ZEROS = b"0" * 17  # the search gives up on a number here, since 1.000... is 1 for ever
_read = json.JSONDecoder(parse_int=float).decode  # as JavaScript reads numbers, so 1 is 1.0


def _normal(item: bytes) -> bytes:
    return _NEEDLESS.sub(rb"\1\2", item)


class _Set(NamedTuple):
    """An array or an object that is still open, and may have no repeats."""

    depth: int
    item: bytes | None = b""  # the item or key so far, without spaces; None in a property's value
    values: frozenset[object] = frozenset()
    texts: tuple[bytes, ...] = ()  # of the same items, sorted

    def rests(self) -> Iterator[bytes]:
        """How the item so far would go on, to repeat each earlier one that starts like it."""
        if self.item is None or not self.texts:
            return iter(())
        start = _normal(self.item)
        later = self.texts[bisect_left(self.texts, start) :]
        return (text[len(start) :] for text in takewhile(lambda text: text.startswith(start), later))

    def plus(self, byte: bytes) -> "_Set":
        return self if self.item is None else _Set(self.depth, self.item + byte, self.values, self.texts)

    def finished(self, next_item: bytes | None) -> "_Set | None":
        """The set with its current item added, or None if that item is a duplicate."""
        if not self.item:
            return self._replace(item=next_item)
        if (value := identity(_read(self.item.decode()))) in self.values:
            return None
        return _Set(self.depth, next_item, self.values | {value}, tuple(sorted((*self.texts, _normal(self.item)))))


class _Place(NamedTuple):
    """A place in a JSON text."""

    depth: int = 0
    in_string: bool = False
    in_escape: bool = False
    sets: tuple[_Set, ...] = ()  # the outermost first

    @property
    def may_repeat(self) -> bool:
        return any(next(each.rests(), None) is not None for each in self.sets)

    def after(self, byte: bytes, opens_set: Callable[[], bool]) -> "_Place | None":
        """The place after one more byte, or None if that byte completes a duplicate."""
        depth, in_string, in_escape, sets = self
        if in_string:
            still = in_escape or byte != b'"'
            return _Place(depth, still, not in_escape and byte == b"\\", tuple(each.plus(byte) for each in sets))
        if byte == b" ":
            return self
        if byte in b"eE" and any((each.item or b"")[-1:].isdigit() for each in sets) and self.may_repeat:
            return None  # 0e1, 0e2 and so on are all 0
        innermost: tuple[_Set, ...] = ()
        if byte in b",:]}" and sets and sets[-1].depth == depth:
            if not (finished := sets[-1].finished(b"" if byte == b"," else None)):
                return None
            sets, innermost = sets[:-1], (finished,) if byte in b",:" else ()
        elif byte in b"[{" and opens_set():
            innermost = (_Set(depth + 1),)
        depth += (byte in b"[{") - (byte in b"]}")
        sets = tuple(each.plus(byte) for each in sets)
        # An object with its keys in another order repeats no text. It must not close, or nothing could follow it.
        if byte in b"]}" and sets and sets[-1].depth == depth and not sets[-1].finished(None):
            return None
        return _Place(depth, byte == b'"', False, sets + innermost)


class Punctuation:
    """The tokens of a vocabulary that can end an item."""

    def __init__(self, tokens: Tokens) -> None:
        def having(regex: bytes) -> Mask:
            search = re.compile(regex).search
            return tokens.mask(i for i, text in enumerate(tokens.spellings) if search(text))

        self.tokens = tokens
        self.ending = having(rb"[,:\]}]")
        self.ending_after_quote = having(rb'".*[,:\]}]')
        self.opening_and_ending = having(rb"[\[{].*,")


class Distinct:
    """An engine's automaton, without the repeats. `marked` follows the same text in the grammar that marks sets."""

    def __init__(self, inner: Automaton, marked: Recognizer, punctuation: Punctuation) -> None:
        self._inner = inner
        self._marked = marked
        self._punctuation = punctuation
        self._place = _Place()

    def fork(self) -> "Distinct":
        copy = Distinct(self._inner.fork(), self._marked.fork(), self._punctuation)
        copy._place = self._place
        return copy

    def mask(self) -> Mask:
        tokens = self._punctuation.tokens
        mask = self._inner.mask()[: len(tokens.text)] & tokens.text
        suspects = np.flatnonzero(flags(self._suspects(mask))).tolist()
        barred = [token for token in suspects if not self._allows(tokens.spellings[token])]
        return mask & ~tokens.mask(barred) if barred else mask

    def may_end(self) -> bool:
        return self._inner.may_end()

    def peek(self, text: bytes) -> tuple[bool, bool]:
        fits, may_end = self._inner.peek(text)
        return (True, may_end) if fits and self._allows(text) else (False, False)

    def write(self, text: bytes) -> None:
        if not (place := self._after(self._place, b"", text)):
            raise GrammarError('it repeats an item, against "uniqueItems"')
        self._place = place
        self._inner.write(text)
        self._marked.write(text)

    def _suspects(self, allowed: Mask) -> Mask:
        place, punctuation, tokens = self._place, self._punctuation, self._punctuation.tokens
        suspects = punctuation.ending if place.sets else punctuation.opening_and_ending
        if not place.in_string:
            return allowed if place.may_repeat else allowed & suspects
        rests = [rest for each in place.sets for rest in each.rests()]
        along = tokens.mask(token for rest in rests for token in tokens.starts_of(rest))
        return allowed & (suspects & punctuation.ending_after_quote | along)

    def _allows(self, text: bytes) -> bool:
        """Whether `text`, which the engine allows, can go on to something that repeats nothing."""
        if not (start := self._after(self._place, b"", text)):
            return False
        if not start.may_repeat:
            return True
        unseen = [(start, text)]
        while unseen:
            place, text = unseen.pop()
            for byte in self._marked.next_bytes(text):
                if byte != MARK and (onward := self._after(place, text, byte)):
                    if not onward.may_repeat:
                        return True
                    if onward.in_string or not text.endswith(_ENDLESS_ZEROS):
                        unseen.append((onward, text + byte))
        return False

    def _after(self, place: _Place, pending: bytes, text: bytes) -> _Place | None:
        """The place after `text`, or None if it completes a duplicate.

        `place` is the one after the unwritten `pending`.
        """

        def opens_set() -> bool:
            return self._marked.allows(pending + MARK)

        for byte in text:
            pending += BYTES[byte]
            if not (onward := place.after(BYTES[byte], opens_set)):
                return None
            place = onward
        return place
