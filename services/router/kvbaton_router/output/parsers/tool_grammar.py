"""The grammar that makes any model call a tool, in the format that `ToolFormat.FORCED` reads."""

import json
from collections.abc import Mapping
from typing import Any

from kvbaton.errors import InvalidRequest
from kvbaton.v1.common_pb2 import Grammar

# A schema with only these keywords gets no properties from elsewhere.
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$schema", "$id"}


def tool_grammar(tools: Mapping[str, Mapping[str, Any] | None], *, named: str | None, parallel: bool) -> Grammar:
    """`tools` maps each function's name to its `parameters`, if it has any.

    With `named`, the answer is one call of that tool. Without, it is a call of any tool, or several if `parallel`.
    """
    if not tools:
        raise InvalidRequest("tool_choice asks for a call, but the request has no tools", param="tool_choice")
    if named is not None and named not in tools:
        raise InvalidRequest(f"tool_choice names {named!r}, which is not among the tools", param="tool_choice")
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": _arguments(index, name, parameters)},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, (name, parameters) in enumerate(tools.items())
        if named in (None, name)
    ]
    schema: dict[str, Any] = calls[0] if len(calls) == 1 else {"anyOf": calls}
    if parallel and named is None:
        schema = {"type": "array", "items": schema, "minItems": 1}
    return Grammar(json_schema=json.dumps(schema))


def _arguments(index: int, name: str, parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    # An $id makes the schema a document of its own, so that its "#" and "#/$defs/..." keep their meaning in here.
    schema = {"$id": f"urn:kvbaton:tool:{index}", "type": "object", **(parameters or {"properties": {}})}
    if schema["type"] not in ("object", ["object"]):
        raise InvalidRequest(f"the parameters of tool {name!r} must be a schema of type object", param="tools")
    # An empty list of properties is how clients say that a function takes no arguments.
    if schema.get("properties") == {} and schema.keys() <= _PLAIN_OBJECT and not schema.get("required"):
        schema["additionalProperties"] = False
    return schema
