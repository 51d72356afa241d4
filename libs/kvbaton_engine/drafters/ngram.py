"""Prompt lookup: guesses that the text goes on as it did the last time that it ended this way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from kvbaton_engine.blocks import Table
from kvbaton_engine.drafters.base import Ask
from kvbaton_engine.proposal import Proposal


@dataclass
class _Index:
    follows: dict[tuple[int, ...], int] = field(default_factory=dict)  # n-gram -> the position after its last use
    length: int = 1  # positions below this are in `follows`


class NGram:
    """Each token is indexed once, so the cost of a step does not grow with the context."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._indexes: WeakKeyDictionary[Table, _Index] = WeakKeyDictionary()

    def propose(self, asks: Sequence[Ask], active: bool) -> list[Proposal]:
        return [self._look_up(ask) if ask.width else Proposal() for ask in asks]

    def _look_up(self, ask: Ask) -> Proposal:
        tokens, index = ask.answer.tokens, self._indexes.setdefault(ask.table, _Index())
        for position in range(index.length, len(tokens)):
            for size in range(1, min(self._max_size, position) + 1):
                index.follows[tuple(tokens[position - size : position])] = position
        index.length = len(tokens)

        for size in range(min(self._max_size, len(tokens)), 0, -1):
            if position := index.follows.get(tuple(tokens[-size:]), 0):
                # A match near the end is a loop: carry on round it.
                period = len(tokens) - position
                return Proposal([tokens[position + ahead % period] for ahead in range(ask.width)])
        return Proposal()
