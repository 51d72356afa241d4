"""Matrix products. Each output is one chain along the inputs, which no two programs share."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from kvbaton.model.quantization import BLOCK as FP8_BLOCK
from kvbaton_engine.backends.cuda.kernels import STRICT
from kvbaton_engine.backends.cuda.kernels.quantize import Activations, quantize

TILE = tl.constexpr(64)  # rows, and outputs: the least that Hopper's warpgroup product takes
_DEPTH = tl.constexpr(FP8_BLOCK)  # inputs at a time, so that a step has one FP8 scale for each output
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@dataclass(frozen=True)
class Matrix:
    """For a stack of experts, each tensor has the expert as a first dimension."""

    weight: torch.Tensor  # [output, input] in bf16 or FP8, or the bytes of an integer weight's codes
    scales: torch.Tensor | None = None  # of a quantised weight: [block of inputs, output], in fp32 or bf16
    bias: torch.Tensor | None = None
    gated: bool = False  # even outputs are gates, and each gates the next one
    # The rest are an integer weight's, as weights/integer.py defines them.
    bits: int = 0
    block: int = 0
    zeros: torch.Tensor | None = None  # [block of inputs, output]
    order: torch.Tensor | None = None  # [input]

    def activations(self, x: torch.Tensor, experts: torch.Tensor | None = None) -> Activations:
        """The rows of `x`, which is bf16, as this matrix takes them. `experts` is as in `quantize`."""
        return quantize(x, self.block, self.order, experts) if self.bits else Activations(x)

    def new_result(self, rows: int) -> torch.Tensor:
        """fp32, or bf16 of half the width if the matrix is gated."""
        outputs = self.weight.shape[-2]
        if self.gated:
            return self.weight.new_empty(rows, outputs // 2, dtype=torch.bfloat16)
        return self.weight.new_empty(rows, outputs, dtype=torch.float32)

    def launch_options(self, activation: str) -> dict[str, Any]:
        """For a kernel that calls `multiply_tile`."""
        return {
            "OUTPUTS": self.weight.shape[-2],
            "INPUTS": self.weight.shape[-1] * (2 if self.bits == 4 else 1),
            "SCALE_BLOCKS": 0 if self.scales is None else self.scales.shape[-2],
            "BITS": self.bits,
            "BLOCK": self.block,
            "ACTIVATION": activation if self.gated else None,
            "num_warps": 4,
            "num_stages": 3,
            **STRICT,
        }


def matmul(
    x: torch.Tensor, matrix: Matrix, residual: torch.Tensor | None = None, activation: str = "silu"
) -> torch.Tensor:
    """`x` is bf16. `activation` is that of a gated matrix's gates."""
    out = matrix.new_result(rows := len(x))
    # Rows vary fastest, so programs that run together read the same weights.
    _matmul[triton.cdiv(rows, TILE.value), triton.cdiv(len(matrix.weight), TILE.value)](
        *matrix.activations(x),
        matrix.weight,
        matrix.scales,
        matrix.zeros,
        matrix.bias,
        residual,
        out,
        rows,
        **matrix.launch_options(activation),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    steps: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)
    live = row < rows
    tile = multiply_tile(x, steps, sums, weight, scales, zeros, row, live, OUTPUTS, INPUTS, SCALE_BLOCKS, BITS, BLOCK)
    store_tile(tile, bias, residual, out, row, live, OUTPUTS, ACTIVATION)


@triton.jit
def multiply_tile(
    x: tl.tensor,
    steps: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    live_row: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[row, output] in fp32, for those rows of `x` and the tile of outputs that the grid's second axis names.

    The weights are the left operand, which the tensor cores can take from registers, where they are widened.
    """
    if BITS:
        total = _integer_product(x, steps, sums, weight, scales, zeros, row, live_row, OUTPUTS, INPUTS, BITS, BLOCK)
    else:
        total = _float_product(x, weight, scales, row, live_row, OUTPUTS, INPUTS, SCALE_BLOCKS)
    return tl.trans(total)


@triton.jit
def _float_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    live_row: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
) -> tl.tensor:
    output, live_output = _outputs(OUTPUTS)
    total = tl.zeros((TILE, TILE), tl.float32)  # [output, row]
    for step in range((INPUTS + _DEPTH - 1) // _DEPTH):
        at = step * _DEPTH + tl.arange(0, _DEPTH)
        inside = at < INPUTS
        left = tl.load(weight + output[:, None] * INPUTS + at[None, :], live_output[:, None] & inside[None, :], 0.0)
        right = tl.load(x + row[None, :] * INPUTS + at[:, None], live_row[None, :] & inside[:, None], 0.0)
        if SCALE_BLOCKS > 1:
            scale = tl.load(scales + step * OUTPUTS + output, live_output, 0.0)
            total += tl.dot(left.to(tl.bfloat16), right) * scale[:, None]
        else:
            total = tl.dot(left.to(tl.bfloat16), right, total)
    if SCALE_BLOCKS == 1:
        total *= tl.load(scales + output, live_output, 0.0)[:, None]
    return total


@triton.jit
def _integer_product(
    x: tl.tensor,
    steps: tl.tensor,
    sums: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    live_row: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A code less its zero point may not fit int8, so each is taken from the middle code, and multiplied apart."""
    BLOCKS: tl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
    DEPTH: tl.constexpr = 128 if BLOCK > 64 else BLOCK  # a power of two
    MIDDLE: tl.constexpr = 1 << (BITS - 1)
    output, live_output = _outputs(OUTPUTS)
    within, byte_within = tl.arange(0, DEPTH), tl.arange(0, DEPTH * BITS // 8)
    total = tl.zeros((TILE, TILE), tl.float32)  # [output, row]
    for block in range(BLOCKS):
        byte = block * (BLOCK * BITS // 8) + byte_within
        stored = live_output[:, None] & (byte < INPUTS * BITS // 8)[None, :]
        left = tl.load(codes + output[:, None] * (INPUTS * BITS // 8) + byte[None, :], stored, 0)
        if BITS == 4:
            fours = tl.reshape(left, (TILE, DEPTH // 8, 4))
            left = tl.reshape(tl.permute(tl.join(fours & 15, fours >> 4), (0, 1, 3, 2)), (TILE, DEPTH))
        at = block * BLOCK + within
        inside = (within < BLOCK) & (at < INPUTS)
        right = tl.load(x + row[None, :] * INPUTS + at[:, None], live_row[None, :] & inside[:, None], 0)
        exact = tl.dot((left - MIDDLE).to(tl.int8), right, out_dtype=tl.int32)
        if zeros is not None:
            zero = tl.load(zeros + block * OUTPUTS + output, live_output, 0).to(tl.int32) - MIDDLE
            exact -= zero[:, None] * tl.load(sums + row * BLOCKS + block, live_row, 0)[None, :]
        step = tl.load(steps + row * BLOCKS + block, live_row, 0.0)
        scale = tl.load(scales + block * OUTPUTS + output, live_output, 0.0).to(tl.float32)
        total += exact.to(tl.float32) * (step[None, :] * scale[:, None])
    return total


@triton.jit
def store_tile(
    result: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    live_row: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Finishes what `multiply_tile` gave, and writes it to those rows of `out`."""
    output, live_output = _outputs(OUTPUTS)
    if bias is not None:
        result += tl.load(bias + output, live_output, 0.0).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(result, (TILE, TILE // 2, 2)))
        pair = tl.program_id(1) * (TILE // 2) + tl.arange(0, TILE // 2)
        live = live_row[:, None] & (pair < OUTPUTS // 2)[None, :]
        gated = _activate(gate, ACTIVATION) * up
        tl.store(out + row[:, None] * (OUTPUTS // 2) + pair[None, :], gated.to(tl.bfloat16), live)
    else:
        live = live_row[:, None] & live_output[None, :]
        if residual is not None:
            result += tl.load(residual + row[:, None] * OUTPUTS + output[None, :], live, 0.0).to(tl.float32)
        tl.store(out + row[:, None] * OUTPUTS + output[None, :], result, live)


@triton.jit
def _outputs(OUTPUTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's, and whether each exists."""
    output = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)
    return output, output < OUTPUTS


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Both are x times a sigmoid, since (1 + tanh(u)) / 2 is sigmoid(2u)."""
    tl.static_assert(ACTIVATION == "silu" or ACTIVATION == "gelu_tanh")
    logit = x if ACTIVATION == "silu" else _GELU_SLOPE * (x + 0.044715 * x * x * x)
    return x / (1 + tl.exp(-logit))
