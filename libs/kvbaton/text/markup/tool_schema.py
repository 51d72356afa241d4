"""A tool's parameters as a grammar: whole for formats that write JSON, and taken apart for those with their own syntax.

Only common shapes of schema are taken apart. For any other value, the grammar asks for JSON in its place, which those
formats' parsers read too. So every format enforces all that the grammar engines can.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from kvbaton.errors import InvalidRequest
from kvbaton.text.markup.grammars import free, one_of, text
from kvbaton.v1.common_pb2 import Grammar

_ANY_OBJECT, _ANY_VALUE = '{"type":"object"}', "{}"
_DATA = ("const", "enum", "default", "examples")  # their values are not schemas
_NOTES = ("title", "description", "default", "examples")
_DEFINITIONS = ("$defs", "definitions")
_MAPS = ("properties", "patternProperties", *_DEFINITIONS)  # from names to schemas
_KEYWORDS_BY_TYPE = {
    "object": "properties required additionalProperties patternProperties propertyNames minProperties maxProperties "
    "dependencies dependentRequired dependentSchemas unevaluatedProperties",
    "array": "items prefixItems additionalItems unevaluatedItems contains minItems maxItems uniqueItems",
    "string": "pattern format minLength maxLength",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
}
_OWN_KEYWORDS = {name: frozenset(keywords.split()) for name, keywords in _KEYWORDS_BY_TYPE.items()}
_OWN_KEYWORDS["integer"] = _OWN_KEYWORDS["number"]
_TYPED_KEYWORDS = frozenset().union(*_OWN_KEYWORDS.values())
_GENERAL_KEYWORDS = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if"}
# References that mean something else, or nothing, once a subschema is a document of its own.
_FAR_REFERENCE = re.compile(r'"\$ref":"(?!#/(\$defs|definitions)/)|"\$(dynamic|recursive)Ref":')
_MOST_HOPS = 8  # from one reference to the next

# References can make a small schema spell out to a huge grammar. Past these sizes, a tool's arguments are JSON.
_BYTES_FOR_A_TOOL, _BYTES_FOR_ALL = 128 << 10, 768 << 10
_BYTES_FOR_A_SUBSCHEMA = 32


class Tool:
    def __init__(self, name: str, parameters: Mapping[str, Any] | None, strict: bool = False) -> None:
        """A schema that cannot be enforced is refused if the tool is `strict`. Otherwise any JSON will do."""
        self.name = name
        self.strict = strict
        schema = {"type": "object", **_without_nulls(parameters or {"properties": {}})}
        if schema["type"] not in ("object", ["object"]):
            if strict:
                raise InvalidRequest(f"the parameters of tool {name!r} must be a schema of type object", param="tools")
            schema = {"type": "object"}
        # An empty list of properties is how clients say that a function takes no arguments.
        if {"required": [], **_keywords(schema)} == {"type": "object", "properties": {}, "required": []}:
            schema["additionalProperties"] = False
        self.parameters = schema

    def json_arguments(self) -> Grammar:
        if not self.strict:
            return Grammar(json_schema=_compact(self.parameters), fallback_schema=_ANY_OBJECT, lenient=True)
        # An error gives a path into the schema. Nesting the schema under the tool's name puts that name in the path.
        key = self.name.replace("/", ".")
        own_id = dict.fromkeys(("$id", "id"), "urn:kvbaton:tool")  # keeps the meaning of "#"; draft 4 reads `id`
        named = {"$ref": f"#/$defs/{key}", "$defs": {key: own_id | self.parameters}}
        return Grammar(json_schema=_compact(named), lenient=True)

    def parameter(self, name: str) -> "Schema":
        properties = self.parameters.get("properties")
        return Schema(properties.get(name) if isinstance(properties, dict) else None, self, _Room(sys.maxsize))

    @cached_property
    def can_be_taken_apart(self) -> bool:
        spelled = _compact(self.parameters)
        return not _FAR_REFERENCE.search(spelled) and spelled.count('"$id":') == ("$id" in self.parameters)


class _OutOfRoom(Exception):
    pass


class _Room:
    def __init__(self, size: int) -> None:
        self.left = size

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise _OutOfRoom


class Member(NamedTuple):
    name: str
    schema: "Schema"
    required: bool


class Schema:
    """One subschema of a tool's. A method that gives a shape returns None if the subschema is not just that shape."""

    def __init__(self, body: Any, tool: Tool, room: _Room) -> None:
        room.spend(_BYTES_FOR_A_SUBSCHEMA)
        self._body, self._tool, self._room = body, tool, room
        self._keywords = _keywords(body)
        with suppress(LookupError, TypeError, ValueError, AttributeError):  # a broken reference is the engine's to name
            for _ in range(_MOST_HOPS):
                if self._keywords.keys() == {"$ref"}:
                    _, section, name = self._keywords["$ref"].split("/")
                    self._keywords = _keywords(tool.parameters[section][name])

    def json(self) -> Grammar:
        body, root = self._body, self._tool.parameters
        if isinstance(body, dict):
            shared = ("$schema", *_DEFINITIONS) if '"$ref":' in _compact(body) else ("$schema",)
            body = {key: value for key, value in body.items() if key not in _NOTES}
            body |= {key: root[key] for key in shared if key in root}
        self._room.spend(len(schema := _compact(body)))
        return Grammar(json_schema=schema, fallback_schema="" if self._tool.strict else _ANY_VALUE, lenient=True)

    def options(self) -> list["Schema"]:
        """The sides of a union, such as a string and null. Any other schema is its own only option."""
        keywords = self._keywords
        if keywords.keys() == {"anyOf"} and isinstance(keywords["anyOf"], list) and keywords["anyOf"]:
            return [self._part(option) for option in keywords["anyOf"]]
        types, values = keywords.get("type"), keywords.get("enum")
        if types in (["string", "null"], ["null", "string"]) and isinstance(values, list) and None in values:
            strings = keywords | {"type": "string", "enum": [value for value in values if value is not None]}
            return [self._part(strings), self._part({"type": "null"})] if len(keywords) == 2 else [self]
        if isinstance(types, list) and types and keywords.keys() & _GENERAL_KEYWORDS == {"type"}:
            return [self._part(keywords | {"type": name}) for name in types]
        return [self]

    def is_any(self, type_name: str) -> bool:
        return self._keywords == {"type": type_name}

    def python_constants(self) -> list[str]:
        """The Python constants (True, False, None) that the schema allows."""
        words = {"boolean": ["True", "False"], "null": ["None"]}
        return [word for option in self.options() for name in words if option.is_any(name) for word in words[name]]

    def bare_string(self, end: str) -> Grammar | None:
        """A string with no quotes or escapes, which the tag `end` follows."""
        keywords = self._keywords
        if keywords in ({"type": "string"}, {"type": "string", "minLength": 0}):
            return free([end])
        if keywords == {"type": "string", "minLength": 1}:
            return free([end], not_starting_with=[end[:-1]])
        if keywords.get("type", "string") != "string" or keywords.keys() - {"type"} not in ({"enum"}, {"const"}):
            return None
        values = keywords.get("enum", [keywords.get("const")])
        if isinstance(values, list) and values and all(isinstance(v, str) and not {*v} & {"<", "\n"} for v in values):
            return one_of(*map(text, values))
        return None

    def members(self, writable_name: re.Pattern[str]) -> list[Member] | None:
        """An object's properties. Others that it may allow are left out."""
        keywords = self._keywords
        properties, required = keywords.get("properties"), keywords.get("required", [])
        if not (
            keywords.get("type") == "object"
            and keywords.keys() <= {"type", "properties", "required", "additionalProperties"}
            and isinstance(properties, dict)
            and (properties or keywords.get("additionalProperties") is False)
            and all(map(writable_name.fullmatch, properties))
            and isinstance(required, list)
            and all(isinstance(name, str) and properties.get(name, False) is not False for name in required)
        ):
            return None
        needed = set(required)
        return [
            Member(name, self._part(body), name in needed) for name, body in properties.items() if body is not False
        ]

    def items(self) -> tuple["Schema", bool] | None:
        """An array's items, and whether it needs one."""
        keywords = self._keywords
        is_plain = keywords.get("type") == "array" and keywords.keys() <= {"type", "items", "minItems"}
        if is_plain and isinstance(keywords.get("items"), dict) and keywords.get("minItems", 0) in (0, 1):
            return self._part(keywords["items"]), bool(keywords.get("minItems"))
        return None

    def _part(self, body: Any) -> "Schema":
        return Schema(body, self._tool, self._room)


def in_own_syntax(
    tools: Iterable[Tool], spell: Callable[[Schema], Grammar | None]
) -> Iterator[tuple[Tool, Grammar | None]]:
    """Each tool with the grammar that `spell` makes of its parameters, or with None if they must be written as JSON."""
    left = _BYTES_FOR_ALL
    for tool in tools:
        room, grammar = _Room(size := min(left, _BYTES_FOR_A_TOOL)), None
        with suppress(_OutOfRoom):
            if tool.can_be_taken_apart and (spelled := spell(Schema(tool.parameters, tool, room))) is not None:
                room.spend(spelled.ByteSize())
                grammar = spelled
        left -= size - max(room.left, 0)
        yield tool, grammar


def _keywords(body: Any) -> dict[str, Any]:
    """The schema's keywords that constrain a value."""
    if not isinstance(body, dict):
        return {} if body is True else {"not": {}}
    own = _OWN_KEYWORDS.get(kind, frozenset()) if isinstance(kind := body.get("type"), str) else _TYPED_KEYWORDS
    return {key: value for key, value in body.items() if key in _GENERAL_KEYWORDS or key in own}


def _without_nulls(schema: Any, is_map: bool = False) -> Any:
    """Drops keywords set to null, as some clients write unused ones. With `is_map`, the keys are not keywords."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _DATA and not is_map:
            kept[key] = value
        elif value is not None:
            kept[key] = _without_nulls(value, is_map=key in _MAPS and not is_map)
    return kept


def _compact(schema: Any) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
