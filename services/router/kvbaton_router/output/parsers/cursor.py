"""Reads text that arrives in parts as if it were all there.

A parser on a `Cursor` is a generator that yields when it runs out of text and is resumed when there is more. It cannot
see where the text was split. It steps back only over whitespace and part of a tag, so its work is linear.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_NO_TAG = re.compile(r"[^<\[]*")  # every tag begins with one of these two
_STRING_BODY = re.compile(r'[^"\\]*')
_NO_STRUCTURE = re.compile(r'[^"{}\[\]<]*')


class Cursor:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._held: list[str] | None = None

    def supply(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self) -> None:
        self._ended = True

    def unread(self, text: str) -> None:
        """Puts back `text`, the last that was read."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def hold(self) -> None:
        """Keeps what is read from here on, in case it proves not to be markup."""
        self._held = []

    def release(self) -> str:
        """What was read since `hold`."""
        held, self._held = self._held or [], None
        return "".join(held)

    def peek(self) -> Scan[str]:
        """The next character; empty at the end of the text."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def accept(self, literal: str) -> Scan[str]:
        """Reads as much of `literal` as comes next, and returns that much."""
        for count, char in enumerate(literal):
            if (yield from self.peek()) != char:
                return literal[:count]
            self._take(self._at + 1)
        return literal

    def space(self) -> Scan[str]:
        parts = []
        while (yield from self.peek()).isspace():
            parts.append(self._take_run(_SPACE))
        return "".join(parts)

    def rest(self, sink: Sink) -> Scan[None]:
        while (yield from self.peek()):
            sink(self._take(len(self._text)))

    def until(self, tags: Sequence[str], sink: Sink) -> Scan[str | None]:
        """Passes text on, up to the first of `tags`. Returns that tag with the whitespace before it, or else None."""
        gap: list[str] = []
        while char := (yield from self.peek()):
            text = (yield from self._start_of_tag(tags)) if char in "<[" else self._take_run(_NO_TAG)
            if text in tags:
                return "".join(gap) + text
            if body := text.rstrip():
                sink("".join(gap) + body)
                gap.clear()
            gap.append(text[len(body) :])
        sink("".join(gap))
        return None

    def string(self, sink: Sink) -> Scan[bool]:
        """Passes on the JSON string that comes next, as it is spelled. False if none does, or if it never closes."""
        if not (yield from self.accept('"')):
            return False
        sink('"')
        while char := (yield from self.peek()):
            sink(self._take(self._at + 1) if char in '"\\' else self._take_run(_STRING_BODY))
            if char == '"':
                return True
            if char == "\\" and (yield from self.peek()):
                sink(self._take(self._at + 1))
        return False

    def object(self, sink: Sink) -> Scan[bool]:
        """At a "{", passes on all up to its match. False if the text ends first, or a tag begins outside a string."""
        depth = 0
        while (char := (yield from self.peek())) not in ("", "<"):
            if char == '"':
                yield from self.string(sink)
            elif char in "{}[]":
                sink(self._take(self._at + 1))
                depth += 1 if char in "{[" else -1
                if depth == 0:
                    return True
            else:
                sink(self._take_run(_NO_STRUCTURE))
        return False

    def _start_of_tag(self, tags: Sequence[str]) -> Scan[str]:
        """Reads one character, and then more for as long as the text could still become one of `tags`."""
        text = self._take(self._at + 1)
        while text not in tags and (following := {tag[len(text)] for tag in tags if tag.startswith(text)}):
            if (yield from self.peek()) not in following:
                break
            text += self._take(self._at + 1)
        return text

    def _take_run(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        assert match is not None
        return self._take(match.end())

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self._held is not None:
            self._held.append(text)
        return text
