"""A layer's head norms, rotation and KV write, in one kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import STRICT
from kvbaton_engine.backends.cuda.kernels.rows import load_gain

_PAIRS = 1024  # of values, for each program
_NAN = tl.constexpr(0x7FC00000)  # as bits, since Triton checks that each global still equals itself


class HeadGains(NamedTuple):
    """The loaded weights and the constants of `HeadNorms`."""

    query: torch.Tensor
    key: torch.Tensor
    eps: float
    offset: float


class Slots(NamedTuple):
    """Where each token's KV goes."""

    cache: torch.Tensor  # one layer's: [block, K or V, KV head, token, head_dim]. A latent cache has no V.
    blocks: torch.Tensor  # -1 for nowhere
    positions: torch.Tensor
    kv_scales: tuple[float, float]


def store_kv(
    qkv: torch.Tensor, head_dim: int, gains: HeadGains | None, angles: torch.Tensor | None, slots: Slots | None
) -> torch.Tensor:
    """Writes each token's keys and values, and returns its queries as [token, head, head_dim].

    Queries and keys are first normed by `gains` and then rotated by `angles`, where those are given. With no `slots`,
    `qkv` has only queries.
    """
    query_gain, key_gain, eps, offset = gains or (None, None, 0.0, 0.0)
    cache, blocks, positions, kv_scales = slots or (None, None, None, (1.0, 1.0))
    vectors, kv_heads, tokens_per_block = (0, 0, 0) if cache is None else cache.shape[1:4]
    rows, heads, padded = len(qkv), qkv.shape[1] // head_dim - vectors * kv_heads, triton.next_power_of_2(head_dim // 2)
    queries, tokens = qkv.new_empty(rows, heads, head_dim, dtype=torch.bfloat16), max(1, _PAIRS // padded)
    _store_kv[triton.cdiv(rows, tokens), heads + kv_heads](
        qkv,
        angles,
        positions,
        blocks,
        query_gain,
        key_gain,
        cache,
        queries,
        *((0, 0, 0) if cache is None else cache.stride()[:3]),
        rows,
        heads,
        kv_heads,
        tokens_per_block,
        *kv_scales,
        eps,
        offset or None,
        TOKENS=tokens,
        VECTORS=vectors,
        HALF=head_dim // 2,
        ROTATED=0 if angles is None else angles.shape[1] // 2,
        PADDED=padded,
        num_warps=4,
        **STRICT,
    )
    return queries


@triton.jit(do_not_specialize=["rows", "heads", "kv_heads", "tokens_per_block"])
def _store_kv(
    qkv: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    cache: tl.tensor,
    queries: tl.tensor,
    block_stride: tl.tensor,
    vector_stride: tl.tensor,
    head_stride: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    tokens_per_block: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    TOKENS: tl.constexpr,
    VECTORS: tl.constexpr,
    HALF: tl.constexpr,
    ROTATED: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One query head, or one KV head, of a few tokens. A head is held as HALF pairs of values, `low` and `high`.

    The first ROTATED pairs are those that the rotation turns. The others hold the rest of the head.
    """
    row = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    head, pair = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    live = (row < rows) & (pair < HALF)
    low_at, high_at = pair, pair + HALF
    if ROTATED > 0 and ROTATED < HALF:
        low_at = tl.where(pair < ROTATED, pair, pair + ROTATED)
        high_at = tl.where(pair < ROTATED, pair + ROTATED, pair + HALF)
    source = qkv + (row * (heads + VECTORS * kv_heads) + head) * (2 * HALF)
    low, high = tl.load(source + low_at, live, 0.0).to(tl.float32), tl.load(source + high_at, live, 0.0).to(tl.float32)
    if query_gain is not None:
        gain = query_gain if head < heads else key_gain
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low = low * scale * load_gain(gain + low_at, pair < HALF, offset)
        high = high * scale * load_gain(gain + high_at, pair < HALF, offset)
    if ROTATED > 0:
        angle, turned = angles + row * (2 * ROTATED) + pair, (row < rows) & (pair < ROTATED)
        cos, sin = tl.load(angle, turned, 1.0), tl.load(angle + ROTATED, turned, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin

    if head < heads:
        query = queries + (row * heads + head) * (2 * HALF)
        tl.store(query + low_at, low.to(tl.bfloat16), live)
        tl.store(query + high_at, high.to(tl.bfloat16), live)
    elif VECTORS > 0:
        block = tl.load(blocks + row, row < rows, -1).to(tl.int64)
        slot = tl.load(positions + row, row < rows, 0) % tokens_per_block
        key = cache + block * block_stride + (head - heads).to(tl.int64) * head_stride + slot * (2 * HALF)
        kept, nan = live & (block >= 0), tl.full((1, 1), _NAN, tl.int32).to(tl.float32, bitcast=True)
        # Attention gives a weight of zero to a value that a token may not see, but zero times NaN is NaN. So a value
        # that is not finite is stored as zero, and its key as NaN: a masked score is replaced, not multiplied.
        if VECTORS == 2:
            source += kv_heads * (2 * HALF)
            value_low = tl.load(source + low_at, live, 0.0).to(tl.float32)
            value_high = tl.load(source + high_at, live, 0.0).to(tl.float32)
            finite = (tl.abs(value_low) < 3e38) & (tl.abs(value_high) < 3e38)
            _put(key + vector_stride + low_at, tl.where(finite, value_low, 0.0), value_scale, kept)
            _put(key + vector_stride + high_at, tl.where(finite, value_high, 0.0), value_scale, kept)
            low = tl.where(finite, low, nan)
        else:  # a latent's first dimension is no part of its value
            finite = (tl.abs(low) < 3e38) & (tl.abs(high) < 3e38)
            spoilt = tl.min(finite.to(tl.int32), 1, keep_dims=True) == 0
            low, high = tl.where(spoilt, tl.where(pair == 0, nan, 0.0), low), tl.where(spoilt, 0.0, high)
        _put(key + low_at, low, key_scale, kept)
        _put(key + high_at, high, key_scale, kept)


@triton.jit
def _put(at: tl.tensor, values: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    rounded = values.to(tl.bfloat16)
    if at.dtype.element_ty == tl.float8e4nv:
        tl.store(at, tl.div_rn(rounded.to(tl.float32), scale).to(tl.float8e4nv), mask)  # the conversion saturates
    else:
        tl.store(at, rounded, mask)
