"""The KV pool: a rank's memory for blocks, as the arrays that models read and write."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.kv_cache.block_table import BlockCopy
from kvbaton_engine.kv_cache.groups import BF16_BYTES, FP8_BYTES, FP32_BYTES, owner_of

# One cache group's part of a pool, in the array type of the backend that made the pool. Its axes are:
#
#   full, window   [block, layer, K or V, KV head,  token, head_dim]
#   latent         [block, layer, 1,      1,        token, latent and rotary values]
#   state          [block, layer, 1,      key head, 1,     its value heads' states, then its convolution's tail]
#
# Only the last two are contiguous. A backend takes the strides of the others from the array.
Region = Any
Fence = Callable[[], None]  # blocks until the writes that were queued before its creation are complete

_DTYPES = {FP8_BYTES: np.uint8, BF16_BYTES: np.uint16, FP32_BYTES: np.float32}


class KvPool:
    """A pool in host memory. A backend whose pool is on a device has a subclass."""

    def __init__(self, layout: KvLayout, memory: Any) -> None:
        self.layout = layout
        self.tokens_per_block = layout.tokens_per_block
        # Heads come first in memory, so consecutive heads are one byte range of a block. That keeps a handoff between
        # different tensor-parallel sizes cheap.
        self.stored = {region.name: self._view(region, memory) for region in layout.regions}
        self.regions = {name: blocks.swapaxes(1, 2).swapaxes(2, 3) for name, blocks in self.stored.items()}

    def regions_of(self, owner: str) -> list[Region]:
        """The regions of the target or of the drafter, in the order of its cache groups."""
        return [region for name, region in self.regions.items() if owner_of(name) == owner]

    def copy(self, copies: Iterable[BlockCopy]) -> None:
        """Copies blocks within the pool, skipping the groups that this rank has no part of."""
        for group, source, destination in copies:
            if (region := self.stored.get(group)) is not None:
                region[destination] = region[source]

    @contextmanager
    def borrow(self, blocks: Mapping[str, int]) -> Iterator[None]:
        """One block of each named group may be overwritten within the `with`. Its bytes are then put back."""
        saved = {group: self._clone(self.stored[group][block]) for group, block in blocks.items()}
        try:
            yield
        finally:
            for group, block in blocks.items():
                self.stored[group][block] = saved[group]

    def flush(self) -> None:
        """Returns once all writes have landed, so that a sidecar may read their blocks, or overwrite them."""

    def fence(self) -> Fence | None:
        """Returns a function with which another thread can wait as `flush` does.

        None if there is nothing to wait for.
        """
        return None

    def _clone(self, block: Region) -> Region:
        return block.copy()

    def _view(self, region: KvLayout.Region, memory: Any) -> Region:
        return np.ndarray(region_shape(region), _DTYPES[region.element_bytes], memory, region.offset)


def region_shape(region: KvLayout.Region) -> tuple[int, ...]:
    """In the order of the memory: [block, head, layer, vector, slot, width]."""
    width = region.head_bytes // region.element_bytes
    return region.blocks, region.kv_heads, region.layers, region.vectors, region.slots, width
