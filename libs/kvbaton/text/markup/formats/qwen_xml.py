"""The format of Qwen3-Coder and Qwen3.5. A string has no quotes, so only the tool's schema tells "7" from 7.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

import re
from collections.abc import Sequence

from kvbaton.text.markup.cursor import Scan, skip
from kvbaton.text.markup.grammars import GAP, members, one_of, optional, repeat, sequence, text
from kvbaton.text.markup.reader import Reader, as_json
from kvbaton.text.markup.tool_format import EarlierCall, ToolFormat
from kvbaton.text.markup.tool_schema import Schema, Tool, in_own_syntax
from kvbaton.v1.common_pb2 import Grammar

_START, _END = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_VALUE_ENDS = (f"\n{_PARAMETER_END}", _PARAMETER_END)
_NULLS = ("None", "null")
_NAME = re.compile(r"[^<>\n]+")


class QwenXml(ToolFormat):
    name = "qwen_xml"
    openers = (_START,)
    inner_tags = (_END,)
    around_name = (_FUNCTION, ">\n")

    def is_used_by(self, template: str) -> bool:
        return _START in template and _PARAMETER in template

    def write(self, calls: Sequence[EarlierCall]) -> str:
        lines = []
        for call in calls:
            lines += [_START, f"{_FUNCTION}{call.name}>"]
            for name, value in call.arguments.items():
                lines += [f"{_PARAMETER}{name}>", value if isinstance(value, str) else as_json(value), _PARAMETER_END]
            lines += [_FUNCTION_END, _END]
        return "\n".join(lines)

    def calls(self, tools: Sequence[Tool], parallel: bool) -> Grammar:
        options = (
            sequence(f"{tool.name}>\n", parameters or sequence(tool.json_arguments(), "\n"))
            for tool, parameters in in_own_syntax(tools, _parameters)
        )
        call = sequence(_START, GAP, _FUNCTION, one_of(*options), _FUNCTION_END, GAP, _END)
        return repeat(sequence(call, GAP), least=1) if parallel else call

    def read_arguments(self, reader: Reader, name: str) -> Scan[bool]:
        cursor, tool = reader.cursor, reader.tools.get(name) or Tool(name, None)
        if (yield from cursor.peek()) == "{":
            return (yield from reader.json_object())
        reader.arguments("{")
        separator = ""
        while (tag := (yield from cursor.until((_PARAMETER, _FUNCTION_END), skip))) == _PARAMETER:
            if (key := (yield from cursor.before(">\n"))) is None:
                return False
            reader.arguments(f"{separator}{as_json(key)}: ")
            separator = ", "
            yield from _read_value(reader, tool.parameter(key))
        reader.arguments("}" if tag else "")
        return bool(tag)


def _parameters(schema: Schema) -> Grammar | None:
    if (listed := schema.members(_NAME)) is None:
        return None
    parts = []
    for name, value, required in listed:
        spelled = _bare_string(value) or one_of(value.json(), *value.python_constants())
        parameter = sequence(text(f"{_PARAMETER}{name}>\n"), spelled, optional("\n"), _PARAMETER_END, "\n")
        parts.append((parameter, required))
    return members(parts)


def _bare_string(schema: Schema) -> Grammar | None:
    """The grammar of an unquoted string, if the value must be a string or null. In other unions it needs quotes."""
    options = schema.options()
    bare = [option.bare_string(_PARAMETER_END) for option in options if not option.is_any("null")]
    if not bare or not all(bare):
        return None
    return one_of(*filter(None, bare), *(_NULLS if len(bare) < len(options) else ()))


def _read_value(reader: Reader, schema: Schema) -> Scan[None]:
    cursor = reader.cursor
    nulls = [word + end for word in _NULLS for end in _VALUE_ENDS] if "None" in schema.python_constants() else []
    if not _bare_string(schema):
        yield from reader.json_value()
    elif (yield from cursor.accept(*nulls)):
        reader.arguments("null")
    elif (yield from cursor.peek()):
        yield from reader.bare_string(*_VALUE_ENDS)
