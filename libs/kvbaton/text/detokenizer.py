"""Turns tokens into content, reasoning and tool calls, and stops at a stop string.

A worker runs this to learn when a choice ends, and the router runs it over the same tokens to learn what
to show, so the two cannot disagree.
"""

import codecs
from collections.abc import Iterable

from kvbaton.text.markup.parser import OutputParser, tags_of
from kvbaton.text.markup.pieces import Content, Piece, Thought
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.text.stop_strings import StopStrings
from kvbaton.text.vocabulary import Vocabulary
from kvbaton.v1.job_pb2 import StopRules


class TextRules:
    """StopRules, prepared once for all the choices that follow them. It never changes."""

    def __init__(self, vocabulary: Vocabulary, rules: StopRules, tools: Iterable[Tool] = ()) -> None:
        """`tools` are needed only to read the arguments of calls."""
        self.token_bytes = spellings = vocabulary.token_bytes
        self.hidden_ids = vocabulary.special_ids if rules.skip_special_tokens else frozenset()
        if named := "\0".join([*rules.strings, *tags_of(rules.markup)]).encode():
            self.hidden_ids = frozenset(i for i in self.hidden_ids if i < len(spellings) and spellings[i] not in named)
        self.stop_ids = frozenset(rules.token_ids)
        self.stop_strings = StopStrings(rules.strings) if rules.strings else None
        self.min_tokens = rules.min_tokens
        self.include_stop = rules.include_in_text
        self.markup = rules.markup if rules.HasField("markup") else None
        self.tools = {tool.name: tool for tool in tools}


class TextStream:
    """One choice's text."""

    def __init__(self, rules: TextRules) -> None:
        self._rules = rules
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser = OutputParser(rules.markup, rules.tools) if rules.markup else None
        self._count = 0
        self._count_in_thought = 0
        self._held = b""  # whole characters of content that may be the start of a stop string
        self.stopped_by: int | str | None = None  # the stop token or stop string, once there is one
        self.reasoning_tokens = 0  # after the tag that opens the thought, and up to its last word

    @property
    def in_call(self) -> bool:
        return bool(self._parser and self._parser.reader.in_call)

    def push(self, token: int) -> list[Piece]:
        """Takes the next token of the output, and returns what has become safe to show."""
        rules = self._rules
        self._count += 1
        if token in rules.stop_ids:
            self.stopped_by = token
            return self._finish(self._decode(token) if rules.include_stop else "", cut_short=False)
        text = self._decode(token)
        if self._parser is None:
            return self._until_stop(_content(text))
        was_in_thought = self._parser.reader.in_thought
        pieces = self._parser.feed(text)
        has_thought = any(isinstance(piece, Thought) for piece in pieces)
        self._count_in_thought += was_in_thought or has_thought
        if has_thought:
            self.reasoning_tokens = self._count_in_thought
        return self._until_stop(pieces)

    def flush(self, cut_short: bool = False) -> list[Piece]:
        """Releases what is held back, once the output has ended. If it was `cut_short`, half a tag is left out."""
        return self._finish("", cut_short) if self.stopped_by is None else []

    def _finish(self, text: str, cut_short: bool) -> list[Piece]:
        half_a_character = self._decoder.decode(b"", final=True)
        if self._parser is None:
            return _content(self._release() + text + half_a_character)
        text += "" if cut_short else half_a_character  # which may be part of a tag
        return self._until_stop(self._parser.feed(text) + self._parser.finish(cut_short)) + _content(self._release())

    def _until_stop(self, pieces: list[Piece]) -> list[Piece]:
        if (stop_strings := self._rules.stop_strings) is None:
            return pieces
        shown: list[Piece] = []
        for piece in pieces:
            if not isinstance(piece, Content):
                shown += [*_content(self._release()), piece]
                continue
            text = self._held + piece.text.encode()
            # Only matches that end in the new text count: an older one came before min_tokens.
            if self._count >= self._rules.min_tokens and (match := stop_strings.first_match(text, len(self._held))):
                start, end = match
                self.stopped_by, self._held = text[start:end].decode(), b""
                return shown + _content(text[: end if self._rules.include_stop else start].decode())
            safe = stop_strings.start_of_partial_match(text)
            self._held = text[safe:]
            shown += _content(text[:safe].decode())
        return shown

    def _release(self) -> str:
        text, self._held = self._held.decode(), b""
        return text

    def _decode(self, token: int) -> str:
        return "" if token in self._rules.hidden_ids else self._decoder.decode(self._rules.token_bytes[token])


def _content(text: str) -> list[Piece]:
    return [Content(text)] if text else []
