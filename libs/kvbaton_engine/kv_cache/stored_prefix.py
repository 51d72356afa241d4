"""Finds how much of a sequence's KV a tier has. A tier cannot be searched, but only asked for exact entries.

Whole blocks are looked up directly. A snapshot may be at any token, so a marker is stored with it, which shows the
block that it falls in. Within marked blocks only, every position is tried, along with the partly filled pages that end
there.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

from kvbaton.kv.block_hash import NAME_BYTES, Blocking, root
from kvbaton_engine.kv_cache.groups import KvGroup
from kvbaton_engine.kv_cache.kinds import Paged
from kvbaton_engine.kv_cache.prefix_index import Entry, PrefixNames, snapshot_entry

Question = tuple[str, Entry]  # a group's name, and an entry of its index

_MARKED_BLOCKS = 8  # how many marked blocks are searched, counting back from the last


def marker_of(snapshot: Entry) -> Entry:
    """A snapshot's marker: its entry without the tokens.

    All the snapshots in one block share it, and no block has it.
    """
    return snapshot[:NAME_BYTES]


class StoredPrefix:
    """One look-up of the first `limit` tokens, among blocks that were cut by `blocking`.

    The reader has blocks of `reader_block` tokens, and each group's KV up to the position that `starts` gives for it.
    """

    def __init__(
        self,
        groups: Sequence[KvGroup],
        starts: Mapping[str, int],
        tokens: Sequence[int],
        scope: str,
        limit: int,
        blocking: Blocking,
        reader_block: int,
    ) -> None:
        self.found: set[Question] = set()
        self._pages = [group for group in groups if isinstance(group.kind, Paged)]
        self._states = [group for group in groups if not isinstance(group.kind, Paged)]
        self._starts = starts
        self._tokens = tokens
        self._limit = limit
        self._blocking = blocking
        self._size = blocking.tokens_per_block
        self._reader_block = reader_block
        self._names = PrefixNames(blocking, [root(scope)])
        self._known = len(tokens) - blocking.lookahead  # the last position up to which an entry can be worked out
        self._first = min(starts[group.name] for group in groups) // self._size
        self._missing: dict[str, list[int]] = {}  # by group: the numbers of the whole blocks that are not stored
        self._marked: list[int] = []

    def questions(self) -> Iterator[list[Question]]:
        """Yields rounds of entries to look up.

        The caller adds the stored ones to `found` before it takes the next round.
        """
        size, last = self._size, self._limit // self._size
        numbers = range(self._first, min(last + 1, self._known // size))
        wholes = {number: self._page(number, (number + 1) * size) for number in numbers}
        markers = {number: self._names.before(self._tokens, number) for number in range(self._first, last + 1)}
        yield _ask(self._pages, list(wholes.values())) + _ask(self._states, list(markers.values()))

        for group in self._pages:
            self._missing[group.name] = [n for n, entry in wholes.items() if (group.name, entry) not in self.found]
        if self._states:
            marked = [n for n, marker in markers.items() if self._in_all_states(marker) and self._pages_reach(n * size)]
            self._marked = marked[-_MARKED_BLOCKS:]
            ends = self._marked_positions()
            tails = [self._page(end // size, end) for end in ends if end % size and end <= self._known]
            snapshots = [self._snapshot(end) for end in ends if end <= self._limit]
            yield _ask(self._pages, tails) + _ask(self._states, snapshots)

    def longest(self, whole_blocks: bool) -> int:
        """The longest prefix that the reader could resume from, or 0.

        With `whole_blocks`, it must end a reader's block.
        """
        if self._states:
            ends = [end for end in self._marked_positions() if end <= self._limit]
        else:
            ends = [*range((self._first + 1) * self._size, self._limit, self._size), self._limit]
        step = self._reader_block if whole_blocks else 1
        rounded = (end - end % step for end in reversed(ends))
        return next((end for end in rounded if end > self._first * self._size and self.reaches(end)), 0)

    def reaches(self, end: int) -> bool:
        return self._pages_reach(end) and (not self._states or self._in_all_states(self._snapshot(end)))

    def entries(self, group: KvGroup, end: int) -> tuple[range, dict[int, Entry]]:
        """The positions of one group that the tier can supply, and their entries by block number.

        Requires `reaches(end)`.
        """
        if group in self._states:
            return range(self._starts[group.name], end), {0: self._snapshot(end)}
        start = self._first_needed(group, end)
        entries: dict[int, Entry] = {}
        for number in range(start // self._size, -(-end // self._size)):
            if (entry := self._page_reaching(group, number, end)) is None:  # a drafter's group may fall short
                return range(start, max(start, number * self._size)), entries
            entries[number] = entry
        return range(start, end), entries

    def _pages_reach(self, end: int) -> bool:
        return all(self._covers(group, end) for group in self._pages if group.required)

    def _covers(self, group: KvGroup, end: int) -> bool:
        start, last, missing = self._first_needed(group, end), (end - 1) // self._size, self._missing[group.name]
        if start >= end:
            return True
        unbroken = bisect_left(missing, start // self._size) == bisect_left(missing, last)
        return unbroken and self._page_reaching(group, last, end) is not None

    def _first_needed(self, group: KvGroup, end: int) -> int:
        """The first position to load.

        It is rounded down to a reader's block, since one without its start cannot be cached.
        """
        return max(self._starts[group.name], group.kind.first_needed(end) // self._reader_block * self._reader_block)

    def _page_reaching(self, group: KvGroup, number: int, end: int) -> Entry | None:
        """A stored entry of that block which is whole, or is filled as far as `end`."""
        whole = (number + 1) * self._size
        stops = range(whole, min(end, whole) - 1, -1) if self._states else [whole]
        entries = (self._page(number, stop) for stop in stops if stop <= self._known)
        return next((entry for entry in entries if (group.name, entry) in self.found), None)

    def _marked_positions(self) -> list[int]:
        return [number * self._size + within for number in self._marked for within in range(self._size)]

    def _in_all_states(self, entry: Entry) -> bool:
        return all((group.name, entry) in self.found for group in self._states)

    def _page(self, number: int, end: int) -> Entry:
        return self._names.before(self._tokens, number) + self._blocking.key(self._tokens, number * self._size, end)

    def _snapshot(self, position: int) -> Entry:
        number, within = divmod(position, self._size)
        return snapshot_entry(self._names.before(self._tokens, number), self._tokens[position - within : position])


def _ask(groups: Sequence[KvGroup], entries: Sequence[Entry]) -> list[Question]:
    return [(group.name, entry) for group in groups for entry in entries]
