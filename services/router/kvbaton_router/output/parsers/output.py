"""Parses one choice's text as it streams."""

from dataclasses import replace
from itertools import groupby

import orjson

from kvbaton_router.output.parsers.cursor import Cursor, Scan
from kvbaton_router.output.parsers.formats import THINK_END, THINK_START, Reasoning, ToolFormat
from kvbaton_router.output.parsers.pieces import CallArguments, CallStart, Content, Piece, Thought

_CALL_START = "<tool_call>"
_CALL_END = "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


class OutputParser:
    """Text is held back only while it may yet be markup. Only markup, and whitespace next to it, is left out."""

    def __init__(self, tool_format: ToolFormat | None, reasoning: Reasoning | None) -> None:
        self._format = tool_format
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._calls = 0
        self._has_content = False
        self._scan = self._answer(reasoning)

    def feed(self, text: str) -> list[Piece]:
        self._cursor.supply(text)
        return self._resume()

    def finish(self) -> list[Piece]:
        self._cursor.end()
        return self._resume()

    def _resume(self) -> list[Piece]:
        next(self._scan, None)
        pieces, self._pieces = self._pieces, []
        return _joined(pieces)

    def _content(self, text: str) -> None:
        if text:
            self._has_content = True
            self._pieces.append(Content(text))

    def _thought(self, text: str) -> None:
        if text:
            self._pieces.append(Thought(text))

    def _start_call(self, name: str) -> None:
        self._pieces.append(CallStart(self._calls, name))
        self._calls += 1

    def _arguments(self, text: str) -> None:
        self._pieces.append(CallArguments(self._calls - 1, text))

    def _answer(self, reasoning: Reasoning | None) -> Scan[None]:
        if reasoning is not None:
            yield from self._think_block(reasoning)
        match self._format:
            case ToolFormat.HERMES:
                yield from self._hermes()
            case ToolFormat.LLAMA3:
                yield from self._llama3()
            case ToolFormat.FORCED:
                yield from self._forced()
        yield from self._cursor.rest(self._content)

    def _think_block(self, reasoning: Reasoning) -> Scan[None]:
        cursor = self._cursor
        start = yield from cursor.space()
        tag = yield from cursor.accept(THINK_START)
        if tag == THINK_START:
            yield from cursor.space()
        elif reasoning is Reasoning.POSSIBLE:
            cursor.unread(start + tag)
            return
        else:
            cursor.unread(tag)
        yield from cursor.until(THINK_END, self._thought)
        if reasoning is not Reasoning.OPEN_EXACT:
            yield from cursor.space()

    def _hermes(self) -> Scan[None]:
        cursor = self._cursor
        while (gap := (yield from cursor.until(_CALL_START, self._content))) is not None:
            lead = gap + _CALL_START
            while (yield from self._call_or_content(lead, stream=True)):
                yield from cursor.space()
                if (yield from cursor.peek()) != "{":  # else a second call shares the tags
                    yield from self._end_of_hermes_call()
                    break
                lead = ""

    def _end_of_hermes_call(self) -> Scan[None]:
        cursor = self._cursor
        tag = yield from cursor.accept(_CALL_END)
        if tag != _CALL_END and (yield from cursor.peek()):
            cursor.unread(tag)
        yield from self._after_call()

    def _llama3(self) -> Scan[None]:
        cursor = self._cursor
        # Untagged, only an object that opens the answer is a call.
        lead: str | None = ""
        while lead is not None:
            while (yield from self._call_or_content(lead, stream=False)):
                lead = (yield from cursor.space()) + (yield from cursor.accept(";")) + (yield from cursor.space())
                if (yield from cursor.peek()) != "{":
                    cursor.unread(lead.rpartition(";")[2])
                    yield from self._after_call()
                    break
            gap = yield from cursor.until(_PYTHON_TAG, self._content)
            lead = None if gap is None else gap + _PYTHON_TAG

    def _forced(self) -> Scan[None]:
        cursor = self._cursor
        lead = (yield from cursor.space()) + (yield from cursor.accept("["))
        while (yield from self._call_or_content(lead, stream=True)):
            yield from cursor.space()
            if not (lead := (yield from cursor.accept(","))):
                yield from cursor.accept("]")
                yield from cursor.space()
                return

    def _after_call(self) -> Scan[None]:
        """Whitespace after a call matters only where it parts two runs of content."""
        gap = yield from self._cursor.space()
        if self._has_content and (yield from self._cursor.peek()):
            self._cursor.unread(gap)

    def _call_or_content(self, lead: str, *, stream: bool) -> Scan[bool]:
        """Reads a call. If there is none, `lead` and all that was read are content."""
        self._cursor.hold()
        called = yield from self._call(stream)
        held = self._cursor.release()
        if not called:
            self._content(lead + held)
        return called

    def _call(self, stream: bool) -> Scan[bool]:
        """With `stream`, a name and the "{" of the arguments make a call. Without, only a whole, valid object does."""
        cursor = self._cursor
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
        cursor = self._cursor
        self._start_call(name)
        yield from cursor.object(self._arguments)
        yield from cursor.space()
        while (yield from cursor.accept(",")):  # an "id" or a "type" may follow
            cursor.hold()
            key = yield from self._string()
            if key not in _CALL_KEYS or not (yield from cursor.accept(":")) or (yield from self._string()) is None:
                self._content("," + cursor.release())
                return
        yield from cursor.accept("}")

    def _string(self) -> Scan[str | None]:
        """The value of the JSON string that comes next, with the whitespace around it read too."""
        parts: list[str] = []
        yield from self._cursor.space()
        yield from self._cursor.string(parts.append)
        yield from self._cursor.space()
        value = _parse("".join(parts))
        return value if isinstance(value, str) else None


def _parse(text: str) -> object:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return None


def _joined(pieces: list[Piece]) -> list[Piece]:
    """One piece for each run of a kind, so that a step of the model makes few deltas."""
    joined: list[Piece] = []
    for _, group in groupby(pieces, type):
        run = list(group)
        if isinstance(run[0], CallStart):
            joined += run
        else:
            joined.append(
                replace(run[0], text="".join(piece.text for piece in run if not isinstance(piece, CallStart)))
            )
    return joined
