"""Tokens into text, up to a stop string.

A worker runs this to learn when a choice ends, and the router runs it over the same tokens to learn what
to show, so the two cannot disagree.
"""

import codecs

from kvbaton.v1.job_pb2 import StopRules
from kvbaton.vocabulary import Vocabulary


class TextStream:
    def __init__(self, vocabulary: Vocabulary, rules: StopRules) -> None:
        self._vocabulary = vocabulary
        self._rules = rules
        self._stop_ids = frozenset(rules.token_ids)
        self._stop_strings = tuple(rules.strings)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._count = 0
        self._held = ""  # text that may be the start of a stop string
        self.stopped_by: int | str | None = None  # the stop token or stop string, once there is one

    def push(self, token: int) -> str:
        """Takes the next token of the output, and returns the text that has become safe to show."""
        self._count += 1
        if token in self._stop_ids:
            self.stopped_by = token
            shown = self._decode(token) if self._rules.include_in_text else ""
            self._held += shown
            return self.flush()

        if not self._stop_strings:
            return self._decode(token)

        seen = len(self._held)
        text = self._held + self._decode(token)
        if self._count >= self._rules.min_tokens:
            # Only matches that end in the new text count: an older one came before min_tokens.
            found = [(text.find(stop, max(0, seen - len(stop) + 1)), len(stop)) for stop in self._stop_strings]
            if matches := [match for match in found if match[0] >= 0]:
                start, length = min(matches)
                self.stopped_by, self._held = text[start : start + length], ""
                self._decoder.reset()
                return text[: start + length if self._rules.include_in_text else start]

        safe = min(_start_of_prefix(text, stop) for stop in self._stop_strings)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Releases what is held back, once the output has ended."""
        text, self._held = self._held + self._decoder.decode(b"", final=True), ""
        return text

    def _decode(self, token: int) -> str:
        if self._rules.skip_special_tokens and token in self._vocabulary.special_ids:
            return ""
        return self._decoder.decode(self._vocabulary.token_bytes[token])


def _start_of_prefix(text: str, stop: str) -> int:
    """Where the longest end of `text` that could still grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
