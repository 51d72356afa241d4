"""Reads text that arrives in parts as if it were all there.

A parser on a `Cursor` is a generator that yields when it runs out of text and is resumed when there is more. It cannot
see where the text was split. It looks again only at what may be the start of a tag, so its work is linear.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]
Sink = Callable[[str], object]  # it may be given empty text

_SPACE = re.compile(r"\s*")
_STRING_BODY = re.compile(r'[^"\\]*')
_NO_STRUCTURE = re.compile(r'[^"{}\[\]]*')


def skip(text: str) -> None:
    """A sink that discards its text, for markup."""


class Cursor:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self.cut_short = False  # the model had more to write, so half a tag at the end is markup and not text

    def supply(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self, cut_short: bool) -> None:
        self._ended, self.cut_short = True, cut_short

    def unread(self, text: str) -> None:
        self._text, self._at = text + self._text[self._at :], 0

    def peek(self) -> Scan[str]:
        """The next character; empty at the end of the text."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def char(self) -> Scan[str]:
        char = yield from self.peek()
        return self._take(self._at + len(char))

    def run(self, pattern: re.Pattern[str]) -> Scan[str]:
        """Reads all the characters that come next and match `pattern`, which must have the form `[...]*`."""
        parts = []
        while (yield from self.peek()) and (part := self._take_run(pattern)):
            parts.append(part)
        return "".join(parts)

    def space(self) -> Scan[str]:
        return self.run(_SPACE)

    def rest(self, sink: Sink) -> Scan[None]:
        while (yield from self.peek()):
            sink(self._take(len(self._text)))

    def accept(self, *options: str) -> Scan[str | None]:
        """Reads the option that comes next, if one does. No option may begin with another."""
        longest = max(map(len, options), default=0)
        while True:
            coming = self._text[self._at : self._at + longest]
            if found := next(filter(coming.startswith, options), None):
                return self._take(self._at + len(found))
            if not any(option.startswith(coming) for option in options):
                return None
            if self._ended:
                if self.cut_short:
                    self._at = len(self._text)
                return None
            yield

    def until(self, tags: tuple[str, ...], sink: Sink, *, trim: bool = False) -> Scan[str | None]:
        """Passes text on up to the first of `tags`, and reads that tag. `trim` drops the whitespace before it."""
        pattern = _any_of(tags)
        gap: list[str] = []
        while True:
            match = pattern.search(self._text, self._at)
            text = self._take(match.start() if match else self._start_of_partial_tag(tags))
            if body := (text.rstrip() if trim else text):
                sink("".join(gap) + body)
                gap.clear()
            gap.append(text[len(body) :])
            if match:
                return self._take(match.end())
            if self._ended:
                break
            yield
        partial_tag = self._take(len(self._text))
        if not (partial_tag and self.cut_short):
            sink("".join(gap) + partial_tag)
        return None

    def before(self, tag: str) -> Scan[str | None]:
        """Reads past `tag`, and returns the text before it. None if the text ends first."""
        parts: list[str] = []
        return "".join(parts) if (yield from self.until((tag,), parts.append)) else None

    def json_string(self, sink: Sink) -> Scan[bool]:
        """At a quote, passes on the JSON string as it is spelled. False if the text ends first."""
        sink((yield from self.char()))
        while char := (yield from self.peek()):
            sink(self._take(self._at + 1) if char in '"\\' else self._take_run(_STRING_BODY))
            if char == '"':
                return True
            if char == "\\":
                sink((yield from self.char()))
        return False

    def json_container(self, sink: Sink) -> Scan[bool]:
        """At a "{" or a "[", passes on all up to its match. False if the text ends first."""
        depth = 0
        while char := (yield from self.peek()):
            if char == '"':
                yield from self.json_string(sink)
            elif char in "{}[]":
                sink(self._take(self._at + 1))
                depth += 1 if char in "{[" else -1
                if depth == 0:
                    return True
            else:
                sink(self._take_run(_NO_STRUCTURE))
        return False

    def _start_of_partial_tag(self, tags: tuple[str, ...]) -> int:
        text, prefixes = self._text, _prefixes(tags)
        starts = range(max(self._at, len(text) - max(map(len, tags))), len(text))
        return next((start for start in starts if text[start:] in prefixes), len(text))

    def _take_run(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        assert match is not None
        return self._take(match.end())

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        return text


@cache
def _any_of(tags: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tags)))


@cache
def _prefixes(tags: Sequence[str]) -> frozenset[str]:
    return frozenset(tag[:length] for tag in tags for length in range(1, len(tag)))
