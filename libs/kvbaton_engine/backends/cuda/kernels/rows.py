"""Kernels in which each token is on its own: norms, the rotation, and writing KV."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import STRICT

_LANES = tl.constexpr(1024)  # element i of a row goes to partial sum i % _LANES
_TOKENS = tl.constexpr(16)  # for each program, where a token's work is small
_TAU = tl.constexpr(math.tau)
_NAN = tl.constexpr(0x7FC00000)  # as bits, since Triton checks that each global still equals itself


class HeadGains(NamedTuple):
    """The loaded weights and the constants of `HeadNorms`."""

    query: torch.Tensor
    key: torch.Tensor
    eps: float
    offset: float


def rms_norm(x: torch.Tensor, gain: torch.Tensor, eps: float, offset: float) -> torch.Tensor:
    out = torch.empty_like(x, dtype=torch.bfloat16)
    _rms_norm[(len(x),)](x, gain, out, eps, offset or None, WIDTH=x.shape[1], num_warps=4, **STRICT)
    return out


def angles(positions: torch.Tensor, frequencies: torch.Tensor, magnitude: float) -> torch.Tensor:
    """[token, cosines then sines] times `magnitude`. The frequencies are fp64, in turns per position."""
    rows, half = len(positions), len(frequencies)
    out = frequencies.new_empty(rows, 2 * half, dtype=torch.float32)
    _angles[(triton.cdiv(rows, _TOKENS.value),)](
        positions,
        frequencies,
        out,
        rows,
        magnitude,
        HALF=half,
        PADDED=triton.next_power_of_2(half),
        num_warps=8,
        **STRICT,
    )
    return out


def store_kv(
    qkv: torch.Tensor,
    gains: HeadGains | None,
    angles: torch.Tensor | None,
    positions: torch.Tensor,
    blocks: torch.Tensor,
    cache: torch.Tensor,
    kv_scales: tuple[float, float],
) -> torch.Tensor:
    """Writes each token's keys and values to its block of one layer's cache, unless that block is -1.

    Returns the queries as [token, head, head_dim]. They and the keys are first normed by `gains` and then rotated by
    `angles`, where those are given.
    """
    query_gain, key_gain, eps, offset = gains or (None, None, 0.0, 0.0)
    rows, (_, _, kv_heads, tokens_per_block, head_dim) = len(qkv), cache.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    queries = qkv.new_empty(rows, heads, head_dim, dtype=torch.bfloat16)
    _store_kv[triton.cdiv(rows, _TOKENS.value), heads + kv_heads](
        qkv,
        angles,
        positions,
        blocks,
        query_gain,
        key_gain,
        cache,
        queries,
        *cache.stride()[:3],
        rows,
        heads,
        kv_heads,
        tokens_per_block,
        *kv_scales,
        eps,
        offset or None,
        HALF=head_dim // 2,
        ROTATED=0 if angles is None else angles.shape[1] // 2,
        PADDED=triton.next_power_of_2(head_dim // 2),
        num_warps=4,
        **STRICT,
    )
    return queries


@triton.jit
def _rms_norm(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, eps: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * WIDTH
    squares = tl.zeros((_LANES,), tl.float32)
    for start in range(0, WIDTH, _LANES):
        at = start + tl.arange(0, _LANES)
        values = tl.load(x + row + at, at < WIDTH, 0.0).to(tl.float32)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    for start in range(0, WIDTH, _LANES):
        at = start + tl.arange(0, _LANES)
        values = tl.load(x + row + at, at < WIDTH, 0.0).to(tl.float32)
        normed = values * scale * _gain(gain + at, at < WIDTH, offset)
        tl.store(out + row + at, normed.to(tl.bfloat16), at < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _angles(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    magnitude: tl.tensor,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, pair = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS), tl.arange(0, PADDED)
    position = tl.load(positions + row, row < rows, 0).to(tl.float64)
    turns = position[:, None] * tl.load(frequencies + pair, pair < HALF, 0.0)[None, :]
    radians = (turns - tl.floor(turns)) * _TAU
    at, live = out + row[:, None] * (2 * HALF) + pair[None, :], (row < rows)[:, None] & (pair < HALF)[None, :]
    tl.store(at, (tl.cos(radians) * magnitude).to(tl.float32), live)
    tl.store(at + HALF, (tl.sin(radians) * magnitude).to(tl.float32), live)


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
    HALF: tl.constexpr,
    ROTATED: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One query head, or one KV head, of a few tokens. A head is held as HALF pairs of values, `low` and `high`.

    The first ROTATED pairs are those that the rotation turns. The others hold the rest of the head.
    """
    row = (tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
    head, pair = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    live = (row < rows) & (pair < HALF)
    low_at, high_at = pair, pair + HALF
    if ROTATED > 0 and ROTATED < HALF:
        low_at = tl.where(pair < ROTATED, pair, pair + ROTATED)
        high_at = tl.where(pair < ROTATED, pair + ROTATED, pair + HALF)
    source = qkv + (row * (heads + 2 * kv_heads) + head) * (2 * HALF)
    low, high = tl.load(source + low_at, live, 0.0), tl.load(source + high_at, live, 0.0)
    if query_gain is not None:
        gain = query_gain if head < heads else key_gain
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low = low * scale * _gain(gain + low_at, pair < HALF, offset)
        high = high * scale * _gain(gain + high_at, pair < HALF, offset)
    if ROTATED > 0:
        angle, turned = angles + row * (2 * ROTATED) + pair, (row < rows) & (pair < ROTATED)
        cos, sin = tl.load(angle, turned, 1.0), tl.load(angle + ROTATED, turned, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin

    if head < heads:
        query = queries + (row * heads + head) * (2 * HALF)
        tl.store(query + low_at, low.to(tl.bfloat16), live)
        tl.store(query + high_at, high.to(tl.bfloat16), live)
    else:
        source += kv_heads * (2 * HALF)
        value_low, value_high = tl.load(source + low_at, live, 0.0), tl.load(source + high_at, live, 0.0)
        # Attention gives a weight of zero to a value that a token may not see, but zero times NaN is NaN. So a value
        # that is not finite is stored as zero, and its key as NaN: a masked score is replaced, not multiplied.
        finite = (tl.abs(value_low) < 3e38) & (tl.abs(value_high) < 3e38)
        low = tl.where(finite, low, tl.full((1, 1), _NAN, tl.int32).to(tl.float32, bitcast=True))

        block = tl.load(blocks + row, row < rows, -1).to(tl.int64)
        slot = tl.load(positions + row, row < rows, 0) % tokens_per_block
        key = cache + block * block_stride + (head - heads) * head_stride + slot * (2 * HALF)
        value = key + vector_stride
        kept = live & (block >= 0)
        _put(key + low_at, low, key_scale, kept)
        _put(key + high_at, high, key_scale, kept)
        _put(value + low_at, tl.where(finite, value_low, 0.0), value_scale, kept)
        _put(value + high_at, tl.where(finite, value_high, 0.0), value_scale, kept)


@triton.jit
def _gain(at: tl.tensor, mask: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """No offset is None, since adding 0 would turn a weight of -0 into 0."""
    gain = tl.load(at, mask, 0.0).to(tl.float32)
    return gain if offset is None else gain + offset


@triton.jit
def _put(at: tl.tensor, values: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    rounded = values.to(tl.bfloat16)
    if at.dtype.element_ty == tl.float8e4nv:
        tl.store(at, tl.div_rn(rounded.to(tl.float32), scale).to(tl.float8e4nv), mask)  # the conversion saturates
    else:
        tl.store(at, rounded, mask)
