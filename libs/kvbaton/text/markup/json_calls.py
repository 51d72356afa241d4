"""What the formats share in which a call is `{"name": ..., "arguments": {...}}`."""

from collections.abc import Sequence

from kvbaton.text.markup.grammars import GAP, Part, one_of, separated, sequence
from kvbaton.text.markup.reader import as_json
from kvbaton.text.markup.tool_format import EarlierCall, ToolFormat
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.v1.common_pb2 import Grammar


class JsonCalls(ToolFormat):
    around_name = ('"name": "', '"')
    arguments_key = "arguments"

    def members(self, tools: Sequence[Tool]) -> Grammar:
        """A call's name and arguments, without the braces around them."""
        options = (sequence(f'{tool.name}", "{self.arguments_key}": ', tool.json_arguments()) for tool in tools)
        return sequence('"name": "', one_of(*options))

    def write_one(self, call: EarlierCall) -> str:
        return as_json({"name": call.name, self.arguments_key: call.arguments})


class JsonList(JsonCalls):
    """An opener, and then an array of calls. Models sometimes leave the opener out when they write no text."""

    more_members: Part = ""

    def write(self, calls: Sequence[EarlierCall]) -> str:
        return f"{self.openers[0]}[{', '.join(map(self.write_one, calls))}]"

    def calls(self, tools: Sequence[Tool], parallel: bool) -> Grammar:
        opening = one_of(sequence(one_of(*self.openers), GAP, "[", GAP), "[")
        call = sequence("{", self.members(tools), self.more_members, "}")
        return sequence(opening, separated(call, sequence(",", GAP)) if parallel else call, GAP, "]")

    def untagged_openings(self, name: str) -> list[str]:
        return [f'[{{"name": "{name}", "arguments": ']
