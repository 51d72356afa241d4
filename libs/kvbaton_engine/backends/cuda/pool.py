"""A pool in the GPU's memory, as the tensors that models read and write."""

import torch

from kvbaton.v1.handoff_pb2 import KvLayout
from kvbaton_engine.backends.cuda.device import wait
from kvbaton_engine.kv_cache.layout import FP8_BYTES
from kvbaton_engine.kv_cache.pool import KvPool, block_shape


class CudaPool(KvPool):
    def __init__(self, layout: KvLayout, memory: torch.Tensor) -> None:
        """`memory` is flat, in bytes."""
        self._device = memory.device
        super().__init__(layout, memory)

    def flush(self) -> None:
        wait(self._device)

    def _view(self, region: KvLayout.Region, memory: torch.Tensor) -> torch.Tensor:
        elements = memory[region.offset :].view(
            torch.float8_e4m3fn if region.element_bytes == FP8_BYTES else torch.bfloat16
        )
        block = block_shape(self.layout, region)
        strides = (region.block_stride // region.element_bytes, *torch.empty(block, device="meta").stride())
        return elements.as_strided((self.layout.blocks, *block), strides)
