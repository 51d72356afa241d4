"""The KV pool: a rank's memory for blocks, as the arrays that models read and write."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.kv_cache.block_table import BlockCopy
from kvbaton_engine.kv_cache.groups import FP8_BYTES, owner_of

# One cache group's part of a pool, in the array type of the backend that made the pool. Its axes are:
#
#   full, window   [block, layer, K or V, KV head,  token, head_dim]
#   latent         [block, layer, 1,      1,        token, latent and rotary values]
#   state          [block, layer, 1,      key head, 1,     its value heads' states, then its convolution's tail]
#
# Only the last two are contiguous. A backend takes the strides of the others from the array.
Region = Any


class KvPool:
    """In the host's memory. A backend whose pool lies elsewhere has a subclass."""

    def __init__(self, layout: KvLayout, memory: Any) -> None:
        self.layout = layout
        self.tokens_per_block = layout.tokens_per_block
        self.regions = {region.name: self._view(region, memory) for region in layout.regions}

    def regions_of(self, owner: str) -> list[Region]:
        """One model's, in the order of its cache groups."""
        return [region for name, region in self.regions.items() if owner_of(name) == owner]

    def copy(self, copies: Iterable[BlockCopy]) -> None:
        """Skips the groups that this rank has no part of."""
        for group, source, destination in copies:
            if (region := self.regions.get(group)) is not None:
                region[destination] = region[source]

    @contextmanager
    def borrow(self, blocks: Mapping[str, int]) -> Iterator[None]:
        """One block of each named group may be overwritten within the `with`. Its bytes are then put back."""
        saved = {group: self._clone(self.regions[group][block]) for group, block in blocks.items()}
        try:
            yield
        finally:
            for group, block in blocks.items():
                self.regions[group][block] = saved[group]

    def flush(self) -> None:
        """Returns once all writes have landed, so that a sidecar may read their blocks, or overwrite them."""

    def _clone(self, block: Region) -> Region:
        return block.copy()

    def _view(self, region: KvLayout.Region, memory: Any) -> Region:
        dtype = np.uint8 if region.element_bytes == FP8_BYTES else np.uint16
        return np.ndarray(region_shape(self.layout, region), dtype, memory, region.offset)


def region_shape(layout: KvLayout, region: KvLayout.Region) -> tuple[int, ...]:
    """[block, layer, K or V, KV head, token, head_dim]"""
    head_dim = region.head_bytes // region.element_bytes
    return region.blocks, region.layers, region.vectors, region.kv_heads, layout.tokens_per_block, head_dim
