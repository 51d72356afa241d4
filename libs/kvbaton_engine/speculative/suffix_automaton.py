"""The `SA` drafter: finds the text's longest suffix that occurred before, and drafts what first followed it.

A prompt has one automaton for all of its choices, and each choice has another for its output. They are built a little
at each step. Until they have caught up, a scan finds the same match, so no draft depends on how far they have come.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakValueDictionary

from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.sampling.prepared_job import Tokens
from kvbaton_engine.sampling.proposal import Proposal
from kvbaton_engine.speculative.base import Ask
from kvbaton_engine.speculative.suffix_match import Cursor, SuffixAutomaton, as_characters, scan

# A choice's own automaton starts this many tokens before its output. So a match that crosses the prompt's end includes
# at most this many tokens of the prompt.
PROMPT_OVERLAP = 64
CATCH_UP_TOKENS = 256  # the most that one step indexes in all, beyond the tokens that it has added
REQUEST_TOKENS = 1 << 18  # the most indexed for one request, at up to about 600 bytes each; the rest is scanned


@dataclass
class _Request:
    indexed: int = 0


@dataclass
class _Prompt:
    request: _Request
    characters: str
    automaton: SuffixAutomaton = field(default_factory=SuffixAutomaton)


class _Choice:
    def __init__(self, prompt: _Prompt, tokens: Tokens, max_length: int) -> None:
        self.prompt = prompt
        self._tokens, self._max_length = tokens, max_length
        self._start = max(0, len(tokens.prompt) - PROMPT_OVERLAP)  # of its own text
        self._characters = ""  # of its own text, as of the last scan
        self._automaton = SuffixAutomaton()
        self._in_prompt, self._in_own = Cursor(prompt.automaton, max_length), Cursor(self._automaton, max_length)

    @property
    def unindexed(self) -> int:
        own = len(self._tokens) - self._start - len(self._automaton)
        return len(self._tokens.prompt) - len(self.prompt.automaton) + own

    def index(self, most: int) -> int:
        """Indexes up to `most` tokens, the prompt's first, and returns how many."""
        shared = self.prompt.automaton
        of_prompt = self._tokens.prompt[len(shared) : len(shared) + most]
        for token in of_prompt:
            shared.append(token)
        start = self._start + len(self._automaton)
        own = self._tokens[start : start + most - len(of_prompt)]
        for token in own:
            self._in_prompt.advance(token)
            self._in_own.advance(token)  # before the token is added, or the text would match itself
            self._automaton.append(token)
        return len(of_prompt) + len(own)

    def match_end(self) -> int | None:
        if self.unindexed:
            self._characters += as_characters(self._tokens[self._start + len(self._characters) :])
            in_prompt = scan(self.prompt.characters, self._characters, self._max_length)
            in_own = scan(self._characters[:-1], self._characters, self._max_length)
        else:
            in_prompt, in_own = self._in_prompt.match, self._in_own.match
        if in_own.length > in_prompt.length:
            return self._start + in_own.end
        return in_prompt.end if in_prompt.length else None


class SuffixDrafter:
    def __init__(self, max_length: int | None = None) -> None:
        self._max_length = max_length or sys.maxsize  # of a match
        self._requests: WeakValueDictionary[str, _Request] = WeakValueDictionary()
        self._prompts: WeakValueDictionary[str, _Prompt] = WeakValueDictionary()  # by job
        self._choices: WeakKeyDictionary[Allocation, _Choice] = WeakKeyDictionary()

    def propose(self, asks: Sequence[Ask], active: bool) -> list[Proposal]:
        choices = {ask: self._choice(ask) for ask in asks if ask.width}
        # An answer that has only its first token may be about to leave for gen, so it is not worth an index yet.
        decoding = {ask: choice for ask, choice in choices.items() if ask.answer.output_length > 1}
        budget = CATCH_UP_TOKENS + sum(ask.width + 1 for ask in decoding)
        for choice in sorted(decoding.values(), key=lambda choice: choice.unindexed):
            request = choice.prompt.request
            indexed = choice.index(min(budget, REQUEST_TOKENS - request.indexed))
            request.indexed += indexed
            budget -= indexed
        ends = {ask: choice.match_end() for ask, choice in choices.items()}
        return [
            Proposal.repeating(ask.answer.tokens, end, ask.width) if (end := ends.get(ask)) else Proposal()
            for ask in asks
        ]

    def _choice(self, ask: Ask) -> _Choice:
        answer = ask.answer
        if (choice := self._choices.get(ask.allocation)) is None:
            if (prompt := self._prompts.get(answer.job.id)) is None:
                request = self._requests.setdefault(answer.request, _Request())
                prompt = self._prompts[answer.job.id] = _Prompt(request, as_characters(answer.tokens.prompt))
            choice = self._choices[ask.allocation] = _Choice(prompt, answer.tokens, self._max_length)
        return choice
