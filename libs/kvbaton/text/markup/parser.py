"""Parses one choice's text as it streams."""

from collections.abc import Mapping

from kvbaton.text.markup.cursor import Scan
from kvbaton.text.markup.formats import THOUGHT_FORMATS, TOOL_FORMATS
from kvbaton.text.markup.pieces import Piece
from kvbaton.text.markup.reader import Reader
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.v1.job_pb2 import Markup


def tags_of(markup: Markup) -> list[str]:
    """The tags that the parser must see, even those that are special tokens and would otherwise be hidden."""
    formats = (THOUGHT_FORMATS.get(markup.thought_format), TOOL_FORMATS.get(markup.tool_format))
    return [tag for each in formats if each for tag in each.tags]


class OutputParser:
    """Splits streamed text into Pieces. The result does not depend on how the text was divided as it arrived.

    Text is held back only while it may be markup.

    `tools` give the types of arguments that are not written as JSON. The content does not depend on them.
    """

    def __init__(self, markup: Markup, tools: Mapping[str, Tool]) -> None:
        self.reader = Reader(markup, tools)
        self._scan = _answer(self.reader)

    def feed(self, text: str) -> list[Piece]:
        self.reader.cursor.supply(text)
        return self._resume()

    def finish(self, cut_short: bool) -> list[Piece]:
        self.reader.cursor.end(cut_short)
        return self._resume()

    def _resume(self) -> list[Piece]:
        next(self._scan, None)
        return self.reader.take_pieces()


def _answer(reader: Reader) -> Scan[None]:
    if thought_format := THOUGHT_FORMATS.get(reader.markup.thought_format):
        yield from thought_format.read(reader)
    if tool_format := TOOL_FORMATS.get(reader.markup.tool_format):
        yield from tool_format.read(reader)
    else:
        yield from reader.cursor.rest(reader.content)
