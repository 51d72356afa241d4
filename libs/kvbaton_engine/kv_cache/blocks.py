"""Who holds which KV block, and which tokens each block can be reused for. No bytes are touched here."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvbaton.kv.block_hash import TOKEN_BYTES, Key, Name, chain, pack, root
from kvbaton_engine.kv_cache.sorted_blocks import SortedBlocks


@dataclass(eq=False)
class Table:
    """One sequence's hold on its blocks. It has one owner at a time, who must release it."""

    blocks: list[int]
    prefixes: list[Name]  # prefixes[i] names all that comes before block i, as far as is known
    computed: int  # leading tokens whose KV is valid in the target's region
    drafted: int  # the same for the drafter's region
    # A cached block that holds the start of the last reused one. It is pinned until a step has copied it.
    copy_from: int | None = None
    drafted_published: int = 0


class BlockPool:
    """Reference-counted blocks. One that nobody holds stays cached until it is the least recently used.

    A cached block is filed under the name of its prefix, among its siblings, in sorted order. The longest match
    is then a neighbour of the wanted tokens, whether it covers the block or only its start. What is filed is
    never overwritten: its holder only appends, and anyone else who would write to the block takes a copy.

    `lookahead` is for a drafter whose KV at one position depends on the next token. That token is then part of
    the key, so a match steps back by one.
    """

    def __init__(self, size: int, tokens_per_block: int, lookahead: int = 0) -> None:
        self.size = size
        self.tokens_per_block = tokens_per_block
        self.lookahead = lookahead
        self.reached = 0  # the blocks from here on have never been used, and are taken in order
        self.watchers: list[Callable[[Name, bool], None]] = []  # told as a whole block is stored (True) or removed
        self._holders = [0] * size
        self._drafted = [0] * size  # tokens of each block that are valid in the drafter's region
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and not held, least recently used first
        self._children: dict[Name, SortedBlocks] = {}
        self._filed: dict[int, tuple[Name, Key]] = {}
        self._names: dict[int, Name] = {}  # of the filed blocks that are whole

    @property
    def in_use(self) -> int:
        return self.size - self._available

    @property
    def names(self) -> Iterable[Name]:
        return self._names.values()

    def open(self, tokens: Sequence[int], *, scope: str, reuse: int, partial: bool, slots: int) -> Table | None:
        """A table with room for `slots` tokens, of which up to `reuse` come from the cache. None if it cannot fit.

        Only tables of one `scope` share blocks. With `partial`, reuse may end inside a block.
        """
        table, block, matched = self._look_up(tokens, scope, reuse)
        if (spare := self._spare(table, slots)) < 0:
            return None
        for shared in table.blocks:
            self._hold(shared)
        if partial and matched > 0 and spare >= (block in self._idle):
            self._hold(block)
            table.copy_from = block
            self._reuse(table, block, matched)
        self.grow(table, slots)
        return table

    def fits(self, tokens: Sequence[int], *, scope: str, reuse: int, slots: int) -> bool:
        """Whether `open` would succeed."""
        return self._spare(self._look_up(tokens, scope, reuse)[0], slots) >= 0

    def count_cached(self, tokens: Sequence[int], *, scope: str, reuse: int, partial: bool) -> int:
        table, _, matched = self._look_up(tokens, scope, reuse)
        return table.computed + max(0, matched) * partial

    def grow(self, table: Table, slots: int) -> bool:
        """Makes room for `slots` tokens in all, or changes nothing."""
        needed = self._blocks_for(slots) - len(table.blocks)
        if needed > self._available:
            return False
        for _ in range(needed):
            table.blocks.append(self._take())
        return True

    def copied(self, table: Table) -> None:
        if table.copy_from is not None:
            self._drop(table.copy_from)
            table.copy_from = None

    def publish(self, table: Table, tokens: Sequence[int], *, tail: bool) -> None:
        """Offers the table's newly filled blocks for reuse and, with `tail`, its last partly filled one."""
        size = self.tokens_per_block
        while (start := (len(table.prefixes) - 1) * size) < table.computed:
            full = start + size <= table.computed
            if not (full or tail):
                break
            key = self._key(tokens, start, table.computed)
            name = chain(table.prefixes[-1], key) if len(key) == (size + self.lookahead) * TOKEN_BYTES else None
            self._file(table.blocks[start // size], table.prefixes[-1], key, name)
            if name is None:
                break
            table.prefixes.append(name)

        drafted = min(table.drafted, table.computed)
        for index in range(table.drafted_published // size, self._blocks_for(drafted)):
            block = table.blocks[index]
            self._drafted[block] = max(self._drafted[block], min(size, drafted - index * size))
        table.drafted_published = drafted

    def release(self, table: Table) -> None:
        self.copied(table)
        # Last first, so that a prefix outlives its continuations in the cache.
        while table.blocks:
            self._drop(table.blocks.pop())

    @property
    def _available(self) -> int:
        return len(self._empty) + len(self._idle)

    def _spare(self, found: Table, slots: int) -> int:
        """Blocks that would be left after holding those that were `found` in the cache, and taking the rest."""
        needed = self._blocks_for(slots) - len(found.blocks)
        return self._available - needed - sum(shared in self._idle for shared in found.blocks)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)

    def _key(self, tokens: Sequence[int], start: int, end: int) -> Key:
        return pack(tokens[start : min(start + self.tokens_per_block, end) + self.lookahead])

    def _look_up(self, tokens: Sequence[int], scope: str, reuse: int) -> tuple[Table, int, int]:
        """A table of the whole blocks that match, not yet held; then the best next block, and its tokens that match."""
        table = Table(blocks=[], prefixes=[root(scope)], computed=0, drafted=0)
        while True:
            key = self._key(tokens, table.computed, reuse)
            block, matched = self._longest_match(table.prefixes[-1], key)
            if matched < self.tokens_per_block:
                return table, block, matched
            table.blocks.append(block)
            table.prefixes.append(chain(table.prefixes[-1], key))
            self._reuse(table, block, matched)

    def _longest_match(self, prefix: Name, key: Key) -> tuple[int, int]:
        """The cached block after `prefix` that is good for the most of `key`, and for how many tokens."""
        neighbours = self._children[prefix].around(key) if prefix in self._children else []
        common, block = max(((_common_length(key, other), block) for other, block in neighbours), default=(0, 0))
        return block, common - self.lookahead

    def _reuse(self, table: Table, block: int, tokens: int) -> None:
        if table.drafted == table.computed:
            table.drafted += min(tokens, self._drafted[block])
        table.computed += tokens

    def _file(self, block: int, prefix: Name, key: Key, name: Name | None) -> None:
        if self._longest_match(prefix, key)[1] < len(key) // TOKEN_BYTES - self.lookahead:  # else a twin serves as well
            self._unfile(block)
            self._filed[block] = prefix, key
            if prefix in self._children:
                self._children[prefix].add((key, block))
            else:
                self._children[prefix] = SortedBlocks((key, block))
            if name:
                self._names[block] = name
                for watcher in self.watchers:
                    watcher(name, True)

    def _unfile(self, block: int) -> None:
        if filed := self._filed.pop(block, None):
            prefix, key = filed
            siblings = self._children[prefix]
            siblings.remove((key, block))
            if not siblings:
                del self._children[prefix]
            if name := self._names.pop(block, None):
                for watcher in self.watchers:
                    watcher(name, False)

    def _take(self) -> int:
        block = self._empty.pop() if self._empty else next(iter(self._idle))
        self._unfile(block)
        self._hold(block)
        self._drafted[block] = 0
        self.reached = max(self.reached, block + 1)
        return block

    def _hold(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] += 1

    def _drop(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block] == 0:
            if block in self._filed:
                self._idle[block] = None
            else:
                self._empty.append(block)


def _common_length(a: Key, b: Key) -> int:
    """In tokens."""
    length = min(len(a), len(b))
    differing_bits = (int.from_bytes(a[:length], "big") ^ int.from_bytes(b[:length], "big")).bit_length()
    return (8 * length - differing_bits) // (8 * TOKEN_BYTES)
