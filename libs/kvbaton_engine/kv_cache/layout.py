"""Where each cache group's blocks lie in a rank's pool."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.sharding import WHOLE, Shard
from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.kv_cache.groups import KvGroup
from kvbaton_engine.kv_cache.kinds import Paged


def lay_out(groups: Sequence[KvGroup], blocks: Sequence[int], tokens_per_block: int, shard: Shard = WHOLE) -> KvLayout:
    """A region for each group, one after another. Only the target is split: rank 0 has all of a drafter's KV."""
    layout = KvLayout(tokens_per_block=tokens_per_block)
    for group, count in zip(groups, blocks, strict=True):
        if group.required or shard.rank == 0:
            region = group.kind.region(shard if group.required else WHOLE, tokens_per_block)
            region.name, region.offset, region.blocks = group.name, pool_bytes(layout), count
            layout.regions.append(region)
    return layout


def pool_bytes(layout: KvLayout) -> int:
    return sum(region.blocks * region.block_bytes for region in layout.regions)


def describe(groups: Sequence[KvGroup], layout: KvLayout) -> str:
    """Describes the target model's part of rank 0's pool, for the log."""
    pages: list[str] = []
    states: list[str] = []
    for group, region in zip(groups, layout.regions, strict=True):
        if group.required:
            (pages if isinstance(group.kind, Paged) else states).append(str(region.blocks))
    counts = {f"KV blocks of {layout.tokens_per_block} tokens": pages, "recurrent states": states}
    return " and ".join(f"{' + '.join(each)} {unit}" for unit, each in counts.items() if each)


def block_ranges(layout: KvLayout, blocks: Mapping[str, Sequence[int]]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where these blocks of each group start and end."""
    regions = [region for region in layout.regions if region.block_bytes]  # a stage may have none of a group's layers
    starts = [region.offset + np.array(blocks[region.name], np.int64) * region.block_bytes for region in regions]
    ends = [start + region.block_bytes for start, region in zip(starts, regions, strict=True)]
    return np.concatenate(starts), np.concatenate(ends)
