"""Works out which values satisfy several subschemas at once, with $ref, allOf, anyOf and oneOf multiplied out.

All here is exact, or errs towards "some value might fit". That makes it safe to prove by it that the options of a
oneOf cannot overlap, and so to treat the oneOf as an anyOf, which a grammar can express.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations
from typing import Any

from kvbaton_engine.grammar.expressions import GrammarError, blaming
from kvbaton_engine.grammar.llguidance_api import Recognizer
from kvbaton_engine.grammar.regex import parse_regex
from kvbaton_engine.grammar.schema.document import TYPES, Document, Node
from kvbaton_engine.grammar.terminals import Terminals

_MAX_WORK = 200_000  # about a second
_WORK_OF_A_PATTERN = 20
_MAX_HOPS = 32
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}
_PYTHON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}

# Subschemas that must all hold. With none, any value fits.
Demands = tuple[Node, ...]
_NO_VALUE = Node({"enum": []}, "#")


@dataclass(frozen=True)
class Shape:
    """Values of one type, under the nodes' own keywords: their combiners have been dealt with."""

    type: str
    nodes: Demands
    values: list[Any] | None  # if enum or const lists them

    def all(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self.nodes if keyword in node.keywords]

    def counts(self, noun: str) -> tuple[int, float]:
        """The bounds on Length, Items or Properties."""
        return int(max(self.all(f"min{noun}"), default=0)), min(self.all(f"max{noun}"), default=math.inf)

    def bound(self, word: str) -> tuple[float, bool]:
        """The tightest "minimum" or "maximum", and whether it is exclusive."""
        sign = 1 if word == "minimum" else -1
        bounds = [(-math.inf, False)]
        for node in self.nodes:
            exclusive = node.keywords.get(f"exclusive{word.title()}", False)
            if word in node.keywords:
                bounds.append((sign * node.keywords[word], exclusive is True))  # draft 4 has a flag there
            if not isinstance(exclusive, bool):
                bounds.append((sign * exclusive, True))
        value, exclusive = max(bounds)
        return sign * value, exclusive

    def within_bounds(self, number: float) -> bool:
        (low, above), (high, below) = self.bound("minimum"), self.bound("maximum")
        return (number > low if above else number >= low) and (number < high if below else number <= high)

    @property
    def step(self) -> Fraction | None:
        """What every value is a multiple of."""
        steps = [decimal(step) for step in self.all("multipleOf")] + [Fraction(1)] * (self.type == "integer")
        if not steps:
            return None
        return Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.all("required") for name in names))

    @property
    def tuple_length(self) -> int:
        return max((len(s) for s in self.all("prefixItems") + self.all("items") if isinstance(s, list)), default=0)


class Solver:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._work = 0
        self._ways: dict[Node, list[Demands]] = {}
        self._shapes: dict[Demands, list[Shape]] = {}
        self._possible: dict[Demands, bool] = {}
        self._patterns: dict[str, Recognizer] = {}
        self._one_ofs: list[Node] = []

    def shapes(self, demands: Demands) -> list[Shape]:
        """The shapes that a value which meets these demands might have."""
        return [shape for shape in self._candidates(demands) if all(map(self.possible, self._needs(shape)))]

    def possible(self, demands: Demands) -> bool:
        """Whether some value might meet these demands. None does if it would have to contain itself without end."""
        if demands not in self._possible:
            needs: dict[Demands, list[list[Demands]]] = {}
            unseen = [demands]
            while unseen:
                if (current := unseen.pop()) not in needs and current not in self._possible:
                    needs[current] = [self._needs(shape) for shape in self._candidates(current)]
                    unseen += [need for shape_needs in needs[current] for need in shape_needs]
            self._possible |= dict.fromkeys(needs, False)
            changed = True
            while changed:
                changed = False
                for current in reversed(list(needs)):
                    self._spend(1)
                    if any(all(self._possible[need] for need in shape_needs) for shape_needs in needs[current]):
                        self._possible[current] = changed = True
                        del needs[current]
        return self._possible[demands]

    def check_one_ofs(self) -> None:
        """Refuses any oneOf met so far, unless no value can fit two of its options."""
        for node in self._one_ofs:  # grows as it goes
            context = Node({k: v for k, v in node.keywords.items() if k not in _COMBINERS}, node.path)
            for pair in combinations(self._document.children(node, "oneOf"), 2):
                if self.possible((context, *pair)):
                    node.refuse('"oneOf" is supported only where no value can fit two options; "anyOf" always is')

    def pattern(self, node: Node, source: str, keyword: str) -> Recognizer:
        """A recognizer of the texts in which the regex `source` finds a match."""
        if source not in self._patterns:
            self._spend(_WORK_OF_A_PATTERN + len(source))
            with blaming(node.path, keyword):
                terminals = Terminals(in_json=False)
                start = terminals.containing(parse_regex(source))
                self._patterns[source] = Recognizer(f"start: {start}\n{terminals.definitions()}")
        return self._patterns[source]

    def names(self, shape: Shape) -> Demands:
        """What an object asks of its keys."""
        keyed = (node for node in shape.nodes if "propertyNames" in node.keywords)
        return _distinct(self._document.child(node, "propertyNames") for node in keyed)

    def member(self, shape: Shape, name: str | None, pattern: str | None = None) -> Demands:
        """What an object asks of property `name`. With None, of one that it does not list, matching only `pattern`."""
        if name is not None and (names := self.names(shape)) and not self._satisfies(name, names):
            return (_NO_VALUE,)
        demands = []
        for node in shape.nodes:
            own = [
                self._document.child(node, "patternProperties", source)
                for source in node.keywords.get("patternProperties", ())
                if (source == pattern if name is None else self._search(node, source, name, "patternProperties"))
            ]
            if name in node.keywords.get("properties", ()):
                own.insert(0, self._document.child(node, "properties", name))
            if not own and "additionalProperties" in node.keywords:
                own.append(self._document.child(node, "additionalProperties"))
            demands += own
        return _distinct(demands)

    def item(self, shape: Shape, index: int) -> Demands:
        demands = []
        for node in shape.nodes:
            old_style = isinstance(node.keywords.get("items"), list)
            prefix, rest = ("items", "additionalItems") if old_style else ("prefixItems", "items")
            if index < len(node.keywords.get(prefix, ())):
                demands.append(self._document.child(node, prefix, index))
            elif rest in node.keywords:
                demands.append(self._document.child(node, rest))
        return _distinct(demands)

    def _needs(self, shape: Shape) -> list[Demands]:
        """The parts that a value of this shape cannot do without."""
        if shape.values is None and shape.type == "object":
            return [self.member(shape, name) for name in shape.required]
        if shape.values is None and shape.type == "array":
            return [self.item(shape, i) for i in range(min(shape.counts("Items")[0], shape.tuple_length + 1))]
        return []

    def _candidates(self, demands: Demands) -> list[Shape]:
        if demands not in self._shapes:
            ways = self._product(self._ways_of(node, 0) for node in demands)
            self._shapes[demands] = [shape for way in ways for shape in self._by_type(way)]
        return self._shapes[demands]

    def _ways_of(self, node: Node, hops: int) -> list[Demands]:
        """Expands a node's combiners into alternatives.

        The node holds if all the keywords of any one alternative do.
        """
        if hops > _MAX_HOPS:
            node.refuse(f'"$ref" leads round in a circle, or through more than {_MAX_HOPS} steps')
        if node not in self._ways:
            document = self._document
            parts = ([document.target(node)] if "$ref" in node.keywords else []) + document.children(node, "allOf")
            factors = [self._ways_of(part, hops + 1) for part in parts]
            factors.append([(node,) if node.keywords.keys() - _COMBINERS else ()])
            for keyword in ("anyOf", "oneOf"):
                if keyword in node.keywords:
                    options = document.children(node, keyword)
                    factors.append([way for option in options for way in self._ways_of(option, hops + 1)])
            if "oneOf" in node.keywords:
                self._one_ofs.append(node)
            self._ways[node] = self._product(factors)
        return self._ways[node]

    def _product(self, factors: Iterable[list[Demands]]) -> list[Demands]:
        ways: list[Demands] = [()]
        for factor in factors:
            self._spend(len(ways) * len(factor))
            ways = list(dict.fromkeys(_distinct(way + more) for way in ways for more in factor))
        return ways

    def _by_type(self, nodes: Demands) -> list[Shape]:
        types = list(TYPES)
        values: dict[object, Any] | None = None
        for node in nodes:
            if (named := node.keywords.get("type")) is not None:
                named = named if isinstance(named, list) else [named]
                types = [name for name in types if name in named or (name == "integer" and "number" in named)]
            for keyword in node.keywords.keys() & {"enum", "const"}:
                listed = node.keywords["enum"] if keyword == "enum" else [node.keywords["const"]]
                self._spend(len(listed))
                keyed = {identity(value): value for value in listed}
                values = keyed if values is None else {key: values[key] for key in values if key in keyed}
        if "number" in types:
            types.remove("integer")
        self._spend(len(types) + len(nodes))
        shapes = [Shape(name, nodes, None) for name in types]
        if values is None:
            return [shape for shape in shapes if not _contradictory(shape)]
        fitting = ([value for value in values.values() if self._fits(value, shape)] for shape in shapes)
        return [Shape(shape.type, nodes, fit) for shape, fit in zip(shapes, fitting, strict=True) if fit]

    def _fits(self, value: Any, shape: Shape) -> bool:
        if shape.values is not None:
            return identity(value) in map(identity, shape.values)
        if (name := _PYTHON_TYPES.get(type(value))) is None:
            if shape.type not in ("number", "integer") or not shape.within_bounds(value):
                return False
            return (step := shape.step) is None or decimal(value) % step == 0
        if name != shape.type:
            return False
        if noun := _COUNTED.get(name):
            low, high = shape.counts(noun)
            if not low <= len(value) <= high:
                return False
        if name == "string":
            patterned = (node for node in shape.nodes if "pattern" in node.keywords)
            return all(self._search(node, node.keywords["pattern"], value, "pattern") for node in patterned)
        if name == "array":
            if any(shape.all("uniqueItems")) and len(set(map(identity, value))) < len(value):
                return False
            return all(self._satisfies(item, self.item(shape, i)) for i, item in enumerate(value))
        if name == "object":
            members = all(self._satisfies(item, self.member(shape, key)) for key, item in value.items())
            return members and value.keys() >= set(shape.required)
        return True

    def _satisfies(self, value: Any, demands: Demands) -> bool:
        self._spend(1)
        return any(self._fits(value, shape) for shape in self._candidates(demands))

    def _search(self, node: Node, source: str, text: str, keyword: str) -> bool:
        self._spend(1 + len(text) // 16)
        return self.pattern(node, source, keyword).accepts(text)

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise GrammarError("it is too large, once its references and its anyOf, allOf and oneOf are multiplied out")


def decimal(number: float) -> Fraction:
    """The number as it was written: 0.01 is a hundredth, and not the nearest binary fraction."""
    return Fraction(repr(number))


def _contradictory(shape: Shape) -> bool:
    if noun := _COUNTED.get(shape.type):
        low, high = shape.counts(noun)
        return max(low, len(shape.required) if shape.type == "object" else 0) > high
    if shape.type not in ("number", "integer"):
        return False
    (lowest, _), (highest, _) = shape.bound("minimum"), shape.bound("maximum")
    if (step := shape.step) is None or math.isinf(lowest):
        return lowest >= highest and not shape.within_bounds(lowest)
    first = math.ceil(decimal(lowest) / step) * step
    return not any(shape.within_bounds(float(multiple)) for multiple in (first, first + step))


def _distinct(nodes: Iterable[Node]) -> Demands:
    return tuple(dict.fromkeys(node for node in nodes if node.keywords))


def identity(value: Any) -> object:
    """A key that is equal for the values that JSON Schema holds equal. Python's own equality takes True for 1."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return repr(value).encode() if isinstance(value, bool) else value
