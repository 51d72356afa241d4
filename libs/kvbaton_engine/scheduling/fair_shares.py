"""Shares a worker's batch and blocks between requests, however many prompts and choices each one has.

A request's share is the number of its answers that are in the batch. The request with the smallest share is admitted
next, and the one with the largest is preempted first.

Leased blocks cannot be preempted. So a request that already has a lease is skipped in the queue, unless the fraction
KEPT_FROM_LEASES of the pool would stay free after admitting it.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from kvbaton_engine.sampling.answer import Answer
from kvbaton_engine.scheduling.phases import Expected, Running, Waiting, turn

Queued = Waiting | Expected

KEPT_FROM_LEASES = 0.5


def by_seniority(running: Iterable[Running]) -> list[Running]:
    """Each request's oldest answer, then each one's second oldest, and so on. The last is the first to be preempted."""
    seen: Counter[str] = Counter()

    def rank(each: Running) -> int:
        seen[each.answer.request] += 1
        return seen[each.answer.request]

    return sorted(sorted(running, key=lambda each: each.age), key=rank)


class Queue:
    """The answers that are waiting for blocks, ordered by `turn`, which is unique to each."""

    def __init__(self) -> None:
        self._entries: dict[Answer, Queued] = {}
        self._lines: dict[str, list[Queued]] = {}  # each request's answers, sorted by `turn`
        self._heads: list[Queued] = []  # the first answer of each request, sorted by `turn`

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Queued]:
        return iter(self._entries.values())

    def first(self, shares: Mapping[str, int], eligible: Callable[[Queued], bool]) -> Queued | None:
        """Of the eligible requests that have the smallest share, the answer whose turn comes first."""
        for head in self._heads:
            if head.answer.request not in shares and eligible(head):
                return head
        in_batch = (head for head in self._heads if head.answer.request in shares)
        return next(filter(eligible, sorted(in_batch, key=lambda head: shares[head.answer.request])), None)

    def last_due(self, request: str) -> int:
        return self._lines[request][-1].due if request in self._lines else 0

    def add(self, entry: Queued) -> None:
        self._entries[entry.answer] = entry
        line = self._lines.setdefault(entry.answer.request, [])
        if line:
            _remove(self._heads, line[0])
        insort(line, entry, key=turn)
        insort(self._heads, line[0], key=turn)

    def discard(self, answer: Answer) -> None:
        if entry := self._entries.pop(answer, None):
            line = self._lines[answer.request]
            _remove(self._heads, line[0])
            _remove(line, entry)
            if line:
                insort(self._heads, line[0], key=turn)
            else:
                del self._lines[answer.request]


def _remove(entries: list[Queued], entry: Queued) -> None:
    del entries[bisect_left(entries, turn(entry), key=turn)]
