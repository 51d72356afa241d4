"""Integer weights in one form for every backend, whichever way they were made.

    weight[o, i] = scales[o, b] * (codes[o, i] - zeros[o, b]), where b = i // block

A product first turns each block of a token's bf16 activations into int8, with a scale from that block alone:

    peak = max(largest |x|, 2^-100);  step = peak / 127;  a[i] = x[i] * (127 / peak), rounded to the nearest even

A block's sum of a[i] * (codes[o, i] - zeros[o, b]) is an integer, so any instruction may compute it, in any order.
Only this has an order: for each block in turn, output += sum * (step * scales[o, b]), with each operation in fp32.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvbaton_engine.weights.base import Format, Plane
from kvbaton_engine.weights.checkpoint import Checkpoint

RUN = 32  # inputs that a kernel takes at a time. Rows are padded to whole runs, and a block is whole runs.
LARGEST_BLOCK = 128  # a checkpoint's larger groups are cut into blocks that repeat their scale


class Quantized(NamedTuple):
    """Some of a matrix's outputs. The last block may be short."""

    codes: NDArray[np.uint8]  # [output, input], each below 2^bits
    scales: NDArray[np.float32]  # [output, block]
    zeros: NDArray[np.uint8]  # [output, block]


@dataclass(frozen=True)
class Integer(Format):
    name = "integer"
    bits: Literal[4, 8] = 8
    symmetric: bool = True  # every zero point is 2^(bits - 1), so there is no plane of them
    bf16_scales: bool = False  # every scale is a bf16 value, so their plane holds that type's bits
    # If it is set, column i of the codes multiplies input order[i]: GPTQ's groups need not be consecutive inputs.
    order: tuple[int, ...] = field(default=(), repr=False)

    @abstractmethod
    def quantized(self, checkpoint: Checkpoint, name: str, outputs: range) -> Quantized: ...

    def planes(self, inputs: int) -> Sequence[Plane]:
        """Four bytes of codes hold four inputs, or eight: the first four in the low nibbles."""
        blocks = math.ceil(inputs / self.block)
        codes = Plane(np.uint8, math.ceil(inputs / RUN) * RUN * self.bits // 8, group=4)
        scales = Plane(np.uint16 if self.bf16_scales else np.float32, blocks)
        return [codes, scales] if self.symmetric else [codes, scales, Plane(np.uint8, blocks)]

    def read(self, checkpoint: Checkpoint, name: str, outputs: range) -> Sequence[NDArray[Any]]:
        codes, scales, zeros = self.quantized(checkpoint, name, outputs)
        codes = np.ascontiguousarray(np.pad(codes, ((0, 0), (0, -codes.shape[1] % RUN))))
        if self.bits == 4:
            fours = codes.view(np.uint32)
            codes = (fours[:, ::2] | fours[:, 1::2] << 4).view(np.uint8)
        held = (scales.view(np.uint32) >> 16).astype(np.uint16) if self.bf16_scales else scales
        return [codes, held] if self.symmetric else [codes, held, zeros]

    def dequantize(self, checkpoint: Checkpoint, name: str) -> NDArray[np.float32]:
        outputs, inputs = checkpoint.source(name).shape
        codes, scales, zeros = self.quantized(checkpoint, name, range(outputs))
        blocks = np.arange(inputs) // self.block
        values: NDArray[np.float32] = (codes.astype(np.float32) - zeros[:, blocks]) * scales[:, blocks]
        return values[:, np.argsort(self.order)] if self.order else values
