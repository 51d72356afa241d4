"""Regular expressions in Python's syntax, parsed by Python's own parser."""

import importlib
import math
import re
from functools import cache
from typing import Any

from kvbaton_engine.grammar.expressions import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    MAX_LITERAL,
    Chars,
    Either,
    Expression,
    GrammarError,
    Reference,
    Repeat,
    Series,
    Text,
    children,
    references,
    repeat,
)

_parser: Any = importlib.import_module("re._parser")

# Anchors pose as references until `_without_anchor` has removed them.
_START, _END = Reference("^"), Reference("$")
_ANCHORS = {"AT_BEGINNING": _START, "AT_BEGINNING_STRING": _START, "AT_END": _END, "AT_END_STRING": _END}
_CATEGORIES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}
_UNSUPPORTED = {"ASSERT": "lookaround", "ASSERT_NOT": "lookaround", "GROUPREF": "a backreference"}
_JAVASCRIPT_GROUP = re.compile(r"(?<!\\)\(\?<(?=\w+>)")
_MAX_UNROLLED = 1_000_000
_MAX_RANGES = 50_000  # \W alone has over 700


def parse_regex(source: str, *, search: bool = False) -> Expression:
    """The texts that match `source` as a whole; or with `search`, as in JSON Schema, those that contain a match."""
    if len(source) > MAX_LITERAL:
        raise GrammarError(f"it is longer than {MAX_LITERAL} characters")
    try:
        tree = _parser.parse(_JAVASCRIPT_GROUP.sub("(?P<", source))
    except (re.error, OverflowError, ValueError) as error:
        raise GrammarError(f"it is not a valid regex: {error}") from None
    expression = _series(tree, tree.state.flags)
    for anchor in (_START, _END):
        expression = _without_anchor(expression, anchor, ANY_TEXT if search else None)
    if any(references(expression)):
        raise GrammarError("^ and $ are supported only at the start and the end of a regex")
    if _unrolled(expression) > _MAX_UNROLLED:
        raise GrammarError(f"its nested repetitions multiply to more than {_MAX_UNROLLED}")
    if _ranges(expression) > _MAX_RANGES:
        raise GrammarError(f"its classes come to more than {_MAX_RANGES} ranges of characters")
    return expression


def _series(items: Any, flags: int) -> Expression:
    parts = tuple(_item(str(kind), value, flags) for kind, value in items)
    return parts[0] if len(parts) == 1 else Series(parts) if parts else EMPTY


def _item(kind: str, value: Any, flags: int) -> Expression:
    match kind:
        case "LITERAL":
            return _class([(kind, value)], flags)
        case "NOT_LITERAL":
            return _class([("NEGATE", None), ("LITERAL", value)], flags)
        case "IN":
            return _class(value, flags)
        case "ANY":
            return ANY_CHAR if flags & re.DOTALL else ~Chars(((10, 10), (13, 13)))
        case "BRANCH":
            return Either(tuple(_series(option, flags) for option in value[1]))
        case "SUBPATTERN":
            _, added, removed, items = value
            return _series(items, (flags | added) & ~removed)
        case "MAX_REPEAT" | "MIN_REPEAT":
            low, high, items = value
            return repeat(_series(items, flags), low, None if high == _parser.MAXREPEAT else high)
        case "AT" if str(value) in _ANCHORS:
            return _ANCHORS[str(value)]
    feature = "a word boundary" if kind == "AT" else _UNSUPPORTED.get(kind, kind.lower().replace("_", " "))
    raise GrammarError(f"{feature} is not supported in a regex")


def _class(items: Any, flags: int) -> Chars:
    negated = str(items[0][0]) == "NEGATE"
    names = {str(value).removeprefix("CATEGORY_") for kind, value in items if str(kind) == "CATEGORY"}
    ranges = [value for kind, value in items if str(kind) == "RANGE"]
    ranges += [(value, value) for kind, value in items if str(kind) == "LITERAL"]
    if flags & re.IGNORECASE:
        written = Chars.of(ranges)
        ranges += [(code ^ 32, code ^ 32) for code in range(128) if chr(code).isalpha() and chr(code) in written]
    # \d, \w and \s are ASCII to some validators and Unicode to others. Allow only what both readings allow.
    for name in names:
        if f"NOT_{name}" in names:
            ranges += ANY_CHAR.ranges
        elif name.startswith("NOT_"):
            ranges += (~_category(name.removeprefix("NOT_"), unicode=not negated)).ranges
        else:
            ranges += _category(name, unicode=negated).ranges
    return ~Chars.of(ranges) if negated else Chars.of(ranges)


@cache
def _category(name: str, *, unicode: bool) -> Chars:
    alphabet = "".join(map(chr, range(0x110000 if unicode else 128)))
    runs = re.finditer(_CATEGORIES[name] + "+", alphabet, re.UNICODE if unicode else re.ASCII)
    return Chars.of((run.start(), run.end() - 1) for run in runs)


def _without_anchor(expression: Expression, anchor: Reference, padding: Expression | None) -> Expression:
    """Removes `anchor` from its own edge of the expression. Where the edge has none, `padding` goes there."""
    if expression == anchor:
        return EMPTY
    step = 1 if anchor == _START else -1
    if anchor.rule in references(expression):
        match expression:
            case Either(options):
                return Either(tuple(_without_anchor(option, anchor, padding) for option in options))
            case Series(parts):
                edge, *rest = parts[::step]
                return Series((_without_anchor(edge, anchor, padding), *rest)[::step])
    return Series((padding, expression)[::step]) if padding else expression


def _unrolled(expression: Expression) -> int:
    copies = max(expression.high or expression.low, 1) if isinstance(expression, Repeat) else 1
    return copies * max(sum(map(_unrolled, children(expression))), 1)


def _ranges(expression: Expression) -> int:
    return len(expression.ranges) if isinstance(expression, Chars) else sum(map(_ranges, children(expression)))


def matches(expression: Expression, text: str) -> bool:
    """Follows every way through at once, since `re` can take exponential time and holds the GIL for all of it."""
    return len(text) in _ends(expression, text, {0})


def _ends(expression: Expression, text: str, starts: set[int]) -> set[int]:
    if not starts:
        return starts
    match expression:
        case Text(literal):
            return {at + len(literal) for at in starts if text.startswith(literal, at)}
        case Chars():
            return {at + 1 for at in starts if at < len(text) and text[at] in expression}
        case Either(options):
            return set().union(*(_ends(option, text, starts) for option in options))
        case Repeat(body, low, high):
            for _ in range(min(low, len(text) + 1)):
                starts = _ends(body, text, starts)
            ends = set(starts)
            for _ in range(len(text) if high is None else high - low):
                if not (starts := _ends(body, text, starts) - ends):
                    break
                ends |= starts
            return ends
    for part in children(expression):
        starts = _ends(part, text, starts)
    return starts


def lengths(expression: Expression) -> tuple[int, float]:
    """Of the shortest and the longest text that matches."""
    match expression:
        case Text(text):
            return len(text), len(text)
        case Chars():
            return 1, 1
        case Repeat(body, low, high):
            shortest, longest = lengths(body)
            return shortest * low, longest and longest * (math.inf if high is None else high)
    shorts, longs = zip(*map(lengths, children(expression)), strict=True)
    return (min(shorts), max(longs)) if isinstance(expression, Either) else (sum(shorts), sum(longs))
