"""Gated DeltaNet: a causal convolution over all tokens at once, and then the delta rule, one token at a time.

Prefill and decode are the same recurrence in the same binary, so a state has the same bits however a sequence is cut.
A program keeps some columns of one key head's state in registers while a span's tokens pass over it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvbaton.model.architecture import StateGroup
from kvbaton_engine.backends.cuda.kernels import STRICT

_CONVOLVED = 2048  # values for each program
_HELD = 2048  # values of a state for each program, which is one warp, so that its sums need no barrier


class Weights(NamedTuple):
    """`ops.DeltaWeights`, loaded."""

    convolution: torch.Tensor
    a_log: torch.Tensor
    dt_bias: torch.Tensor


class States(NamedTuple):
    """One layer's states, and where a pass reads and writes them. `tables.StateTables` describes the two tables."""

    cache: torch.Tensor  # [block, key head, its vector]
    spans: torch.Tensor
    rows: torch.Tensor
    destinations: torch.Tensor  # for each row, the block for the state after it, or -1


@dataclass(frozen=True)
class _Head:
    """The shape of one key head, for which the kernels are compiled."""

    key_dim: int
    value_dim: int
    values: int  # value heads
    columns: int  # of the state: those of all its value heads
    width: int  # of its query, its key and its value heads, side by side
    taps: int
    padded_key: int
    padded_columns: int
    padded_values: int


def gated_delta(
    qkv: torch.Tensor, ba: torch.Tensor, group: StateGroup, weights: Weights, states: States
) -> torch.Tensor:
    """All in fp32, as `Ops.gated_delta` defines it. Rows that are in no span are left unwritten."""
    rows, heads, key_dim, values = len(qkv), states.cache.shape[1], group.key_dim, group.values_per_key
    columns = values * group.value_dim
    padded = map(triton.next_power_of_2, (key_dim, columns, values))
    head = _Head(key_dim, group.value_dim, values, columns, 2 * key_dim + columns, group.taps, *padded)
    mixed, gates = qkv.new_empty(rows, heads, head.width), qkv.new_empty(rows, heads, 2, values)
    out, cache = qkv.new_empty(rows, heads * columns), (states.cache, states.destinations, *states.cache.stride()[:2])

    tokens = max(1, _CONVOLVED // max(head.padded_key, head.padded_columns))
    _convolve[triton.cdiv(rows, tokens), heads](
        qkv, ba, *weights, states.rows, mixed, gates, *cache, rows, HEAD=head, TOKENS=tokens, num_warps=4, **STRICT
    )
    held = min(head.padded_columns, max(1, _HELD // head.padded_key))
    _recur[triton.cdiv(columns, held), heads, len(states.spans)](
        mixed, gates, states.spans, out, *cache, HEAD=head, COLUMNS=held, num_warps=1, **STRICT
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    qkv: tl.tensor,
    ba: tl.tensor,
    taps: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    places: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    cache: tl.tensor,
    destinations: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    rows: tl.tensor,
    HEAD: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Gives one key head's query, key and values, and each value head's beta and decay. Writes the state's tail."""
    row = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    head, heads, live = tl.program_id(1), tl.num_programs(1), row < rows
    place, source = tl.load(places + 2 * row, live, 0), tl.load(places + 2 * row + 1, live, -1).to(tl.int64)
    destination = tl.load(destinations + row, live, -1).to(tl.int64)
    tails = cache + head.to(tl.int64) * head_stride + HEAD.key_dim * HEAD.columns
    TAPS: tl.constexpr = HEAD.taps
    for part in tl.static_range(3):  # the query, the key, and the values
        dim = tl.arange(0, HEAD.padded_columns if part == 2 else HEAD.padded_key)[None, :]
        inside = dim < (HEAD.columns if part == 2 else HEAD.key_dim)
        column = part * heads * HEAD.key_dim + head * (HEAD.columns if part == 2 else HEAD.key_dim) + dim
        own, present = part * HEAD.key_dim + dim, live & inside
        total = tl.full(present.shape, 0, tl.float32)
        for tap in tl.static_range(TAPS):
            in_span = place >= TAPS - 1 - tap
            fresh = tl.load(qkv + (row - (TAPS - 1 - tap)) * (heads * HEAD.width) + column, present & in_span, 0.0)
            kept_at = tails + source * block_stride + (place + tap) * HEAD.width + own
            value = tl.where(in_span, fresh, tl.load(kept_at, present & ~in_span & (source >= 0), 0.0))
            total += tl.load(taps + column * TAPS + tap, inside, 0.0) * value
            if tap > 0:
                tail_at = tails + destination * block_stride + (tap - 1) * HEAD.width + own
                tl.store(tail_at, value, present & (destination >= 0))
        total /= 1 + tl.exp(-total)
        if part < 2:
            total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + 1e-6)
        if part == 0:
            total *= HEAD.key_dim**-0.5
        tl.store(mixed + (row * heads + head) * HEAD.width + own, total, present)

    each = tl.arange(0, HEAD.padded_values)[None, :]
    value_head, exists = head * HEAD.values + each, each < HEAD.values
    b_at = ba + row * (2 * heads * HEAD.values) + value_head
    b, a = tl.load(b_at, live & exists, 0.0), tl.load(b_at + heads * HEAD.values, live & exists, 0.0)
    a += tl.load(dt_bias + value_head, exists, 0.0)
    softplus = tl.where(a > 20, a, tl.log(1 + tl.exp(a)))
    gate_at = gates + (row * heads + head) * (2 * HEAD.values) + each
    tl.store(gate_at, 1 / (1 + tl.exp(-b)), live & exists)
    tl.store(gate_at + HEAD.values, tl.exp(-tl.exp(tl.load(a_log + value_head, exists, 0.0)) * softplus), live & exists)


@triton.jit
def _recur(
    mixed: tl.tensor,
    gates: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    destinations: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    HEAD: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The grid is (columns of the state, key head, span). No column of a state reads another."""
    column, key = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, HEAD.padded_key)[:, None]
    head, heads, span = tl.program_id(1).to(tl.int64), tl.num_programs(1), spans + 3 * tl.program_id(2)
    first, count, source = tl.load(span), tl.load(span + 1), tl.load(span + 2).to(tl.int64)
    live_column, live_key, value_head = column < HEAD.columns, key < HEAD.key_dim, column // HEAD.value_dim
    cache += head * head_stride
    within = (value_head * HEAD.key_dim + key) * HEAD.value_dim + column % HEAD.value_dim
    state = tl.load(cache + source * block_stride + within, live_key & live_column & (source >= 0), 0.0)
    for row in tl.range(first, first + count, num_stages=3):
        at = head + row * heads
        own, gate = mixed + at * HEAD.width, gates + at * (2 * HEAD.values) + value_head
        q, k = tl.load(own + key, live_key, 0.0), tl.load(own + HEAD.key_dim + key, live_key, 0.0)
        v = tl.load(own + 2 * HEAD.key_dim + column, live_column, 0.0)
        state *= tl.load(gate + HEAD.values, live_column, 0.0)
        state += k * (tl.load(gate, live_column, 0.0) * (v - tl.sum(k * state, 0, keep_dims=True)))
        tl.store(out + at * HEAD.columns + column, tl.sum(q * state, 0, keep_dims=True), live_column)
        destination = tl.load(destinations + row).to(tl.int64)
        if destination >= 0:
            tl.store(cache + destination * block_stride + within, state, live_key & live_column)
