"""Writes a schema out again for the engines' readers, with one type to a subschema and only keywords that they enforce.

The plain schema may allow less than the original, and never allows more. It has a few keywords of our own:

- A string's `patterns` and `formats` are lists, all of which must hold.
- An object's `propertyNames` is a list of string schemas, of which one must hold.
- `itemValues` lists all that the items of an array with `uniqueItems` can be, where those are few.
"""

import itertools
import math
from decimal import ROUND_CEILING, Context, Decimal
from fractions import Fraction
from typing import Any, Literal, NoReturn

from kvbaton_engine.grammar.expressions import MAX_LITERAL, GrammarError
from kvbaton_engine.grammar.schema.document import Document
from kvbaton_engine.grammar.schema.formats import FORMATS
from kvbaton_engine.grammar.schema.shapes import Demands, Shape, Solver, decimal, identity

Schema = dict[str, Any]

# What a number with no bounds may be. With a longer exponent, it could read as infinity.
ANY_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE](-[0-9]{1,3}|\+?[0-9]{1,2}))?"
# An engine unrolls a count. A larger maximum is lowered to this, and a larger minimum is refused.
MAX_COUNTS = {"Length": 100_000, "Items": 2_000, "Properties": 2_000}
_MAX_SUBSCHEMAS = 5_000
_MAX_LISTED = 500  # properties of one object, or items of one tuple; the engines' work is quadratic in them
_MAX_EXACT = 2**53 - 1  # the engines hold numbers as doubles
# Of a multipleOf. llguidance works out remainders in 32 bits, and has a state for each.
_MAX_STEP_DECIMALS = 8
_MAX_STEP = 2**20  # with its point left out
# How pydantic 2.12's patterns for Decimal start. Some lack a final $, and so allow text that pydantic then rejects.
_PYDANTIC_DECIMAL = "^(?!^[-+.]*$)[+-]?0*"
_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_OWN_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": _NUMERIC,
}


def plain_schema(text: str) -> Schema:
    document = Document(text)
    solver = Solver(document)
    if not solver.possible((document.root,)):
        raise GrammarError("no value can satisfy it")
    schema = _Writer(solver).write((document.root,))
    solver.check_one_ofs()
    return schema


class _Writer:
    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        self._names: dict[Demands, str] = {}
        self._queue: list[Demands] = []

    def write(self, root: Demands) -> Schema:
        """Each subschema is a definition of its own, so nothing here recurses."""
        schema = self._reference(root)
        definitions = {}
        for demands in self._queue:  # grows as it goes
            options = [self._shape(shape) for shape in _intended(self._solver.shapes(demands))]
            place = {"$comment": demands[-1].path if demands else "#"}  # for an engine's errors
            definitions[self._names[demands]] = place | (options[0] if len(options) == 1 else {"anyOf": options})
        return schema | {"$defs": definitions}

    def _reference(self, demands: Demands) -> Schema:
        if demands not in self._names:
            if len(self._names) == _MAX_SUBSCHEMAS:
                raise GrammarError(f"it has more than {_MAX_SUBSCHEMAS} subschemas")
            self._names[demands] = f"s{len(self._names)}"
            self._queue.append(demands)
        return {"$ref": f"#/$defs/{self._names[demands]}"}

    def _optional(self, demands: Demands) -> Schema | Literal[False]:
        return self._solver.possible(demands) and self._reference(demands)

    def _shape(self, shape: Shape) -> Schema:
        if shape.values is not None:
            if not _exact(shape.values):
                _refuse(shape, '"enum" or "const" has a number with too many digits to be exact')
            if any(len(str(value)) > MAX_LITERAL for value in shape.values):
                _refuse(shape, f'"enum" or "const" has a value of more than {MAX_LITERAL} characters')
            return {"enum": shape.values}
        match shape.type:
            case "object":
                return self._object(shape)
            case "array":
                return self._array(shape)
            case "string":
                return self._string(shape)
            case "number" | "integer":
                return _number(shape)
        return {"type": shape.type}

    def _object(self, shape: Shape) -> Schema:
        solver, required = self._solver, shape.required
        names = list(dict.fromkeys([*(name for named in shape.all("properties") for name in named), *required]))
        if len(names) > _MAX_LISTED:
            _refuse(shape, f'"properties" and "required" name more than {_MAX_LISTED} properties')
        listed = {name: self._optional(solver.member(shape, name)) for name in names}
        properties = {name: schema for name, schema in listed.items() if schema}
        low, high = _counts(shape, "Properties")

        patterned = [(node, source) for node in shape.nodes for source in node.keywords.get("patternProperties", ())]
        for node, source in patterned:
            solver.pattern(node, source, "patternProperties")
        by_pattern = {source: self._optional(solver.member(shape, None, source)) for _, source in patterned}
        # Whoever lists properties and says nothing of others does not want a model to invent some.
        closed = (any(shape.all("properties")) or patterned) and not shape.all("additionalProperties")
        closed = closed and (patterned or low <= len(properties))
        others = False if closed else self._optional(solver.member(shape, None))
        is_open = bool(others) or any(by_pattern.values())

        # An open object must list a forbidden property, or it could come as one of the others.
        schema: Schema = {"type": "object", "properties": listed if is_open else properties, "required": required}
        schema["additionalProperties"] = others
        if is_open and by_pattern:
            schema["patternProperties"] = by_pattern
        if is_open and (keys := self._keys(shape)) is not None:
            schema["propertyNames"] = keys
        if low > len(required):
            if not is_open and low > len(properties):
                _refuse(shape, '"minProperties" asks for more properties than the object can have')
            schema["minProperties"] = low
        if high is not None and (is_open or high < len(properties)):
            schema["maxProperties"] = high
        return schema

    def _keys(self, shape: Shape) -> list[Schema] | None:
        """The string schemas that an object's keys may fit, or None if a key may be any string."""
        keys = [self._shape(key) for key in self._solver.shapes(self._solver.names(shape)) if key.type == "string"]
        return None if {"type": "string"} in keys else keys

    def _array(self, shape: Shape) -> Schema:
        low, high = _counts(shape, "Items")
        length = shape.tuple_length
        if length > _MAX_LISTED:
            _refuse(shape, f'"prefixItems" lists more than {_MAX_LISTED} items')
        # Whoever lists a tuple's items, and says nothing of its length or of other items, wants just those.
        is_bare_tuple = length and not shape.all("minItems") and high is None
        if is_bare_tuple and not self._solver.item(shape, length):
            high = length
        items: list[Schema] = []
        while len(items) <= length and len(items) != high:
            if not (item := self._optional(self._solver.item(shape, len(items)))):
                break
            items.append(item)
        if is_bare_tuple:
            low = min(length, len(items))
        rest = items.pop() if len(items) > length else False
        schema = {"type": "array", "prefixItems": items, "items": rest, "minItems": low}
        if rest and high is not None:
            schema["maxItems"] = high
        if any(shape.all("uniqueItems")) and (rest or len(items) > 1):
            schema |= self._uniqueness(shape, low)
        return schema

    def _uniqueness(self, shape: Shape, low: int) -> Schema:
        if shape.tuple_length:
            _refuse(shape, '"uniqueItems" is not supported in a tuple')
        options = list(map(_values, _intended(self._solver.shapes(self._solver.item(shape, 0)))))
        if None in options:
            return {"uniqueItems": True}
        values = {identity(value): value for option in options for value in option or ()}
        if low > len(values):
            _refuse(shape, f'"minItems" and "uniqueItems" ask for {low} values, of the {len(values)} that there are')
        return {"uniqueItems": True, "itemValues": list(values.values())}

    def _string(self, shape: Shape) -> Schema:
        sources = {node.keywords["pattern"]: node for node in shape.nodes if "pattern" in node.keywords}
        for source, node in sources.items():
            self._solver.pattern(node, source, "pattern")
        patterns = [source + "$" if source.startswith(_PYDANTIC_DECIMAL) else source for source in sources]
        # To a validator, a format that it does not know is only a note.
        formats = [name for name in dict.fromkeys(shape.all("format")) if name in FORMATS]
        shortest, longest = _counts(shape, "Length")
        limits = {"minLength": shortest, "patterns": patterns, "formats": formats}
        schema: Schema = {"type": "string"} | {key: value for key, value in limits.items() if value}
        return schema if longest is None else schema | {"maxLength": longest}


def _values(shape: Shape) -> list[Any] | None:
    """All the values that have this shape, if they are few and easy to list."""
    if shape.values is not None:
        return shape.values
    if shape.type in ("boolean", "null"):
        return [True, False] if shape.type == "boolean" else [None]
    if shape.type == "integer" and (number := _number(shape)).keys() >= {"minimum", "maximum"}:
        values = range(number["minimum"], number["maximum"] + 1, number.get("multipleOf", 1))
        return list(values) if len(values) <= MAX_COUNTS["Items"] else None
    return None


def _intended(shapes: list[Shape]) -> list[Shape]:
    """Drops the shapes that the schema's author is unlikely to have meant.

    A schema with `properties` and no `type` also allows a string or a number, but its author meant an object.
    """

    def described(shape: Shape) -> bool:
        return any(map(shape.all, ["type", "enum", "const", *_OWN_KEYWORDS.get(shape.type, ())]))

    meant = {shape.nodes for shape in shapes if described(shape)}
    return [shape for shape in shapes if described(shape) or shape.nodes not in meant]


def _counts(shape: Shape, noun: str) -> tuple[int, int | None]:
    low, high = shape.counts(noun)
    if low > MAX_COUNTS[noun]:
        _refuse(shape, f'"min{noun}" is over the limit of {MAX_COUNTS[noun]}')
    return low, None if math.isinf(high) else int(min(high, MAX_COUNTS[noun]))


def _number(shape: Shape) -> Schema:
    step = shape.step
    whole = step is not None and step.denominator == 1
    schema: Schema = {"type": "integer" if whole else "number"}
    largest = _MAX_EXACT
    if step is not None and step != 1:
        if decimals := _decimals(shape, step):
            largest = 10 ** (15 - decimals) - 1  # a double holds 15 digits
        schema["multipleOf"] = int(step) if whole else float(step)
    for word, inward in (("minimum", 1), ("maximum", -1)):
        bound, exclusive = shape.bound(word)
        if math.isinf(bound) and largest == _MAX_EXACT:
            continue
        if inward * bound >= largest:
            _refuse(shape, f'"{word}" leaves only numbers that are too large to be exact')
        if abs(bound) > largest:
            bound, exclusive = -inward * largest, False
        if step is None:
            schema[word] = inward * _above(inward * bound, exclusive)
        else:
            steps = inward * decimal(bound) / step
            multiple = inward * step * (math.floor(steps) + 1 if exclusive else math.ceil(steps))
            schema[word] = int(multiple) if whole else float(multiple)
    return schema


def _decimals(shape: Shape, step: Fraction) -> int:
    """How many digits a step has after its point."""
    decimals = next(count for count in itertools.count() if (step * 10**count).denominator == 1)
    if decimals > _MAX_STEP_DECIMALS or step * 10**decimals > _MAX_STEP:
        _refuse(shape, '"multipleOf" has too many digits')
    return decimals


def _above(bound: float, exclusive: bool) -> float:
    """An inclusive bound of at most 15 digits, which an engine reads exactly.

    Under an exclusive one, a model could write digits so close to it that they read as the bound itself.
    """
    digits = Context(prec=15, rounding=ROUND_CEILING)
    if not exclusive:
        return float(digits.plus(Decimal(repr(bound))))
    return float(digits.next_plus(Decimal(repr(bound)))) if bound else 1e-22


def _exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_exact, value.values() if isinstance(value, dict) else value))
    if type(value) not in (int, float):
        return True
    _, digits, exponent = Decimal(repr(value)).normalize().as_tuple()
    return max(abs(value), int("".join(map(str, digits)))) <= _MAX_EXACT and int(exponent) >= -22


def _refuse(shape: Shape, problem: str) -> NoReturn:
    shape.nodes[-1].refuse(problem)
