"""A Python list of calls, as Llama 3.2's smaller models, Llama 4 and LFM2 write it. Some put tags around it.

[weather(city="Oslo", hourly=True), time()]
"""

import re
from collections.abc import Sequence

from kvbaton.text.markup.cursor import Scan, skip
from kvbaton.text.markup.grammars import members, one_of, optional, separated, sequence, text
from kvbaton.text.markup.reader import Reader, as_json
from kvbaton.text.markup.tool_format import EarlierCall, ToolFormat
from kvbaton.text.markup.tool_schema import Schema, Tool, in_own_syntax
from kvbaton.v1.common_pb2 import Grammar

_NAME = re.compile(r"[\w.$-]+")
_COMMA = sequence(",", optional(" "))
_UNPACKED = "**"  # before a JSON object, for arguments that keywords cannot spell


class Pythonic(ToolFormat):
    name = "pythonic"
    openers = ("<|tool_call_start|>", "<|python_start|>")
    inner_tags = ("<|tool_call_end|>", "<|python_end|>")

    def is_used_by(self, template: str) -> bool:
        return self.openers[0] in template or "[func_name" in template  # the example that the templates give

    def write(self, calls: Sequence[EarlierCall]) -> str:
        def keywords(call: EarlierCall) -> str:
            return ", ".join(f"{name}={_literal(value)}" for name, value in call.arguments.items())

        return f"[{', '.join(f'{call.name}({keywords(call)})' for call in calls)}]"

    def calls(self, tools: Sequence[Tool], parallel: bool) -> Grammar:
        options = (
            sequence(f"{tool.name}(", keywords or sequence(_UNPACKED, tool.json_arguments()))
            for tool, keywords in in_own_syntax(tools, _keywords)
        )
        call = sequence(one_of(*options), ")")
        listed = separated(call, _COMMA) if parallel else call
        return sequence(optional(one_of(*self.openers)), "[", listed, "]", optional(one_of(*self.inner_tags)))

    def untagged_openings(self, name: str) -> list[str]:
        return [f"[{name}("]

    def read_name(self, reader: Reader) -> Scan[str | None]:
        yield from reader.cursor.until(("[", ","), skip)
        yield from reader.cursor.space()
        return (yield from reader.cursor.before("("))

    def read_arguments(self, reader: Reader, name: str) -> Scan[bool]:
        cursor = reader.cursor
        if (yield from cursor.accept(_UNPACKED)):
            return (yield from reader.json_object())
        reader.arguments("{")
        while not (yield from cursor.accept(")")):
            separator = ", " if (yield from cursor.accept(",")) else ""
            if (key := (yield from cursor.before("="))) is None:
                return False
            reader.arguments(f"{separator}{as_json(key.strip())}: ")
            yield from reader.json_value()
        reader.arguments("}")
        return True


def _keywords(schema: Schema) -> Grammar | None:
    """The grammar of keyword arguments. Values are JSON, which is also Python except for true, false and null."""
    if (listed := schema.members(_NAME)) is None:
        return None
    parts = [
        (sequence(text(f"{name}="), one_of(value.json(), *value.python_constants())), required)
        for name, value, required in listed
    ]
    return members(parts, _COMMA)


def _literal(value: object) -> str:
    return str(value) if value is None or isinstance(value, bool) else as_json(value)
