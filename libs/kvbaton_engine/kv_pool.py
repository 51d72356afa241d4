"""A pool's memory, as the arrays that models read and write."""

from mmap import mmap

import numpy as np

from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.backends.base import KvCache
from kvbaton_engine.layout import FP8_BYTES


class KvPool:
    def __init__(self, layout: KvLayout, memory: mmap) -> None:
        self.layout = layout
        self.tokens_per_block = layout.tokens_per_block
        self.regions = {region.name: self._view(region, memory) for region in layout.regions}

    def copy(self, source: int, destination: int) -> None:
        for region in self.regions.values():
            region[destination] = region[source]

    def _view(self, region: KvLayout.Region, memory: mmap) -> KvCache:
        dtype = np.uint8 if region.element_bytes == FP8_BYTES else np.uint16
        block = (region.layers, 2, region.kv_heads, self.tokens_per_block, region.head_bytes // region.element_bytes)
        strides = (region.block_stride, *np.empty(block, dtype).strides)
        return np.ndarray((self.layout.blocks, *block), dtype, memory, region.offset, strides)
