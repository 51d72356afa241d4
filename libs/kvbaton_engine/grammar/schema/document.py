"""Reads a JSON Schema of any draft from 4 on: checks its keywords, and follows its references."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn
from urllib.parse import unquote, urljoin

import orjson

from kvbaton_engine.grammar.expressions import GrammarError

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_MAX_DEPTH = 128


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value == int(value)


_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# The keywords that we enforce, each with the test of its value. Subschemas are tested when they are read.
_KEYWORDS: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: all(name in TYPES for name in (value if isinstance(value, list) else [value])),
    "required": lambda value: isinstance(value, list) and all(isinstance(name, str) for name in value),
    "multipleOf": lambda value: type(value) in (int, float) and value > 0,
    "const": lambda value: True,
    "uniqueItems": _is(bool),
    "items": _is(dict, bool, list),
    **dict.fromkeys(("additionalItems", "additionalProperties", "propertyNames"), _is(dict, bool)),
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf", "prefixItems"), _is(list)),
    **dict.fromkeys(("properties", "patternProperties"), _is(dict)),
    **dict.fromkeys(("$ref", "pattern", "format"), _is(str)),
    **dict.fromkeys(("minimum", "maximum"), _is(int, float)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _is(int, float, bool)),
    **dict.fromkeys(_COUNTS, _is_count),
}
# The other keywords that a validator enforces, each with the values at which it asks for nothing.
# Any keyword in neither table is an annotation.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("not", "if", "contains", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("extends", "disallow", "divisibleBy"), ()),
}
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")


@dataclass(eq=False)
class _Resource:
    """What "#" means: the whole document, or a part with an $id of its own."""

    uri: str
    path: str
    body: Any
    old_draft: bool  # 7 or before, where $ref overrides the keywords beside it
    anchors: dict[str, tuple[Any, str]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Node:
    """One subschema. There is one for each place in the document, so they compare by identity."""

    keywords: dict[str, Any]  # only those that we enforce
    path: str  # a JSON pointer, for messages

    def refuse(self, problem: str) -> NoReturn:
        raise GrammarError(f"{problem} (at {self.path})")


class Document:
    def __init__(self, text: str) -> None:
        try:
            body = orjson.loads(text)
        except orjson.JSONDecodeError as error:
            raise GrammarError(f"it is not valid JSON: {error}") from None
        self._resources: dict[str, _Resource] = {}
        self._homes: dict[int, _Resource] = {}  # by the id() of each object in the document
        self._nodes: dict[int, Node] = {}
        self._bases: dict[Node, _Resource] = {}
        self._resources[""] = top = _Resource("", "#", body, old_draft=False)
        self._index(body, top, "#", 0, is_map=False)
        self.root = self._node(body, "#")

    def child(self, node: Node, keyword: str, key: str | int | None = None) -> Node:
        value = node.keywords[keyword]
        if key is None:
            return self._node(value, f"{node.path}/{keyword}")
        return self._node(value[key], f"{node.path}/{keyword}/{key}")

    def children(self, node: Node, keyword: str) -> list[Node]:
        return [self.child(node, keyword, i) for i in range(len(node.keywords.get(keyword, ())))]

    def target(self, node: Node) -> Node:
        """Where the node's $ref leads. Nothing is ever fetched."""
        reference, base = node.keywords["$ref"], self._bases[node]
        uri, _, fragment = reference.partition("#")
        resource = self._resources.get(_join(base.uri, uri)) if uri else base
        if resource is None:
            node.refuse(f'"$ref" names {reference!r}, which is outside this schema')
        fragment, value = unquote(fragment), resource.body
        try:
            if fragment and not fragment.startswith("/"):
                return self._node(*resource.anchors[fragment])
            for step in fragment.split("/")[1:]:
                value = value[int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            node.refuse(f'"$ref" names {reference!r}, which does not exist')
        return self._node(value, resource.path + fragment)

    def _index(self, value: Any, resource: _Resource, path: str, depth: int, *, is_map: bool) -> None:
        """Finds each $id and anchor. In a map, such as `properties`, the keys are names and not keywords."""
        if depth > _MAX_DEPTH:
            raise GrammarError(f"it nests more than {_MAX_DEPTH} deep")
        if isinstance(value, list):
            for i, item in enumerate(value):
                self._index(item, resource, f"{path}/{i}", depth + 1, is_map=False)
        elif isinstance(value, dict):
            self._homes[id(value)] = resource = resource if is_map else self._enter(value, resource, path)
            for key, item in value.items():
                if is_map or key not in _DATA:
                    self._index(item, resource, f"{path}/{key}", depth + 1, is_map=not is_map and key in _SCHEMA_MAPS)
                elif _depth(item) > _MAX_DEPTH - depth:
                    raise GrammarError(f"it nests more than {_MAX_DEPTH} deep")

    def _enter(self, schema: dict[str, Any], resource: _Resource, path: str) -> _Resource:
        draft = str(schema.get("$schema", ""))
        name = schema.get("id" if "draft-04" in draft else "$id")
        uri, _, anchor = name.partition("#") if isinstance(name, str) else ("", "", "")
        old_draft = "draft-0" in draft if draft else resource.old_draft
        if path == "#" or (uri and not (resource.old_draft and "$ref" in schema)):
            resource = _Resource(_join(resource.uri, uri), path, schema, old_draft)
            self._resources.setdefault(resource.uri, resource)
        if anchor := schema.get("$anchor", anchor):
            resource.anchors[str(anchor)] = (schema, path)
        return resource

    def _node(self, schema: Any, path: str) -> Node:
        if id(schema) not in self._nodes:
            if isinstance(schema, dict):
                base = self._homes.get(id(schema), self._resources[""])
                node = _checked(schema, path, base.old_draft)
                self._bases[node] = base
            elif isinstance(schema, bool):
                node = Node({} if schema else {"enum": []}, path)
            else:
                raise GrammarError(f"a schema must be an object or a boolean (at {path})")
            self._nodes[id(schema)] = node
        return self._nodes[id(schema)]


def _checked(schema: dict[str, Any], path: str, old_draft: bool) -> Node:
    if old_draft and "$ref" in schema:
        schema = {"$ref": schema["$ref"]}
    if schema.get("not") in ({}, True):  # how some generators spell `false`
        return Node({"enum": []}, path)
    node = Node({key: value for key, value in schema.items() if key in _KEYWORDS}, path)
    for key, value in schema.items():
        if key in _KEYWORDS and not _KEYWORDS[key](value):
            node.refuse(f'"{key}" has a value that JSON Schema does not allow')
        if key in _UNSUPPORTED and value not in _UNSUPPORTED[key]:
            node.refuse(f'the keyword "{key}" is not supported')
    # Writing the tag of a tagged union only narrows the schema, and is what keeps its branches apart.
    discriminator = schema.get("discriminator") if "oneOf" in schema else None
    if isinstance(discriminator, dict) and isinstance(tag := discriminator.get("propertyName"), str):
        node.keywords["required"] = list(dict.fromkeys([*schema.get("required", ()), tag]))
    return node


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, items), default=0)


def _join(base: str, uri: str) -> str:
    try:
        return urljoin(base, uri)
    except ValueError:
        raise GrammarError(f"{uri!r} is not a valid URI") from None
