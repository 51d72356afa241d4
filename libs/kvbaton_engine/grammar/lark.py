"""Writes rules in llguidance's Lark dialect.

llguidance cuts text into lexemes, and parses those. Its lexer is some fifty times quicker than its parser, so each part
that does not recurse should be one lexeme. But the lexer is greedy and never goes back, so a lexeme can swallow the
start of the next one. In a grammar where that might happen, each character is a lexeme.
"""

from itertools import groupby

from kvbaton_engine.grammar.expressions import (
    Chars,
    Either,
    Expression,
    Reference,
    Repeat,
    Rules,
    Series,
    Text,
    as_regex,
    quantifier,
    references,
)
from kvbaton_engine.grammar.llguidance_api import is_empty
from kvbaton_engine.grammar.rules import CHARACTER, RuleSet, settle


def as_lark(rules: RuleSet) -> str:
    if "root" in rules.regular:
        return _Writer({}, rules.regular).grammar()
    for joined in (True, False):
        parsed, lexemes = _with_lexemes(rules, joined=joined)
        writer = _Writer(parsed, rules.regular | lexemes)
        follows = _follows(parsed, RuleSet(rules.regular | lexemes | parsed))
        if is_empty(writer.swallowing({name: follows[name] for name in lexemes})):
            return writer.grammar()
    return _Writer(rules.rules, {}).grammar()


def _with_lexemes(rules: RuleSet, *, joined: bool) -> tuple[Rules, Rules]:
    """The rules that recurse, and a new rule for each part of them that does not. Neighbours may be `joined`."""
    lexemes: Rules = {}

    def lexed(expression: Expression) -> Expression:
        if rules.is_regular(expression):
            lexemes[name := f"#{len(lexemes)}"] = expression
            return Reference(name)
        match expression:
            case Repeat(body, low, high):
                return Repeat(lexed(body), low, high)
            case Series(parts) | Either(parts):
                group = type(expression)
                runs = [
                    (is_regular, list(run))
                    for is_regular, run in groupby(parts, lambda part: joined and rules.is_regular(part))
                ]
                return group(
                    [lexed(part) for is_regular, run in runs for part in ([group(run)] if is_regular else run)]
                )
        return expression

    return {name: lexed(body) for name, body in rules.rules.items() if name not in rules.regular}, lexemes


def _follows(parsed: Rules, rules: RuleSet) -> dict[str, set[str]]:
    """For each rule that `parsed` uses, regexes for the characters that can come next."""
    follows: dict[str, set[str]] = {name: set() for name in rules.rules}

    def spread(expression: Expression, after: set[str]) -> bool:
        changed = False
        match expression:
            case Reference(name):
                changed = not after <= follows[name]
                follows[name] |= after
            case Repeat(body, _, high):
                changed = spread(body, after if high == 1 else after | rules.first(body) - {""})
            case Either(options):
                for option in options:
                    changed |= spread(option, after)
            case Series(parts):
                for part in reversed(parts):
                    changed |= spread(part, after)
                    first = rules.first(part)
                    after = after | first - {""} if "" in first else first
        return changed

    settle(dict(reversed(parsed.items())), lambda name: spread(parsed[name], follows[name]))
    return follows


class _Writer:
    """Gives each group a name of its own, since llguidance reads brackets only 30 deep."""

    def __init__(self, parsed: Rules, lexical: Rules) -> None:
        self._symbols = {name: f"{'r' if name in parsed else 'T'}{i}" for i, name in enumerate(parsed | lexical)}
        self._groups: dict[tuple[str, bool], str] = {}
        lines = [
            f"{self._symbols[name]}: {self._write(body, name in lexical)}" for name, body in (parsed | lexical).items()
        ]
        self._definitions = "\n".join(lines + [f"{name}: {body}" for (body, _), name in self._groups.items()])

    def grammar(self) -> str:
        return f"start: {self._symbols['root']}\n{self._definitions}"

    def swallowing(self, follows: dict[str, set[str]]) -> str:
        """A grammar of the lexemes that begin with a whole lexeme and one of the characters that can follow it."""
        lexemes = " | ".join(self._symbols[name] for name in follows)
        # The lexer reads bytes, and any two characters beyond ASCII may share their first.
        overruns = " | ".join(
            f"({self._symbols[name]} & /(?s).+/) /{'|'.join([*sorted(after), '[^[:ascii:]]'])}/"
            for name, after in follows.items()
        )
        return f"start: BOTH\nBOTH: ({lexemes}) & (({overruns}) /(?s).*/)\n{self._definitions}"

    def _write(self, expression: Expression, lexical: bool) -> str:
        match expression:
            case Text(""):
                return '""'
            case Reference(name):
                return self._symbols[name]
            case _ if isinstance(expression, Chars) or (lexical and not references(expression)):
                return f"/{as_regex(expression)}/"
            case Text(text):
                return " ".join(f"/{char}/" for char in CHARACTER.findall(text))
            case Repeat(body):
                return self._group(self._write(body, lexical), lexical) + quantifier(expression)
            case Either(options):
                return self._group(" | ".join(self._write(option, lexical) for option in options), lexical)
        return " ".join(self._write(part, lexical) for part in expression.children())

    def _group(self, body: str, lexical: bool) -> str:
        return self._groups.setdefault((body, lexical), f"{'G' if lexical else 'g'}{len(self._groups)}")
