"""Where each token's KV lies in a pool, and the byte ranges that join two pools. Pure arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvbaton.architecture import Architecture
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

    @staticmethod
    def of(name: str, model: Architecture) -> "RegionShape":
        return RegionShape(name, model.layers, model.kv_heads, model.head_dim)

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


@dataclass(frozen=True)
class Placement:
    """One sequence in one pool."""

    layout: KvLayout
    blocks: Sequence[int]

    def offsets(self, name: str, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """[position, strip]: where each token lies in each strip, a strip being one (layer, K or V, head)."""
        region, size = _region(self.layout, name), self.layout.tokens_per_block
        strips = np.arange(region.layers * 2 * region.kv_heads) * size * region.head_bytes
        blocks = np.array(self.blocks, np.int64)[positions // size]
        starts = region.offset + blocks * region.block_stride + positions % size * region.head_bytes
        return starts[:, None] + strips


def plan_transfer(source: Placement, destination: Placement, name: str, start: int, end: int) -> NDArray[np.int64]:
    """Rows of (source offset, destination offset, length) that copy a region's tokens from `start` to `end`.

    Ranges that touch on both sides are joined, so a whole block is one range when the block sizes agree.
    """
    if start >= end:
        return np.empty((0, 3), np.int64)
    edges = [np.arange(0, end, side.layout.tokens_per_block) for side in (source, destination)]
    cuts = np.unique(np.concatenate([[start], *edges]).clip(start))
    sources, destinations = source.offsets(name, cuts).ravel(), destination.offsets(name, cuts).ravel()
    lengths = np.diff(cuts, append=end) * _region(source.layout, name).head_bytes
    lengths = lengths.repeat(len(sources) // len(cuts))

    touches = (np.diff(sources) == lengths[:-1]) & (np.diff(destinations) == lengths[:-1])
    firsts = np.flatnonzero(np.append(True, ~touches))
    return np.stack([sources[firsts], destinations[firsts], np.add.reduceat(lengths, firsts)], axis=1)


def _region(layout: KvLayout, name: str) -> KvLayout.Region:
    return next(region for region in layout.regions if region.name == name)
