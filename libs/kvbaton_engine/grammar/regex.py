"""Regular expressions in Python's syntax. Python's own parser reads them, and llguidance's works out what they match.

The text cannot go straight to llguidance, which gives `a*+`, `[a&&b]`, `\\W` and others another meaning.
"""

import importlib
import re
from typing import Any

from kvbaton_engine.grammar.expressions import (
    ANY_CHAR,
    MAX_LITERAL,
    NO_CHAR,
    Chars,
    Expression,
    GrammarError,
    chars,
    either,
    repeat,
    series,
)

_parser: Any = importlib.import_module("re._parser")

START, END = Chars("^"), Chars("$")
_ANCHORS = {"AT_BEGINNING": START, "AT_BEGINNING_STRING": START, "AT_END": END, "AT_END_STRING": END}
# \d, \w and \s are ASCII to some validators and Unicode to others. We allow only what both readings allow.
_ASCII = {"DIGIT": "0-9", "WORD": r"0-9A-Za-z\x5f", "SPACE": r"\x09-\x0d\x20"}
_UNICODE = {"DIGIT": r"\p{Nd}", "WORD": r"\p{L}\p{N}\x5f", "SPACE": r"\p{White_Space}\x1c-\x1f"}
_UNSUPPORTED = {"ASSERT": "lookaround", "ASSERT_NOT": "lookaround", "GROUPREF": "a backreference"}
# `(?<name>`, or else an escape or a class, in which the same characters are only themselves.
_JAVASCRIPT_GROUP = re.compile(r"(\(\?<(?=\w+>))|\\.|\[\^?]?(?:\\.|[^]\\])*", re.DOTALL)


def parse_regex(source: str) -> Expression:
    if len(source) > MAX_LITERAL:
        raise GrammarError(f"it is longer than {MAX_LITERAL} characters")
    try:
        tree = _parser.parse(_JAVASCRIPT_GROUP.sub(lambda found: "(?P<" if found[1] else found[0], source))
    except (re.error, OverflowError, ValueError) as error:
        raise GrammarError(f"it is not a valid regex: {error}") from None
    return _series(tree, tree.state.flags) or NO_CHAR


def _series(items: Any, flags: int) -> Expression | None:
    parts = (_item(str(kind), value, flags) for kind, value in items)
    return series(*(None if part == NO_CHAR else part for part in parts))


def _item(kind: str, value: Any, flags: int) -> Expression | None:
    match kind:
        case "LITERAL":
            return _class([(kind, value)], flags)
        case "NOT_LITERAL":
            return _class([("NEGATE", None), ("LITERAL", value)], flags)
        case "IN":
            return _class(value, flags)
        case "ANY":
            return ANY_CHAR if flags & re.DOTALL else chars([(10, 10), (13, 13)], negated=True)
        case "BRANCH":
            return either(*(_series(option, flags) for option in value[1]))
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
    names = [str(value).removeprefix("CATEGORY_") for kind, value in items if str(kind) == "CATEGORY"]
    if any(f"NOT_{name}" in names for name in names):  # as in [\s\S]
        return NO_CHAR if negated else ANY_CHAR
    ranges = [value for kind, value in items if str(kind) == "RANGE"]
    ranges += [(value, value) for kind, value in items if str(kind) == "LITERAL"]
    if flags & re.IGNORECASE:
        letters = [(max(a, ord(first)), min(b, ord(last))) for a, b in ranges for first, last in ("az", "AZ")]
        ranges += [(a ^ 32, b ^ 32) for a, b in letters if a <= b]
    named = ""
    for name in names:
        if name.startswith("NOT_"):
            named += f"[^{(_ASCII if negated else _UNICODE)[name.removeprefix('NOT_')]}]"
        else:
            named += (_UNICODE if negated else _ASCII)[name]
    found = chars(ranges, named, negated=negated)
    return Chars(f"(?i:{found.rx})") if negated and flags & re.IGNORECASE and found != NO_CHAR else found
