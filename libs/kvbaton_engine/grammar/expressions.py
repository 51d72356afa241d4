"""The form that regexes, GBNF rules and choices share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

MAX_REPEAT = 10_000
MAX_LITERAL = 10_000  # characters; xgrammar's time grows faster than a literal's length


class GrammarError(Exception):
    """Says why a grammar cannot be used, in words for whoever sent it."""


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Chars:
    """Any one of a set of characters."""

    ranges: tuple[tuple[int, int], ...]  # inclusive, ascending and apart, with no surrogates

    @staticmethod
    def of(ranges: Iterable[tuple[int, int]]) -> "Chars":
        return ~~Chars(tuple(sorted(ranges)))

    def __invert__(self) -> "Chars":
        gaps, first = [], 0
        for low, high in sorted([*self.ranges, (0xD800, 0xDFFF), (0x110000, 0x110000)]):
            if low > first:
                gaps.append((first, low - 1))
            first = max(first, high + 1)
        return Chars(tuple(gaps))

    def __sub__(self, other: "Chars") -> "Chars":
        return ~Chars((~self).ranges + other.ranges)

    def __contains__(self, char: str) -> bool:
        return any(low <= ord(char) <= high for low, high in self.ranges)


@dataclass(frozen=True, slots=True)
class Series:
    parts: tuple["Expression", ...]


@dataclass(frozen=True, slots=True)
class Either:
    options: tuple["Expression", ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    body: "Expression"
    low: int
    high: int | None

    @property
    def quantifier(self) -> str:
        short = {(0, None): "*", (1, None): "+", (0, 1): "?"}
        return short.get((self.low, self.high)) or f"{{{self.low},{'' if self.high is None else self.high}}}"


@dataclass(frozen=True, slots=True)
class Reference:
    rule: str


Expression = Text | Chars | Series | Either | Repeat | Reference
Rules = dict[str, Expression]  # the start rule is "root"

EMPTY = Text("")
ANY_CHAR = ~Chars(())
ANY_TEXT = Repeat(ANY_CHAR, 0, None)


def literal(text: str) -> Text:
    """A `Text` that came from a user."""
    if len(text) > MAX_LITERAL:
        raise GrammarError(f"it has a text of more than {MAX_LITERAL} characters")
    return Text(text)


def repeat(body: Expression, low: int, high: int | None) -> Expression:
    """A `Repeat` whose counts came from a user."""
    if high is not None and low > high:
        raise GrammarError(f"it repeats something at least {low} and at most {high} times")
    if max(low, high or 0) > MAX_REPEAT:
        raise GrammarError(f"it has a repetition count over the limit of {MAX_REPEAT}")
    return EMPTY if high == 0 else Repeat(body, low, high)


def children(expression: Expression) -> tuple[Expression, ...]:
    match expression:
        case Series(parts) | Either(parts):
            return parts
        case Repeat(body):
            return (body,)
    return ()


def references(expression: Expression) -> Iterator[str]:
    if isinstance(expression, Reference):
        yield expression.rule
    for child in children(expression):
        yield from references(child)


def pruned(expression: Expression, live: Iterable[str] = (), without: Chars | None = None) -> Expression | None:
    """Less the parts that cannot be completed by `live` rules alone, or without the characters in `without`.

    None if nothing is left. An engine would follow such a part, and find no way out of it.
    """
    match expression:
        case Text(text):
            return None if without and any(char in without for char in text) else expression
        case Chars():
            chars = expression - without if without else expression
            return chars if chars.ranges else None
        case Reference(rule):
            return expression if rule in live else None
        case Repeat(body, low, high):
            kept = pruned(body, live, without)
            return Repeat(kept, low, high) if kept else None if low else EMPTY
    parts = tuple(kept for child in children(expression) if (kept := pruned(child, live, without)))
    if isinstance(expression, Series):
        return Series(parts) if len(parts) == len(expression.parts) else None
    return Either(parts) if parts else None


def escaped(char: str) -> str:
    """As both engines read it: in a regex, a literal or a class."""
    return char if char.isalnum() or not char.isascii() else f"\\u{ord(char):04x}"


def as_regex(expression: Expression) -> str:
    match expression:
        case Text(text):
            return "".join(map(escaped, text))
        case Chars(ranges):
            return "[" + "".join(escaped(chr(a)) + (f"-{escaped(chr(b))}" if b > a else "") for a, b in ranges) + "]"
        case Series(parts):
            return "".join(map(as_regex, parts))
        case Either(options):
            return f"({'|'.join(map(as_regex, options))})"
        case Repeat(Chars() as body):
            return as_regex(body) + expression.quantifier
        case Repeat(body):
            return f"({as_regex(body)}){expression.quantifier}"
    raise ValueError("a regex has no rules")
