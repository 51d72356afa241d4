"""llguidance, which can serve every kind of grammar."""

import heapq
import random
from collections.abc import Iterator
from itertools import islice

import numpy as np
from llguidance import LLMatcher

from kvbaton_engine.grammar.distinct import Distinct, Punctuation
from kvbaton_engine.grammar.expressions import Expression, GrammarError, as_regex, blaming, nested_counts
from kvbaton_engine.grammar.lark import as_lark
from kvbaton_engine.grammar.llguidance_api import (
    FOR_ANSWERS,
    Recognizer,
    check,
    for_trials,
    is_empty,
    new_matcher,
    tokenizer_of,
)
from kvbaton_engine.grammar.parts import Automaton
from kvbaton_engine.grammar.regex import parse_regex
from kvbaton_engine.grammar.rules import RuleSet
from kvbaton_engine.grammar.schema.json_lark import json_lark, string_lark
from kvbaton_engine.grammar.schema.plain import Schema
from kvbaton_engine.grammar.terminals import Terminals, looks_around
from kvbaton_engine.grammar.tokens import Mask, Tokens, flags

_TRIAL_TOKENS = 32
_TRIAL_PARTS = 16


class Compiler:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._tokenizer = tokenizer_of(tokens.spellings)
        self._punctuation = Punctuation(tokens)

    def rules(self, rules: RuleSet) -> "_Automaton":
        lark = as_lark(rules)
        self._try(lark)
        # A trial of the whole may never get as far as these.
        for part in islice(filter(rules.is_regular, nested_counts(rules.rules.values())), _TRIAL_PARTS):
            self._try(as_lark(rules.part(part)))
        return self._started(new_matcher(self._tokenizer, lark, FOR_ANSWERS))

    def lookarounds(self, regex: Expression) -> "_Automaton":
        """Compiles a regex that has lookarounds, and so cannot be written as rules."""
        terminals = Terminals(in_json=False)
        lark = f"start: {terminals.matching(regex)}\n{terminals.definitions()}"
        if is_empty(lark):
            raise GrammarError("no text can satisfy it")
        for trial in (lark, *_largest_nested_count(regex)):
            self._try(trial)
        return self._started(new_matcher(self._tokenizer, lark, FOR_ANSWERS))

    def json_schema(self, schema: Schema, *, lenient: bool) -> Automaton:
        lark = json_lark(schema, lenient=lenient)
        for string, place in heapq.nlargest(_TRIAL_PARTS, lark.patterned, key=lambda item: _complexity(item[0])):
            with blaming(place, "pattern"):
                counts = (
                    trial for source in string["patterns"] for trial in _largest_nested_count(parse_regex(source))
                )
                for trial in (*counts, string_lark(string)):
                    self._try(trial)
        for number, place in lark.stepped.items():
            with blaming(place, "multipleOf"):
                self._try(number)
        automaton = self._started(new_matcher(self._tokenizer, lark.grammar, FOR_ANSWERS))
        if not lark.marked:
            return automaton
        return Distinct(automaton, Recognizer(lark.marked, for_answers=True), self._punctuation)

    def _try(self, lark: str) -> None:
        """Writes a few tokens under a budget, so that a grammar with costly masks is refused before any answer."""
        automaton = self._started(new_matcher(self._tokenizer, lark, for_trials(self._tokenizer)))
        luck, text = random.Random(0), self._tokens.text
        for _ in range(_TRIAL_TOKENS):
            allowed = np.flatnonzero(flags(automaton.mask()[: len(text)] & text))
            if not len(allowed):
                return
            automaton.write(self._tokens.spellings[allowed[int(luck.random() * len(allowed))]])

    def _started(self, matcher: LLMatcher) -> "_Automaton":
        # Until its first mask, a matcher runs on the fuel left from compiling. A replay, with no masks, would run out.
        automaton = _Automaton(matcher, first_byte=len(self._tokens.spellings))
        automaton.mask()
        return automaton


class _Automaton:
    def __init__(self, matcher: LLMatcher, first_byte: int) -> None:
        self._matcher = matcher
        self._first_byte = first_byte  # the id of the token for byte 0

    def fork(self) -> "_Automaton":
        return _Automaton(self._matcher.deep_copy(), self._first_byte)

    def mask(self) -> Mask:
        mask = self._matcher.compute_bitmask()
        check(self._matcher)
        return np.frombuffer(mask, np.int32)

    def peek(self, text: bytes) -> tuple[bool, bool]:
        fitting = self._matcher.validate_tokens([self._first_byte + byte for byte in (*text, 256)])  # 256 is the end
        return fitting >= len(text), fitting > len(text)

    def write(self, text: bytes) -> None:
        self._matcher.consume_tokens([self._first_byte + byte for byte in text])
        check(self._matcher)

    def may_end(self) -> bool:
        return self._matcher.is_accepting()


def _largest_nested_count(regex: Expression) -> Iterator[str]:
    """Yields a grammar for the largest nested counted repeat, if any. A trial of the whole regex may never reach it."""
    plain = (part for part in nested_counts([regex]) if not looks_around(part))
    return (f"start: /{as_regex(part)}/" for part in islice(plain, 1))


def _complexity(string: Schema) -> tuple[int, int]:
    """A sort key for a string schema: the number of counted groups in its patterns, and then their length."""
    sources = "".join(string["patterns"])
    return sources.count("){"), len(sources)
