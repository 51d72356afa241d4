"""Where each token's KV lies in a pool, and the byte ranges that join two workers' pools. Pure arithmetic."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.architecture import Architecture
from kvbaton.model.sharding import Shard
from kvbaton.v1.handoff_pb2 import KvLayout

TARGET, DRAFT = "target", "draft"
BF16_BYTES, FP8_BYTES = 2, 1


@dataclass(frozen=True)
class RegionShape:
    name: str
    layers: int
    kv_heads: int
    head_dim: int
    element_bytes: int = BF16_BYTES
    first_layer: int = 0
    first_head: int = 0

    @staticmethod
    def of(name: str, model: Architecture) -> "RegionShape":
        return RegionShape(name, model.layers, model.kv_heads, model.head_dim)

    def cut(self, model: Architecture, shard: Shard) -> "RegionShape":
        """One rank's part of the model's region."""
        layers, heads = shard.layers(model), shard.kv_heads(model)
        return replace(self, layers=len(layers), first_layer=layers.start, kv_heads=len(heads), first_head=heads.start)

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * self.element_bytes


def lay_out(areas: Sequence[Sequence[RegionShape]], blocks: int, tokens_per_block: int) -> KvLayout:
    """Areas lie one after another. The regions of one area share its blocks, as if they were layers of one model."""
    layout = KvLayout(blocks=blocks, tokens_per_block=tokens_per_block)
    area_start = 0
    for shapes in areas:
        stride = sum(shape.token_bytes for shape in shapes) * tokens_per_block
        offset = area_start
        for shape in shapes:
            layout.regions.add(
                name=shape.name,
                layers=shape.layers,
                kv_heads=shape.kv_heads,
                head_bytes=shape.head_dim * shape.element_bytes,
                element_bytes=shape.element_bytes,
                first_layer=shape.first_layer,
                first_head=shape.first_head,
                offset=offset,
                block_stride=stride,
            )
            offset += shape.token_bytes * tokens_per_block
        area_start += stride * blocks
    return layout


def pool_bytes(layout: KvLayout) -> int:
    token_bytes = sum(region.layers * 2 * region.kv_heads * region.head_bytes for region in layout.regions)
    return layout.blocks * layout.tokens_per_block * token_bytes


def shared_regions(a: KvLayout, b: KvLayout) -> set[str]:
    """The regions whose KV is good in both pools."""
    ours = {(region.name, region.fingerprint) for region in a.regions}
    return {region.name for region in b.regions if (region.name, region.fingerprint) in ours}


def block_ranges(layout: KvLayout, blocks: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where these blocks start and end, in each region."""
    starts = np.stack([region.offset + np.array(blocks, np.int64) * region.block_stride for region in layout.regions])
    sizes = [[layout.tokens_per_block * r.layers * 2 * r.kv_heads * r.head_bytes] for r in layout.regions]
    return starts.ravel(), (starts + sizes).ravel()


@dataclass(frozen=True)
class Placement:
    """One sequence in one worker. It has the same blocks in every rank's pool."""

    layouts: Sequence[KvLayout]  # by rank
    blocks: Sequence[int]


def plan_transfer(
    source: Placement, destination: Placement, tokens: Mapping[str, range]
) -> dict[tuple[int, int], NDArray[np.int64]]:
    """What copies these tokens of each named region, however the two workers are split.

    For each (source rank, destination rank) that have KV in common: rows of (source offset, destination offset,
    length). Ranges that touch on both sides are joined, so a whole block is one range between pools of one shape.
    """
    plan = defaultdict(list)
    for name, positions in tokens.items():
        replicas = defaultdict(list)
        for part in _parts(source, name):
            replicas[part.layers, part.heads].append(part)
        for ours, alike in product(_parts(destination, name), replicas.values()):
            theirs = alike[ours.rank % len(alike)]  # so that replicas share the reading
            layers, heads = _overlap(theirs.layers, ours.layers), _overlap(theirs.heads, ours.heads)
            if positions and layers and heads:
                plan[theirs.rank, ours.rank].append(_ranges(theirs, ours, layers, heads, positions))
    return {ranks: np.concatenate(ranges) for ranks, ranges in plan.items()}


@dataclass(frozen=True)
class _Part:
    """One sequence in one region of one rank's pool. Layers and heads count as in the whole model."""

    rank: int
    region: KvLayout.Region
    tokens_per_block: int
    blocks: NDArray[np.int64]

    @property
    def layers(self) -> range:
        return range(self.region.first_layer, self.region.first_layer + self.region.layers)

    @property
    def heads(self) -> range:
        return range(self.region.first_head, self.region.first_head + self.region.kv_heads)

    def offsets(self, positions: NDArray[np.int64], layers: range, heads: range) -> NDArray[np.int64]:
        """Where each token lies in each strip, a strip being one (layer, K or V, head). Flat, by position."""
        region, size = self.region, self.tokens_per_block
        strips = np.arange(region.layers * 2 * region.kv_heads).reshape(region.layers, 2, region.kv_heads)
        strips = strips[np.array(layers) - region.first_layer][..., np.array(heads) - region.first_head].ravel()
        starts = region.offset + self.blocks[positions // size] * region.block_stride
        starts += positions % size * region.head_bytes
        offsets: NDArray[np.int64] = starts[:, None] + strips * size * region.head_bytes
        return offsets.ravel()


def _parts(placement: Placement, name: str) -> list[_Part]:
    blocks = np.array(placement.blocks, np.int64)
    return [
        _Part(rank, region, layout.tokens_per_block, blocks)
        for rank, layout in enumerate(placement.layouts)
        for region in layout.regions
        if region.name == name
    ]


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _ranges(source: _Part, destination: _Part, layers: range, heads: range, positions: range) -> NDArray[np.int64]:
    sizes = source.tokens_per_block, destination.tokens_per_block
    edges = [np.arange(positions.start // size * size, positions.stop, size) for size in sizes]
    cuts = np.unique(np.concatenate(edges).clip(positions.start))
    sources, destinations = source.offsets(cuts, layers, heads), destination.offsets(cuts, layers, heads)
    lengths = (np.diff(cuts, append=positions.stop) * source.region.head_bytes).repeat(len(layers) * 2 * len(heads))

    touches = (np.diff(sources) == lengths[:-1]) & (np.diff(destinations) == lengths[:-1])
    firsts = np.flatnonzero(np.append(True, ~touches))
    return np.stack([sources[firsts], destinations[firsts], np.add.reduceat(lengths, firsts)], axis=1)
