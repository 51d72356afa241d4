"""Kernels in which each token is on its own: norms, the rotation's angles, gates and the soft cap."""

import math

import torch
import triton
import triton.language as tl

from kvbaton_engine.backends.cuda.kernels import STRICT
from kvbaton_engine.backends.cuda.kernels.tile_product import gated

_VALUES = tl.constexpr(2048)  # for each program, unless one row has more
_TOKENS = tl.constexpr(16)  # for each program that works out angles
_TAU = tl.constexpr(math.tau)


def rms_norm(x: torch.Tensor, width: int, gain: torch.Tensor | None, eps: float, offset: float) -> torch.Tensor:
    """Each run of `width` columns is normalised alone."""
    out, runs, padded = torch.empty_like(x, dtype=torch.bfloat16), x.numel() // width, triton.next_power_of_2(width)
    each = max(1, _VALUES.value // padded)
    _rms_norm[(triton.cdiv(runs, each),)](
        x, gain, out, runs, eps, offset or None, RUNS=each, WIDTH=width, PADDED=padded, num_warps=8, **STRICT
    )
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


def gate(x: torch.Tensor, gates: torch.Tensor, activation: str) -> torch.Tensor:
    """`gates` is as wide as `x`, or has one column."""
    out, shared_by = torch.empty_like(x, dtype=torch.float32), x.shape[1] // gates.shape[1]
    _gate[(triton.cdiv(x.numel(), _VALUES.value),)](
        x, gates, out, len(x), WIDTH=x.shape[1], SHARED_BY=shared_by, ACTIVATION=activation, num_warps=8, **STRICT
    )
    return out


def soft_cap(x: torch.Tensor, cap: float) -> torch.Tensor:
    out = torch.empty_like(x, dtype=torch.float32)
    _soft_cap[(triton.cdiv(x.numel(), _VALUES.value),)](
        x, out, len(x), float(cap), WIDTH=x.shape[1], num_warps=8, **STRICT
    )
    return out


@triton.jit(do_not_specialize=["runs"])
def _rms_norm(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    run, column = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS))[:, None], tl.arange(0, PADDED)[None, :]
    live = (run < runs) & (column < WIDTH)
    values = tl.load(x + run * WIDTH + column, live, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    if gain is not None:
        normed *= load_gain(gain + column, column < WIDTH, offset)
    tl.store(out + run * WIDTH + column, normed.to(tl.bfloat16), live)


@triton.jit
def load_gain(at: tl.tensor, mask: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """No offset is None, since adding 0 would turn a weight of -0 into 0."""
    gain = tl.load(at, mask, 0.0).to(tl.float32)
    return gain if offset is None else gain + offset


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


@triton.jit(do_not_specialize=["rows"])
def _gate(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    SHARED_BY: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * _VALUES + tl.arange(0, _VALUES)
    live = at < rows.to(tl.int64) * WIDTH
    gate, value = tl.load(gates + at // SHARED_BY, live, 0.0), tl.load(x + at, live, 0.0)
    tl.store(out + at, gated(gate.to(tl.float32), value.to(tl.float32), ACTIVATION), live)


@triton.jit(do_not_specialize=["rows"])
def _soft_cap(x: tl.tensor, out: tl.tensor, rows: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * _VALUES + tl.arange(0, _VALUES)
    live = at < rows.to(tl.int64) * WIDTH
    value = tl.load(x + at, live, 0.0).to(tl.float32)
    fall = tl.exp(-2 * tl.abs(value) / cap)
    tl.store(out + at, tl.where(value < 0, -cap, cap) * ((1 - fall) / (1 + fall)), live)
