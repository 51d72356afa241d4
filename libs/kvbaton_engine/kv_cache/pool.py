"""A pool's memory, as the arrays that models read and write."""

from typing import Any

import numpy as np

from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.kv_cache.layout import FP8_BYTES

# One model's region of a pool, as the backend that made the pool holds it. See `KvCache` for its shape.
Region = Any


class KvPool:
    """In the host's memory. A backend whose pool lies elsewhere has a subclass."""

    def __init__(self, layout: KvLayout, memory: Any) -> None:
        self.layout = layout
        self.tokens_per_block = layout.tokens_per_block
        self.regions = {region.name: self._view(region, memory) for region in layout.regions}

    def copy(self, source: int, destination: int) -> None:
        for region in self.regions.values():
            region[destination] = region[source]

    def flush(self) -> None:
        """Returns once all writes have landed, so that a sidecar may read their blocks, or overwrite them."""

    def _view(self, region: KvLayout.Region, memory: Any) -> Region:
        dtype = np.uint8 if region.element_bytes == FP8_BYTES else np.uint16
        block = block_shape(self.layout, region)
        strides = (region.block_stride, *np.empty(block, dtype).strides)
        return np.ndarray((self.layout.blocks, *block), dtype, memory, region.offset, strides)


def block_shape(layout: KvLayout, region: KvLayout.Region) -> tuple[int, ...]:
    return region.layers, 2, region.kv_heads, layout.tokens_per_block, region.head_bytes // region.element_bytes
