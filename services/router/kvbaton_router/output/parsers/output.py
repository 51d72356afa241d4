"""Parses one choice's text as it streams."""

from dataclasses import replace
from itertools import groupby

from kvbaton_router.output.parsers.cursor import Scan
from kvbaton_router.output.parsers.formats import THINK_END, THINK_START, Reasoning
from kvbaton_router.output.parsers.pieces import CallStart, Piece
from kvbaton_router.output.parsers.reader import CallParser, Reader


class OutputParser:
    """Text is held back only while it may yet be markup. Only markup, and whitespace next to it, is left out."""

    def __init__(self, call_parser: CallParser | None, reasoning: Reasoning | None) -> None:
        self._reader = Reader()
        self._scan = self._whole_text(call_parser, reasoning)

    def feed(self, text: str) -> list[Piece]:
        self._reader.cursor.supply(text)
        return self._resume()

    def finish(self) -> list[Piece]:
        self._reader.cursor.end()
        return self._resume()

    def _resume(self) -> list[Piece]:
        next(self._scan, None)
        return _joined(self._reader.take_pieces())

    def _whole_text(self, call_parser: CallParser | None, reasoning: Reasoning | None) -> Scan[None]:
        if reasoning is not None:
            yield from self._think_block(reasoning)
        if call_parser is not None:
            yield from call_parser(self._reader)
        yield from self._reader.cursor.rest(self._reader.content)

    def _think_block(self, reasoning: Reasoning) -> Scan[None]:
        cursor = self._reader.cursor
        start = yield from cursor.space()
        tag = yield from cursor.accept(THINK_START)
        if tag == THINK_START:
            yield from cursor.space()
        elif reasoning is Reasoning.POSSIBLE:
            cursor.unread(start + tag)
            return
        else:
            cursor.unread(tag)
        yield from cursor.until([THINK_END], self._reader.thought)
        if reasoning is not Reasoning.OPEN_EXACT:
            yield from cursor.space()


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
