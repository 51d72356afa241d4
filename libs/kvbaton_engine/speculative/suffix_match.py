"""Two ways to find the longest suffix of a sequence that occurs in a text. Both give its first occurrence."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Match(NamedTuple):
    length: int  # 0 if not even the last token occurs
    end: int  # the position in the text after the occurrence


class SuffixAutomaton:
    """Recognises the substrings of a growing text, at a constant amortised cost for each token.

    A state stands for the substrings that end at the same positions. State 0 is the empty string.
    """

    def __init__(self) -> None:
        self.edges: list[dict[int, int]] = [{}]  # by token
        self.longest = array("i", [0])  # the length of a state's longest string
        self.link = array("i", [-1])  # the state of the longest suffix that also ends elsewhere
        self.first_end = array("i", [0])
        self._whole = 0  # the state of the whole text

    def __len__(self) -> int:
        return self.longest[self._whole]

    def append(self, token: int) -> None:
        edges, link, size = self.edges, self.link, len(self) + 1
        state, whole = self._whole, self._add_state({}, size, 0, size)
        self._whole = whole
        while state >= 0 and token not in edges[state]:
            edges[state][token] = whole
            state = link[state]
        if state < 0:
            return
        known, length = edges[state][token], self.longest[state] + 1
        if self.longest[known] == length:
            link[whole] = known
            return
        # Only the shorter strings of `known` end here too, so they become a state of their own.
        shorter = self._add_state(edges[known].copy(), length, link[known], self.first_end[known])
        link[whole] = link[known] = shorter
        while state >= 0 and edges[state][token] == known:
            edges[state][token] = shorter
            state = link[state]

    def _add_state(self, edges: dict[int, int], longest: int, link: int, first_end: int) -> int:
        self.edges.append(edges)
        self.longest.append(longest)
        self.link.append(link)
        self.first_end.append(first_end)
        return len(self.edges) - 1


class Cursor:
    """Follows a sequence through an automaton, which may grow between its tokens."""

    def __init__(self, automaton: SuffixAutomaton, max_length: int) -> None:
        self._automaton, self._max_length = automaton, max_length
        self._state = self._length = 0

    @property
    def match(self) -> Match:
        return Match(self._length, self._automaton.first_end[self._state])

    def advance(self, token: int) -> None:
        edges, longest, link = self._automaton.edges, self._automaton.longest, self._automaton.link
        state, length = self._state, min(self._length, self._max_length - 1)
        # The match is in an earlier state if it was just cut short, or if the automaton has split its state.
        while state and longest[link[state]] >= length:
            state = link[state]
        while state and token not in edges[state]:
            state = link[state]
            length = longest[state]
        self._state = edges[state].get(token, 0)
        self._length = length + 1 if self._state else 0


def as_characters(tokens: Sequence[int]) -> str:
    """Encodes each token as one character, so that `str.find` can search them. The offset skips the surrogates."""
    return str((np.asarray(tokens, "<u4") + 0xE000).tobytes(), "utf-32-le")


def scan(text: str, sequence: str, max_length: int) -> Match:
    """Finds the match with `str.find`. That needs no index, but reads the text several times."""
    best, most, step = Match(0, 0), min(max_length, len(sequence)), 1
    while best.length < most:
        length = min(best.length + step, most)
        # A longer suffix cannot end before the first occurrence of a shorter one does.
        if (start := text.find(sequence[-length:], max(0, best.end - length))) >= 0:
            best, step = Match(length, start + length), 2 * step
        else:
            most, step = length - 1, max(1, (length - best.length) // 2)
    return best
