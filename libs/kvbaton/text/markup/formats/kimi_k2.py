"""The format of Kimi K2. A section holds the calls, and a call's name is part of its id.

<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{"city": "Oslo"}<|tool_call_end|>
"""

from collections.abc import Sequence

from kvbaton.text.markup.cursor import Scan
from kvbaton.text.markup.grammars import GAP, one_of, repeat, sequence
from kvbaton.text.markup.reader import Reader, as_json
from kvbaton.text.markup.tool_format import EarlierCall, ToolFormat
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.v1.common_pb2 import Grammar

_SECTION_START, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_START, _ARGUMENTS, _END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_NAMESPACE = "functions."


class KimiK2(ToolFormat):
    name = "kimi_k2"
    openers = (_SECTION_START,)
    inner_tags = (_START, _ARGUMENTS, _END, _SECTION_END)
    around_name = (_NAMESPACE, _ARGUMENTS)

    def is_used_by(self, template: str) -> bool:
        return _SECTION_START in template or "tool_declare<|im_middle|>" in template  # the first release's

    def write(self, calls: Sequence[EarlierCall]) -> str:
        written = (f"{_START}{call.id}{_ARGUMENTS}{as_json(call.arguments)}{_END}" for call in calls)
        return f"{_SECTION_START}{''.join(written)}{_SECTION_END}"

    def calls(self, tools: Sequence[Tool], parallel: bool) -> Grammar:
        number = Grammar(regex="[0-9]{1,5}")
        options = (sequence(f"{tool.name}:", number, _ARGUMENTS, tool.json_arguments()) for tool in tools)
        call = sequence(_START, _NAMESPACE, one_of(*options), _END, GAP)
        return sequence(_SECTION_START, GAP, repeat(call, least=1) if parallel else call, _SECTION_END)

    def read_name(self, reader: Reader) -> Scan[str | None]:
        numbered = yield from super().read_name(reader)
        return numbered and numbered.rpartition(":")[0]

    def template_call_id(self, given: str, name: str, number: int) -> str:
        """The model copies the ids that it sees, so any other kind would lead it to write calls with no name."""
        return f"{_NAMESPACE}{name}:{number}"
