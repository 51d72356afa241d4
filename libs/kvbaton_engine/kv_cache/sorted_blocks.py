"""The cached blocks that follow one prefix, in the order of their tokens."""

from bisect import bisect_left, insort
from operator import itemgetter

from kvbaton.kv.block_hash import Key

Entry = tuple[Key, int]  # and its block

LONGEST_RUN = 512

_LAST = itemgetter(-1)


class SortedBlocks:
    """A sorted list, cut into runs. Every prompt may begin with a block of its own, and in one flat list each change
    would then move half of the pool's entries.
    """

    __slots__ = ("_runs",)

    def __init__(self, first: Entry) -> None:
        self._runs = [[first]]  # none is empty

    def __bool__(self) -> bool:
        return bool(self._runs)

    def add(self, entry: Entry) -> None:
        run = self._runs[at := self._find(entry)]
        insort(run, entry)
        if len(run) > LONGEST_RUN:
            self._runs[at : at + 1] = run[: len(run) // 2], run[len(run) // 2 :]

    def remove(self, entry: Entry) -> None:
        run = self._runs[at := self._find(entry)]
        del run[bisect_left(run, entry)]
        if not run:
            del self._runs[at]

    def around(self, key: Key) -> list[Entry]:
        """The nearest entry on each side of `key`. No other shares more of its start."""
        run = self._runs[at := self._find(entry := (key, -1))]
        if place := bisect_left(run, entry):
            return run[place - 1 : place + 1]
        return [self._runs[at - 1][-1], run[0]] if at else run[:1]

    def _find(self, entry: Entry) -> int:
        """The run that `entry` belongs in."""
        return bisect_left(self._runs, entry, hi=len(self._runs) - 1, key=_LAST)
