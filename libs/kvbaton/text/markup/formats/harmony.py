"""Harmony, the format of gpt-oss. An answer is a series of messages, each with a header that names its channel.

<|channel|>analysis<|message|>They ask about Oslo.<|end|>
<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>

`analysis` is the thought, a message to a function is a call, and `final` and other `commentary` are content.
"""

import re
from collections.abc import Sequence

from kvbaton.text.markup.cursor import Scan
from kvbaton.text.markup.grammars import one_of, optional, sequence
from kvbaton.text.markup.reader import Reader, as_json
from kvbaton.text.markup.thought_format import ThoughtFormat
from kvbaton.text.markup.tool_format import EarlierCall, ToolFormat
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.v1.common_pb2 import Grammar
from kvbaton.v1.job_pb2 import Markup

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END, _CALL = "<|end|>", "<|call|>"
_NEXT_MESSAGE = f"{_END}{_START}assistant"
_COMMENTARY, _TO = f"{_CHANNEL}commentary", " to=functions."
_RECIPIENT = re.compile(rf"{re.escape(_TO)}([^\s<]+)")

THOUGHT = ThoughtFormat("harmony", f"{_CHANNEL}analysis{_MESSAGE}", _END, then=f"{_START}assistant")


class Harmony(ToolFormat):
    name = "harmony"
    openers = (_CHANNEL, _START)
    inner_tags = (_CONSTRAIN, _MESSAGE, _END, _CALL)
    thought = THOUGHT
    wraps_text = True
    one_call_a_turn = True
    text_beside_calls = False  # the template refuses it beside a thought

    def is_used_by(self, template: str) -> bool:
        return _CHANNEL in template and _MESSAGE in template

    def write(self, calls: Sequence[EarlierCall]) -> str:
        written = (f"{_COMMENTARY}{_TO}{call.name} json{_MESSAGE}{as_json(call.arguments)}{_CALL}" for call in calls)
        return f"{_START}assistant".join(written)

    def calls(self, tools: Sequence[Tool], parallel: bool) -> Grammar:
        """The grammar of one call. There are no parallel calls, since the tag that ends a call ends the answer."""
        content_type = optional(one_of(" ", f" {_CONSTRAIN}", _CONSTRAIN), "json")
        options = []
        for tool in tools:
            header = one_of(f"{_COMMENTARY}{_TO}{tool.name}", f"{_TO}{tool.name}{_COMMENTARY}")
            options.append(sequence(header, content_type, _MESSAGE, tool.json_arguments()))
        return sequence(one_of(*options), _CALL)

    def grammar(self, markup: Markup, text: Grammar | None, calls: Grammar | None) -> Grammar:
        continues_text = markup.continued and not markup.in_thought
        options = []
        if text:
            options.append(text if continues_text else sequence(_CHANNEL, "final", _MESSAGE, text))
        if calls:
            options.append(sequence(_NEXT_MESSAGE, calls) if continues_text else calls)
        if text and calls and not markup.constrained and not continues_text:  # a preamble may announce the call
            return sequence(optional(_COMMENTARY, _MESSAGE, text, _NEXT_MESSAGE), one_of(*options))
        return one_of(*options)

    def read(self, reader: Reader) -> Scan[None]:
        """A plain chat has no grammar, so this takes any number of messages, in any order."""
        cursor = reader.cursor
        while (yield from cursor.peek()):
            yield from cursor.accept(_END, _CALL)
            if opening := (yield from cursor.accept(*self.openers, _TO)):
                if (rest := (yield from cursor.before(_MESSAGE))) is None:
                    return
                header = opening + rest
                if (recipient := _RECIPIENT.search(header)) and recipient[1] in reader.markup.tools:
                    yield from reader.call(recipient[1], reader.json_object())
                    continue
                if f"{_CHANNEL}analysis" in header:
                    yield from reader.thought(_END)
                    continue
            if reader.markup.constrained:  # a tag in a JSON string is only text
                yield from cursor.rest(reader.content)
            else:
                cursor.unread((yield from cursor.until((_END, _CALL, *self.openers), reader.content)) or "")
