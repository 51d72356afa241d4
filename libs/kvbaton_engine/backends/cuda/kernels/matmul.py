"""Matrix products. The unsharded shape fixes the order of each sum, so the tile may follow the batch."""

from typing import Any

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import NO_SPILLS, STRICT
from kvbaton_engine.backends.cuda.kernels.matrix import Matrix, Tile
from kvbaton_engine.backends.cuda.kernels.quantize import quantize
from kvbaton_engine.backends.cuda.kernels.tile_product import multiply_tile, store_tile

_BAND = 16  # tiles of rows that pass over the weights together, so that both operands are found in the L2 cache
_ADDED_ROWS, _ADDED_OUTPUTS = tl.constexpr(16), tl.constexpr(64)  # for each program that adds segments


def matmul(tile: Tile, x: torch.Tensor, matrix: Matrix, residual: torch.Tensor | None = None) -> torch.Tensor:
    """Multiplies the bf16 rows of `x` by a matrix, and adds any `residual`."""
    rows, product = len(x), matrix.product
    activations, out = quantize(x, matrix), matrix.new_result(rows)
    splits = product.splits if tile.parallel else 1
    parts = out.new_empty(splits, rows, product.outputs, dtype=torch.float32) if tile.parallel else None
    bands = triton.cdiv(rows, tile.rows * _BAND)
    _matmul[triton.cdiv(rows, tile.rows * max(bands, 1)), triton.cdiv(product.outputs, tile.outputs), bands * splits](
        *activations,
        matrix.weight,
        matrix.scales,
        matrix.zeros,
        *((None, None, parts) if tile.parallel else (matrix.bias, residual, out)),
        rows,
        **launch_options(tile, matrix, activations.values, out),
    )
    if tile.parallel:
        _add_segments[triton.cdiv(rows, _ADDED_ROWS.value), triton.cdiv(product.outputs, _ADDED_OUTPUTS.value)](
            parts, matrix.bias, residual, out, rows, OUT_STRIDE=out.shape[1], PRODUCT=product, num_warps=4, **STRICT
        )
    return out


def head_matmul(tile: Tile, x: torch.Tensor, stack: Matrix, kept: int) -> torch.Tensor:
    """From bf16 to bf16. Each head keeps its first `kept` columns, and multiplies the others by its own matrix."""
    rows, (heads, outputs, inputs) = len(x), stack.weight.shape
    out = x.new_empty(rows, heads * (kept + outputs))
    if kept:
        out.view(rows, heads, kept + outputs)[..., :kept] = x.view(rows, heads, kept + inputs)[..., :kept]
    _head_matmul[triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs), heads](
        x, stack.weight, out, rows, KEPT=kept, **launch_options(tile, stack, x, out)
    )
    return out


def launch_options(tile: Tile, matrix: Matrix, x: torch.Tensor, out: torch.Tensor) -> dict[str, Any]:
    """For a kernel that calls `multiply_tile` and `store_tile`."""
    constants = {"X_STRIDE": x.shape[1], "OUT_STRIDE": out.shape[1], "PRODUCT": matrix.product, "TILE": tile}
    return {**constants, "num_warps": tile.warps, "num_stages": tile.stages, **NO_SPILLS, **STRICT}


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
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    PRODUCT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid is (tile of rows within a band, tile of outputs, band and segment)."""
    SPLITS: tl.constexpr = PRODUCT.splits if TILE.parallel else 1
    band, split, first_output = tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS, tl.program_id(1) * TILE.outputs
    row = ((band * tl.num_programs(0) + tl.program_id(0)) * TILE.rows + tl.arange(0, TILE.rows)).to(tl.int64)
    live = row < rows
    result = multiply_tile(
        x, steps, sums, weight, scales, zeros, row, live, first_output, split, X_STRIDE, PRODUCT, TILE
    )
    if TILE.parallel:
        output = first_output + tl.arange(0, TILE.outputs)[None, :]
        at = (split * rows + row)[:, None] * PRODUCT.outputs + output
        tl.store(out + at, result, live[:, None] & (output < PRODUCT.outputs))
    else:
        store_tile(result, bias, residual, out, row, live, first_output, OUT_STRIDE, PRODUCT)


@triton.jit(do_not_specialize=["rows"])
def _add_segments(
    parts: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    PRODUCT: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * _ADDED_ROWS + tl.arange(0, _ADDED_ROWS)).to(tl.int64)
    first_output = tl.program_id(1) * _ADDED_OUTPUTS
    output = first_output + tl.arange(0, _ADDED_OUTPUTS)[None, :]
    live = (row < rows)[:, None] & (output < PRODUCT.outputs)
    total = tl.full((_ADDED_ROWS, _ADDED_OUTPUTS), 0, tl.float32)
    SPLITS: tl.constexpr = PRODUCT.splits
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + (split * rows + row)[:, None] * PRODUCT.outputs + output, live, 0.0)
    store_tile(total, bias, residual, out, row, row < rows, first_output, OUT_STRIDE, PRODUCT)


@triton.jit(do_not_specialize=["rows"])
def _head_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    KEPT: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    PRODUCT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)).to(tl.int64)
    live, first_output, head = row < rows, tl.program_id(1) * TILE.outputs, tl.program_id(2)
    x += head * (KEPT + PRODUCT.inputs) + KEPT
    weight += head * (PRODUCT.outputs * PRODUCT.inputs)
    out += head * (KEPT + PRODUCT.outputs) + KEPT
    result = multiply_tile(x, None, None, weight, None, None, row, live, first_output, 0, X_STRIDE, PRODUCT, TILE)
    store_tile(result, None, None, out, row, live, first_output, OUT_STRIDE, PRODUCT)
