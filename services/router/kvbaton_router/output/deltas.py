"""A choice's tokens as what a client sees: text, reasoning and tool calls."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvbaton.text.detokenizer import TextRules, TextStream
from kvbaton.v1.common_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS, FinishReason, Usage
from kvbaton.v1.job_pb2 import Token, Update
from kvbaton_router.output.parsers import CallArguments, CallStart, Content, OutputParser, Piece, Thought

__all__ = ["Call", "ChoiceReader", "Content", "Delta", "Part", "Thought"]


@dataclass(slots=True)
class Call:
    """A tool call, or more of one. Only its first piece has the id and the name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # a JSON object, or a custom tool's text
    custom: bool = False


Part = Content | Thought | Call


@dataclass(slots=True)
class Delta:
    """What is new in one choice. In an answer that is not streamed, one Delta holds the whole choice."""

    index: int
    first: bool
    tokens: Sequence[Token]  # may run ahead of the text, part of which can be held back
    usage: Usage  # the choice's own, so far
    finish_reason: FinishReason.ValueType
    # In the order in which the model wrote them. A call's pieces follow each other, with nothing between them.
    pieces: Sequence[Part] = ()
    stop_string: str = ""  # the one that ended the choice, if one did
    reasoning_tokens: int = 0  # the choice's own, so far
    echo: str = ""  # the prompt, if it is asked for
    prompt: Sequence[Token] = ()  # the prompt's logprobs, if they are asked for

    @property
    def text(self) -> str:
        return "".join([piece.text for piece in self.pieces if isinstance(piece, Content)])

    @property
    def reasoning(self) -> str:
        return "".join([piece.text for piece in self.pieces if isinstance(piece, Thought)])

    @property
    def calls(self) -> list[Call]:
        return [piece for piece in self.pieces if isinstance(piece, Call)]


class ChoiceReader:
    def __init__(self, index: int, rules: TextRules, parser: OutputParser | None, parallel_calls: bool) -> None:
        """Without a `parser`, all text is content. Without `parallel_calls`, calls after the first are dropped."""
        self._index = index
        self._text = TextStream(rules)
        self._parser = parser
        self._parallel = parallel_calls
        self._first = True
        self._called = False

    def read(self, update: Update) -> Delta:
        tokens, reason = update.tokens[:], update.finish_reason
        text = "".join([self._text.push(token.id) for token in tokens])
        if reason:
            text += self._text.flush()
        delta = Delta(self._index, self._first, tokens, update.usage, reason)
        self._first = False
        if isinstance(self._text.stopped_by, str):
            delta.stop_string = self._text.stopped_by
        if self._parser is None:
            delta.pieces = [Content(text)] if text else []
            return delta
        self._add_pieces(self._parser.feed(text) + (self._parser.finish() if reason else []), delta)
        if reason == FINISH_REASON_STOP and self._called:
            delta.finish_reason = FINISH_REASON_TOOL_CALLS
        return delta

    def _add_pieces(self, pieces: list[Piece], delta: Delta) -> None:
        calls = []
        texts: list[Part] = []
        for piece in pieces:
            match piece:
                case Content() | Thought():
                    texts.append(piece)
                case CallStart(index, name) if self._parallel or index == 0:
                    self._called = True
                    calls.append(Call(index, f"call_{secrets.token_hex(12)}", name))
                case CallArguments(index, text) if self._parallel or index == 0:
                    calls.append(Call(index, arguments=text))
        delta.pieces = [*texts, *_join_calls(calls)]


def _join_calls(pieces: Iterable[Call]) -> list[Call]:
    calls: dict[int, list[Call]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return [Call(i, parts[0].id, parts[0].name, "".join([p.arguments for p in parts])) for i, parts in calls.items()]
