"""Unquantised matrices under `quantization: int8` or `int4`. It needs no calibration, and gives the same codes on any
processor, so workers that convert apart agree.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from kvbaton_engine import _native
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.integer import Integer, Quantized

CONVERSIONS = ("int8", "int4")


@dataclass(frozen=True)
class IntegerAtLoad(Integer):
    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str) -> Self | None:
        # A small error in a router picks another expert.
        if checkpoint.convert not in CONVERSIONS or len(checkpoint.source(name).shape) != 2 or ".router." in name:
            return None
        if checkpoint.convert == "int4" and name.endswith("_proj.weight"):
            return cls(block=64, bits=4, symmetric=False)
        return cls(block=128, bits=8)

    def quantized(self, checkpoint: Checkpoint, name: str, outputs: range) -> Quantized:
        weights = checkpoint.bf16(name, outputs)
        blocks = (len(weights), math.ceil(weights.shape[1] / self.block))
        out = Quantized(np.empty(weights.shape, np.uint8), np.empty(blocks, np.float32), np.empty(blocks, np.uint8))
        _native.quantize(_native.instruction_sets()[0], weights, self.bits, self.block, self.symmetric, *out)
        return out
