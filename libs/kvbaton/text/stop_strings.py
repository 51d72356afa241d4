"""The search for stop strings in text that grows."""

from bisect import bisect_right
from collections.abc import Iterable


class StopStrings:
    """Finds stop strings in one pass: each byte of the output is tried once as an end, and rejected once as a start.

    A sorted list stands in for a trie, since it takes no time to build. The strings are in UTF-8, which compares by
    `memcmp` whatever the characters, and in which a match cannot begin or end inside a character.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = tuple(sorted(string.encode() for string in strings))
        self._first_bytes = frozenset(stop[0] for stop in self._sorted)

    def first_match(self, text: bytes, seen: int) -> tuple[int, int] | None:
        """The span of the earliest, and then the shortest, match that ends past the first `seen` bytes."""
        for end in range(seen + 1, len(text) + 1):
            if text.endswith(self._sorted, 0, end):
                found = ((text.find(stop, max(0, end - len(stop))), len(stop)) for stop in self._sorted)
                return min((start, start + length) for start, length in found if start >= 0)
        return None

    def start_of_partial_match(self, text: bytes) -> int:
        """Where the longest end of `text` that could still grow into a stop string begins."""
        for start, byte in enumerate(text):
            if byte in self._first_bytes:
                tail = text[start:]
                after = bisect_right(self._sorted, tail)  # the strings that continue `tail` sort right after it
                if after < len(self._sorted) and self._sorted[after].startswith(tail):
                    return start
        return len(text)
