"""Rewrites rules, without changing the texts that they allow, so that an engine can finish whatever it starts."""

import re
from collections.abc import Callable, Container
from functools import cached_property
from itertools import groupby

from kvbaton_engine.grammar.expressions import (
    NO_CHAR,
    Chars,
    Either,
    Expression,
    GrammarError,
    Reference,
    Repeat,
    Rules,
    Series,
    Text,
    either,
    nodes,
    references,
    repeat,
    series,
)
from kvbaton_engine.grammar.recursion import with_loops

_MAX_WORK = 2_000_000  # visits to an expression in one search for a fixed point; a few seconds
_MAX_TOTAL_DEPTH = 4_000  # the engines recurse through the rules
_MAX_OPTIONAL_RUN = 1_000  # llguidance's memory grows as its square, in one call that no budget interrupts
CHARACTER = re.compile(r"\\x..|.", re.DOTALL)  # of a literal


def finishable(rules: Rules) -> "RuleSet":
    """Removes the parts that no text can complete, which an engine would enter and never leave."""
    rules = _reachable(rules)
    live: set[str] = set()

    def completes(name: str) -> bool:
        if name in live or _pruned(rules[name], live) is None:
            return False
        live.add(name)
        return True

    settle(rules, completes)
    if "root" not in live:
        raise GrammarError("no text can satisfy it")
    rules = with_loops({name: body for name in rules if (body := _pruned(rules[name], live))})
    if sum(map(_depth, rules.values())) > _MAX_TOTAL_DEPTH:
        raise GrammarError(f"its rules nest more than {_MAX_TOTAL_DEPTH} deep in all")
    result = RuleSet(_reachable(rules))
    if result.optional_run > _MAX_OPTIONAL_RUN:
        raise GrammarError(f"it has more than {_MAX_OPTIONAL_RUN} optional parts in a row")
    return result


def settle(rules: Rules, update: Callable[[str], bool]) -> None:
    """Calls `update` for each rule, over and over, until none reports a change."""
    size = sum(1 for _ in nodes(rules.values()))
    for _ in range(_MAX_WORK // size):
        if not sum(map(update, rules)):
            return
    raise GrammarError("it has too many rules that depend on each other")


class RuleSet:
    """Rules, with what the engines need to know about them."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.regular: Rules = {}  # those that never recurse, each after the ones that it uses
        self._firsts: dict[str, set[str]] = {name: set() for name in rules}
        settle(rules, self._learn)

    def _learn(self, name: str) -> bool:
        body, known = self.rules[name], (len(self._firsts[name]), len(self.regular))
        self._firsts[name] = self.first(body)
        if self.is_regular(body):
            self.regular[name] = body
        return known != (len(self._firsts[name]), len(self.regular))

    def is_regular(self, expression: Expression) -> bool:
        return all(name in self.regular for name in references(expression))

    def part(self, expression: Expression) -> "RuleSet":
        """The grammar of one of its regular expressions alone."""
        return RuleSet(_reachable(self.regular | {"root": expression}))

    def first(self, expression: Expression) -> set[str]:
        """Regexes for the characters that can start it, and "" if it can be empty."""
        match expression:
            case Text(text):
                return {found[0] if (found := CHARACTER.match(text)) else ""}
            case Chars(regex):
                return {regex}
            case Reference(name):
                return self._firsts[name]
            case Repeat(body, low):
                return self.first(body) if low else self.first(body) | {""}
            case Either(options):
                return set().union(*map(self.first, options))
        firsts = {""}
        for part in expression.children():
            if "" in firsts:
                firsts.remove("")
                firsts |= self.first(part)
        return firsts

    @cached_property
    def optional_run(self) -> int:
        """The most parts in a row that can each be left out, with the regular rules written out in full."""
        runs: dict[str, int] = {}

        def run(expression: Expression) -> int:
            if isinstance(expression, Reference):
                return runs.get(expression.name, 1)
            if isinstance(expression, Series):
                groups = groupby(expression.nodes, lambda part: "" in self.first(part))
                return max((sum if optional else max)(map(run, parts)) for optional, parts in groups)
            return max(map(run, expression.children()), default=1)

        for name, body in (self.regular | self.rules).items():
            runs[name] = run(body) if name in self.regular else 1
        return max(map(run, self.rules.values()))


def _reachable(rules: Rules) -> Rules:
    """The rules that root uses, furthest first."""
    names, seen = ["root"], {"root"}
    for name in names:  # grows as it goes
        for used in references(rules[name]):
            if used not in rules:
                raise GrammarError(f"rule {name} uses {used}, which is not defined")
            if used not in seen:
                seen.add(used)
                names.append(used)
    return {name: rules[name] for name in reversed(names)}


def _pruned(expression: Expression, live: Container[str]) -> Expression | None:
    match expression:
        case Reference(name):
            return expression if name in live else None
        case Repeat(body, low, high):
            return repeat(_pruned(body, live), low, high)
        case Series(parts):
            return series(*(_pruned(part, live) for part in parts))
        case Either(options):
            return either(*(_pruned(option, live) for option in options))
    return None if expression == NO_CHAR else expression


def _depth(expression: Expression) -> int:
    return 1 + max(map(_depth, expression.children()), default=0)
