"""Paged attention: one kernel for prefill, decode and verification.

The online softmax advances in blocks of 64 positions, counted from the start of the sequence. A softmax block that a
token cannot see, but that is read for another token of its tile, leaves that token's sums as they were.
"""

import math

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import STRICT

TILE_QUERIES = 64  # (token, query head) pairs of one sequence and one KV head
_QUERIES = tl.constexpr(TILE_QUERIES)
_SOFTMAX_BLOCK = tl.constexpr(64)


def attend(
    queries: torch.Tensor,
    cache: torch.Tensor,
    tiles: torch.Tensor,
    tables: torch.Tensor,
    scale: float,
    kv_scales: tuple[float, float],
    window: int | None,
    ends: torch.Tensor | None = None,
) -> torch.Tensor:
    """From [token, head, head_dim] to the same. Tokens that are in no tile are left unwritten.

    A tile is (first row, rows, first position, origin), where block i of its sequence is `tables[origin + i]`. A tile
    of all zeros does nothing. No position before the window of a tile's first row is read, nor its entry in `tables`.
    Attention is causal, unless `ends` gives for each tile the position before which its tokens see all.
    """
    _, _, kv_heads, tokens_per_block, head_dim = cache.shape
    out = torch.empty_like(queries)
    _attend[len(tiles), kv_heads](
        queries,
        cache,
        tiles,
        ends,
        tables,
        out,
        *cache.stride()[:3],
        kv_heads,
        queries.shape[1] // kv_heads,
        tokens_per_block,
        kv_scales[0] * math.log2(math.e) * scale,
        kv_scales[1],
        window,
        HEAD_DIM=head_dim,
        PADDED=triton.next_power_of_2(head_dim),
        num_warps=4,
        num_stages=2 if head_dim <= 128 else 1,  # two stages of a wider head would not fit Ada's shared memory
        **STRICT,
    )
    return out


# The heads and the block size are local choices, so they must not choose the binary either. Nor may the window's
# length, since the start-up check tries a short one.
@triton.jit(do_not_specialize=["kv_heads", "group", "tokens_per_block", "window"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    tiles: tl.tensor,
    ends: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    block_stride: tl.tensor,
    vector_stride: tl.tensor,
    head_stride: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    tokens_per_block: tl.tensor,
    score_scale: tl.tensor,
    value_scale: tl.tensor,
    window: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    tile, kv_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    first, count, start, table = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tables + tl.load(tile + 3)
    lane, dim = tl.arange(0, _QUERIES), tl.arange(0, PADDED)[None, :]
    token = lane // group
    head = ((first + token).to(tl.int64) * kv_heads + kv_head) * group + lane % group
    at, live = head[:, None] * HEAD_DIM + dim, (token < count)[:, None] & (dim < HEAD_DIM)
    query = tl.load(queries + at, live, 0.0)

    oldest = 0 if window is None else tl.maximum(start - window + 1, 0)  # the first position that the tile sees
    end = start + count if ends is None else tl.load(ends + tl.program_id(0))
    peak = tl.full((_QUERIES,), -float("inf"), tl.float32)
    total = tl.zeros((_QUERIES,), tl.float32)
    mixed = tl.zeros((_QUERIES, PADDED), tl.float32)
    for begin in range(oldest // _SOFTMAX_BLOCK * _SOFTMAX_BLOCK, end, _SOFTMAX_BLOCK):
        position = begin + tl.arange(0, _SOFTMAX_BLOCK)
        held = position < end
        if window is not None:
            held &= position >= oldest
        block = tl.load(table + position // tokens_per_block, held, 0).to(tl.int64)
        slot = position % tokens_per_block
        key_at = cache + (block * block_stride + kv_head * head_stride + slot * HEAD_DIM)[:, None] + dim
        stored = held[:, None] & (dim < HEAD_DIM)
        keys = tl.load(key_at, stored, 0.0).to(tl.bfloat16)
        values = tl.load(key_at + vector_stride, stored, 0.0).to(tl.bfloat16)

        scores = tl.dot(query, tl.trans(keys)) * score_scale  # in powers of two
        last = start + token if ends is None else tl.zeros_like(token) + end - 1
        visible = position[None, :] <= last[:, None]
        if window is not None:
            visible &= position[None, :] > (start + token - window)[:, None]
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        # A token whose window has not yet begun has no peak, and -inf less -inf would be NaN.
        shift = higher if window is None else tl.where(higher == -float("inf"), 0.0, higher)
        weights, fade = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(tl.bfloat16), values, mixed * fade[:, None])
        peak = higher
    tl.store(out + at, (mixed * (value_scale / total)[:, None]).to(tl.bfloat16), live)
