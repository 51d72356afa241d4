"""Turns recursion at either end of a rule into repetition.

A parser's work on such recursion grows with the text, as fast as its cube. A repetition costs the same at every step.
"""

from kvbaton_engine.grammar.expressions import (
    EMPTY,
    Either,
    Expression,
    Reference,
    Repeat,
    Rules,
    Series,
    either,
    nodes,
    repeat,
    series,
)

# Recursion through other rules is found by writing those out. Past these limits, it is left as it is.
_MAX_HOPS = 4
_MAX_WRITTEN_OUT = 20_000

Split = tuple[Expression | None, Expression | None]


def with_loops(rules: Rules) -> Rules:
    """`A ::= core | prefix A | A suffix | A infix A` is `U (infix U)*`, where U is `prefix* core suffix*`."""
    rules = dict(rules)
    splitter = _Splitter(rules)
    for name, body in rules.items():
        closed, before = splitter.split(body, (name,), end=-1)
        core, suffix = splitter.split(closed, (name,), end=0)
        prefix, infix = splitter.split(before, (name,), end=0)
        unit = series(repeat(prefix), core, repeat(suffix))
        rules[name] = series(unit, repeat(series(infix, unit))) or body
    return rules


class _Splitter:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._written_out = 0

    def split(self, expression: Expression | None, path: tuple[str, ...], end: int) -> Split:
        """Returns the alternatives that lack rule `path[0]` at that end, and the rest of those that have it."""
        without, rest = expression, None
        match expression:
            case Reference(name) if name == path[0]:
                return None, EMPTY
            case Reference(name) if name not in path and len(path) <= _MAX_HOPS:
                if self._written_out < _MAX_WRITTEN_OUT:
                    self._written_out += sum(1 for _ in nodes([self._rules[name]]))
                    without, rest = self.split(self._rules[name], (*path, name), end)
            case Repeat(body, 0, 1):
                without, rest = self.split(body, path, end)
                without = repeat(without, 0, 1)
            case Either(options):
                withouts, rests = zip(*(self.split(option, path, end) for option in options), strict=True)
                without, rest = either(*withouts), either(*rests)
            case Series(parts):
                edges = self.split(parts[end], path, end)
                without, rest = (series(*parts[:-1], edge) if end else series(edge, *parts[1:]) for edge in edges)
        return (expression, None) if rest is None else (without, rest)
