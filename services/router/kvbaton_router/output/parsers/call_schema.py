"""The JSON Schema of a valid tool call."""

from collections.abc import Mapping
from typing import Any

from kvbaton.errors import InvalidRequest

Tools = Mapping[str, Mapping[str, Any] | None]  # each function's name, and its `parameters` if it has any

# A schema with only these keywords gets no properties from elsewhere.
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$schema", "$id"}


def call_schema(tools: Tools, named: str | None, arguments_key: str) -> dict[str, Any]:
    """One call of the `named` tool, or of any tool if none is named."""
    if not tools:
        raise InvalidRequest("tool_choice asks for a call, but the request has no tools", param="tool_choice")
    if named is not None and named not in tools:
        raise InvalidRequest(f"tool_choice names {named!r}, which is not among the tools", param="tool_choice")
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, arguments_key: _arguments(index, name, parameters)},
            "required": ["name", arguments_key],
            "additionalProperties": False,
        }
        for index, (name, parameters) in enumerate(tools.items())
        if named in (None, name)
    ]
    return calls[0] if len(calls) == 1 else {"anyOf": calls}


def _arguments(index: int, name: str, parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    # An $id makes the schema a document of its own, so that its "#" and "#/$defs/..." keep their meaning in here.
    schema = {"$id": f"urn:kvbaton:tool:{index}", "type": "object", **(parameters or {"properties": {}})}
    if schema["type"] not in ("object", ["object"]):
        raise InvalidRequest(f"the parameters of tool {name!r} must be a schema of type object", param="tools")
    # An empty list of properties is how clients say that a function takes no arguments.
    if schema.get("properties") == {} and schema.keys() <= _PLAIN_OBJECT and not schema.get("required"):
        schema["additionalProperties"] = False
    return schema
