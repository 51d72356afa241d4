"""Paged attention: one kernel for prefill, decode and verification.

A sequence is cut into segments of `SEGMENT` positions, counted from its start. Each segment has an online softmax of
its own, and the segments' results are folded from left to right. One program may do all of that, or leave its result
for `_fold_parts`, so that a long sequence's segments run side by side. The arithmetic is the same either way.

Positions that are read for a tile, but that one of its tokens cannot see, leave that token's sums as they were.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import NO_SPILLS, STRICT

SEGMENT = 512
_SEGMENT = tl.constexpr(SEGMENT)
_LOG2_E = tl.constexpr(math.log2(math.e))
_UNSEEN = tl.constexpr(-math.inf)
_ONE = tl.constexpr(0x3F800000)  # the bits of 1.0

# A work item is a tile of one span's queries, and the positions that they read. A query is one token's head, and a
# span's queries for one KV head are numbered token by token.
ITEM_FIELDS = (
    "row",  # of the span's first token
    "start",  # that token's position
    "first",  # the tile's first query
    "queries",  # how many it has
    "origin",  # block i of the sequence is `tables[origin + i]`
    "begin",  # the first position to read; for `_fold_parts`, the first part
    "end",
    "part",  # where to leave the result for `_fold_parts`, or -1 to finish it
)
_FIELDS = tl.constexpr(len(ITEM_FIELDS))


@dataclass(unsafe_hash=True)
class AttentionShape:
    """What the kernel is compiled for. Derived values are fields, since Triton's cache tells shapes apart by `repr`."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int  # if it is less than `key_dim`, the cache is latent: a value is the end of its key
    tokens_per_block: int
    softmax_block: int  # the positions by which the online softmax advances; it decides the bits
    causal: bool = True  # otherwise a token also sees the rest of its span
    group: int = field(init=False)  # query heads for each KV head
    padded: int = field(init=False)  # `value_dim`, to a power of two
    padded_rest: int = field(init=False)  # likewise the start of a latent key, which is no part of its value; or 0

    def __post_init__(self) -> None:
        self.group = self.heads // self.kv_heads
        self.padded = _padded(self.value_dim)
        self.padded_rest = _padded(self.key_dim - self.value_dim) if self.key_dim > self.value_dim else 0


@dataclass(frozen=True)
class QueryTile:
    """One program's share of an item. It changes the speed, and no bit."""

    queries: int
    values: int  # dimensions. If a head has more, several programs work out the same scores.
    warps: int
    stages: int


class Work(NamedTuple):
    """One launch. Its programs take the items in turn, so a graph's grid need not know how many there will be."""

    tile: QueryTile
    # int32, as wide as `ITEM_FIELDS`. The first row counts the items and the folds, which follow it in that order.
    # There is a fold for each tile whose segments run side by side.
    table: torch.Tensor
    programs: int
    folding_programs: int
    parts: int  # the most that the items may leave


class Layer(NamedTuple):
    """What one layer attends to."""

    cache: torch.Tensor  # [block, K or V, KV head, token, key_dim]. A latent cache has no V.
    kv_scales: tuple[float, float] = (1.0, 1.0)
    sinks: torch.Tensor | None = None  # [head]: one more score in the softmax, whose value is zero


def programs_per_item(shape: AttentionShape, tile: QueryTile) -> int:
    return shape.kv_heads * shape.padded // tile.values


def attend(
    queries: torch.Tensor,
    layer: Layer,
    tables: torch.Tensor,
    work: Work,
    shape: AttentionShape,
    scale: float,
    window: int | None,
    out: torch.Tensor,
) -> None:
    """From bf16 [token, head, key_dim] to `out`, [token, head, value_dim]. Queries in no item are left unwritten."""
    tile, (key_scale, value_scale) = work.tile, layer.kv_scales
    part_shape = (max(work.parts, 1), programs_per_item(shape, tile), tile.queries)
    mixes, softmaxes = (out.new_empty(*part_shape, width, dtype=torch.float32) for width in (tile.values, 2))
    options = {"SHAPE": shape, "TILE": tile, "num_warps": tile.warps, **STRICT}
    _attend[(work.programs,)](
        work.table,
        queries,
        layer.cache,
        tables,
        layer.sinks,
        mixes,
        softmaxes,
        out,
        layer.cache.stride(0),
        layer.cache.stride(1) * (layer.cache.shape[1] - 1),
        layer.cache.stride(2),
        key_scale * scale * _LOG2_E.value,
        value_scale,
        window,
        num_stages=tile.stages,
        **NO_SPILLS,
        **options,
    )
    if work.folding_programs:
        _fold_parts[(work.folding_programs,)](work.table, layer.sinks, mixes, softmaxes, out, value_scale, **options)


def _padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit(do_not_specialize=["window"])
def _attend(
    work: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    mixes: tl.tensor,
    softmaxes: tl.tensor,
    out: tl.tensor,
    block_stride: tl.tensor,
    key_to_value: tl.tensor,
    head_stride: tl.tensor,
    score_scale: tl.tensor,
    value_scale: tl.tensor,
    window: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = SHAPE.softmax_block
    PROGRAMS: tl.constexpr = SHAPE.kv_heads * SHAPE.padded // TILE.values
    REST: tl.constexpr = SHAPE.key_dim - SHAPE.value_dim
    dim = tl.arange(0, SHAPE.padded)[None, :]
    # Addresses that were worked out ahead of this loop would take registers that the sums need.
    for task in tl.range(tl.program_id(0), tl.load(work) * PROGRAMS, tl.num_programs(0), disable_licm=True):
        item = work + _FIELDS * (1 + task // PROGRAMS)
        kv_head, value_dim, head, own, live = _tile(item, task % PROGRAMS, SHAPE, TILE)
        table, begin, end = tables + tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
        query_at = queries + head[:, None] * SHAPE.key_dim
        query = tl.load(query_at + REST + dim, live[:, None] & (dim < SHAPE.value_dim), 0.0)
        if REST:
            rest = tl.arange(0, SHAPE.padded_rest)[None, :]
            query_rest = tl.load(query_at + rest, live[:, None] & (rest < REST), 0.0)
        last = own if SHAPE.causal else tl.full((TILE.queries,), -1, tl.int32) + end  # that each query sees
        keys = cache + kv_head * head_stride.to(tl.int64)

        folded_peak, folded_total, folded_mix = _nothing(TILE.queries, TILE.values)
        for segment in range(begin // _SEGMENT * _SEGMENT, end, _SEGMENT):
            peak, total, mix = _nothing(TILE.queries, TILE.values)
            for first in range(tl.maximum(segment, begin) // BLOCK * BLOCK, tl.minimum(segment + _SEGMENT, end), BLOCK):
                position = first + tl.arange(0, BLOCK)
                held = position < end
                if window is not None:
                    held &= position >= begin
                block = tl.load(table + position // SHAPE.tokens_per_block, held, 0).to(tl.int64)
                at = keys + (block * block_stride + position % SHAPE.tokens_per_block * SHAPE.key_dim)[:, None]
                key = tl.load(at + REST + dim, held[:, None] & (dim < SHAPE.value_dim), 0.0).to(tl.bfloat16)
                scores = tl.dot(query, tl.trans(key))
                if REST:
                    key_rest = tl.load(at + rest, held[:, None] & (rest < REST), 0.0).to(tl.bfloat16)
                    scores = tl.dot(query_rest, tl.trans(key_rest), scores)
                if REST > 0 and TILE.values == SHAPE.padded:
                    value = key
                else:
                    stored = held[:, None] & (value_dim < SHAPE.value_dim)
                    value = tl.load(at + key_to_value + REST + value_dim, stored, 0.0).to(tl.bfloat16)

                visible = position[None, :] <= last[:, None]
                if window is not None:
                    visible &= position[None, :] > (own - window)[:, None]
                peak, total, mix = _advance(peak, total, mix, tl.where(visible, scores * score_scale, _UNSEEN), value)
            folded_peak, folded_total, folded_mix = _fold(folded_peak, folded_total, folded_mix, peak, total, mix)

        # The tile is read again, which is cheaper than holding it in registers all through those loops.
        part = tl.load(item + 7)
        if part < 0:
            _, value_dim, head, _, live = _tile(item, task % PROGRAMS, SHAPE, TILE)
            _finish(folded_peak, folded_total, folded_mix, sinks, value_scale, out, head, value_dim, live, SHAPE)
        else:
            live = tl.arange(0, TILE.queries) < tl.load(item + 3)
            place = (part * PROGRAMS + task % PROGRAMS) * TILE.queries + tl.arange(0, TILE.queries)
            tl.store(softmaxes + 2 * place, folded_peak, live)
            tl.store(softmaxes + 2 * place + 1, folded_total, live)
            tl.store(mixes + place[:, None] * TILE.values + tl.arange(0, TILE.values), folded_mix, live[:, None])


@triton.jit
def _fold_parts(
    work: tl.tensor,
    sinks: tl.tensor,
    mixes: tl.tensor,
    softmaxes: tl.tensor,
    out: tl.tensor,
    value_scale: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    PROGRAMS: tl.constexpr = SHAPE.kv_heads * SHAPE.padded // TILE.values
    STAGES: tl.constexpr = 4 if TILE.queries * TILE.values <= 4096 else 1
    for task in range(tl.program_id(0), tl.load(work + 1) * PROGRAMS, tl.num_programs(0)):
        item = work + _FIELDS * (1 + tl.load(work) + task // PROGRAMS)
        _, value_dim, head, _, live = _tile(item, task % PROGRAMS, SHAPE, TILE)
        peak, total, mix = _nothing(TILE.queries, TILE.values)
        for part in tl.range(tl.load(item + 5), tl.load(item + 6), num_stages=STAGES):
            place = (part * PROGRAMS + task % PROGRAMS) * TILE.queries + tl.arange(0, TILE.queries)
            part_peak = tl.load(softmaxes + 2 * place, live, 0.0)
            part_total = tl.load(softmaxes + 2 * place + 1, live, 0.0)
            part_mix = tl.load(mixes + place[:, None] * TILE.values + tl.arange(0, TILE.values), live[:, None], 0.0)
            peak, total, mix = _fold(peak, total, mix, part_peak, part_total, part_mix)
        _finish(peak, total, mix, sinks, value_scale, out, head, value_dim, live, SHAPE)


@triton.jit
def _tile(item: tl.tensor, program: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Which KV head and which dimensions of its values one of an item's programs has.

    Then, for each query: its index in [token, head], its position, and whether it exists.
    """
    SLICES: tl.constexpr = SHAPE.padded // TILE.values
    kv_head, value_dim = program // SLICES, program % SLICES * TILE.values + tl.arange(0, TILE.values)[None, :]
    lane = tl.arange(0, TILE.queries)
    query = tl.load(item + 2) + lane
    token = query // SHAPE.group
    head = (tl.load(item) + token).to(tl.int64) * SHAPE.heads + kv_head * SHAPE.group + query % SHAPE.group
    return kv_head, value_dim, head, tl.load(item + 1) + token, lane < tl.load(item + 3)


@triton.jit
def _advance(
    peak: tl.tensor, total: tl.tensor, mix: tl.tensor, scores: tl.tensor, value: tl.tensor
) -> tuple[tl.tensor, ...]:
    """One step of the online softmax. The scores are in powers of two."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    shift = _finite(higher)
    weights, fade = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
    # Adding 1 rounds a weight to a multiple of 2^-23. Those are summed as integers, so their order does not matter.
    added = tl.sum((weights + 1).to(tl.int32, bitcast=True) - _ONE, 1).to(tl.float32) * 2**-23
    return higher, total * fade + added, tl.dot(weights.to(tl.bfloat16), value, mix * fade[:, None])


@triton.jit
def _nothing(QUERIES: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The softmax of no positions: the highest score, the sum of the weights, and the weighted sum of the values."""
    peak = tl.full((QUERIES,), _UNSEEN, tl.float32)
    return peak, tl.full((QUERIES,), 0, tl.float32), tl.full((QUERIES, WIDTH), 0, tl.float32)


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    """A query that has seen nothing has no peak, and -inf less -inf would be NaN."""
    return tl.where(peak == _UNSEEN, 0.0, peak)


@triton.jit
def _fold(
    peak: tl.tensor, total: tl.tensor, mix: tl.tensor, next_peak: tl.tensor, next_total: tl.tensor, next_mix: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Folding with the softmax of no positions, on either side, changes no bit."""
    higher = tl.maximum(peak, next_peak)
    shift = _finite(higher)
    fade, next_fade = tl.exp2(peak - shift), tl.exp2(next_peak - shift)
    return higher, total * fade + next_total * next_fade, mix * fade[:, None] + next_mix * next_fade[:, None]


@triton.jit
def _finish(
    peak: tl.tensor,
    total: tl.tensor,
    mix: tl.tensor,
    sinks: tl.tensor,
    value_scale: tl.tensor,
    out: tl.tensor,
    head: tl.tensor,
    value_dim: tl.tensor,
    live: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    if sinks is not None:  # if this overflows, the sink takes all, and the result is rightly zero
        total += tl.exp2(tl.load(sinks + head % SHAPE.heads, live, 0.0).to(tl.float32) * _LOG2_E - peak)
    result = (mix * (value_scale / total)[:, None]).to(tl.bfloat16)
    tl.store(out + head[:, None] * SHAPE.value_dim + value_dim, result, live[:, None] & (value_dim < SHAPE.value_dim))
