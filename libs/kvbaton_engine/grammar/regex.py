"""Regular expressions in Python's syntax. Python's own parser reads them, and llguidance's works out what they match.

The text cannot go straight to llguidance, which gives `a*+`, `[a&&b]`, `\\W` and others another meaning. What
JavaScript and Rust add and Python lacks, such as `\\p{L}`, is respelled first.
"""

import importlib
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from kvbaton_engine.grammar.expressions import (
    ANY_CHAR,
    EMPTY,
    END,
    MAX_LITERAL,
    NO_CHAR,
    START,
    Chars,
    Expression,
    GrammarError,
    Lookaround,
    chars,
    either,
    repeat,
    series,
)

_parser: Any = importlib.import_module("re._parser")

# \d, \w and \s are ASCII to some validators and Unicode to others.
_ASCII = {"DIGIT": "0-9", "WORD": r"0-9A-Za-z\x5f", "SPACE": r"\x09-\x0d\x20"}
_UNICODE = {"DIGIT": r"\p{Nd}", "WORD": r"\w\p{N}", "SPACE": "\\p{White_Space}\\x1c-\\x1f\ufeff"}
_LINE_BREAKS = [(0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029)]  # to JavaScript; Python knows only the first
_WORD_BOUNDARIES = {
    "AT_BOUNDARY": r"(?<=\w)(?!\w)|(?<!\w)(?=\w)",
    "AT_NON_BOUNDARY": r"(?<=\w)(?=\w)|(?<!\w)(?!\w)",
}
_ESCAPE = re.compile(
    r"""
      \\(?P<property>[pP](?:\{[\w =&-]+}|[A-Z]))
    | \\[ux]\{(?P<code>[0-9a-fA-F]{1,6})}
    | (?P<surrogates>\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})
    | (?P<surrogate>\\u[dD][89a-fA-F][0-9a-fA-F]{2})
    | \\.
    """,
    re.VERBOSE | re.DOTALL,
)
# `(?<name>`, or else an escape or a class, in which the same characters are only themselves.
_JAVASCRIPT_GROUP = re.compile(r"(\(\?<(?=\w+>))|\\.|\[\^?]?(?:\\.|[^]\\])*", re.DOTALL)
# No text has a surrogate code point. So the first one stands in for them all, and the others for Unicode properties.
_SURROGATE = 0xD800
_MAX_PROPERTIES = 100


@lru_cache(256)
def parse_regex(source: str, *, wide: bool = False) -> Expression:
    """Parses a regex. Where validators differ, the result matches what they all match, or if `wide`, what any does."""
    if len(source) > MAX_LITERAL:
        raise GrammarError(f"it is longer than {MAX_LITERAL} characters")
    source, properties = _respelled(source)
    try:
        tree = _parser.parse(source)
    except (re.error, OverflowError, ValueError) as error:
        raise GrammarError(f"it is not a valid regex: {error}") from None
    return _Reader(tree.state.flags, wide, properties).series(tree) or NO_CHAR


def _respelled(source: str) -> tuple[str, dict[int, str]]:
    """Returns the regex in Python's syntax, and the Unicode property that each stand-in character in it means."""
    stand_ins: dict[str, int] = {}

    def respell(found: re.Match[str]) -> str:
        if found["property"]:
            if len(stand_ins) > _MAX_PROPERTIES:
                raise GrammarError(f"it names more than {_MAX_PROPERTIES} Unicode properties")
            name = found[0] if "{" in found[0] else f"{found[0][:2]}{{{found[0][2]}}}"
            return chr(stand_ins.setdefault(name, _SURROGATE + 1 + len(stand_ins)))
        if found["surrogates"]:
            return bytes.fromhex(found[0].replace("\\u", "")).decode("utf-16-be")
        if found["code"] or found["surrogate"]:
            code = int(found["code"] or found[0][2:], 16)
            return f"\\U{_SURROGATE if 0xD800 <= code <= 0xDFFF else code:08x}"
        return r"\Z" if found[0] == r"\z" else found[0]

    source = _JAVASCRIPT_GROUP.sub(lambda found: "(?P<" if found[1] else found[0], _ESCAPE.sub(respell, source))
    return source, {code: name for name, code in stand_ins.items()}


@dataclass(frozen=True)
class _Reader:
    """Turns the tree of Python's parser into an expression."""

    flags: int
    wide: bool
    properties: dict[int, str]
    in_lookaround: bool = False

    def series(self, items: Any) -> Expression | None:
        parts = (self._item(str(kind), value) for kind, value in items)
        return series(*(None if part == NO_CHAR else part for part in parts))

    def _item(self, kind: str, value: Any) -> Expression | None:
        match kind:
            case "LITERAL":
                return self._class([(kind, value)])
            case "NOT_LITERAL":
                return self._class([("NEGATE", None), ("LITERAL", value)])
            case "IN":
                return self._class(value)
            case "ANY" if self.flags & re.DOTALL:
                return ANY_CHAR
            case "ANY":
                return chars(_LINE_BREAKS[:1] if self.wide else _LINE_BREAKS, negated=True)
            case "BRANCH":
                return either(*map(self.series, value[1]))
            case "SUBPATTERN":
                _, added, removed, items = value
                return replace(self, flags=(self.flags | added) & ~removed).series(items)
            case "MAX_REPEAT" | "MIN_REPEAT":
                low, high, items = value
                return repeat(self.series(items), low, None if high == _parser.MAXREPEAT else high)
            case "ASSERT" | "ASSERT_NOT":
                (direction, items), negated = value, kind == "ASSERT_NOT"
                if body := replace(self, wide=self.wide != negated, in_lookaround=True).series(items):
                    return Lookaround(body, direction > 0, negated)
                return EMPTY if negated else None
            case "AT":
                return self._anchor(str(value))
        feature = "a backreference" if kind.startswith("GROUPREF") else kind.lower().replace("_", " ")
        raise GrammarError(f"{feature} is not supported in a regex")

    def _anchor(self, name: str) -> Expression | None:
        if name in _WORD_BOUNDARIES:
            return self.series(_parser.parse(_WORD_BOUNDARIES[name]))
        if self.wide and self.flags & re.MULTILINE and not name.endswith("STRING"):
            raise GrammarError("with (?m), ^ and $ are not supported in a negative lookaround")
        if self.wide and name == "AT_END":  # Python's also matches before a last line break
            return series(repeat(chars(_LINE_BREAKS[:1]), 0, 1), END)
        return START if name.startswith("AT_BEGINNING") else END

    def _class(self, items: Any) -> Chars:
        negated = str(items[0][0]) == "NEGATE"
        names = [str(value).removeprefix("CATEGORY_") for kind, value in items if str(kind) == "CATEGORY"]
        if any(f"NOT_{name}" in names for name in names):  # as in [\s\S]
            return NO_CHAR if negated else ANY_CHAR
        literals = [value for kind, value in items if str(kind) == "LITERAL"]
        ranges = [value for kind, value in items if str(kind) == "RANGE"] + [(code, code) for code in literals]
        if self.flags & re.IGNORECASE:
            letters = [(max(a, ord(first)), min(b, ord(last))) for a, b in ranges for first, last in ("az", "AZ")]
            ranges += [(a ^ 32, b ^ 32) for a, b in letters if a <= b]
        broadly = negated != self.wide  # whether what is inside the brackets is read as Unicode
        named = "".join(self.properties.get(code, "") for code in literals)
        if not broadly:  # Unicode 17 took this property from the characters that are not emoji
            named = named.replace(r"\p{Extended_Pictographic}", r"[\p{Extended_Pictographic}&&\p{Emoji}]")
        for name in names:
            if name == "NOT_WORD" and self.in_lookaround and not broadly:
                named += r"[[:ascii:]--\w]"  # all of Unicode, as in a password's (?=.*\W), would make masks too costly
            elif name.startswith("NOT_"):
                named += f"[^{(_ASCII if broadly else _UNICODE)[name.removeprefix('NOT_')]}]"
            else:
                named += (_UNICODE if broadly else _ASCII)[name]
        found = chars(ranges, named, negated=negated)
        return Chars(f"(?i:{found.rx})") if broadly and self.flags & re.IGNORECASE and found != NO_CHAR else found
