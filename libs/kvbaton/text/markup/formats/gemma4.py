"""The formats of Gemma 4. Arguments are like JSON, with bare keys in sorted order, and a token for a quote.

<|channel>thought
They ask about Oslo.
<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>
"""

import re
from collections.abc import Sequence
from functools import partial

from kvbaton.text.markup.cursor import Scan
from kvbaton.text.markup.grammars import members, one_of, optional, repeat, separated, sequence, text
from kvbaton.text.markup.reader import Reader, as_json
from kvbaton.text.markup.thought_format import ThoughtFormat
from kvbaton.text.markup.tool_format import EarlierCall, ToolFormat
from kvbaton.text.markup.tool_schema import Schema, Tool, in_own_syntax
from kvbaton.v1.common_pb2 import Grammar

THOUGHT = ThoughtFormat("gemma4", "<|channel>thought", "<channel|>", padding="\n")

_START, _END, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_WORD = re.compile(r'[^\s{}\[\],:"<]*')  # a key, a number or a constant
_NAME = re.compile(_WORD.pattern.replace("*", "+"))
_DEPTH = 4  # of the objects and arrays that are spelled this way. Deeper ones are JSON.


class Gemma4(ToolFormat):
    name = "gemma4"
    openers = (_START,)
    inner_tags = (_END, _QUOTE)
    around_name = (f"{_START}call:", "{")
    thought = THOUGHT
    text_beside_calls = False  # the template puts it after the results, and then ends the model's turn

    def write(self, calls: Sequence[EarlierCall]) -> str:
        return "".join(f"{_START}call:{call.name}{_written(call.arguments)}{_END}" for call in calls)

    def calls(self, tools: Sequence[Tool], parallel: bool) -> Grammar:
        options = (
            sequence(tool.name, arguments or tool.json_arguments())
            for tool, arguments in in_own_syntax(tools, partial(_spelled, depth=_DEPTH))
        )
        return repeat(sequence(_START, "call:", one_of(*options), _END), least=1, most=None if parallel else 1)

    def read_arguments(self, reader: Reader, name: str) -> Scan[bool]:
        """Reads arguments in Gemma's syntax or in JSON, at any depth, and passes them on as JSON."""
        cursor, depth = reader.cursor, 1
        reader.arguments("{")
        while depth and (char := (yield from cursor.peek())):
            if (yield from cursor.accept(_QUOTE)):
                yield from reader.bare_string(_QUOTE)
            elif char == '"':
                yield from cursor.json_string(reader.arguments)
            elif word := (yield from cursor.run(_WORD)):
                if following := (yield from cursor.peek()):
                    reader.arguments(as_json(word) if following == ":" else word)
            else:
                reader.arguments((yield from cursor.char()))
                depth += (char in "{[") - (char in "}]")
        return not depth


def _value(schema: Schema, depth: int) -> Grammar:
    spelled = [_spelled(option, depth) for option in schema.options()]
    return one_of(*filter(None, spelled), *(() if all(spelled) else (schema.json(),)))


def _spelled(schema: Schema, depth: int) -> Grammar | None:
    """The schema's grammar in Gemma's own syntax, or None if that cannot express it."""
    if schema.is_any("null"):
        return text("null")
    if string := schema.bare_string(_QUOTE):
        return sequence(_QUOTE, string, _QUOTE)
    if depth and (listed := schema.members(_NAME)) is not None:
        listed.sort(key=lambda member: member.name.lower())
        parts = [(sequence(text(f"{name}:"), _value(value, depth - 1)), required) for name, value, required in listed]
        return sequence("{", members(parts, ","), "}")
    if depth and (array := schema.items()):
        item, needs_one = array
        items = separated(_value(item, depth - 1), ",")
        return sequence("[", items if needs_one else optional(items), "]")
    return None


def _written(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_written(value[key])}' for key in sorted(value, key=str.lower))}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else as_json(value)
