"""Finds one group's cached blocks by the tokens that they hold."""

from collections.abc import Callable, Iterable

from sortedcontainers import SortedList

from kvbaton.kv.block_hash import NAME_BYTES, TOKEN_BYTES, Name

# The name of all that comes before a block, followed by the block's own tokens, packed.
Entry = bytes


class PrefixIndex:
    """Entries are also kept sorted, so the block that shares the most leading tokens with a query is next to it."""

    def __init__(self) -> None:
        self.blocks: dict[Entry, int] = {}
        self.watchers: list[Callable[[Name, bool], None]] = []  # told as a whole block is stored (True) or removed
        self._sorted: SortedList[Entry] = SortedList()
        self._entries: dict[int, Entry] = {}  # by block
        self._names: dict[int, Name] = {}  # of the blocks that are whole

    def __contains__(self, block: int) -> bool:
        return block in self._entries

    @property
    def names(self) -> Iterable[Name]:
        return self._names.values()

    def nearest(self, entry: Entry) -> tuple[int, int]:
        """How many leading tokens the best block with the same prefix shares with `entry`, and that block."""
        neighbours = (
            next(self._sorted.irange(minimum=entry), None),
            next(self._sorted.irange(maximum=entry, reverse=True), None),
        )
        return max(
            ((_common_tokens(entry, other), self.blocks[other]) for other in neighbours if other), default=(0, 0)
        )

    def add(self, block: int, entry: Entry, name: Name | None) -> None:
        """Does nothing if another block holds these tokens already. Only a whole block has a `name`."""
        if next(self._sorted.irange(minimum=entry), b"").startswith(entry):
            return
        self.remove(block)
        self.blocks[entry], self._entries[block] = block, entry
        self._sorted.add(entry)
        if name:
            self._names[block] = name
            for watcher in self.watchers:
                watcher(name, True)

    def remove(self, block: int) -> None:
        if entry := self._entries.pop(block, None):
            del self.blocks[entry]
            self._sorted.remove(entry)
            if name := self._names.pop(block, None):
                for watcher in self.watchers:
                    watcher(name, False)


def _common_tokens(a: Entry, b: Entry) -> int:
    length = min(len(a), len(b))
    differing_bits = (int.from_bytes(a[:length], "big") ^ int.from_bytes(b[:length], "big")).bit_length()
    return max(0, 8 * (length - NAME_BYTES) - differing_bits) // (8 * TOKEN_BYTES)
