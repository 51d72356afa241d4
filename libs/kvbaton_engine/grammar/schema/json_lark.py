"""Writes a plain schema in llguidance's Lark dialect.

llguidance's own reader of schemas has no lookarounds, `uniqueItems` or `propertyNames`, and counts properties only
where none is optional. Its Lark dialect can say all of that. Bounded numbers still go to that reader.
"""

import json
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from kvbaton_engine.grammar.expressions import ANY_CHAR, GrammarError, Repeat, blaming
from kvbaton_engine.grammar.llguidance_api import is_empty
from kvbaton_engine.grammar.regex import parse_regex
from kvbaton_engine.grammar.schema.formats import FORMATS
from kvbaton_engine.grammar.schema.plain import ANY_NUMBER, Schema
from kvbaton_engine.grammar.schema.shapes import decimal
from kvbaton_engine.grammar.terminals import Terminals

MARK = b"\x01"  # no JSON has this byte
_PUNCTUATION = "COMMA: /, ?/\nCOLON: /: ?/"
_PARAMETER_BITS = 64  # a rule's parameter has a bit for each value or property that has been written
_MAX_OBJECT_RULES = 20_000


class JsonLark(NamedTuple):
    grammar: str
    # Where no grammar can keep items or keys distinct: the same one, with MARK allowed after each such `[` or `{`.
    marked: str | None
    patterned: list[tuple[Schema, str]]  # the strings that have patterns, each with its place
    stepped: dict[str, str]  # the grammar of each number that has a multipleOf, and its place


def json_lark(schema: Schema, *, lenient: bool) -> JsonLark:
    """`lenient` allows optional properties in any place, and any escape in a string that has no pattern or format."""
    options = (option for definition in schema["$defs"].values() for option in _options(definition))
    # `Distinct` looks for repeats by their text, so a set's items must each have one spelling.
    has_sets = any("uniqueItems" in option for option in options)
    return _Writer(lenient and not has_sets).write(schema)


def string_lark(string: Schema) -> str:
    terminals = Terminals(in_json=True)
    return f"start: {_string_terminal(terminals, string)}\n{terminals.definitions()}"


class _Entries(NamedTuple):
    """What an array's items, or an object's unlisted properties, may be."""

    symbols: Sequence[str]
    once_each: bool = False  # each symbol is one value or key, and may not come twice
    most: int | None = None  # how many distinct ones there are, if that is known


class _Writer:
    def __init__(self, lenient: bool) -> None:
        self._lenient = lenient
        self._terminals = Terminals(in_json=True)
        self._rules: dict[str, str] = {}  # names, by body
        self._parametric: list[str] = []
        self._marks: dict[str, str] = {}  # opening brackets, by rule
        self._strings: dict[str, str | None] = {}
        self._patterned: list[tuple[Schema, str]] = []
        self._stepped: dict[str, str] = {}
        self._place = "#"

    def write(self, schema: Schema) -> JsonLark:
        lines = [f"start: {_name(schema)}", _PUNCTUATION]
        for name, definition in schema["$defs"].items():
            self._place = definition["$comment"]
            with blaming(self._place):
                if not (options := list(filter(None, map(self._value_option, _options(definition))))):
                    raise GrammarError(_no_text(_options(definition)[0]))
            lines.append(f"{name}: {' | '.join(options)}")
        lines += [*self._parametric, self._terminals.definitions()]

        def grammar(marks: dict[str, str]) -> str:
            extra = {name: f" | {_literal(bracket)} {_literal(MARK.decode())}" for name, bracket in marks.items()}
            return "\n".join([*lines, *(f"{name}: {body}{extra.get(name, '')}" for body, name in self._rules.items())])

        return JsonLark(grammar({}), grammar(self._marks) if self._marks else None, self._patterned, self._stepped)

    def _rule(self, body: str) -> str:
        return self._rules.setdefault(body, f"r{len(self._rules)}")

    def _marked(self, body: str, bracket: str) -> str:
        rule = self._rule(f"({body})")  # in brackets, so that it is not shared with one that may have repeats
        self._marks[rule] = bracket
        return rule

    def _value_option(self, schema: Schema) -> str | None:
        """As `_option`, where the schema is not that of a key."""
        if self._lenient and schema.get("type") == "string" and not schema.keys() & {"patterns", "formats"}:
            text = self._terminals.with_any_escapes(schema.get("minLength", 0), schema.get("maxLength"))
            return _quoted(self._terminals, text)
        return self._option(schema)

    def _option(self, schema: Schema) -> str | None:
        """The Lark expression for a schema of one type. None for a string that no text fits."""
        if "enum" in schema:
            return self._one_of_values(schema["enum"])
        match schema["type"]:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                return self._string(schema)
            case "boolean":
                return self._one_of_values([True, False])
            case "null":
                return self._value(None)
        return self._number({key: value for key, value in schema.items() if key != "$comment"})

    def _number(self, schema: Schema) -> str:
        if schema == {"type": "number"}:
            return self._terminals.define(f"/{ANY_NUMBER}/")
        body = "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
        if "multipleOf" in schema:
            self._stepped[f"start: {body}"] = self._place
        missed = " | ".join(map(_literal, _near_bounds(schema)))
        return self._rule(body) + (f" | {self._terminals.define(missed)}" if missed else "")

    def _one_of_values(self, values: list[Any]) -> str:
        """All the scalars are one terminal, since the lexer is much quicker than the parser."""
        nested = [self._value(value) for value in values if isinstance(value, dict | list)]
        scalars = [self._value(value) for value in values if not isinstance(value, dict | list)]
        return " | ".join(nested + ([self._terminals.define(" | ".join(scalars))] if scalars else []))

    def _value(self, value: Any) -> str:
        if isinstance(value, list):
            return f'"[" {" COMMA ".join(map(self._value, value))} "]"'
        if isinstance(value, dict):
            members = (f"{self._value(key)} COLON {self._value(item)}" for key, item in value.items())
            return f'"{{" {" COMMA ".join(members)} "}}"'
        return _literal(json.dumps(value, ensure_ascii=False))

    def _string(self, schema: Schema) -> str | None:
        schema = {key: value for key, value in schema.items() if key != "$comment"}
        if (key := json.dumps(schema)) not in self._strings:
            if len(schema.keys() - {"type"}) > 1 and "formats" in schema and is_empty(string_lark(schema)):
                if "patterns" not in schema:
                    return None
                del schema["formats"]  # zod gives a time with no offset the format "time", whose values all have one
            if "patterns" in schema:
                if is_empty(string_lark(schema)):
                    return None
                self._patterned.append((schema, self._place))
            self._strings[key] = _string_terminal(self._terminals, schema)
        return self._strings[key]

    def _array(self, schema: Schema) -> str:
        prefix, low, high = schema["prefixItems"], schema["minItems"], schema.get("maxItems")
        entries = _Entries([_name(schema["items"])] if schema["items"] else [])
        values = schema.get("itemValues")
        if values is not None and len(values) <= _PARAMETER_BITS:
            entries = _Entries([self._value(value) for value in values], once_each=True, most=len(values))
        rest = self._rest(entries, len(prefix), low, high, '"]"')
        for index in reversed(range(len(prefix))):
            onward = f"{'COMMA ' * bool(index)}{_name(prefix[index])} {rest}"
            rest = self._rule(onward + (' | "]"' if index >= low else ""))
        body = f'"[" {rest}'
        return self._marked(body, "[") if schema.get("uniqueItems") and not entries.once_each else body

    def _object(self, schema: Schema) -> str:
        required = set(schema["required"])
        listed = [(name, value) for name, value in schema["properties"].items() if value]
        low, high = schema.get("minProperties", 0), schema.get("maxProperties")
        entries = self._unlisted(schema)
        is_plain = not entries.symbols and not low and high is None
        if self._lenient and is_plain and len(required) < len(listed) <= _PARAMETER_BITS:
            return self._optional_in_any_place(listed, required)

        # There is a rule for each property and each count of those before it. Counts from `top` up are all alike.
        top = min(max(low, 1) if high is None else high, len(listed))
        counts = [range(1)]
        for name, _ in listed:
            counts.append(range(min(counts[-1].start + (name in required), top), min(counts[-1].stop, top) + 1))
        if sum(map(len, counts)) > _MAX_OBJECT_RULES:
            raise GrammarError('"minProperties" or "maxProperties" counts too many optional properties')

        rests = {count: self._rest(entries, count, low, high, '"}"') for count in counts.pop()}
        for name, value in reversed(listed):
            after, rests = rests, {}
            for count in counts.pop():
                options = [] if name in required else [after[count]]
                if count != high and (onward := after[min(count + 1, top)]):
                    options.append(f"{'COMMA ' * bool(count)}{self._value(name)} COLON {_name(value)} {onward}")
                rests[count] = self._either(options)
        if not rests[0]:
            raise GrammarError('"minProperties" asks for more properties than the object can have')
        body = f'"{{" {rests[0]}'
        # A key that comes twice counts once, which matters only if it could leave too few.
        may_fall_short = entries.symbols and not entries.once_each and low > len(required) + 1
        return self._marked(body, "{") if may_fall_short else body

    def _optional_in_any_place(self, listed: list[tuple[str, Schema]], required: set[str]) -> str:
        """An object with each property once at most. The required ones keep their order, and have the lowest bits."""
        member, after = f"member{len(self._parametric)}", f"after{len(self._parametric)}"
        options = []
        for bit, (name, value) in enumerate(sorted(listed, key=lambda item: item[0] not in required)):
            condition = f"and(bit_set({bit - 1}), bit_clear({bit}))" if 0 < bit < len(required) else f"bit_clear({bit})"
            options.append(f"{self._value(name)} COLON {_name(value)} {after}::set_bit({bit}) %if {condition}")
        if_whole = f" %if bit_set({len(required) - 1})" if required else ""
        self._parametric += [
            f"{member}::_ : {' | '.join(options)}",
            f'{after}::_ : "}}"{if_whole} | COMMA {member}::_ %if bit_count_le(_, {len(listed) - 1})',
        ]
        return f'"{{" {member}::0x0' + ("" if required else ' | "{" "}"')

    def _unlisted(self, schema: Schema) -> _Entries:
        names, others = schema.get("propertyNames"), schema["additionalProperties"]
        most = None
        if names is not None and all("enum" in option for option in names):
            keys = [key for option in names for key in option["enum"] if key not in schema["properties"]]
            most = len(keys := list(dict.fromkeys(keys)))
            if others and most <= _PARAMETER_BITS and "patternProperties" not in schema:
                return _Entries([f"{self._value(key)} COLON {_name(others)}" for key in keys], True, most)
        return _Entries([f"{key} COLON {_name(value)}" for key, value in self._keys(schema)], most=most)

    def _keys(self, schema: Schema) -> Iterator[tuple[str, Schema]]:
        """Terminals for unlisted keys, each with its value. A key that two patterns match is not among them."""
        terminals, by_pattern = self._terminals, schema.get("patternProperties", {})
        names = " | ".join(filter(None, map(self._option, schema.get("propertyNames", [{"type": "string"}]))))
        if not names:
            return
        conditions = [terminals.define(names)]
        if schema["properties"]:
            conditions.append("~" + self._one_of_values(list(schema["properties"])))
        for source, value in [*by_pattern.items(), (None, schema["additionalProperties"])]:
            if not value:
                continue
            own = [] if source is None else [self._string({"type": "string", "patterns": [source]})]
            rivals = (parse_regex(other, wide=True) for other in by_pattern if other != source)
            avoided = ["~" + _quoted(terminals, terminals.containing(rival, all_of_them=True)) for rival in rivals]
            if all(own):
                key = terminals.define(" & ".join(filter(None, [*conditions, *own, *avoided])))
                is_limited = by_pattern or "propertyNames" in schema
                if not (is_limited and is_empty(f"start: {key}\n{terminals.definitions()}")):
                    yield key, value

    def _rest(self, entries: _Entries, count: int, low: int, high: int | None, closing: str) -> str | None:
        """Entries and then the closing bracket, after `count` others, for a total from `low` to `high`."""
        least = max(low - count, 1)
        limits = [limit for limit in (None if high is None else high - count, entries.most) if limit is not None]
        most = min(limits, default=None)
        options = [closing] if count >= low else []
        if entries.symbols and (most is None or least <= most):
            if entries.once_each:
                some = self._once_each(entries.symbols, least, most, closing)
            else:
                entry = self._rule(" | ".join(entries.symbols))
                more = f"(COMMA {entry}){{{least - 1},{'' if most is None else most - 1}}}" if most != 1 else ""
                some = f"{entry} {more} {closing}"
            options.append("COMMA " * bool(count) + some)
        return self._either(options)

    def _once_each(self, symbols: Sequence[str], least: int, most: int | None, closing: str) -> str:
        entry, after = f"entry{len(self._parametric)}", f"after{len(self._parametric)}"
        options = (f"{symbol} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, symbol in enumerate(symbols))
        # llguidance refuses a count of 64 in a condition, so each is one lower.
        enough, room = f"bit_count_gt(_, {least - 1})", f"bit_count_le(_, {(most or len(symbols)) - 1})"
        self._parametric += [
            f"{entry}::_ : {' | '.join(options)}",
            f"{after}::_ : {closing} %if {enough} | COMMA {entry}::_ %if {room}",
        ]
        return f"{entry}::0x0"

    def _either(self, options: Sequence[str | None]) -> str | None:
        body = " | ".join(filter(None, options))
        return self._rule(body) if body else None


def _options(definition: Schema) -> list[Schema]:
    return list(definition.get("anyOf", [definition]))


def _string_terminal(terminals: Terminals, string: Schema) -> str:
    conditions = [terminals.containing(parse_regex(source)) for source in string.get("patterns", ())]
    conditions += [terminals.matching(parse_regex(FORMATS[name])) for name in string.get("formats", ())]
    if not conditions or string.keys() & {"minLength", "maxLength"}:
        length = Repeat(ANY_CHAR, string.get("minLength", 0), string.get("maxLength"))
        conditions.append(terminals.matching(length))
    return _quoted(terminals, terminals.define(" & ".join(conditions)))


def _near_bounds(number: Schema) -> Iterator[str]:
    """The valid numbers that a bound's own digits start with. llguidance misses some, such as 0.9 below 0.99."""
    low, high = number.get("minimum", -math.inf), number.get("maximum", math.inf)
    for bound in (low, high):
        if isinstance(bound, float) and math.isfinite(bound):
            whole, _, decimals = f"{Decimal(repr(bound)):f}".partition(".")
            for text in (f"{whole}.{decimals[:count]}" for count in range(1, len(decimals) + 1)):
                is_multiple = "multipleOf" not in number or Fraction(text) % decimal(number["multipleOf"]) == 0
                if low <= float(text) <= high and is_multiple:
                    yield text


def _no_text(string: Schema) -> str:
    keyword = "pattern" if "patterns" in string else "format"
    return f'no text of the right length and without control characters can satisfy "{keyword}"'


def _quoted(terminals: Terminals, symbol: str) -> str:
    return terminals.define(rf'"\"" {symbol} "\""')


def _literal(text: str) -> str:
    return json.dumps(text)


def _name(reference: Schema) -> str:
    return str(reference["$ref"]).removeprefix("#/$defs/")
