"""A mixture of experts: routing, grouping by expert, the experts' products, and their weighted sum.

A pick is one token's choice of one expert. Token t makes picks t * top_k to (t + 1) * top_k - 1, in ascending order of
expert, and each pick has its own row in the experts' results. Grouping decides only which picks share a tile.

Every shape and grid follows from the number of rows, never from the routing, so a graph can hold these launches.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import STRICT
from kvbaton_engine.backends.cuda.kernels.matmul import TILE, Matrix, multiply_tile, store_tile

_TOKENS = tl.constexpr(16)  # for each program that routes or sums
_COLUMNS = tl.constexpr(256)  # for each program that sums
_SCANNED = tl.constexpr(1024)  # picks that grouping looks through at a time


@dataclass(frozen=True)
class Routing:
    experts: torch.Tensor  # [token, top_k], ascending; -1 for a row of padding
    weights: torch.Tensor  # [token, top_k]
    picks: torch.Tensor  # [expert, token]: an expert's row begins with the picks that chose it
    counts: torch.Tensor  # [expert]: how many those are


def route(logits: torch.Tensor, top_k: int, renormalise: bool, real: torch.Tensor, load: torch.Tensor) -> Routing:
    """From the router's [token, expert]. `real` is 0 for a row of padding. The counts are added to `load`."""
    rows, count = logits.shape
    experts, weights = logits.new_empty(rows, top_k, dtype=torch.int32), logits.new_empty(rows, top_k)
    _route[(triton.cdiv(rows, _TOKENS.value),)](
        logits,
        real,
        experts,
        weights,
        rows,
        EXPERTS=count,
        PADDED=triton.next_power_of_2(count),
        TOP_K=top_k,
        RENORMALISE=renormalise,
        num_warps=4,
        **STRICT,
    )
    picks, counts = experts.new_empty(count, rows), experts.new_empty(count)
    _group[(count,)](experts, picks, counts, load, rows, TOP_K=top_k, num_warps=4, **STRICT)
    return Routing(experts, weights, picks, counts)


def grouped_matmul(x: torch.Tensor, stack: Matrix, routing: Routing, first_expert: int) -> torch.Tensor:
    """Multiplies each pick by its expert's matrix. Picks of experts that are not in `stack` are left unwritten.

    `x` is bf16, with a row for each token if the matrices are gated, and otherwise for each pick.
    """
    (rows, top_k), (held, outputs, _) = routing.experts.shape, stack.weight.shape
    out = stack.new_result(rows * top_k)
    # Experts that take their inputs in orders of their own cannot share a token's activations.
    experts = None if stack.order is None else routing.experts.flatten() - first_expert
    # The most tiles that any routing needs: only an expert's last tile can be part full.
    tiles = min(rows * top_k, rows * top_k // TILE.value + held, held * triton.cdiv(rows, TILE.value))
    _grouped_matmul[tiles, triton.cdiv(outputs, TILE.value)](
        *stack.activations(x, experts),
        stack.weight,
        stack.scales,
        stack.zeros,
        routing.picks,
        routing.counts,
        out,
        rows,
        first_expert,
        held,
        PADDED=triton.next_power_of_2(len(routing.counts)),
        PICKS_PER_ROW=top_k if stack.gated and experts is None else 1,
        **stack.launch_options("silu"),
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


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: tl.tensor,
    real: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
    expert = tl.arange(0, PADDED)[None, :]
    logit = tl.load(logits + row * EXPERTS + expert, (row < rows) & (expert < EXPERTS), -float("inf"))

    # A row with NaN must still pick TOP_K experts that exist. Its weights carry the NaN on.
    score = tl.where(logit > -float("inf"), logit, -float("inf"))
    picked = tl.zeros((_TOKENS, PADDED), tl.int32)
    for _ in range(TOP_K):
        best = tl.max(tl.where(picked == 0, score, -float("inf")), 1, keep_dims=True)
        lowest = tl.min(tl.where((picked == 0) & (score == best), expert, PADDED), 1, keep_dims=True)
        picked += (expert == lowest).to(tl.int32)

    mass = tl.exp(logit - tl.max(score, 1, keep_dims=True))
    if RENORMALISE:
        mass *= picked.to(tl.float32)
    pick, live = row * TOP_K + tl.cumsum(picked, 1) - 1, (row < rows) & (picked != 0)
    tl.store(experts + pick, tl.where(tl.load(real + row, row < rows, 0) != 0, expert, -1), live)
    tl.store(weights + pick, mass / tl.sum(mass, 1, keep_dims=True), live)


@triton.jit(do_not_specialize=["rows"])
def _group(
    experts: tl.tensor, picks: tl.tensor, counts: tl.tensor, load: tl.tensor, rows: tl.tensor, TOP_K: tl.constexpr
) -> None:
    """Each program lists the picks of one expert, so nothing needs an atomic."""
    expert = tl.program_id(0)
    count = tl.zeros((), tl.int32)
    for start in range(0, rows * TOP_K, _SCANNED):
        pick = start + tl.arange(0, _SCANNED)
        chosen = (tl.load(experts + pick, pick < rows * TOP_K, -1) == expert).to(tl.int32)
        tl.store(picks + expert * rows + count + tl.cumsum(chosen, 0) - 1, pick, chosen != 0)
        count += tl.sum(chosen)
    tl.store(counts + expert, count)
    tl.store(load + expert, tl.load(load + expert) + count)


@triton.jit(do_not_specialize=["rows", "first_expert", "held"])
def _grouped_matmul(
    x: tl.tensor,
    steps: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    first_expert: tl.tensor,
    held: tl.tensor,
    PADDED: tl.constexpr,
    PICKS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_BLOCKS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """The grid's first axis counts through the tiles of each held expert in turn. Spare programs do nothing."""
    tile, each = tl.program_id(0), tl.arange(0, PADDED)
    tiles = (tl.load(counts + first_expert + each, each < held, 0) + TILE - 1) // TILE
    earlier = tl.cumsum(tiles, 0) <= tile  # the experts whose tiles all come before this one
    expert = tl.sum(earlier.to(tl.int64))
    if expert < held:
        at = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TILE + tl.arange(0, TILE)
        live = at < tl.load(counts + first_expert + expert)
        pick = tl.load(picks + (first_expert + expert) * rows + at, live, 0).to(tl.int64)
        if scales is not None:
            scales += expert * SCALE_BLOCKS * OUTPUTS
        if zeros is not None:
            zeros += expert * SCALE_BLOCKS * OUTPUTS
        weight += expert * OUTPUTS * (INPUTS // 2 if BITS == 4 else INPUTS)
        row = pick // PICKS_PER_ROW
        result = multiply_tile(
            x, steps, sums, weight, scales, zeros, row, live, OUTPUTS, INPUTS, SCALE_BLOCKS, BITS, BLOCK
        )
        store_tile(result, None, None, out, pick, live, OUTPUTS, ACTIVATION)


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
