"""Prompt lookup: guesses that the text goes on as it did the last time that it ended this way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakValueDictionary

from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.sampling.proposal import Proposal
from kvbaton_engine.speculative.base import Ask


@dataclass
class _Index:
    end: int  # positions below this have been indexed, here or in `prompt`
    prompt: "_Index | None" = None
    follows: dict[tuple[int, ...], int] = field(default_factory=dict)  # n-gram -> the position after its last use

    def extend(self, tokens: Sequence[int], end: int, max_size: int) -> None:
        for position in range(self.end, end):
            for size in range(1, min(max_size, position) + 1):
                self.follows[tuple(tokens[position - size : position])] = position
        self.end = end

    def find(self, ngram: tuple[int, ...]) -> int | None:
        return self.follows.get(ngram) or (self.prompt.find(ngram) if self.prompt else None)


class NGram:
    """Each token is indexed once, so the cost of a step does not grow with the context."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._prompts: WeakValueDictionary[str, _Index] = WeakValueDictionary()  # by job, for all of its choices
        self._outputs: WeakKeyDictionary[Allocation, _Index] = WeakKeyDictionary()

    def propose(self, asks: Sequence[Ask], active: bool) -> list[Proposal]:
        return [self._look_up(ask) if ask.width else Proposal() for ask in asks]

    def _look_up(self, ask: Ask) -> Proposal:
        tokens, index = ask.answer.tokens, self._index(ask)
        for size in range(min(self._max_size, len(tokens)), 0, -1):
            if position := index.find(tuple(tokens[-size:])):
                return Proposal.repeating(tokens, position, ask.width)
        return Proposal()

    def _index(self, ask: Ask) -> _Index:
        answer = ask.answer
        if (index := self._outputs.get(ask.allocation)) is None:
            prompt = self._prompts.setdefault(answer.job.id, _Index(end=1))
            prompt.extend(answer.tokens.prompt, answer.prompt_length, self._max_size)
            index = self._outputs[ask.allocation] = _Index(prompt.end, prompt)
        index.extend(answer.tokens, len(answer.tokens), self._max_size)
        return index
