"""Finds how much of a sequence's KV is cached. It changes nothing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kvbaton.kv.block_hash import NAME_BYTES, TOKEN_BYTES, Blocking, Name, chain, root
from kvbaton_engine.kv_cache.kinds import CacheKind
from kvbaton_engine.kv_cache.prefix_index import Entry, PrefixIndex, PrefixNames, snapshot_entry


@dataclass(frozen=True, slots=True)
class Match:
    """What one group has cached of what a sequence needs."""

    first: int  # the first block that is needed
    blocks: list[int]  # the whole blocks that are cached, from that one on
    end: int  # the position that they reach, with `copy_from` if there is one
    copy_from: int | None = None  # a cached block that matches the next one in part


class PrefixMatcher:
    """One look-up of the first `limit` tokens. With `partial`, a match may end inside a block.

    `pages` has the index of each of the target's groups that keep KV for each token.
    """

    def __init__(
        self,
        tokens: Sequence[int],
        scope: str,
        limit: int,
        partial: bool,
        blocking: Blocking,
        pages: Mapping[PrefixIndex, CacheKind],
    ) -> None:
        self._tokens = tokens
        self._limit = limit
        self._partial = partial
        self._blocking = blocking
        self._pages = pages
        self._size = blocking.tokens_per_block
        self._whole_entry_bytes = NAME_BYTES + (self._size + blocking.lookahead) * TOKEN_BYTES
        self._prefixes: list[Name] = [root(scope)]
        self._entries: list[Entry] = []

    @cached_property
    def paged_prefix(self) -> int:
        """The longest prefix that is cached in the paged groups, ignoring recurrent states."""
        return self.longest_prefix(())

    @property
    def shared(self) -> int:
        """How many tokens this sequence shares with an earlier one, in whole blocks, as far as the cache shows."""
        return (len(self._runs) - 1) * self._size

    def longest_prefix(self, states: Collection[PrefixIndex]) -> int:
        """The longest prefix that is cached in the paged groups, and that ends at a snapshot in each of `states`."""

        def usable(position: int, starts: list[int]) -> bool:
            needs = (kind.first_needed(position) // self._size for kind in self._pages.values())
            return all(map(int.__le__, starts, needs))

        for block, starts in reversed(list(enumerate(self._runs))):
            start = block * self._size
            snapshots = [index.snapshots(self._entry(block)) for index in states]
            ends = set.intersection(*snapshots) if snapshots else range(self._size + 1)
            if ends and usable(start + self._size, starts):  # else no match within this block can be long enough
                reach = min((self._match_in_part(index, block)[0] for index in self._pages), default=0)
                end = max((end for end in ends if end <= reach), default=None)
                if end is not None and usable(start + end, starts):
                    return start + end
        return 0

    def names(self) -> PrefixNames:
        """The names of the whole blocks that have been looked up, so that they need not be hashed again."""
        whole = sum(len(entry) == self._whole_entry_bytes for entry in self._entries)
        return PrefixNames(self._blocking, self._prefixes[: 1 + whole])

    def snapshot(self, index: PrefixIndex, position: int) -> int | None:
        """The cached block that holds the state at `position`."""
        number, within = divmod(position, self._size)
        prefix = self._entry(number)[:NAME_BYTES]
        return index.blocks.get(snapshot_entry(prefix, self._tokens[position - within : position]))

    def match(self, index: PrefixIndex, kind: CacheKind, position: int, align: int = 1) -> Match:
        """The unbroken run of cached blocks that one group has, of those that it needs to resume at `position`.

        The first token that it needs is rounded down to a multiple of `align`.
        """
        first, blocks = kind.first_needed(position) // align * align // self._size, []
        for number in range(first, position // self._size):
            if (block := index.blocks.get(self._whole_entry(number))) is None:
                break
            blocks.append(block)
        end = (first + len(blocks)) * self._size
        tokens, block = self._match_in_part(index, first + len(blocks))
        tokens = min(tokens, position - end)
        return Match(first, blocks, end + tokens, block if tokens else None)

    @cached_property
    def _runs(self) -> list[list[int]]:
        """For each block, and each group with pages: where the run of cached blocks that leads up to it begins."""
        runs = [[0] * len(self._pages)]
        needed = [kind.first_needed(self._limit) // self._size for kind in self._pages.values()]
        while entry := self._whole_entry(len(runs) - 1):
            before = zip(self._pages, runs[-1], strict=True)
            starts = [start if entry in index.blocks else len(runs) for index, start in before]
            if any(map(int.__gt__, starts, needed)):  # every longer prefix needs a block that is missing
                break
            runs.append(starts)
        return runs

    def _match_in_part(self, index: PrefixIndex, number: int) -> tuple[int, int]:
        """How many of a block's tokens the nearest cached block is good for, and which block that is."""
        if not self._partial:
            return 0, 0
        common, block = index.nearest(self._entry(number))
        return max(0, common - self._blocking.lookahead), block

    def _whole_entry(self, number: int) -> Entry:
        """The entry of a whole block, or empty bytes if the look-up ends before the block does."""
        entry = self._entry(number)
        return entry if len(entry) == self._whole_entry_bytes else b""

    def _entry(self, number: int) -> Entry:
        while (known := len(self._entries)) <= number:
            key = self._blocking.key(self._tokens, known * self._size, self._limit)
            self._entries.append(self._prefixes[known] + key)
            self._prefixes.append(chain(self._prefixes[known], key))
        return self._entries[number]
