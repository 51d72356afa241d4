"""A pool in the GPU's memory, as the tensors that models read and write."""

import torch

from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.backends.cuda.device import wait
from kvbaton_engine.kv_cache.groups import FP8_BYTES
from kvbaton_engine.kv_cache.pool import KvPool, region_shape


class CudaPool(KvPool):
    def __init__(self, layout: KvLayout, memory: torch.Tensor) -> None:
        """`memory` is flat, in bytes."""
        self._device = memory.device
        super().__init__(layout, memory)

    def flush(self) -> None:
        wait(self._device)

    def _clone(self, block: torch.Tensor) -> torch.Tensor:
        return block.clone()

    def _view(self, region: KvLayout.Region, memory: torch.Tensor) -> torch.Tensor:
        dtype = torch.float8_e4m3fn if region.element_bytes == FP8_BYTES else torch.bfloat16
        own = memory[region.offset : region.offset + region.blocks * region.block_bytes]
        return own.view(dtype).view(region_shape(self.layout, region))
