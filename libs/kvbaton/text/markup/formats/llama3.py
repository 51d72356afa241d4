"""The format of Llama 3.1 to 3.3. A call opens the answer or follows `<|python_tag|>`, and `;` joins calls.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from collections.abc import Sequence

from kvbaton.text.markup.grammars import GAP, optional, separated, sequence
from kvbaton.text.markup.json_calls import JsonCalls
from kvbaton.text.markup.tool_format import EarlierCall
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.v1.common_pb2 import Grammar

_TAG = "<|python_tag|>"
_TYPE = '"type": "function", '  # which the models often copy from the list of tools


class Llama3(JsonCalls):
    name = "llama3"
    openers = (_TAG,)
    arguments_key = "parameters"
    one_call_a_turn = True

    def is_used_by(self, template: str) -> bool:
        return _TAG in template or ("<|start_header_id|>" in template and "ipython" in template)

    def write(self, calls: Sequence[EarlierCall]) -> str:
        return "; ".join(map(self.write_one, calls))

    def calls(self, tools: Sequence[Tool], parallel: bool) -> Grammar:
        call = sequence("{", optional(_TYPE), self.members(tools), "}")
        return sequence(optional(_TAG, GAP), separated(call, sequence(";", GAP)) if parallel else call)

    def untagged_openings(self, name: str) -> list[str]:
        return [f'{{{first}"name": "{name}", "parameters": ' for first in ("", _TYPE)]

    def reserved_openings(self, names: Sequence[str]) -> list[str]:
        """This is how these models usually begin a call, so a name that nobody offered must not pass as text."""
        return ['{"name"', '{"type": "function"']
