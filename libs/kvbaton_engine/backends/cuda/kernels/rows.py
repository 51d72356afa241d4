"""Kernels in which each token is on its own: norms, the rotation, and writing KV."""

import math

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import STRICT

_LANES = tl.constexpr(1024)  # element i of a row goes to partial sum i % _LANES
_TOKENS = tl.constexpr(16)  # for each program, where a token's work is small
_TAU = tl.constexpr(math.tau)
_NAN = tl.constexpr(0x7FC00000)  # as bits, since Triton checks that each global still equals itself


def rms_norm(x: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
    out = torch.empty_like(x, dtype=torch.bfloat16)
    _rms_norm[(len(x),)](x, gain, out, eps, WIDTH=x.shape[1], num_warps=4, **STRICT)
    return out


def angles(positions: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
    """[token, cosines then sines], from frequencies in turns, as fp64."""
    rows, half = len(positions), len(frequencies)
    out = frequencies.new_empty(rows, 2 * half, dtype=torch.float32)
    _angles[(triton.cdiv(rows, _TOKENS.value),)](
        positions, frequencies, out, rows, HALF=half, PADDED=triton.next_power_of_2(half), num_warps=8, **STRICT
    )
    return out


def store_kv(
    qkv: torch.Tensor,
    angles: torch.Tensor,
    positions: torch.Tensor,
    blocks: torch.Tensor,
    cache: torch.Tensor,
    scales: tuple[float, float],
    gains: tuple[torch.Tensor, torch.Tensor] | None,
    eps: float,
) -> torch.Tensor:
    """Writes each token's keys and values to its block of one layer's cache, unless that block is -1.

    Returns the queries as [token, head, head_dim]. They and the keys are normed by `gains`, if given, and rotated.
    """
    rows, (_, _, kv_heads, tokens_per_block, head_dim) = len(qkv), cache.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    queries = qkv.new_empty(rows, heads, head_dim, dtype=torch.bfloat16)
    _store_kv[triton.cdiv(rows, _TOKENS.value), heads + kv_heads](
        qkv,
        angles,
        positions,
        blocks,
        *(gains or (None, None)),
        cache,
        queries,
        cache.stride(0),
        rows,
        heads,
        kv_heads,
        tokens_per_block,
        *scales,
        eps,
        HALF=head_dim // 2,
        PADDED=triton.next_power_of_2(head_dim // 2),
        num_warps=4,
        **STRICT,
    )
    return queries


@triton.jit
def _rms_norm(x: tl.tensor, gain: tl.tensor, out: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> None:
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
        normed = values * scale * tl.load(gain + at, at < WIDTH, 0.0).to(tl.float32)
        tl.store(out + row + at, normed.to(tl.bfloat16), at < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _angles(
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, pair = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS), tl.arange(0, PADDED)
    position = tl.load(positions + row, row < rows, 0).to(tl.float64)
    turns = position[:, None] * tl.load(frequencies + pair, pair < HALF, 0.0)[None, :]
    radians = (turns - tl.floor(turns)) * _TAU
    at, live = out + row[:, None] * (2 * HALF) + pair[None, :], (row < rows)[:, None] & (pair < HALF)[None, :]
    tl.store(at, tl.cos(radians).to(tl.float32), live)
    tl.store(at + HALF, tl.sin(radians).to(tl.float32), live)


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
    rows: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    tokens_per_block: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One query head, or one KV head, of a few tokens. A head is held as its two halves, which the rotation pairs."""
    row = (tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
    head, pair = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    live = (row < rows) & (pair < HALF)
    source = qkv + (row * (heads + 2 * kv_heads) + head) * (2 * HALF) + pair
    low, high = tl.load(source, live, 0.0), tl.load(source + HALF, live, 0.0)
    if query_gain is not None:
        gain = (query_gain if head < heads else key_gain) + pair
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low = low * scale * tl.load(gain, pair < HALF, 0.0).to(tl.float32)
        high = high * scale * tl.load(gain + HALF, pair < HALF, 0.0).to(tl.float32)
    angle = angles + row * (2 * HALF) + pair
    cos, sin = tl.load(angle, live, 0.0), tl.load(angle + HALF, live, 0.0)
    low, high = low * cos - high * sin, high * cos + low * sin

    if head < heads:
        query = queries + (row * heads + head) * (2 * HALF) + pair
        tl.store(query, low.to(tl.bfloat16), live)
        tl.store(query + HALF, high.to(tl.bfloat16), live)
    else:
        value_low = tl.load(source + kv_heads * (2 * HALF), live, 0.0)
        value_high = tl.load(source + kv_heads * (2 * HALF) + HALF, live, 0.0)
        # Attention multiplies the values of a chunk's later tokens by zero, so one that is not finite would reach
        # the earlier tokens. Its key takes the fault instead, since a score is masked by choice, not by a product.
        sound = (tl.abs(value_low) < 3e38) & (tl.abs(value_high) < 3e38)
        low = tl.where(sound, low, tl.full((1, 1), _NAN, tl.int32).to(tl.float32, bitcast=True))

        block = tl.load(blocks + row, row < rows, -1).to(tl.int64)
        slot = (head - heads) * tokens_per_block + tl.load(positions + row, row < rows, 0) % tokens_per_block
        key = cache + block * block_stride + slot * (2 * HALF) + pair
        value = key + kv_heads * tokens_per_block * (2 * HALF)
        kept = live & (block >= 0)
        _put(key, low, key_scale, kept)
        _put(key + HALF, high, key_scale, kept)
        _put(value, tl.where(sound, value_low, 0.0), value_scale, kept)
        _put(value + HALF, tl.where(sound, value_high, 0.0), value_scale, kept)


@triton.jit
def _put(at: tl.tensor, values: tl.tensor, scale: tl.tensor, mask: tl.tensor) -> None:
    rounded = values.to(tl.bfloat16)
    if at.dtype.element_ty == tl.float8e4nv:
        tl.store(at, tl.div_rn(rounded.to(tl.float32), scale).to(tl.float8e4nv), mask)  # the conversion saturates
    else:
        tl.store(at, rounded, mask)
