"""The format of Hermes, which Qwen2.5, Qwen3, SmolLM3 and Granite 4 write too.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from collections.abc import Sequence

from kvbaton.text.markup.grammars import GAP, repeat, sequence
from kvbaton.text.markup.json_calls import JsonCalls
from kvbaton.text.markup.tool_format import EarlierCall
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.v1.common_pb2 import Grammar

_START, _END = "<tool_call>", "</tool_call>"


class Hermes(JsonCalls):
    name = "hermes"
    openers = (_START,)
    inner_tags = (_END,)

    def is_used_by(self, template: str) -> bool:
        return _START in template and "<function=" not in template and "<arg_key>" not in template  # XML in these tags

    def write(self, calls: Sequence[EarlierCall]) -> str:
        return "\n".join(f"{_START}\n{self.write_one(call)}\n{_END}" for call in calls)

    def calls(self, tools: Sequence[Tool], parallel: bool) -> Grammar:
        call = sequence(_START, GAP, "{", self.members(tools), "}", GAP, _END)
        return repeat(sequence(call, GAP), least=1) if parallel else call
