"""The keys of the blocks that one worker stores in a tier, and the byte ranges by which any other worker reads them.

A stored block is one rank's part of a block, just as it lies in the pool. Its key is a digest of the fingerprint, of
which layers and heads it has, and of its entry in the prefix index, which stands for its scope and prefix.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kvbaton.kv.block_hash import NAME_BYTES, Blocking
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton.v1.tier_pb2 import LoadRequest, StoredLayout
from kvbaton_engine.kv_cache.prefix_index import Entry
from kvbaton_engine.kv_cache.transfer import Placement, plan_transfer, shared_groups

# Reads are planned as if from a pool whose blocks are this many bytes apart, so that no range spans two stored blocks.
_STRIDE = 1 << 38


def stored_layout(layouts: Sequence[KvLayout], lookahead: int) -> StoredLayout:
    stored = StoredLayout(ranks=layouts, lookahead=lookahead)
    for region in (region for rank in stored.ranks for region in rank.regions):
        region.offset = region.blocks = 0
    return stored


class StoredBlocks:
    """The blocks stored in one layout, as seen by a worker whose ranks' pools have the layouts `ours`."""

    def __init__(self, fingerprint: bytes, layout: StoredLayout, ours: Sequence[KvLayout]) -> None:
        self.blocking = Blocking(layout.ranks[0].tokens_per_block, layout.lookahead)
        self.groups = shared_groups(layout.ranks[0], ours[0])
        self._ours = ours
        self._theirs = StoredLayout(ranks=layout.ranks).ranks
        # By group and rank. Ranks that have the same heads and layers, as with a latent, share their stored blocks.
        self._parts: dict[tuple[str, int], bytes] = {}
        for rank, pool in enumerate(self._theirs):
            for region in pool.regions:
                part = repr((fingerprint, self.blocking, region.SerializeToString(deterministic=True)))
                self._parts[region.name, rank] = hashlib.sha256(part.encode()).digest()
                region.block_bytes = _STRIDE
        first_blocks = {group: [0] for group in self.groups}
        source, destination = Placement(self._theirs, first_blocks), Placement(ours, first_blocks)
        self._readers = {group: list(plan_transfer(source, destination, {group: range(1)})) for group in self.groups}

    def key(self, group: str, rank: int, entry: Entry) -> bytes:
        """The key under which that rank of the writing worker stores its part of a block."""
        return hashlib.blake2b(self._parts[group, rank] + entry, digest_size=NAME_BYTES).digest()

    def keys(self, group: str, entry: Entry) -> Iterator[tuple[int, bytes]]:
        """Pairs of one of our ranks and the key of a stored part that it must read to get this block."""
        return ((ours, self.key(group, theirs, entry)) for theirs, ours in self._readers[group])

    def reads(
        self, group: str, entries: Mapping[int, Entry], slots: range, blocks: Sequence[int]
    ) -> Iterator[tuple[int, LoadRequest.Block]]:
        """What each of our ranks must load to fill these slots of `blocks`. `entries` is by their block's number."""
        source = Placement(self._theirs, {group: range(max(entries) + 1)})
        transfer = plan_transfer(source, Placement(self._ours, {group: blocks}), {group: slots})
        for (theirs, ours), ranges in transfer.items():
            for rows in np.split(ranges, np.flatnonzero(np.diff(ranges[:, 0] // _STRIDE)) + 1):
                number = int(rows[0, 0] // _STRIDE)
                sources, destinations, lengths = (rows - [number * _STRIDE, 0, 0]).T.tolist()
                key = self.key(group, theirs, entries[number])
                read = LoadRequest.Block(
                    key=key, source_offsets=sources, destination_offsets=destinations, lengths=lengths
                )
                yield ours, read
