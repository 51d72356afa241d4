"""A pool's memory, as the arrays that models read and write."""

from mmap import mmap

import numpy as np

from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.backends.base import KvCache
from kvbaton_engine.layout import BF16_BYTES


class KvPool:
    def __init__(self, layout: KvLayout, memory: mmap) -> None:
        self.layout = layout
        self.tokens_per_block = layout.tokens_per_block
        self.regions = {region.name: self._view(region, memory) for region in layout.regions}

    def copy(self, source: int, destination: int) -> None:
        for region in self.regions.values():
            region[destination] = region[source]

    def _view(self, region: KvLayout.Region, memory: mmap) -> KvCache:
        block = (region.layers, 2, region.kv_heads, self.tokens_per_block, region.head_bytes // BF16_BYTES)
        strides = (region.block_stride, *np.empty(block, np.uint16).strides)
        return np.ndarray((self.layout.blocks, *block), np.uint16, memory, region.offset, strides)
