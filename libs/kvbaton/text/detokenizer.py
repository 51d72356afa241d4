"""Tokens into text, up to a stop string.

A worker runs this to learn when a choice ends, and the router runs it over the same tokens to learn what
to show, so the two cannot disagree.
"""

import codecs
from bisect import bisect_right
from collections.abc import Iterable

from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.job_pb2 import StopRules


class TextRules:
    """StopRules, prepared once for all the choices that follow them. It never changes."""

    def __init__(self, vocabulary: Vocabulary, rules: StopRules) -> None:
        self.token_bytes = vocabulary.token_bytes
        self.hidden_ids = vocabulary.special_ids if rules.skip_special_tokens else frozenset()
        self.stop_ids = frozenset(rules.token_ids)
        self.stop_strings = _StopStrings(rules.strings) if rules.strings else None
        self.min_tokens = rules.min_tokens
        self.include_stop = rules.include_in_text


class TextStream:
    """One choice's text."""

    def __init__(self, rules: TextRules) -> None:
        self._rules = rules
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._count = 0
        self._held = b""  # whole characters that may be the start of a stop string
        self.stopped_by: int | str | None = None  # the stop token or stop string, once there is one

    def push(self, token: int) -> str:
        """Takes the next token of the output, and returns the text that has become safe to show."""
        rules = self._rules
        self._count += 1
        if token in rules.stop_ids:
            self.stopped_by = token
            if rules.include_stop:
                self._held += self._decode(token).encode()
            return self.flush()

        if rules.stop_strings is None:
            return self._decode(token)

        text = self._held + self._decode(token).encode()
        # Only matches that end in the new text count: an older one came before min_tokens.
        if self._count >= rules.min_tokens and (match := rules.stop_strings.first_match(text, len(self._held))):
            start, end = match
            self.stopped_by, self._held = text[start:end].decode(), b""
            self._decoder.reset()
            return text[: end if rules.include_stop else start].decode()

        safe = rules.stop_strings.start_of_partial_match(text)
        self._held = text[safe:]
        return text[:safe].decode()

    def flush(self) -> str:
        """Releases what is held back, once the output has ended."""
        text, self._held = self._held.decode() + self._decoder.decode(b"", final=True), b""
        return text

    def _decode(self, token: int) -> str:
        return "" if token in self._rules.hidden_ids else self._decoder.decode(self._rules.token_bytes[token])


class _StopStrings:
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
