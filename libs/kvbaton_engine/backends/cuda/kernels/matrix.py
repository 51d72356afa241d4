"""A matrix on the GPU, the order in which its products are summed, and the tiles that can compute them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch

from kvbaton.model.quantization import BLOCK as FP8_BLOCK
from kvbaton_engine.models.ops import Activation, ClampedSwiglu

# These decide where a sum is cut, and so its bits. They must not follow the GPU at hand.
_WANTED_PROGRAMS = 192  # of 64 outputs each: enough to draw a large GPU's whole memory bandwidth
_MOST_SPLITS = 8
_LEAST_SEGMENT = 512


@dataclass(frozen=True)
class Product:
    """What a kernel is compiled for. Derived values are fields, since Triton's cache tells products apart by `repr`."""

    format: str  # the `name` of a `weights.base.Format`
    outputs: int
    inputs: int
    bits: int  # of one weight
    block: int  # inputs that share a scale of the activations; 0 if those stay in bf16
    scale_blocks: int  # of the weights, for each output
    # The inputs are cut into `splits` segments of this length. Each is summed from zero, and they are added in order.
    splits: int
    segment: int
    activation: Activation | ClampedSwiglu | None


@dataclass(frozen=True)
class Tile:
    """One program's share of a product. It changes the speed, and no bit.

    The weights are the tensor cores' left operand, with 16 outputs or more for each warp. So every tile takes the same
    kind of instruction, however few its rows are.
    """

    outputs: int
    rows: int
    depth: int  # inputs at a time, unless the format's blocks decide that
    warps: int
    stages: int
    parallel: bool = False  # each segment has a program of its own, and a second kernel adds them


PLAIN_TILE = Tile(64, 64, 128, 4, 3)  # it fits every GPU, and its bits are the ones that the others must give


@dataclass(frozen=True)
class Matrix:
    """For a stack of experts or of heads, each tensor has that as a first dimension."""

    weight: torch.Tensor  # [output, input] in bf16 or FP8, or the bytes of another format's codes
    scales: torch.Tensor | None = None  # of a quantised weight: [block of inputs, output]
    bias: torch.Tensor | None = None
    activation: Activation | ClampedSwiglu | None = None  # if it is set, each even output gates the next one
    format: str = "bf16"
    bits: int = 16
    unsharded_outputs: int = 0  # those of all ranks together; 0 keeps the sum in one segment
    # The rest are an integer weight's, as weights/integer.py defines them.
    block: int = 0
    zeros: torch.Tensor | None = None  # [block of inputs, output]
    order: torch.Tensor | None = None  # [input]

    @cached_property
    def product(self) -> Product:
        outputs, inputs = self.weight.shape[-2], self.weight.shape[-1] * (2 if self.bits == 4 else 1)
        block = FP8_BLOCK if self.format == "fp8" else self.block
        unit = block or PLAIN_TILE.depth
        segment = -(-inputs // (unit * _splits(self.unsharded_outputs, inputs))) * unit
        scale_blocks = 0 if self.scales is None else self.scales.shape[-2]
        splits = -(-inputs // segment)
        return Product(self.format, outputs, inputs, self.bits, block, scale_blocks, splits, segment, self.activation)

    @cached_property
    def name(self) -> str:
        """Matrices of one name run the same binaries."""
        parts = (self.scales, self.bias, self.zeros, self.order)
        return f"{self.product} {[part if part is None else part.dtype for part in parts]}"

    def as_stack(self, count: int) -> Self:
        """A bf16 matrix as a stack of `count` matrices, each with an equal run of its outputs."""
        return replace(self, weight=torch.unflatten(self.weight, 0, (count, -1)), unsharded_outputs=0)

    def new_result(self, rows: int) -> torch.Tensor:
        """Allocates the product's output: fp32, or bf16 of half the width if the matrix is gated."""
        if self.activation:
            return self.weight.new_empty(rows, self.product.outputs // 2, dtype=torch.bfloat16)
        return self.weight.new_empty(rows, self.product.outputs, dtype=torch.float32)


def _splits(outputs: int, inputs: int) -> int:
    """How many segments to cut the sum into (split-K).

    A narrow matrix has too few tiles to keep a GPU busy otherwise.
    """
    splits, programs = 1, -(-outputs // PLAIN_TILE.outputs)
    while 0 < programs * splits < _WANTED_PROGRAMS and splits < _MOST_SPLITS and inputs >= 2 * splits * _LEAST_SEGMENT:
        splits *= 2
    return splits
