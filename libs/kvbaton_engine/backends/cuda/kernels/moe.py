"""A mixture of experts, once it is routed: all experts' products in one launch, and their weighted sum.

Every shape and grid follows from the number of rows, never from the routing, so a graph can hold these launches.
"""

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import STRICT
from kvbaton_engine.backends.cuda.kernels.matmul import launch_options
from kvbaton_engine.backends.cuda.kernels.matrix import Matrix, Tile
from kvbaton_engine.backends.cuda.kernels.quantize import quantize
from kvbaton_engine.backends.cuda.kernels.routing import Routing
from kvbaton_engine.backends.cuda.kernels.tile_product import multiply_tile, store_tile

_TOKENS = tl.constexpr(16)  # for each program that sums
_COLUMNS = tl.constexpr(256)


def grouped_matmul(tile: Tile, x: torch.Tensor, stack: Matrix, routing: Routing, first_expert: int) -> torch.Tensor:
    """Multiplies each pick by its expert's matrix. Picks of experts that are not in `stack` give zeros.

    `x` is bf16, with a row for each token if the matrices are gated, and otherwise for each pick.
    """
    (rows, top_k), (held, outputs, _) = routing.experts.shape, stack.weight.shape
    out = stack.new_result(rows * top_k)
    if held < len(routing.counts):
        out.zero_()
    # Experts that take their inputs in orders of their own cannot share a token's activations.
    experts = None if stack.order is None else routing.experts.flatten() - first_expert
    activations = quantize(x, stack, experts)
    # The most tiles that any routing needs: only an expert's last tile can be part full.
    tiles = min(rows * top_k, rows * top_k // tile.rows + held, held * triton.cdiv(rows, tile.rows))
    _grouped_matmul[(tiles * triton.cdiv(outputs, tile.outputs),)](
        *activations,
        stack.weight,
        stack.scales,
        stack.zeros,
        stack.bias,
        routing.picks,
        routing.counts,
        out,
        rows,
        first_expert,
        held,
        PADDED=triton.next_power_of_2(len(routing.counts)),
        PICKS_PER_ROW=top_k if stack.activation and experts is None else 1,
        **launch_options(tile, stack, activations.values, out),
    )
    return out


def combine(results: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """From [pick, column] to [token, column]: each token's weighted results, added in the order of its picks."""
    (rows, top_k), width = weights.shape, results.shape[1]
    out = results.new_empty(rows, width)
    _combine[triton.cdiv(rows, _TOKENS.value), triton.cdiv(width, _COLUMNS.value)](
        results, weights, out, rows, WIDTH=width, TOP_K=top_k, num_warps=4, **STRICT
    )
    return out


@triton.jit(do_not_specialize=["rows", "first_expert", "held"])
def _grouped_matmul(
    x: tl.tensor,
    steps: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    first_expert: tl.tensor,
    held: tl.tensor,
    PADDED: tl.constexpr,
    PICKS_PER_ROW: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    PRODUCT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Programs count through the outputs of each tile of picks, of each held expert in turn. Spare ones do nothing."""
    ACROSS: tl.constexpr = (PRODUCT.outputs + TILE.outputs - 1) // TILE.outputs
    tile, first_output = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * TILE.outputs
    each = tl.arange(0, PADDED)
    tiles = (tl.load(counts + first_expert + each, each < held, 0) + TILE.rows - 1) // TILE.rows
    earlier = tl.cumsum(tiles, 0) <= tile  # the experts whose tiles all come before this one
    expert = tl.sum(earlier.to(tl.int64))
    if expert < held:
        at = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TILE.rows + tl.arange(0, TILE.rows)
        live = at < tl.load(counts + first_expert + expert)
        picks += (first_expert + expert) * rows
        weight += expert * PRODUCT.outputs * (PRODUCT.inputs // 2 if PRODUCT.bits == 4 else PRODUCT.inputs)
        if scales is not None:
            scales += expert * PRODUCT.scale_blocks * PRODUCT.outputs
        if zeros is not None:
            zeros += expert * PRODUCT.scale_blocks * PRODUCT.outputs
        if bias is not None:
            bias += expert * PRODUCT.outputs
        row = (tl.load(picks + at, live, 0) // PICKS_PER_ROW).to(tl.int64)
        result = multiply_tile(
            x, steps, sums, weight, scales, zeros, row, live, first_output, 0, X_STRIDE, PRODUCT, TILE
        )
        # The picks are read again, which is cheaper than holding them in registers all through the product.
        pick = tl.load(picks + at, live, 0, eviction_policy="evict_first").to(tl.int64)
        store_tile(result, bias, None, out, pick, live, first_output, OUT_STRIDE, PRODUCT)


@triton.jit(do_not_specialize=["rows"])
def _combine(
    results: tl.tensor, weights: tl.tensor, out: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, TOP_K: tl.constexpr
) -> None:
    row = (tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    live = (row < rows) & (column < WIDTH)
    total = tl.zeros((_TOKENS, _COLUMNS), tl.float32)
    for choice in range(TOP_K):
        pick = row * TOP_K + choice
        total += tl.load(weights + pick, row < rows, 0.0) * tl.load(results + pick * WIDTH + column, live, 0.0)
    tl.store(out + row * WIDTH + column, total, live)
