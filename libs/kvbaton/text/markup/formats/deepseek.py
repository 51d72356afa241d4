"""DeepSeek's formats. In both, a pair of tags holds all the calls, and another pair holds each one.

In V3 and R1 a call is `function`, a separator, the name, and the arguments in a Markdown code block.
In V3.1 it is the name, the separator and the arguments.
"""

from collections.abc import Sequence

from kvbaton.text.markup.grammars import one_of, optional, repeat, sequence
from kvbaton.text.markup.reader import as_json
from kvbaton.text.markup.tool_format import EarlierCall, ToolFormat
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.v1.common_pb2 import Grammar


def _tag(words: str) -> str:
    bar, space = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{words.replace(' ', space)}{bar}>"


_ALL_START, _ALL_END = _tag("tool calls begin"), _tag("tool calls end")
_START, _SEPARATOR, _END = _tag("tool call begin"), _tag("tool sep"), _tag("tool call end")


class DeepSeekV31(ToolFormat):
    name = "deepseek_v31"
    openers = (_ALL_START,)
    inner_tags = (_START, _SEPARATOR, _END, _ALL_END)
    around_name = (_START, _SEPARATOR)
    _after_arguments = _END
    _between_calls = ""

    def is_used_by(self, template: str) -> bool:
        return _SEPARATOR in template

    def write(self, calls: Sequence[EarlierCall]) -> str:
        before, after = self.around_name
        written = (f"{before}{call.name}{after}{as_json(call.arguments)}{self._after_arguments}" for call in calls)
        return f"{_ALL_START}{self._between_calls.join(written)}{_ALL_END}"

    def calls(self, tools: Sequence[Tool], parallel: bool) -> Grammar:
        before, after = self.around_name
        options = (sequence(tool.name, after, tool.json_arguments()) for tool in tools)
        call = sequence(before, one_of(*options), self._after_arguments, optional("\n"))
        return sequence(_ALL_START, repeat(call, least=1) if parallel else call, _ALL_END)


class DeepSeekV3(DeepSeekV31):
    name = "deepseek_v3"
    around_name = (f"{_START}function{_SEPARATOR}", "\n```json\n")
    _after_arguments = f"\n```{_END}"
    _between_calls = "\n"

    def is_used_by(self, template: str) -> bool:
        return _SEPARATOR in template and "```json" in template
