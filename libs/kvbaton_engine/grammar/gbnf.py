"""GBNF, the dialect of EBNF that llama.cpp made common."""

import re
from typing import NoReturn

from kvbaton_engine.grammar.expressions import (
    ANY_CHAR,
    EMPTY,
    Chars,
    Either,
    Expression,
    GrammarError,
    Reference,
    Rules,
    Series,
    children,
    literal,
    pruned,
    references,
    repeat,
)

_MAX_RULES = 1_000
_MAX_DEPTH = 32
_MAX_TOTAL_DEPTH = 4_000  # llguidance inlines rules, and then recurses through them all at every step

_SPACE = re.compile(r"(?:\s|#[^\r\n]*)*")
_DEFINITION = re.compile(r"([\w.-]+)\s*::=")
_NAME = re.compile(r"[\w-]+")
_COUNTS = re.compile(r"\{\s*([0-9]{1,18})\s*(,?)\s*([0-9]{0,18})\s*\}")
_CHAR = re.compile(r"\\(?:x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|([nrtfvb0]|\W))|([^\\])")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse_gbnf(source: str) -> Rules:
    """The rules, less all that can never be completed."""
    rules = _Parser(source.removeprefix("\ufeff")).rules()
    if "root" not in rules:
        raise GrammarError("it has no rule named root")
    if sum(map(_depth, rules.values())) > _MAX_TOTAL_DEPTH:
        raise GrammarError(f"its rules nest more than {_MAX_TOTAL_DEPTH} deep in all")
    users: dict[str, set[str]] = {name: set() for name in rules}
    for name, body in rules.items():
        for used in references(body):
            if used not in rules:
                raise GrammarError(f"rule {name} uses {used}, which is not defined")
            users[used].add(name)
    live: set[str] = set()
    doubtful = set(rules)
    while doubtful:
        if pruned(rules[name := doubtful.pop()], live):
            live.add(name)
            doubtful |= users[name] - live
    if "root" not in live:
        raise GrammarError("no text can complete its root rule")
    return {name: kept for name, body in rules.items() if (kept := pruned(body, live))}


def _depth(expression: Expression) -> int:
    return 1 + max(map(_depth, children(expression)), default=0)


class _Parser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._at = 0

    def rules(self) -> Rules:
        rules: Rules = {}
        while self._next():
            name = (self._take(_DEFINITION) or self._fail("expected a rule, as in root ::= ..."))[1]
            if name in rules:
                self._fail(f"rule {name} is defined twice")
            if len(rules) == _MAX_RULES:
                raise GrammarError(f"it has more than {_MAX_RULES} rules")
            rules[name] = self._options(0)
        return rules

    def _options(self, depth: int) -> Expression:
        if depth > _MAX_DEPTH:
            self._fail(f"groups nest more than {_MAX_DEPTH} deep")
        options = [self._series(depth)]
        while self._next() == "|":
            self._at += 1
            options.append(self._series(depth))
        return options[0] if len(options) == 1 else Either(tuple(options))

    def _series(self, depth: int) -> Expression:
        parts = []
        # A rule runs to the start of the next one, so it may span lines.
        while self._next() not in ("", "|", ")") and not _DEFINITION.match(self._source, self._at):
            parts.append(self._quantified(self._atom(depth)))
        return parts[0] if len(parts) == 1 else Series(tuple(parts)) if parts else EMPTY

    def _atom(self, depth: int) -> Expression:
        if self._accept("."):
            return ANY_CHAR
        if self._accept('"'):
            chars = []
            while not self._accept('"'):
                chars.append(self._char())
            return literal("".join(chars))
        if self._accept("["):
            return self._class()
        if self._accept("("):
            group = self._options(depth + 1)
            return group if self._accept(")") else self._fail('expected ")"')
        return Reference((self._take(_NAME) or self._fail("expected a literal, a class, a group or a rule's name"))[0])

    def _quantified(self, atom: Expression) -> Expression:
        if (char := self._next()) in _QUANTIFIERS:
            self._at += 1
            return repeat(atom, *_QUANTIFIERS[char])
        if counts := self._take(_COUNTS):
            low, comma, high = counts.groups()
            return repeat(atom, int(low), int(high) if high else None if comma else int(low))
        return atom

    def _class(self) -> Chars:
        negated = self._accept("^")
        ranges = []
        while not self._accept("]"):
            low = high = self._char()
            if not self._source.startswith("-]", self._at) and self._accept("-") and (high := self._char()) < low:
                self._fail("a range runs backwards")
            ranges.append((ord(low), ord(high)))
        return ~Chars.of(ranges) if negated else Chars.of(ranges)

    def _char(self) -> str:
        found = self._take(_CHAR) or self._fail("a literal or a class is not closed, or has an unknown escape")
        *codes, escape, plain = found.groups()
        if digits := next(filter(None, codes), None):
            code = int(digits, 16)
            return chr(code) if code < 0x110000 and chr(code) in ANY_CHAR else self._fail(f"{found[0]} is no character")
        return plain or _ESCAPES.get(escape, escape)

    def _next(self) -> str:
        """The next character that is not whitespace or a comment; empty at the end."""
        self._take(_SPACE)
        return self._source[self._at : self._at + 1]

    def _accept(self, char: str) -> bool:
        found = self._source.startswith(char, self._at)
        self._at += found
        return found

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source, self._at):
            self._at = found.end()
        return found

    def _fail(self, problem: str) -> NoReturn:
        line = self._source.count("\n", 0, self._at) + 1
        raise GrammarError(f"line {line}: {problem}")
