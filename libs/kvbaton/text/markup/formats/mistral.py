"""Mistral's formats: a list until Mistral Small 3.1, and a tag for each call since.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}
"""

import hashlib
import re
import secrets
from collections.abc import Sequence

from kvbaton.text.markup.grammars import one_of, optional, repeat, sequence
from kvbaton.text.markup.json_calls import JsonList
from kvbaton.text.markup.reader import as_json
from kvbaton.text.markup.thought_format import ThoughtFormat
from kvbaton.text.markup.tool_format import EarlierCall, ToolFormat
from kvbaton.text.markup.tool_schema import Tool
from kvbaton.v1.common_pb2 import Grammar

THOUGHT = ThoughtFormat("mistral", "[THINK]", "[/THINK]")

_START, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_CALL_ID = "[a-zA-Z0-9]{9}"  # the templates refuse any other


class _WithShortIds(ToolFormat):
    openers: tuple[str, ...] = (_START,)

    def new_call_id(self) -> str:
        return secrets.token_hex(5)[:9]

    def template_call_id(self, given: str, name: str, number: int) -> str:
        return given if re.fullmatch(_CALL_ID, given) else hashlib.sha256(given.encode()).hexdigest()[:9]


class Mistral(_WithShortIds, JsonList):
    name = "mistral"
    more_members = optional(', "id": "', Grammar(regex=_CALL_ID), '"')


class MistralArgs(_WithShortIds):
    name = "mistral_args"
    inner_tags = (_ID, _ARGUMENTS)
    around_name = (_START, "[")

    def is_used_by(self, template: str) -> bool:
        return _START in template and _ARGUMENTS in template

    def write(self, calls: Sequence[EarlierCall]) -> str:
        return "".join(f"{_START}{call.name}{_ARGUMENTS}{as_json(call.arguments)}" for call in calls)

    def calls(self, tools: Sequence[Tool], parallel: bool) -> Grammar:
        call_id = optional(_ID, Grammar(regex=_CALL_ID))
        options = (sequence(tool.name, call_id, _ARGUMENTS, tool.json_arguments()) for tool in tools)
        return repeat(sequence(_START, one_of(*options)), least=1, most=None if parallel else 1)
