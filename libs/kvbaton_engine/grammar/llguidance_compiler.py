"""llguidance, which can serve every kind of grammar."""

import heapq
import json
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations, islice

import numpy as np
from llguidance import LLMatcher

from kvbaton_engine.grammar.expressions import GrammarError, nested_counts
from kvbaton_engine.grammar.lark import as_lark
from kvbaton_engine.grammar.llguidance_api import FOR_ANSWERS, check, for_trials, new_matcher, tokenizer_of
from kvbaton_engine.grammar.rules import RuleSet
from kvbaton_engine.grammar.schema.plain import NESTED_COUNTS, UNWRITABLE, Schema
from kvbaton_engine.grammar.tokens import Mask, Tokens, flags

_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # No \u: spelled with it, a listed name could come again and replace the first value.
    "json_allowed_escapes": 'nrbtf\\"',
}
_TRIAL_TOKENS = 32
_TRIAL_PARTS = 16
_MAX_COUNTED_OPTIONAL = 6
_FAILED_DEFINITION = re.compile(r"while processing \S*#/\$defs/(s\d+)$", re.MULTILINE)


class Compiler:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._tokenizer = tokenizer_of(tokens.spellings)

    def rules(self, rules: RuleSet) -> "_Automaton":
        lark = as_lark(rules)
        self._try(lark)
        # A trial of the whole may never get as far as these.
        for part in islice(filter(rules.is_regular, nested_counts(rules.rules.values())), _TRIAL_PARTS):
            self._try(as_lark(rules.part(part)))
        return self._started(new_matcher(self._tokenizer, lark, FOR_ANSWERS))

    def json_schema(self, schema: Schema) -> "_Automaton":
        if UNWRITABLE.search(_strings(schema)):
            raise GrammarError('llguidance cannot write a control character in "enum", "const" or a property\'s name')
        definitions = {name: _by_presence(definition) for name, definition in schema["$defs"].items()}
        schema = dict(schema)
        for regex, place in islice(schema.pop(NESTED_COUNTS, {}).items(), _TRIAL_PARTS):
            with _at(place):
                self._try(f"start: /{regex}/")
        lark = f"start: {_json(schema | {'$defs': definitions})}"
        for string, place in _costliest_strings(definitions):
            with _at(place):
                self._try(f"start: {string}")
        matcher = new_matcher(self._tokenizer, lark, FOR_ANSWERS)
        failed = _FAILED_DEFINITION.search(matcher.get_error())
        with _at(definitions[failed[1]]["$comment"] if failed else "#"):
            return self._started(matcher)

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


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        raise GrammarError(f"{error} (at {place})") from None


def _json(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE})


def _costliest_strings(definitions: dict[str, Schema]) -> list[tuple[str, str]]:
    """The strings whose patterns have the most counts, or failing that the most text; each with its place."""
    places = {
        _json(option | {"$comment": ""}): definition["$comment"]
        for definition in definitions.values()
        for option in definition.get("anyOf", [definition])
        if "allOf" in option
    }
    return heapq.nlargest(_TRIAL_PARTS, places.items(), key=lambda item: (item[0].count("){"), len(item[0])))


def _by_presence(schema: Schema) -> Schema:
    """llguidance counts properties only where none is optional. So each choice among a few becomes an option."""
    if "anyOf" in schema:
        return schema | {"anyOf": [_by_presence(option) for option in schema["anyOf"]]}
    if not schema.keys() & {"minProperties", "maxProperties"}:
        return schema
    required = schema["required"]
    optional = [name for name, value in schema["properties"].items() if value and name not in required]
    if len(optional) > _MAX_COUNTED_OPTIONAL:
        return schema
    most = schema.get("maxProperties", len(schema["properties"])) - len(required)
    options = []
    for size in range(min(most, len(optional)) + 1):
        for present in combinations(optional, size):
            absent = dict.fromkeys((name for name in optional if name not in present), False)
            options.append(schema | {"properties": schema["properties"] | absent, "required": [*required, *present]})
    return {"anyOf": options}  # llguidance drops those with too few


def _strings(value: object) -> str:
    """All the keys and strings in a JSON value, joined."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return "".join(map(_strings, value)) if isinstance(value, list) else str(value)
