"""Matrix products. Each output is one chain along the inputs, which no two programs share."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from kvbaton.model.quantization import BLOCK
from kvbaton_engine.backends.cuda.kernels import STRICT

_TILE = tl.constexpr(64)  # rows, and outputs: the least that Hopper's warpgroup product takes
_DEPTH = tl.constexpr(BLOCK)  # inputs at a time, so that a step has one FP8 scale for each output


@dataclass(frozen=True)
class Matrix:
    weight: torch.Tensor  # [output, input], bf16 or FP8
    scales: torch.Tensor | None = None  # of an FP8 weight: [block of inputs, output]
    bias: torch.Tensor | None = None
    gated: bool = False  # even outputs are gates, and each gates the next one


def matmul(x: torch.Tensor, matrix: Matrix, residual: torch.Tensor | None = None) -> torch.Tensor:
    """From bf16 rows to fp32 ones, or to bf16 ones of half the width if the matrix is gated."""
    rows, (outputs, inputs) = len(x), matrix.weight.shape
    out = x.new_empty(rows, outputs // 2) if matrix.gated else x.new_empty(rows, outputs, dtype=torch.float32)
    # Rows vary fastest, so programs that run together read the same weights.
    _matmul[triton.cdiv(rows, _TILE.value), triton.cdiv(outputs, _TILE.value)](
        x,
        matrix.weight,
        matrix.scales,
        matrix.bias,
        residual,
        out,
        rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        BLOCK_SCALES=matrix.scales is not None and len(matrix.scales) > 1,
        GATED=matrix.gated,
        num_warps=4,
        num_stages=3,
        **STRICT,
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
    BLOCK_SCALES: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * _TILE + tl.arange(0, _TILE)).to(tl.int64)
    output = (tl.program_id(1) * _TILE + tl.arange(0, _TILE)).to(tl.int64)
    live_row, live_output = row < rows, output < OUTPUTS

    # The weights are the left operand, which the tensor cores can take from registers, where FP8 is widened.
    total = tl.zeros((_TILE, _TILE), tl.float32)  # [output, row]
    for step in range((INPUTS + _DEPTH - 1) // _DEPTH):
        at = step * _DEPTH + tl.arange(0, _DEPTH)
        inside = at < INPUTS
        left = tl.load(weight + output[:, None] * INPUTS + at[None, :], live_output[:, None] & inside[None, :], 0.0)
        right = tl.load(x + row[None, :] * INPUTS + at[:, None], live_row[None, :] & inside[:, None], 0.0)
        if BLOCK_SCALES:
            scale = tl.load(scales + step * OUTPUTS + output, live_output, 0.0)
            total += tl.dot(left.to(tl.bfloat16), right) * scale[:, None]
        else:
            total = tl.dot(left.to(tl.bfloat16), right, total)

    result = tl.trans(total)
    if scales is not None and not BLOCK_SCALES:
        result *= tl.load(scales + output, live_output, 0.0)[None, :]
    if bias is not None:
        result += tl.load(bias + output, live_output, 0.0).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(result, (_TILE, _TILE // 2, 2)))
        pair = tl.program_id(1) * (_TILE // 2) + tl.arange(0, _TILE // 2)
        live = live_row[:, None] & (pair < OUTPUTS // 2)[None, :]
        gated = gate / (1 + tl.exp(-gate)) * up
        tl.store(out + row[:, None] * (OUTPUTS // 2) + pair[None, :], gated.to(tl.bfloat16), live)
    else:
        live = live_row[:, None] & live_output[None, :]
        if residual is not None:
            result += tl.load(residual + row[:, None] * OUTPUTS + output[None, :], live, 0.0).to(tl.float32)
        tl.store(out + row[:, None] * OUTPUTS + output[None, :], result, live)
