"""Quantises matrices as they are loaded, for `quantization: int8` or `int4`.

It needs no calibration, and gives the same codes on any processor, so workers that convert separately agree.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvbaton_engine import _native
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.integer import RUN, Integer, Quantized
from kvbaton_engine.weights.names import layer_of

CONVERSIONS = ("int8", "int4")
LATE_SHARE = 1 / 16  # of the layers


@dataclass(frozen=True)
class IntegerAtLoad(Integer):
    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str) -> Self | None:
        # A small error in a router picks another expert.
        if checkpoint.convert not in CONVERSIONS or len(checkpoint.source(name).shape) != 2 or ".router." in name:
            return None
        narrow = checkpoint.convert == "int4" and _bears_four_bits(name, checkpoint.layers)
        return cls(RUN, 4 if narrow else 8, bf16_scales=True)

    def quantized(self, checkpoint: Checkpoint, name: str, outputs: range) -> Quantized:
        return quantize(checkpoint.bf16(name, outputs), self.bits, _native.instruction_sets()[0])


def _bears_four_bits(name: str, layers: int) -> bool:
    """Whether a matrix may be int4 rather than int8.

    Errors cost most near the logits: in the output layer, which is often tied to the embeddings, and in the last MLPs.
    """
    late = ".mlp." in name and layer_of(name) >= layers - round(layers * LATE_SHARE)
    return name.endswith("_proj.weight") and not late


def quantize(weights: NDArray[np.uint16], bits: int, isa: str) -> Quantized:
    """Quantises weights, given as bf16 bits. Each run's scale is the best that a short search finds."""
    runs = (len(weights), math.ceil(weights.shape[1] / RUN))
    codes, scales = np.empty(weights.shape, np.uint8), np.empty(runs, np.float32)
    _native.quantize(isa, weights, bits, codes, scales)
    return Quantized(codes, scales, np.full(runs, 2 ** (bits - 1), np.uint8))
