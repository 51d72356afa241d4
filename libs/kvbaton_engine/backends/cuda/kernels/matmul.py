"""Matrix products. Each output is one chain along the inputs, which no two programs share."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from kvbaton.model.quantization import BLOCK
from kvbaton_engine.backends.cuda.kernels import STRICT

TILE = tl.constexpr(64)  # rows, and outputs: the least that Hopper's warpgroup product takes
_DEPTH = tl.constexpr(BLOCK)  # inputs at a time, so that a step has one FP8 scale for each output
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@dataclass(frozen=True)
class Matrix:
    """For a stack of experts, `weight` and `scales` have the expert as a first dimension."""

    weight: torch.Tensor  # [output, input], bf16 or FP8
    scales: torch.Tensor | None = None  # of an FP8 weight: [block of inputs, output]
    bias: torch.Tensor | None = None
    gated: bool = False  # even outputs are gates, and each gates the next one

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
            "INPUTS": self.weight.shape[-1],
            "SCALE_BLOCKS": 0 if self.scales is None else self.scales.shape[-2],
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
        x, matrix.weight, matrix.scales, matrix.bias, residual, out, rows, **matrix.launch_options(activation)
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)
    multiply_tile(
        x, weight, scales, bias, residual, out, row, row, row < rows, OUTPUTS, INPUTS, SCALE_BLOCKS, ACTIVATION
    )


@triton.jit
def multiply_tile(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    row: tl.tensor,
    live_row: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """From rows `source` of `x` to rows `row` of `out`, for the tile of outputs that the grid's second axis names."""
    output = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)
    live_output = output < OUTPUTS

    # The weights are the left operand, which the tensor cores can take from registers, where FP8 is widened.
    total = tl.zeros((TILE, TILE), tl.float32)  # [output, row]
    for step in range((INPUTS + _DEPTH - 1) // _DEPTH):
        at = step * _DEPTH + tl.arange(0, _DEPTH)
        inside = at < INPUTS
        left = tl.load(weight + output[:, None] * INPUTS + at[None, :], live_output[:, None] & inside[None, :], 0.0)
        right = tl.load(x + source[None, :] * INPUTS + at[:, None], live_row[None, :] & inside[:, None], 0.0)
        if SCALE_BLOCKS > 1:
            scale = tl.load(scales + step * OUTPUTS + output, live_output, 0.0)
            total += tl.dot(left.to(tl.bfloat16), right) * scale[:, None]
        else:
            total = tl.dot(left.to(tl.bfloat16), right, total)

    result = tl.trans(total)
    if SCALE_BLOCKS == 1:
        result *= tl.load(scales + output, live_output, 0.0)[None, :]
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
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Both are x times a sigmoid, since (1 + tanh(u)) / 2 is sigmoid(2u)."""
    tl.static_assert(ACTIVATION == "silu" or ACTIVATION == "gelu_tanh")
    logit = x if ACTIVATION == "silu" else _GELU_SLOPE * (x + 0.044715 * x * x * x)
    return x / (1 + tl.exp(-logit))
