"""The parts that each format's parser is made of. They read from a Cursor, and collect Pieces."""

from collections.abc import Callable

import orjson

from kvbaton_router.output.parsers.cursor import Cursor, Scan
from kvbaton_router.output.parsers.pieces import CallArguments, CallStart, Content, Piece, Thought

_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)

# Reads the part of an answer that follows its thought. Text that it leaves unread is content.
CallParser = Callable[["Reader"], Scan[None]]


class Reader:
    def __init__(self) -> None:
        self.cursor = Cursor()
        self._pieces: list[Piece] = []
        self._calls = 0
        self._has_content = False

    def take_pieces(self) -> list[Piece]:
        """The pieces that have been found since this was last called."""
        pieces, self._pieces = self._pieces, []
        return pieces

    def content(self, text: str) -> None:
        if text:
            self._has_content = True
            self._pieces.append(Content(text))

    def thought(self, text: str) -> None:
        if text:
            self._pieces.append(Thought(text))

    def _start_call(self, name: str) -> None:
        self._pieces.append(CallStart(self._calls, name))
        self._calls += 1

    def _arguments(self, text: str) -> None:
        self._pieces.append(CallArguments(self._calls - 1, text))

    def call_list(self, lead: str, *, stream: bool) -> Scan[None]:
        """Reads a JSON array of calls, or one call alone. `lead` and `stream` are as for `call_or_content`."""
        cursor = self.cursor
        lead += (yield from cursor.space()) + (yield from cursor.accept("["))
        while (yield from self.call_or_content(lead, stream=stream)):
            gap = yield from cursor.space()
            if not (lead := (yield from cursor.accept(","))):
                if not (yield from cursor.accept("]")):
                    cursor.unread(gap)
                yield from self.after_call()
                return

    def after_call(self) -> Scan[None]:
        """Drops the whitespace after a call, unless there is content on both sides of it."""
        gap = yield from self.cursor.space()
        if self._has_content and (yield from self.cursor.peek()):
            self.cursor.unread(gap)

    def call_or_content(self, lead: str, *, stream: bool) -> Scan[bool]:
        """Reads a call. If there is none, `lead` (the markup before it) and all that was read are content.

        With `stream`, a name and the "{" of the arguments are enough to start a call. Without it, the whole object
        must be valid first.
        """
        self.cursor.hold()
        called = yield from self._call(stream)
        held = self.cursor.release()
        if not called:
            self.content(lead + held)
        return called

    def _call(self, stream: bool) -> Scan[bool]:
        cursor = self.cursor
        name = arguments = None
        yield from cursor.space()
        separator = "{"
        while (yield from cursor.accept(separator)):
            separator = ","
            key = yield from self._string()
            if key not in _CALL_KEYS or not (yield from cursor.accept(":")):
                return False
            yield from cursor.space()
            if key in _ARGUMENT_KEYS and (yield from cursor.peek()) == "{":
                if stream and name:
                    yield from self._streamed_call(name)
                    return True
                parts: list[str] = []
                yield from cursor.object(parts.append)
                yield from cursor.space()
                arguments = "".join(parts)
            elif (value := (yield from self._string())) is None:
                return False
            elif key == "name":
                name = value
            elif key in _ARGUMENT_KEYS:  # some models quote the object, as the API does
                arguments = value
        if arguments is None and stream:
            arguments = "{}"
        if not name or arguments is None or not isinstance(_parse(arguments), dict):
            return False
        if not (yield from cursor.accept("}")):
            return False
        self._start_call(name)
        self._arguments(arguments)
        return True

    def _streamed_call(self, name: str) -> Scan[None]:
        cursor = self.cursor
        self._start_call(name)
        yield from cursor.object(self._arguments)
        yield from cursor.space()
        while (yield from cursor.accept(",")):  # an "id" or a "type" may follow
            cursor.hold()
            key = yield from self._string()
            if key not in _CALL_KEYS or not (yield from cursor.accept(":")) or (yield from self._string()) is None:
                self.content("," + cursor.release())
                return
        yield from cursor.accept("}")

    def _string(self) -> Scan[str | None]:
        """The value of the JSON string that comes next, with the whitespace around it read too."""
        parts: list[str] = []
        yield from self.cursor.space()
        yield from self.cursor.string(parts.append)
        yield from self.cursor.space()
        value = _parse("".join(parts))
        return value if isinstance(value, str) else None


def _parse(text: str) -> object:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
