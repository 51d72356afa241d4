"""Writes a schema out again in a plain form: one type to a subschema, and only keywords that the engine enforces.

The plain schema may allow less than the original, and never allows more.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any, NoReturn, Protocol

from kvbaton_engine.grammar.expressions import MAX_LITERAL, Expression, GrammarError
from kvbaton_engine.grammar.schema.document import Document
from kvbaton_engine.grammar.schema.shapes import Demands, Shape, Solver

Schema = dict[str, Any]

# An engine unrolls a count. A larger maximum is lowered to this, and a larger minimum is refused.
MAX_COUNTS = {"Length": 100_000, "Items": 2_000, "Properties": 2_000}
_MAX_SUBSCHEMAS = 5_000
_MAX_LISTED = 500  # properties of one object, or items of one tuple; the engines' work is quadratic in them
_MAX_EXACT = 2**53 - 1  # the engines hold numbers as doubles
_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_OWN_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": _NUMERIC,
}


@dataclass(frozen=True)
class String:
    patterns: list[Expression]  # each matches the whole string
    format: str | None
    shortest: int
    longest: int | None


@dataclass(frozen=True)
class Extras:
    """The properties that an object may have besides those that it lists."""

    by_pattern: list[tuple[Expression, Schema | None]]  # None: no such property
    others: Schema | None


class Dialect(Protocol):
    """The parts that each engine needs to be told in its own way. Each raises GrammarError for what it cannot do."""

    def string(self, string: String) -> Schema: ...

    def extras(self, extras: Extras, properties: dict[str, Schema | None]) -> Schema:
        """`properties` are those that the object lists; None for one that it forbids."""

    def number(self, schema: Schema) -> Schema: ...


def plain_schema(text: str, dialect: Dialect) -> Schema:
    document = Document(text)
    solver = Solver(document)
    if not solver.possible((document.root,)):
        raise GrammarError("no value can satisfy it")
    schema = _Writer(solver, dialect).write((document.root,))
    solver.check_one_ofs()
    return schema


class _Writer:
    def __init__(self, solver: Solver, dialect: Dialect) -> None:
        self._solver = solver
        self._dialect = dialect
        self._names: dict[Demands, str] = {}
        self._queue: list[Demands] = []

    def write(self, root: Demands) -> Schema:
        """Each subschema is a definition of its own, so nothing here recurses."""
        schema = self._reference(root)
        definitions = {}
        for demands in self._queue:  # grows as it goes
            options = [self._shape(shape) for shape in _intended(self._solver.shapes(demands))]
            definitions[self._names[demands]] = options[0] if len(options) == 1 else {"anyOf": options}
        return schema | {"$defs": definitions}

    def _reference(self, demands: Demands) -> Schema:
        if demands not in self._names:
            if len(self._names) == _MAX_SUBSCHEMAS:
                raise GrammarError(f"it has more than {_MAX_SUBSCHEMAS} subschemas")
            self._names[demands] = f"s{len(self._names)}"
            self._queue.append(demands)
        return {"$ref": f"#/$defs/{self._names[demands]}"}

    def _optional(self, demands: Demands) -> Schema | None:
        return self._reference(demands) if self._solver.possible(demands) else None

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
                return self._in_dialect(shape, self._dialect.number, _number(shape))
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
        by_pattern = [
            (solver.pattern(node, source, "patternProperties"), self._optional(solver.member(shape, None, source)))
            for node, source in patterned
        ]
        # Whoever lists properties and says nothing of others does not want a model to invent some.
        closed = (any(shape.all("properties")) or patterned) and not shape.all("additionalProperties")
        closed = closed and (patterned or low <= len(properties))
        extras = Extras(by_pattern, None if closed else self._optional(solver.member(shape, None)))
        is_open = extras.others is not None or any(schema for _, schema in by_pattern)

        schema: Schema = {"type": "object", "properties": properties, "required": required}
        schema |= self._in_dialect(shape, self._dialect.extras, extras, listed) if is_open else {}
        schema.setdefault("additionalProperties", False)
        if low > len(required):
            # A grammar cannot stop a model from writing one name twice, which would count once.
            if low > (len(required) + 1 if is_open else len(properties)):
                _refuse(shape, '"minProperties" can be met only with properties that the schema does not list')
            schema["minProperties"] = low
        if high is not None and (is_open or high < len(properties)):
            schema["maxProperties"] = high
        return schema

    def _array(self, shape: Shape) -> Schema:
        low, high = _counts(shape, "Items")
        if shape.tuple_length > _MAX_LISTED:
            _refuse(shape, f'"prefixItems" lists more than {_MAX_LISTED} items')
        items: list[Schema] = []
        for index in range(shape.tuple_length + 1):
            if index == high or not (item := self._optional(self._solver.item(shape, index))):
                return {"type": "array", "prefixItems": items, "items": False, "minItems": low}
            items.append(item)
        schema = {"type": "array", "prefixItems": items[:-1], "items": items[-1], "minItems": low}
        return schema if high is None else schema | {"maxItems": high}

    def _string(self, shape: Shape) -> Schema:
        sources = {node.keywords["pattern"]: node for node in shape.nodes if "pattern" in node.keywords}
        patterns = [self._solver.pattern(node, source, "pattern") for source, node in sources.items()]
        # To a validator a format is only a note, so one that we do not know is too. A pattern says it more exactly.
        known = None if patterns else next((name for name in shape.all("format") if name in _FORMATS), None)
        return self._in_dialect(shape, self._dialect.string, String(patterns, known, *_counts(shape, "Length")))

    def _in_dialect(self, shape: Shape, write: Callable[..., Schema], *args: object) -> Schema:
        try:
            return write(*args)
        except GrammarError as error:
            _refuse(shape, str(error))


def _intended(shapes: list[Shape]) -> list[Shape]:
    """A schema with `properties` and no `type` also allows a string or a number, but its author meant an object."""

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
    if step is not None and step != 1:
        if step > 2**31:
            _refuse(shape, '"multipleOf" is too large')
        schema["multipleOf"] = int(step) if whole else float(step)
    for word, inward in (("minimum", 1), ("maximum", -1)):
        bound, exclusive = shape.bound(word)
        if math.isinf(bound):
            continue
        if inward * bound >= _MAX_EXACT:
            _refuse(shape, f'"{word}" leaves only numbers that are too large to be exact')
        if abs(bound) > _MAX_EXACT:
            bound, exclusive = -inward * _MAX_EXACT, False
        if whole:
            bound = inward * (math.floor(inward * bound) + 1 if exclusive else math.ceil(inward * bound))
        else:
            bound = inward * _above(inward * bound, exclusive)
        schema[word] = bound
    return schema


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
