"""Picks each token's experts, and lists the picks of each expert.

A pick is one token's choice of one expert. Token t makes picks t * top_k to (t + 1) * top_k - 1, in ascending order of
expert, and each pick has its own row in the experts' results. Grouping decides only which picks share a tile.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import STRICT

_ROUTED = 1024  # logits for each program
_SCANNED = tl.constexpr(1024)  # picks that grouping looks through at a time


class Router(NamedTuple):
    """The rule of `ops.Experts`, with its vectors loaded."""

    top_k: int
    renormalise: bool
    scales: torch.Tensor | None = None
    bias: torch.Tensor | None = None  # with it, the rule is `ops.GroupedSigmoid`
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Routing:
    experts: torch.Tensor  # [token, top_k], ascending; -1 for a row of padding
    weights: torch.Tensor  # [token, top_k]
    picks: torch.Tensor  # [expert, token]: an expert's row begins with the picks that chose it
    counts: torch.Tensor  # [expert]: how many those are


def route(logits: torch.Tensor, router: Router, real: torch.Tensor, load: torch.Tensor) -> Routing:
    """From fp32 [token, expert]. `real` is 0 for a row of padding. The counts are added to `load`."""
    (rows, count), top_k = logits.shape, router.top_k
    experts, weights = logits.new_empty(rows, top_k, dtype=torch.int32), logits.new_empty(rows, top_k)
    padded_groups, padded_size = map(triton.next_power_of_2, (router.groups, count // router.groups))
    tokens = max(1, _ROUTED // (padded_groups * padded_size))
    _route[(triton.cdiv(rows, tokens),)](
        logits,
        router.bias,
        router.scales,
        real,
        experts,
        weights,
        rows,
        TOKENS=tokens,
        GROUPS=router.groups,
        SIZE=count // router.groups,
        PADDED_GROUPS=padded_groups,
        PADDED_SIZE=padded_size,
        TOP_GROUPS=router.top_groups,
        TOP_K=top_k,
        RENORMALISE=router.renormalise,
        num_warps=4,
        **STRICT,
    )
    picks, counts = experts.new_empty(count, rows), experts.new_empty(count)
    _group[(count,)](experts, picks, counts, load, rows, TOP_K=top_k, num_warps=4, **STRICT)
    return Routing(experts, weights, picks, counts)


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    real: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    TOKENS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> None:
    """A row's lanes are its experts in order, with each group padded to a power of two."""
    LANES: tl.constexpr = PADDED_GROUPS * PADDED_SIZE
    row, lane = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None], tl.arange(0, LANES)[None, :]
    expert = lane // PADDED_SIZE * SIZE + lane % PADDED_SIZE
    exists = (lane // PADDED_SIZE < GROUPS) & (lane % PADDED_SIZE < SIZE)
    logit = tl.load(logits + row * (GROUPS * SIZE) + expert, (row < rows) & exists, -float("inf"))
    allowed = tl.broadcast_to(exists, (TOKENS, LANES))
    if bias is None:
        rank, mass = logit, tl.exp(logit - tl.max(logit, 1, keep_dims=True))
    else:
        mass = 1 / (1 + tl.exp(-logit))
        rank = mass + tl.load(bias + expert, exists, 0.0)
    if TOP_GROUPS < GROUPS:
        ranks = tl.reshape(rank, (TOKENS * PADDED_GROUPS, PADDED_SIZE))
        best_two = _best(ranks, tl.reshape(allowed, (TOKENS * PADDED_GROUPS, PADDED_SIZE)), 2)
        group_rank = tl.reshape(tl.sum(tl.where(best_two, ranks, 0.0), 1), (TOKENS, PADDED_GROUPS))
        groups = tl.broadcast_to(tl.arange(0, PADDED_GROUPS)[None, :] < GROUPS, (TOKENS, PADDED_GROUPS))
        kept = _best(group_rank, groups, TOP_GROUPS)[:, :, None]
        allowed &= tl.reshape(tl.broadcast_to(kept, (TOKENS, PADDED_GROUPS, PADDED_SIZE)), (TOKENS, LANES))
    picked = _best(rank, allowed, TOP_K)

    if RENORMALISE:
        mass *= picked.to(tl.float32)  # a NaN that was not picked still spoils the row
    if RENORMALISE or bias is None:
        mass /= tl.sum(mass, 1, keep_dims=True) + 1e-20
    if scales is not None:
        mass *= tl.load(scales + expert, exists, 0.0)
    pick, live = row * TOP_K + tl.cumsum(picked.to(tl.int32), 1) - 1, (row < rows) & picked
    tl.store(experts + pick, tl.where(tl.load(real + row, row < rows, 0) != 0, expert, -1), live)
    tl.store(weights + pick, mass, live)


@triton.jit
def _best(rank: tl.tensor, allowed: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """A mask of each row's best, with ties to the lower lane. A row with NaN still has COUNT that are allowed."""
    LANES: tl.constexpr = rank.shape[1]
    rank, lane, left = tl.where(rank > -float("inf"), rank, -float("inf")), tl.arange(0, LANES)[None, :], allowed
    for _ in range(COUNT):
        best = tl.max(tl.where(left, rank, -float("inf")), 1, keep_dims=True)
        left &= lane != tl.min(tl.where(left & (rank == best), lane, LANES), 1, keep_dims=True)
    return allowed ^ left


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
