"""The steps that each format's parser is made of. They read from a Cursor, and collect Pieces."""

import json
import re
from collections.abc import Mapping

from kvbaton.text.markup.cursor import Cursor, Scan
from kvbaton.text.markup.pieces import CallArguments, CallStart, Content, Piece, Thought
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.v1.job_pb2 import Markup

_SCALAR = re.compile(r"[\w.+-]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Reader:
    def __init__(self, markup: Markup, tools: Mapping[str, Tool]) -> None:
        self.markup = markup
        self.tools = tools
        self.cursor = Cursor()
        self.in_thought = markup.in_thought
        self.in_call = False
        self._pieces: list[Piece] = []

    def take_pieces(self) -> list[Piece]:
        """The pieces that have been found since this was last called."""
        pieces, self._pieces = self._pieces, []
        return pieces

    def content(self, text: str) -> None:
        if text:
            self._pieces.append(Content(text))

    def _reasoning(self, text: str) -> None:
        if text:
            self._pieces.append(Thought(text))

    def arguments(self, text: str) -> None:
        if text:
            self._pieces.append(CallArguments(text))

    def thought(self, end: str) -> Scan[None]:
        """Reads the rest of a thought, and its `end`."""
        self.in_thought = True
        yield from self.cursor.until((end,), self._reasoning, trim=True)
        self.in_thought = False

    def call(self, name: str, arguments: Scan[bool]) -> Scan[None]:
        """Reads one call. `arguments` emits them as JSON and, like each step below, returns whether it finished."""
        self._pieces.append(CallStart(name))
        self.in_call = True
        self.in_call = not (yield from arguments)

    def json_object(self) -> Scan[bool]:
        """The next JSON object, after any markup."""
        if (yield from self.cursor.before("{")) is None:
            return False
        self.cursor.unread("{")
        return (yield from self.cursor.json_container(self.arguments))

    def json_value(self) -> Scan[bool]:
        """A JSON value, or one of Python's three constants."""
        cursor = self.cursor
        if (first := (yield from cursor.peek())) == '"':
            return (yield from cursor.json_string(self.arguments))
        if first in ("{", "["):
            return (yield from cursor.json_container(self.arguments))
        word = yield from cursor.run(_SCALAR)
        if is_whole := bool((yield from cursor.peek())):
            self.arguments(_PYTHON_WORDS.get(word, word))
        return is_whole

    def bare_string(self, *ends: str) -> Scan[bool]:
        """Text with no escapes, up to one of `ends`."""
        self.arguments('"')
        if not (yield from self.cursor.until(ends, lambda text: self.arguments(as_json(text)[1:-1]))):
            return False
        self.arguments('"')
        return True


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
