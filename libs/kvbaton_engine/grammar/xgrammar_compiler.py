"""xgrammar, which is given rules in its EBNF, and JSON schemas only in the forms that it follows exactly."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

import numpy as np
import xgrammar

from kvbaton_engine.grammar.expressions import (
    ANY_CHAR,
    ANY_TEXT,
    EMPTY,
    Chars,
    Either,
    Expression,
    GrammarError,
    Reference,
    Repeat,
    Rules,
    Series,
    Text,
    as_regex,
    children,
    pruned,
)
from kvbaton_engine.grammar.matcher import Mask, Tokens, has
from kvbaton_engine.grammar.regex import lengths
from kvbaton_engine.grammar.schema.plain import Extras, Schema, String, plain_schema

# A pattern's characters go into the JSON text as they are, so these cannot be allowed to match.
_NEED_ESCAPING = Chars(((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)))
_LONG_COUNT = 128  # past this, xgrammar counts a repetition and does not unroll it
_MAX_MULTIPLES = 1_000
_NOT_JSON = re.compile(rb"[\0-\x1f]|\xed[\xa0-\xbf]")
_PLACEHOLDER = re.compile(r'Regex\("pattern(\d+)", json_string=true\)')
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+ ")


class Compiler:
    def __init__(self, tokens: Tokens) -> None:
        end = len(tokens.spellings)
        self._words = end // 32 + 1
        self._json_text = _JsonText(tokens)
        info = xgrammar.TokenizerInfo([*tokens.spellings, b"<end>"], stop_token_ids=[end])
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)

    def rules(self, rules: Rules) -> "_Automaton":
        names = {name: name if name == "root" else f"r{i}" for i, name in enumerate(rules)}
        return self._compile(_ebnf(rules, names))

    def json_schema(self, text: str, *, leading_space: bool) -> "_JsonAutomaton":
        dialect = _Dialect()
        schema = json.dumps(plain_schema(text, dialect), ensure_ascii=False)
        with _refusing():
            ebnf = str(xgrammar.Grammar.from_json_schema(schema, any_whitespace=False, strict_mode=False))
        ebnf = dialect.with_patterns(ebnf) + r"answer ::= [ \n]{0,4} root"
        return _JsonAutomaton(self._compile(ebnf, "answer" if leading_space else "root"), self._json_text)

    def _compile(self, ebnf: str, root: str = "root") -> "_Automaton":
        with _refusing():
            compiled = self._compiler.compile_grammar(ebnf, root_rule_name=root)
        return _Automaton(xgrammar.GrammarMatcher(compiled), self._words)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise GrammarError("xgrammar says: " + _LOG_PREFIX.sub("", str(error)).partition("\n")[0][:300]) from None


class _Automaton:
    def __init__(self, matcher: xgrammar.GrammarMatcher, words: int) -> None:
        self._matcher = matcher
        self._words = words

    def fork(self) -> "_Automaton":
        return _Automaton(self._matcher.fork(), self._words)

    def mask(self) -> Mask:
        mask = np.empty(self._words, np.int32)
        self._matcher.fill_next_token_bitmask(mask)
        return mask

    def accept(self, token: int) -> bool:
        return bool(self._matcher.accept_token(token))

    def may_end(self) -> bool:
        return bool(self._matcher.is_completed())


class _JsonText:
    """xgrammar's strings admit raw control characters and encoded surrogates. JSON on one line has neither."""

    def __init__(self, tokens: Tokens) -> None:
        self.spellings = spellings = tokens.spellings
        self.anywhere = tokens.mask(i for i, text in enumerate(spellings) if not _NOT_JSON.search(text))
        self.at_start = self.anywhere | tokens.mask(i for i, text in enumerate(spellings) if text.isspace())
        self.after_ed = self.anywhere & tokens.mask(i for i, text in enumerate(spellings) if text < b"\xa0")


class _JsonAutomaton:
    def __init__(self, inner: _Automaton, text: _JsonText) -> None:
        self._inner = inner
        self._text = text
        self._permitted = text.at_start

    def fork(self) -> "_JsonAutomaton":
        fork = copy(self)
        fork._inner = self._inner.fork()
        return fork

    def mask(self) -> Mask:
        return self._inner.mask()[: len(self._permitted)] & self._permitted

    def accept(self, token: int) -> bool:
        if not (has(self._permitted, token) and self._inner.accept(token)):
            return False
        if not (spelling := self._text.spellings[token]).isspace():
            self._permitted = self._text.after_ed if spelling.endswith(b"\xed") else self._text.anywhere
        return True

    def may_end(self) -> bool:
        return self._inner.may_end()


def _ebnf(rules: Rules, names: dict[str, str]) -> str:
    # Under a long count, xgrammar's masks for a class that reaches beyond ASCII allow tokens that it then rejects.
    # They are right if the class is written as a negation.
    negate = any(map(_has_long_count, rules.values()))

    def write(expression: Expression) -> str:
        match expression:
            case Text():
                return f'"{as_regex(expression)}"'
            case Chars(ranges) if negate and ranges[-1][1] > 0x7F:
                return r"[^\ud800-\udfff" + as_regex(~expression)[1:]
            case Chars():
                return as_regex(expression)
            case Reference(rule):
                return names[rule]
            case Series(parts):
                return " ".join(map(write, parts))
            case Either(options):
                return f"({' | '.join(map(write, options))})"
            case Repeat(Chars() as body):
                return write(body) + expression.quantifier
            case Repeat(body):
                return f"({write(body)}){expression.quantifier}"

    return "".join(f"{names[name]} ::= {write(body)}\n" for name, body in rules.items())


def _has_long_count(expression: Expression) -> bool:
    if isinstance(expression, Repeat) and max(expression.low, expression.high or 0) >= _LONG_COUNT:
        return True
    return any(map(_has_long_count, children(expression)))


class _Dialect:
    def __init__(self) -> None:
        self._patterns: dict[Expression, int] = {}

    def string(self, string: String) -> Schema:
        if len(string.patterns) > 1:
            raise GrammarError('xgrammar cannot apply more than one "pattern" to a string')
        if string.patterns:
            return {
                "type": "string",
                "pattern": self._pattern(_bounded(string.patterns[0], string.shortest, string.longest)),
            }
        limits = {"minLength": string.shortest or None, "maxLength": string.longest}
        limits = {key: value for key, value in limits.items() if value is not None}
        if string.format and limits:
            raise GrammarError('xgrammar cannot apply "minLength" or "maxLength" together with "format"')
        return {"type": "string", "format": string.format} if string.format else {"type": "string"} | limits

    def extras(self, extras: Extras, properties: dict[str, Schema | None]) -> Schema:
        listed = list(properties)
        if not extras.by_pattern:
            if not listed:
                return {"additionalProperties": extras.others}
            # Its own rule would let a listed name come again, spelled with an escape, and replace the first value.
            return {"patternProperties": {self._pattern(_any_but(listed)): extras.others}}
        if len(extras.by_pattern) > 1 or listed or extras.others:
            raise GrammarError('xgrammar supports "patternProperties" only with one pattern, and no other properties')
        return {"patternProperties": {self._pattern(pattern): schema for pattern, schema in extras.by_pattern}}

    def number(self, schema: Schema) -> Schema:
        if (step := schema.get("multipleOf")) is None:
            return schema
        if "minimum" in schema and "maximum" in schema:
            counts = range(math.ceil(schema["minimum"] / step), math.floor(schema["maximum"] / step) + 1)
            if len(counts) <= _MAX_MULTIPLES:
                return {"enum": [count * step for count in counts]}
        elif schema.keys() == {"type", "multipleOf"} and schema["type"] == "integer" and step <= _MAX_MULTIPLES:
            return schema
        raise GrammarError(
            f'xgrammar supports "multipleOf" only for unbounded integers, or with at most {_MAX_MULTIPLES} in range'
        )

    def with_patterns(self, ebnf: str) -> str:
        """Puts a rule in the place of each placeholder, since xgrammar's regexes can match more than they should."""
        rules = (_ebnf({"": pattern}, {"": f"pattern{i}"}) for pattern, i in self._patterns.items())
        return _PLACEHOLDER.sub(r"pattern\1", ebnf) + "".join(rules)

    def _pattern(self, expression: Expression) -> str:
        if (kept := pruned(expression, without=_NEED_ESCAPING)) is None:
            raise GrammarError('xgrammar cannot follow a "pattern" that needs a quote, a backslash or a line break')
        return f"pattern{self._patterns.setdefault(kept, len(self._patterns))}"


def _bounded(expression: Expression, shortest: int, longest: int | None) -> Expression:
    """Folds limits on length into a pattern, which can be done if just one run of characters in it can vary."""
    limit = math.inf if longest is None else longest
    low, high = lengths(expression)
    if shortest <= low and high <= limit:
        return expression
    parts = _flattened(expression)
    varying = [i for i, part in enumerate(parts) if len(set(lengths(part))) > 1]
    if len(varying) == 1 and isinstance(run := parts[varying[0]], Repeat) and lengths(run.body) == (1, 1):
        fixed = low - run.low
        fewest, most = max(low, shortest) - fixed, min(high, limit) - fixed
        if fewest <= most:
            parts[varying[0]] = Repeat(run.body, fewest, None if math.isinf(most) else int(most)) if most else EMPTY
            return Series(tuple(parts))
    raise GrammarError('xgrammar cannot apply "minLength" or "maxLength" together with this "pattern"')


def _flattened(expression: Expression) -> list[Expression]:
    if isinstance(expression, Series):
        return [piece for part in expression.parts for piece in _flattened(part)]
    return [expression]


def _any_but(names: list[str]) -> Expression:
    rests: dict[str, list[str]] = {}
    for name in filter(None, names):
        rests.setdefault(name[0], []).append(name[1:])
    options: list[Expression] = [Series((ANY_CHAR - Chars.of((ord(c), ord(c)) for c in rests), ANY_TEXT))]
    options += [Series((Text(first), _any_but(rest))) for first, rest in rests.items()]
    return Either(tuple(options if "" in names else [*options, EMPTY]))
