"""A pool in the GPU's memory, as the tensors that models read and write."""

import torch

from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.backends.cuda.device import fence, wait
from kvbaton_engine.kv_cache.groups import BF16_BYTES, FP8_BYTES, FP32_BYTES
from kvbaton_engine.kv_cache.pool import Fence, KvPool, region_shape

_DTYPES = {FP8_BYTES: torch.float8_e4m3fn, BF16_BYTES: torch.bfloat16, FP32_BYTES: torch.float32}


class CudaPool(KvPool):
    def __init__(self, layout: KvLayout, memory: torch.Tensor) -> None:
        """`memory` is flat, in bytes."""
        self._device = memory.device
        super().__init__(layout, memory)

    def flush(self) -> None:
        wait(self._device)

    def fence(self) -> Fence:
        return fence(self._device)

    def _clone(self, block: torch.Tensor) -> torch.Tensor:
        return block.clone()

    def _view(self, region: KvLayout.Region, memory: torch.Tensor) -> torch.Tensor:
        own = memory[region.offset : region.offset + region.blocks * region.block_bytes]
        return own.view(_DTYPES[region.element_bytes]).view(region_shape(region))
