"""Calls into llguidance: its matchers with their budgets, and the questions about languages that they can answer."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kvbaton_engine.grammar.expressions import GrammarError
from kvbaton_engine.grammar.tokens import BYTES, flags

# With forcing, a mask would allow only the tokenizer's own way to spell a fixed text, special tokens and all.
_HEADER = '%llguidance {"no_forcing": true}\n'
_NO_LIMIT = 1 << 60
# For the errors that would quote a regex as we passed it on, which is not as the user wrote it.
_REASONS = {
    "lookarounds not supported": "^ and $ are supported only at the start and the end of a regex",
    "Unicode property": "it names a Unicode property that does not exist",
    "lexer precomputation failed": "it needs more work than a grammar may take",
    "too many expressions constructed": "it needs more work than one token may take",
}

# Compilation always has llguidance's own budgets of fuel and size. Verbose errors would quote the output so far. An
# answer's steps have no budget: their cost depends on what is cached, so a replay could fail where the first run
# passed.
FOR_ANSWERS = LLParserLimits(
    step_lexer_fuel=_NO_LIMIT,
    step_max_items=_NO_LIMIT,
    max_items_in_row=_NO_LIMIT,
    max_lexer_states=_NO_LIMIT,
    verbose_errors=False,
)


class _Spellings:
    """What llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, spellings: Sequence[bytes]) -> None:
        self.tokens = [*spellings, *BYTES, b"<end>"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """Only forcing tokenizes text."""
        return []


def tokenizer_of(spellings: Sequence[bytes]) -> LLTokenizer:
    """A tokenizer with the vocabulary's tokens, then one token for each byte, and then an end token."""
    return LLTokenizer(TokenizerWrapper(_Spellings(spellings)))


def for_trials(tokenizer: LLTokenizer) -> LLParserLimits:
    """Budgets for trial runs. A trial starts a new matcher on a fixed path, so it costs the same on every worker."""
    work = max(1_000_000, 30 * tokenizer.vocab_size)  # a mask's cost grows with the vocabulary
    return LLParserLimits(step_lexer_fuel=work, step_max_items=2 * work, max_items_in_row=50_000, verbose_errors=False)


def new_matcher(tokenizer: LLTokenizer, lark: str, limits: LLParserLimits) -> LLMatcher:
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(_HEADER + lark), log_level=0, limits=limits)


def check(matcher: LLMatcher) -> None:
    if not (error := matcher.get_error()):
        return
    plainer = (reason for sign, reason in _REASONS.items() if sign in error)
    raise GrammarError(next(plainer, "llguidance says: " + error.partition("\n")[0][:300]))


def is_empty(lark: str) -> bool:
    """Whether no text can start the grammar. False if that takes too much work to tell."""
    matcher = new_matcher(_bytes(), lark, for_trials(_bytes()))
    matcher.compute_bitmask()
    return matcher.get_error().startswith("NoExtensionBias")


class Recognizer:
    """Follows a Lark grammar byte by byte. Unlike `re`, it never backtracks."""

    def __init__(self, lark: str, *, for_answers: bool = False) -> None:
        self._matcher = new_matcher(_bytes(), lark, FOR_ANSWERS if for_answers else for_trials(_bytes()))
        if for_answers:
            self._matcher.compute_bitmask()  # until then, it runs on the fuel left from compiling
        check(self._matcher)

    def fork(self) -> "Recognizer":
        other = copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def accepts(self, text: str) -> bool:
        """Whether `text` may come next, and the grammar may end after it."""
        return self._takes([*text.encode(), len(BYTES)])

    def allows(self, text: bytes) -> bool:
        return self._takes(list(text))

    def next_bytes(self, text: bytes) -> Iterator[bytes]:
        """The bytes that may follow `text`, which the grammar must allow."""
        self.write(text)
        mask = self._matcher.compute_bitmask()
        self._matcher.rollback(len(text))
        return map(BYTES.__getitem__, np.flatnonzero(flags(np.frombuffer(mask, np.int32))[: len(BYTES)]))

    def write(self, text: bytes) -> None:
        self._matcher.consume_tokens(list(text))
        check(self._matcher)

    def _takes(self, tokens: list[int]) -> bool:
        taken = self._matcher.validate_tokens(tokens)
        check(self._matcher)
        return taken == len(tokens)


@cache
def _bytes() -> LLTokenizer:
    return tokenizer_of([])
