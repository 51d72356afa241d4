"""llguidance, which is given every grammar in its Lark dialect."""

import json
from itertools import groupby
from typing import Any

import llguidance
import numpy as np

from kvbaton_engine.grammar.expressions import (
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
    pruned,
    references,
)
from kvbaton_engine.grammar.matcher import Mask, Tokens
from kvbaton_engine.grammar.schema.plain import Extras, Schema, String, plain_schema

# With forcing, a mask would allow only the tokenizer's own way to spell a fixed text, special tokens and all.
_HEADER = '%llguidance {"no_forcing": true}\n'
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # No \u: spelled with it, a listed name could come again and replace the first value.
    "json_allowed_escapes": 'nrbtf\\"',
}
# Without \u these cannot be written, and llguidance would leave them out of a text that has them.
_UNWRITABLE = Chars(((0, 7), (11, 11), (14, 31), (127, 127)))
# Verbose errors would quote the output so far.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Compiler:
    def __init__(self, tokens: Tokens) -> None:
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokenizer(tokens)))

    def rules(self, rules: Rules) -> "_Automaton":
        return self._compile(_Lark(rules).text())

    def json_schema(self, text: str, *, leading_space: bool) -> "_Automaton":
        schema = plain_schema(text, _Dialect()) | {"x-guidance": _JSON_STYLE}
        if any(char in _UNWRITABLE for char in set(_strings(schema))):
            raise GrammarError('llguidance cannot write a control character in "enum", "const" or a property\'s name')
        space = r"/[ \n]{1,4}/? " if leading_space else ""
        return self._compile(f"start: {space}value\nvalue: %json {json.dumps(schema)}")

    def _compile(self, lark: str) -> "_Automaton":
        grammar = llguidance.LLMatcher.grammar_from_lark(_HEADER + lark)
        automaton = _Automaton(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS))
        automaton.check()
        return automaton


class _Tokenizer:
    """What llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = [*tokens.spellings, b"<end>"]
        self.eos_token_id = len(tokens.spellings)
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """Only forcing tokenizes text."""
        return []


class _Automaton:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def fork(self) -> "_Automaton":
        return _Automaton(self._matcher.deep_copy())

    def mask(self) -> Mask:
        mask = self._matcher.compute_bitmask()
        self.check()
        return np.frombuffer(mask, np.int32)

    def accept(self, token: int) -> bool:
        return self._matcher.consume_token(token)

    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError("llguidance says: " + self._matcher.get_error().partition("\n")[0][:300])


class _Dialect:
    def string(self, string: String) -> Schema:
        schema: dict[str, Any] = {"type": "string"}
        if string.patterns:
            schema["allOf"] = [{"pattern": _pattern(pattern)} for pattern in string.patterns]
        limits = {"format": string.format, "minLength": string.shortest or None, "maxLength": string.longest}
        return schema | {key: value for key, value in limits.items() if value is not None}

    def extras(self, extras: Extras, properties: dict[str, Schema | None]) -> Schema:
        return {
            "properties": {name: schema or False for name, schema in properties.items()},
            "patternProperties": {_pattern(pattern): schema or False for pattern, schema in extras.by_pattern},
            "additionalProperties": extras.others or False,
        }

    def number(self, schema: Schema) -> Schema:
        return schema


def _pattern(expression: Expression) -> str:
    if (kept := pruned(expression, without=_UNWRITABLE)) is None:
        raise GrammarError('no text without control characters can satisfy "pattern"')
    return f"^{as_regex(kept)}$"


def _strings(value: object) -> str:
    """All the keys and strings in a JSON value, joined."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return "".join(map(_strings, value)) if isinstance(value, list) else str(value)


class _Lark:
    """All that does not recurse becomes a terminal, since the lexer is far quicker than the parser."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._terminals: set[str] = set()
        uses = {name: set(references(body)) for name, body in rules.items()}
        while found := [name for name in rules if name not in self._terminals and uses[name] <= self._terminals]:
            self._terminals.update(found)
        self._names = {name: f"{'T' if name in self._terminals else 'r'}{i}" for i, name in enumerate(rules)}
        self._unnamed: dict[str, str] = {}

    def text(self) -> str:
        lines = [f"start: {self._names['root']}"]
        for name, body in self._rules.items():
            lines.append(f"{self._names[name]}: {self._write(body, lexical=name in self._terminals)}")
        return "\n".join(lines + [f"{name}: {body}" for body, name in self._unnamed.items()])

    def _is_lexical(self, expression: Expression) -> bool:
        return self._terminals.issuperset(references(expression))

    def _write(self, expression: Expression, *, lexical: bool) -> str:
        if not lexical and self._is_lexical(expression):
            return self._unnamed.setdefault(self._write(expression, lexical=True), f"U{len(self._unnamed)}")
        match expression:
            case Text(""):
                return '""'
            case Text() | Chars():
                return f"/{as_regex(expression)}/"
            case Reference(rule):
                return self._names[rule]
            case Either(options):
                return f"({' | '.join(self._write(option, lexical=lexical) for option in options)})"
            case Repeat(body):
                return f"({self._write(body, lexical=lexical)}){expression.quantifier}"
            case Series(parts) if not lexical:
                runs = [(is_lexical, tuple(run)) for is_lexical, run in groupby(parts, self._is_lexical)]
                parts = tuple(part for is_lexical, run in runs for part in ((Series(run),) if is_lexical else run))
            case Series(parts):
                pass
        return " ".join(self._write(part, lexical=lexical) for part in parts)
