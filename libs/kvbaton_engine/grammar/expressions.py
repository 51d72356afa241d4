"""The tree that GBNF rules, regexes and choices share. Its nodes are those of llguidance's GBNF reader.

A literal holds `escaped` text, and a regex node holds one class of characters or an anchor. None is the expression that
no text fits.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llguidance.gbnf_to_lark import AlternativeNode as Either
from llguidance.gbnf_to_lark import ASTNode as Expression
from llguidance.gbnf_to_lark import LiteralNode as Text
from llguidance.gbnf_to_lark import RegexNode as Chars
from llguidance.gbnf_to_lark import RepetitionNode as Repeat
from llguidance.gbnf_to_lark import RuleRefNode as Reference
from llguidance.gbnf_to_lark import SequenceNode as Series

__all__ = ["Chars", "Either", "Expression", "Reference", "Repeat", "Series", "Text"]

Rules = dict[str, Expression]  # the start rule is "root"

MAX_REPEAT = 10_000
MAX_LITERAL = 10_000  # characters; xgrammar's time grows faster than a literal's length

EMPTY = Text("")
ANY_CHAR = Chars("[\\x00-\ud7ff\ue000-\U0010ffff]")
NO_CHAR = Chars("[^\\x00-\U0010ffff]")
START, END = Chars("^"), Chars("$")


@dataclass
class Lookaround(Expression):
    body: Expression
    ahead: bool
    negated: bool

    def children(self) -> list[Expression]:
        return [self.body]

    def __str__(self) -> str:
        return f"(?{'' if self.ahead else '<'}{'!' if self.negated else '='}{self.body})"


class GrammarError(Exception):
    """Says why a grammar cannot be used, in words for whoever sent it."""


@contextmanager
def blaming(place: str, keyword: str = "") -> Iterator[None]:
    """Adds a place in a schema, and the keyword there, to the errors raised inside."""
    try:
        yield
    except GrammarError as error:
        problem = f'"{keyword}" cannot be used: {error}' if keyword else error
        raise GrammarError(f"{problem} (at {place})") from None


def escaped(text: str) -> str:
    """Escapes `text` for use in a literal, a class or a regex."""
    if len(text) > MAX_LITERAL:
        raise GrammarError(f"it has a text of more than {MAX_LITERAL} characters")
    return "".join(char if char.isalnum() or not char.isascii() else f"\\x{ord(char):02x}" for char in text)


def chars(ranges: Iterable[tuple[int, int]], named: str = "", *, negated: bool = False) -> Chars:
    """A class, from inclusive ranges of code points and from more of it in Rust's syntax."""
    merged: list[list[int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1][1] = max(merged[-1][1], last)
        else:
            merged.append([first, last])
    # UTF-8 has no surrogates.
    pieces = [piece for a, b in merged for piece in ((a, min(b, 0xD7FF)), (max(a, 0xE000), b))]
    inside = "".join(escaped(chr(a)) + (f"-{escaped(chr(b))}" if a < b else "") for a, b in pieces if a <= b) + named
    if inside in ("", ANY_CHAR.rx[1:-1]):
        return NO_CHAR if bool(inside) == negated else ANY_CHAR
    return Chars(f"[^{inside}]" if negated else f"[{inside}]")


def series(*parts: Expression | None) -> Expression | None:
    kept = [part for part in parts if part is not None]
    if len(kept) < len(parts):
        return None
    kept = [part for part in kept if part != EMPTY]
    return Series(kept) if len(kept) > 1 else next(iter(kept), EMPTY)


def either(*options: Expression | None) -> Expression | None:
    kept = [option for option in options if option is not None]
    return Either(kept) if len(kept) > 1 else next(iter(kept), None)


def repeat(body: Expression | None, low: int = 0, high: int | None = None) -> Expression | None:
    if high is not None and low > high:
        raise GrammarError(f"it repeats something at least {low} and at most {high} times")
    if max(low, high or 0) > MAX_REPEAT:
        raise GrammarError(f"it has a repetition count over the limit of {MAX_REPEAT}")
    if body is None:
        return None if low else EMPTY
    return EMPTY if high == 0 or body == EMPTY else Repeat(body, low, high)


def nodes(expressions: Iterable[Expression]) -> Iterator[Expression]:
    """The expressions and all their parts."""
    unseen = list(expressions)
    while unseen:
        yield (node := unseen.pop())
        unseen += node.children()


def references(expression: Expression) -> list[str]:
    return [node.name for node in nodes([expression]) if isinstance(node, Reference)]


def nested_counts(expressions: Iterable[Expression]) -> list[Repeat]:
    """The counted repeats of something that repeats too, or may. They are what makes masks costly."""
    counted = (node for node in nodes(expressions) if isinstance(node, Repeat) and _count(node) > 1)
    nested = [each for each in counted if any(isinstance(node, Repeat | Reference) for node in nodes([each.node]))]
    return sorted(nested, key=_count, reverse=True)


def _count(node: Repeat) -> int:
    return max(node.min_times, node.max_times or 0)


def quantifier(node: Repeat) -> str:
    return str(Repeat(Reference(""), node.min_times, node.max_times))


def widths(regex: Expression) -> tuple[int, float]:
    """The fewest and the most characters that a regex matches."""
    match regex:
        case Chars() if regex not in (START, END):
            return 1, 1
        case Repeat(body, low, high):
            shortest, longest = widths(body)
            return low * shortest, math.inf if high is None else high * longest
        case Series(parts):
            each = list(map(widths, parts))
            return sum(shortest for shortest, _ in each), sum(longest for _, longest in each)
        case Either(options):
            each = list(map(widths, options))
            return min(shortest for shortest, _ in each), max(longest for _, longest in each)
    return 0, 0


def as_regex(expression: Expression, spell: Callable[[str], str] = str) -> str:
    """In the syntax of llguidance's regex reader, which is Rust's. `spell` rewrites each class."""
    match expression:
        case Chars(regex):
            return spell(regex)
        case Text(text):
            return text
        case Series(parts):
            return "".join(as_regex(part, spell) for part in parts)
        case Either(options):
            return f"({'|'.join(as_regex(option, spell) for option in options)})"
        case Repeat(body):
            return f"({as_regex(body, spell)}){quantifier(expression)}"
    raise ValueError("llguidance's regexes have no rules or lookarounds")
