"""xgrammar, for the grammars that it follows exactly and compiles quickly. llguidance serves the others.

xgrammar passes over keywords that it does not know, and has no budget for its work. So what it gets is decided here,
from the grammar alone.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import xgrammar

from kvbaton_engine.grammar import llguidance_compiler
from kvbaton_engine.grammar.expressions import (
    END,
    START,
    Chars,
    Either,
    Expression,
    GrammarError,
    Reference,
    Repeat,
    Text,
    nodes,
    quantifier,
)
from kvbaton_engine.grammar.parts import Automaton
from kvbaton_engine.grammar.regex import parse_regex
from kvbaton_engine.grammar.rules import RuleSet
from kvbaton_engine.grammar.schema.plain import ANY_NUMBER, Schema
from kvbaton_engine.grammar.terminals import JSON_ESCAPE
from kvbaton_engine.grammar.tokens import Mask, Tokens

_LONG_COUNT = 128  # from here, xgrammar's masks for a class beyond ASCII allow tokens that it then rejects
_MAX_OPTIONAL_RUN = 8  # its time to compile grows as the cube of this
_MAX_PARTS = 2_000
_RUST_ONLY = re.compile(r"\\p|.\[")  # a Unicode category, or a class inside another or inside flags
_NOT_JSON = re.compile(rb"[\0-\x1f]|\xed[\xa0-\xbf]")
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+ ")


class Compiler:
    def __init__(self, tokens: Tokens, llguidance: llguidance_compiler.Compiler) -> None:
        end = len(tokens.spellings)
        self._words = end // 32 + 1
        self._json_text = _JsonText(tokens)
        info = xgrammar.TokenizerInfo([*tokens.spellings, b"<end>"], stop_token_ids=[end])
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
        self._llguidance = llguidance

    def rules(self, rules: RuleSet) -> Automaton:
        checked = self._llguidance.rules(rules)  # its checks and budgets stand for both engines
        return self._compile(_ebnf(rules)) if _suits_rules(rules) else checked

    def lookarounds(self, regex: Expression) -> Automaton:
        return self._llguidance.lookarounds(regex)

    def json_schema(self, schema: Schema, *, lenient: bool) -> Automaton:
        if not all(_suits_schema(each, lenient) for each in schema["$defs"].values()):
            return self._llguidance.json_schema(schema, lenient=lenient)
        # As an option, a number with no bounds uses xgrammar's shared rule, which we replace.
        wrapped = {name: {"anyOf": [each]} for name, each in schema["$defs"].items() if each.get("type") == "number"}
        text = json.dumps(schema | {"$defs": schema["$defs"] | wrapped}, ensure_ascii=False)
        with _refusing():
            ebnf = str(xgrammar.Grammar.from_json_schema(text, any_whitespace=False, strict_mode=False))
        ebnf = _with_rule(ebnf, "basic_number", ANY_NUMBER)
        ebnf = _with_rule(ebnf, "basic_escape", JSON_ESCAPE)  # its own allows half a surrogate pair
        return _JsonAutomaton(self._compile(ebnf), self._json_text)

    def _compile(self, ebnf: str) -> "_Automaton":
        with _refusing():
            compiled = self._compiler.compile_grammar(ebnf)
        return _Automaton(xgrammar.GrammarMatcher(compiled), self._words)


def _suits_schema(schema: Schema, lenient: bool) -> bool:
    if "anyOf" in schema:
        return all(_suits_schema(option, lenient) for option in schema["anyOf"])
    has_optional = len(schema.get("properties", ())) > len(schema.get("required", ()))
    if lenient and (has_optional or schema.keys() & {"minLength", "maxLength"}):
        return False  # it keeps properties in their order, and allows no escapes in a string that has a length
    return not (
        schema.keys() & {"patterns", "formats", "patternProperties", "propertyNames", "multipleOf", "uniqueItems"}
        or (schema.get("minProperties", 0) > 1 and schema["additionalProperties"])  # it would count a repeated key
        # It would let a listed name come again, spelled with an escape, and replace the first value.
        or (schema.get("properties") and schema["additionalProperties"])
    )


def _suits_rules(rules: RuleSet) -> bool:
    parts = list(nodes(rules.rules.values()))
    return len(parts) <= _MAX_PARTS and rules.optional_run <= _MAX_OPTIONAL_RUN and all(map(_suits_part, parts))


def _suits_part(part: Expression) -> bool:
    match part:
        case Chars(regex):
            return not _RUST_ONLY.search(regex)
        case Repeat(body, low, high) if (count := max(low, high or 0)) > 1:
            return count < _LONG_COUNT and isinstance(body, Chars | Text)  # a counted group can take seconds a mask
    return True


def _with_rule(ebnf: str, name: str, regex: str) -> str:
    """The same grammar, with the regex in place of that rule's body."""
    rule = _ebnf(RuleSet({"root": parse_regex(regex)})).replace("root", name).strip()
    return re.sub(rf"^{name} ::= .*", lambda _: rule, ebnf, flags=re.MULTILINE)


def _ebnf(rules: RuleSet) -> str:
    names = {name: name if name == "root" else f"r{i}" for i, name in enumerate(rules.rules)}

    def write(expression: Expression) -> str:
        match expression:
            case Text(text):
                return f'"{text}"'
            case Chars(regex):
                return '""' if expression in (START, END) else regex.replace("[^", r"[^\ud800-\udfff")
            case Reference(rule):
                return names[rule]
            case Either(options):
                return f"({' | '.join(map(write, options))})"
            case Repeat(body):
                return (write(body) if isinstance(body, Chars) else f"({write(body)})") + quantifier(expression)
        return " ".join(map(write, expression.children()))

    # xgrammar's \x takes every hex digit that follows.
    return "".join(f"{names[name]} ::= {write(body)}\n" for name, body in rules.rules.items()).replace(r"\x", r"\u00")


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

    def may_end(self) -> bool:
        return bool(self._matcher.is_completed())

    def peek(self, text: bytes) -> tuple[bool, bool]:
        if not self._matcher.accept_string(text):
            return False, False
        may_end = self.may_end()
        self._matcher.rollback(1)
        return True, may_end

    def write(self, text: bytes) -> None:
        self._matcher.accept_string(text)


class _JsonText:
    """xgrammar's strings admit raw control characters and encoded surrogates. JSON on one line has neither."""

    def __init__(self, tokens: Tokens) -> None:
        self.anywhere = tokens.mask(i for i, text in enumerate(tokens.spellings) if not _NOT_JSON.search(text))
        self.after_ed = self.anywhere & tokens.mask(i for i, text in enumerate(tokens.spellings) if text < b"\xa0")


class _JsonAutomaton:
    def __init__(self, inner: _Automaton, text: _JsonText, last_byte: bytes = b"") -> None:
        self._inner = inner
        self._text = text
        self._last_byte = last_byte

    def fork(self) -> "_JsonAutomaton":
        return _JsonAutomaton(self._inner.fork(), self._text, self._last_byte)

    def mask(self) -> Mask:
        permitted = self._text.after_ed if self._last_byte == b"\xed" else self._text.anywhere
        return self._inner.mask()[: len(permitted)] & permitted

    def may_end(self) -> bool:
        return self._inner.may_end()

    def peek(self, text: bytes) -> tuple[bool, bool]:
        return (False, False) if _NOT_JSON.search(self._last_byte + text) else self._inner.peek(text)

    def write(self, text: bytes) -> None:
        self._inner.write(text)
        self._last_byte = text[-1:]
