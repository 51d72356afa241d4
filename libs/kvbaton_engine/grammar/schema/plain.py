"""Writes a schema out again for the engines' readers, with one type to a subschema and only keywords that they enforce.

The plain schema may allow less than the original, and never allows more.
"""

import math
import re
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any, Literal, NoReturn

from kvbaton_engine.grammar.expressions import MAX_LITERAL, GrammarError, as_regex, nested_counts
from kvbaton_engine.grammar.schema.document import Document, Node
from kvbaton_engine.grammar.schema.shapes import Demands, Shape, Solver

Schema = dict[str, Any]

# llguidance has no short escape for these, and would leave them out of a text that has them.
UNWRITABLE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
# An engine unrolls a count. A larger maximum is lowered to this, and a larger minimum is refused.
MAX_COUNTS = {"Length": 100_000, "Items": 2_000, "Properties": 2_000}
NESTED_COUNTS = "x-nested-counts"  # our own keyword: the regex of the largest in each pattern, and its place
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
        self._nested_counts: dict[str, str] = {}

    def write(self, root: Demands) -> Schema:
        """Each subschema is a definition of its own, so nothing here recurses."""
        schema = self._reference(root)
        definitions = {}
        for demands in self._queue:  # grows as it goes
            options = [self._shape(shape) for shape in _intended(self._solver.shapes(demands))]
            place = {"$comment": demands[-1].path if demands else "#"}  # for an engine's errors
            definitions[self._names[demands]] = place | (options[0] if len(options) == 1 else {"anyOf": options})
        return schema | {"$defs": definitions} | ({NESTED_COUNTS: self._nested_counts} if self._nested_counts else {})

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
        by_pattern = {
            self._pattern(node, source, "patternProperties"): self._optional(solver.member(shape, None, source))
            for node, source in patterned
        }
        if len(by_pattern) < len({source for _, source in patterned}):
            _refuse(shape, '"patternProperties" has patterns that overlap')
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
        shortest, longest = _counts(shape, "Length")
        schema: Schema = {"type": "string", "minLength": shortest or None, "maxLength": longest}
        if sources:
            schema["allOf"] = [{"pattern": self._pattern(node, source, "pattern")} for source, node in sources.items()]
        else:
            # To a validator a format is only a note, so one that we do not know is too. A pattern says it more exactly.
            schema["format"] = next((name for name in shape.all("format") if name in _FORMATS), None)
        return {key: value for key, value in schema.items() if value is not None}

    def _pattern(self, node: Node, source: str, keyword: str) -> str:
        pattern = self._solver.pattern(node, source, keyword)
        for part in nested_counts([pattern])[:1]:
            self._nested_counts[as_regex(part)] = node.path
        return as_regex(pattern, without=UNWRITABLE.pattern)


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
