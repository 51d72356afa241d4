"""A worker's updates as Deltas, the one ordered stream from which every API writes its answer."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import groupby

from kvbaton.text.detokenizer import TextRules, TextStream
from kvbaton.text.markup.formats import TOOL_FORMATS
from kvbaton.text.markup.pieces import CallArguments, CallStart, Content, Piece, Thought
from kvbaton.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    FinishReason,
    Usage,
)
from kvbaton.v1.job_pb2 import Token, Update
from kvbaton_router.output.custom_input import CustomInput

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
    # A choice's first delta has its prompt in each form that is asked for: as text, as logprobs and as token ids.
    echo: str = ""
    prompt: Sequence[Token] = ()
    prompt_ids: Sequence[int] = ()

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
    def __init__(self, index: int, rules: TextRules, custom_tools: Container[str] = ()) -> None:
        self._index = index
        self._text = TextStream(rules)
        self._format = TOOL_FORMATS.get(rules.markup.tool_format) if rules.markup else None
        self._custom_tools = custom_tools
        self._first = True
        self._calls = 0
        self._custom_input: CustomInput | None = None  # of the latest call, if its tool takes text

    def read(self, update: Update) -> Delta:
        tokens, reason, text = update.tokens[:], update.finish_reason, self._text
        pieces = [piece for token in tokens for piece in text.push(token.id)]
        if reason:
            pieces += text.flush(cut_short=reason == FINISH_REASON_LENGTH)
        delta = Delta(self._index, self._first, tokens, update.usage, reason, self._parts(pieces))
        delta.reasoning_tokens = text.reasoning_tokens
        self._first = False
        if isinstance(text.stopped_by, str):  # perhaps in text that the parser held back until the end
            delta.stop_string, delta.finish_reason = text.stopped_by, reason and FINISH_REASON_STOP
        elif reason == FINISH_REASON_STOP and self._calls and not text.in_call:
            delta.finish_reason = FINISH_REASON_TOOL_CALLS
        return delta

    def _parts(self, pieces: list[Piece]) -> list[Part]:
        """Merges consecutive pieces of the same kind, so that one step of the model makes few events."""
        parts: list[Part] = []
        for kind, run in groupby(pieces, type):
            if kind is CallStart:
                parts += [self._start_call(piece.name) for piece in run if isinstance(piece, CallStart)]
                continue
            text = "".join([piece.text for piece in run if not isinstance(piece, CallStart)])
            if kind is not CallArguments:
                parts.append(Content(text) if kind is Content else Thought(text))
            elif arguments := (self._custom_input.read(text) if self._custom_input else text):
                if not (parts and isinstance(call := parts[-1], Call)):
                    parts.append(call := Call(self._calls - 1, custom=bool(self._custom_input)))
                call.arguments = arguments
        return parts

    def _start_call(self, name: str) -> Call:
        assert self._format is not None
        self._calls += 1
        self._custom_input = CustomInput() if name in self._custom_tools else None
        return Call(self._calls - 1, self._format.new_call_id(), name, custom=bool(self._custom_input))
