"""The byte ranges that copy a sequence's KV between two workers' pools, whatever their splits and block sizes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from kvbaton.v1.handoff_pb2 import KvLayout

# For each (source rank, destination rank): rows of (source offset, destination offset, length).
Transfer = dict[tuple[int, int], NDArray[np.int64]]


def transfer_bytes(transfer: Transfer) -> int:
    return sum(int(ranges[:, 2].sum()) for ranges in transfer.values())


def shared_groups(a: KvLayout, b: KvLayout) -> set[str]:
    """The names of the groups that both pools have with the same fingerprint, so that their KV can be exchanged."""
    ours = {(region.name, region.fingerprint) for region in a.regions}
    return {region.name for region in b.regions if (region.name, region.fingerprint) in ours}


@dataclass(frozen=True)
class Placement:
    """One sequence in one worker. It has the same blocks in every rank's pool."""

    layouts: Sequence[KvLayout]  # by rank
    blocks: Mapping[str, Sequence[int]]  # a block table for each group, by name


def plan_transfer(source: Placement, destination: Placement, slots: Mapping[str, range]) -> Transfer:
    """The byte ranges that copy these slots of each named group. A slot is a token, or a recurrent state.

    The result has only the pairs of ranks that have KV in common. Ranges that are adjacent in both pools are merged. So
    a whole block is one range if the pools have the same block size and pipeline split, whatever their tensor splits.
    """
    plan = defaultdict(list)
    for name, wanted in slots.items():
        replicas = defaultdict(list)
        for part in _parts(source, name):
            replicas[part.layers, part.heads].append(part)
        for ours, alike in product(_parts(destination, name), replicas.values()):
            theirs = alike[ours.rank % len(alike)]  # so that replicas share the reading
            layers, heads = _overlap(theirs.layers, ours.layers), _overlap(theirs.heads, ours.heads)
            if wanted and layers and heads:
                plan[theirs.rank, ours.rank].append(_ranges(theirs, ours, layers, heads, wanted))
    return {ranks: np.concatenate(ranges) for ranks, ranges in plan.items()}


@dataclass(frozen=True)
class _Part:
    """One sequence in one region of one rank's pool. Layers and heads are numbered as in the whole group."""

    rank: int
    region: KvLayout.Region
    blocks: NDArray[np.int64]

    @property
    def layers(self) -> range:
        return range(self.region.first_layer, self.region.first_layer + self.region.layers)

    @property
    def heads(self) -> range:
        return range(self.region.first_head, self.region.first_head + self.region.kv_heads)

    def offsets(self, slots: NDArray[np.int64], layers: range, heads: range) -> NDArray[np.int64]:
        """The byte offset of each slot in each strip, flattened slot by slot. A strip is one (head, layer, vector)."""
        region, size = self.region, self.region.slots
        strips = np.arange(region.kv_heads * region.layers * region.vectors).reshape(region.kv_heads, region.layers, -1)
        strips = strips[np.ix_(np.array(heads) - region.first_head, np.array(layers) - region.first_layer)].ravel()
        starts = region.offset + self.blocks[slots // size] * region.block_bytes
        starts += slots % size * region.head_bytes
        offsets: NDArray[np.int64] = starts[:, None] + strips * size * region.head_bytes
        return offsets.ravel()


def _parts(placement: Placement, name: str) -> list[_Part]:
    blocks = np.array(placement.blocks[name], np.int64)
    return [
        _Part(rank, region, blocks)
        for rank, layout in enumerate(placement.layouts)
        for region in layout.regions
        if region.name == name
    ]


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _ranges(source: _Part, destination: _Part, layers: range, heads: range, slots: range) -> NDArray[np.int64]:
    sizes = source.region.slots, destination.region.slots
    edges = [np.arange(slots.start // size * size, slots.stop, size) for size in sizes]
    cuts = np.sort(np.concatenate(edges).clip(slots.start))
    cuts = cuts[np.diff(cuts, prepend=-1) > 0]  # the first call of np.unique would add 8 ms to a first token
    sources, destinations = source.offsets(cuts, layers, heads), destination.offsets(cuts, layers, heads)
    lengths = (np.diff(cuts, append=slots.stop) * source.region.head_bytes).repeat(len(sources) // len(cuts))

    touches = (np.diff(sources) == lengths[:-1]) & (np.diff(destinations) == lengths[:-1])
    firsts = np.flatnonzero(np.append(True, ~touches))
    return np.stack([sources[firsts], destinations[firsts], np.add.reduceat(lengths, firsts)], axis=1)
