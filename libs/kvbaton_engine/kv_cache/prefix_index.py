"""Finds one group's cached blocks by the tokens that they hold."""

from collections import Counter
from collections.abc import Callable, Sequence

from sortedcontainers import SortedList

from kvbaton.kv.block_hash import NAME_BYTES, TOKEN_BYTES, Blocking, Name, chain, pack

# A block's key in the index: the name (hash) of all the tokens before it, followed by its own tokens, packed.
Entry = bytes
_END = pack([-1])  # sorts after every token


def snapshot_entry(prefix: Name, tokens: Sequence[int]) -> Entry:
    """The entry of the recurrent state after these tokens of a block.

    A state cannot serve a shorter prefix, so the end marker keeps its entry from being a prefix of any other.
    """
    return prefix + pack(tokens) + _END


class PrefixNames:
    """The names of one sequence's whole blocks, each worked out once."""

    def __init__(self, blocking: Blocking, known: list[Name]) -> None:
        self.blocking = blocking
        self._names = known

    def before(self, tokens: Sequence[int], block: int) -> Name:
        """The name (hash) of all the tokens before that block."""
        while (known := len(self._names)) <= block:
            start = (known - 1) * self.blocking.tokens_per_block
            self._names.append(chain(self._names[-1], self.blocking.key(tokens, start, len(tokens))))
        return self._names[block]


class PrefixIndex:
    """Maps entries to blocks. Entries are also kept sorted, so the best partial match is a neighbour of the query."""

    def __init__(self) -> None:
        self.blocks: dict[Entry, int] = {}
        self.names: Counter[Name] = Counter()  # the block hashes that routers are told of, for the pool and its tiers
        self.watchers: list[Callable[[Name, bool], None]] = []  # told as a name is stored (True) or removed
        self._sorted: SortedList[Entry] = SortedList()
        self._entries: dict[int, Entry] = {}  # by block
        self._names: dict[int, Name] = {}  # by block

    def __contains__(self, block: int) -> bool:
        return block in self._entries

    def entry_of(self, block: int) -> Entry | None:
        return self._entries.get(block)

    def name_of(self, block: int) -> Name | None:
        return self._names.get(block)

    def nearest(self, entry: Entry) -> tuple[int, int]:
        """How many leading tokens the best block with the same prefix shares with `entry`, and that block."""
        neighbours = (
            next(self._sorted.irange(minimum=entry), None),
            next(self._sorted.irange(maximum=entry, reverse=True), None),
        )
        return max(
            ((_common_tokens(entry, other), self.blocks[other]) for other in neighbours if other), default=(0, 0)
        )

    def snapshots(self, entry: Entry) -> set[int]:
        """The counts of `entry`'s leading tokens after which a state is cached."""
        prefix = entry[:NAME_BYTES]
        found = (other.removesuffix(_END) for other in self._sorted.irange(prefix, prefix + _END))
        return {(len(other) - NAME_BYTES) // TOKEN_BYTES for other in found if entry.startswith(other)}

    def add(self, block: int, entry: Entry, name: Name | None) -> None:
        """Indexes a block, unless another block already holds these tokens."""
        if next(self._sorted.irange(minimum=entry), b"").startswith(entry):
            return
        self.remove(block)
        self.blocks[entry], self._entries[block] = block, entry
        self._sorted.add(entry)
        if name:
            self._names[block] = name
            self.announce(name)

    def remove(self, block: int) -> None:
        if entry := self._entries.pop(block, None):
            del self.blocks[entry]
            self._sorted.remove(entry)
            if name := self._names.pop(block, None):
                self.retract(name)

    def announce(self, name: Name) -> None:
        """Routers know of a name until it has been retracted as often as it was announced."""
        self.names[name] += 1
        if self.names[name] == 1:
            self._tell(name, True)

    def retract(self, name: Name) -> None:
        if others := self.names.pop(name) - 1:
            self.names[name] = others
        else:
            self._tell(name, False)

    def _tell(self, name: Name, stored: bool) -> None:
        for watcher in self.watchers:
            watcher(name, stored)


def _common_tokens(a: Entry, b: Entry) -> int:
    length = min(len(a), len(b))
    differing_bits = (int.from_bytes(a[:length], "big") ^ int.from_bytes(b[:length], "big")).bit_length()
    return max(0, 8 * (length - NAME_BYTES) - differing_bits) // (8 * TOKEN_BYTES)
