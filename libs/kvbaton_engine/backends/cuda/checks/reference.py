"""Reference versions of the kernels in plain torch, which are compared with them on a model's real operands.

A reference takes the kernel's result and then its arguments, and yields (actual, expected) pairs. The pass must be one
span from position 0.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvbaton.model.architecture import StateGroup
from kvbaton_engine.backends.check import Check
from kvbaton_engine.backends.cuda.chip import Chip
from kvbaton_engine.backends.cuda.kernels import delta, kv_write, matmul, moe, routing, rows
from kvbaton_engine.backends.cuda.kernels.matrix import Matrix, Tile
from kvbaton_engine.backends.cuda.kernels.quantize import quantize
from kvbaton_engine.backends.cuda.launcher import Arguments, Choices, Launcher, Result
from kvbaton_engine.models.ops import ClampedSwiglu
from kvbaton_engine.weights import fp8, mxfp4

Pairs = Iterator[tuple[Tensor, Tensor]]

TOLERANCE = 0.02  # of a row's largest value: a few steps of bf16
_OUTPUTS_AT_ONCE = 8192  # of a matrix, which takes several times its memory in fp32
_NEAR_TIE = 1e-5
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


class Comparer(Launcher):
    """Compares the first launch of each kernel on each shape."""

    def __init__(self, chip: Chip, choices: Choices) -> None:
        super().__init__(chip, choices)
        self._errors: dict[str, dict[str, float]] = defaultdict(dict)  # by kernel, and by what it was given

    def run(self, kernel: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result, given = kernel(*args, **kwargs), str(_outline(args))
        if self.watching and given not in (errors := self._errors[kernel.__name__]):
            pairs = _REFERENCES[kernel](result, *args, **kwargs)
            errors[given] = max((relative_error(*pair) for pair in pairs), default=0.0)
        return result

    def checks(self) -> list[Check]:
        worst = {name: max(errors.values()) for name, errors in self._errors.items()}
        return [
            Check(f"{name} is near its reference", error < TOLERANCE, f"off by at most {error:.2%}")
            for name, error in worst.items()
        ]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The worst of any value, as a share of its row's largest. A row that is unusually small is held to the mean."""
    if not expected.numel():
        return 0.0
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    sizes = expected.abs().amax(1, keepdim=True)
    worst = float(((actual - expected).abs() / sizes.clamp(min=sizes.mean()).clamp(min=1e-30)).max())
    return math.inf if math.isnan(worst) else worst


def _outline(value: object) -> object:
    """The properties of an argument that decide which compiled binary runs."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    if isinstance(value, tuple):
        return [_outline(each) for each in value]
    return value.name if isinstance(value, Matrix) else None if isinstance(value, routing.Routing) else value


def _matmul(out: Tensor, tile: Tile, x: Tensor, matrix: Matrix, residual: Tensor | None) -> Pairs:
    yield out, _product(x, matrix) + (0 if residual is None else residual)


def _head_matmul(out: Tensor, tile: Tile, x: Tensor, stack: Matrix, kept: int) -> Pairs:
    heads = torch.unflatten(x.float(), 1, (len(stack.weight), -1))
    yield out, torch.cat([heads[..., :kept], torch.einsum("thi,hoi->tho", heads[..., kept:], stack.weight.float())], -1)


def _grouped_matmul(out: Tensor, tile: Tile, x: Tensor, stack: Matrix, routed: routing.Routing, first: int) -> Pairs:
    experts, expected = routed.experts.flatten() - first, torch.zeros_like(out, dtype=torch.float32)
    x = x.repeat_interleave(len(out) // len(x), 0)
    for expert in set(experts.tolist()) & set(range(len(stack.weight))):
        expected[experts == expert] = _product(x[experts == expert], stack, expert)
    yield out, expected


def _product(x: Tensor, matrix: Matrix, *expert: int) -> Tensor:
    product = matrix.product
    x = _as_multiplied(x if matrix.order is None else x[:, matrix.order[expert]], matrix)
    runs = (slice(start, start + _OUTPUTS_AT_ONCE) for start in range(0, product.outputs, _OUTPUTS_AT_ONCE))
    result = torch.cat([x @ _values(matrix, expert, run)[:, : x.shape[1]].T for run in runs], 1)
    if matrix.bias is not None:
        result += matrix.bias[expert]
    return _gated(result[:, ::2], result[:, 1::2], matrix.activation) if matrix.activation else result


def _as_multiplied(x: Tensor, matrix: Matrix) -> Tensor:
    """The activations as the kernel multiplies them, in fp32.

    If the kernel quantises them, its own values are used wherever they are a fair rounding, since chips differ near a
    tie.
    """
    values, steps, _ = quantize(x.contiguous(), replace(matrix, order=None))
    if steps is None:
        return x.float()
    step = steps.repeat_interleave(matrix.product.block, 1)[:, : x.shape[1]]
    narrowed, exact = values[:, : x.shape[1]].float() * step, x.float()
    allowed = 0.51 * step + (exact.abs() / 15 if matrix.format == "fp8" else 0)
    return torch.where((narrowed - exact).abs() <= allowed, narrowed, exact)


def _values(matrix: Matrix, expert: tuple[int, ...], outputs: slice) -> Tensor:
    """What some of a matrix's outputs stand for, in fp32."""
    held, product = matrix.weight[expert][outputs], matrix.product
    if matrix.scales is None:
        return held.float()

    def spread(plane: Tensor, block: int) -> Tensor:
        return plane[expert][:, outputs].T.float().repeat_interleave(block, 1)[:, : product.inputs]

    if matrix.format == "fp8":
        return held.float() * spread(matrix.scales, product.block if product.scale_blocks > 1 else product.inputs)
    if matrix.format == "mxfp4":
        codes = torch.stack([held & 15, held >> 4], -1).flatten(1).long()
        return torch.from_numpy(mxfp4.VALUES).to(held.device)[codes] * (spread(matrix.scales, mxfp4.BLOCK) - 127).exp2()
    if matrix.bits == 4:
        fours = torch.unflatten(held, 1, (-1, 4))
        held = torch.cat([fours & 15, fours >> 4], -1).flatten(1)
    zeros = 1 << (matrix.bits - 1) if matrix.zeros is None else spread(matrix.zeros, matrix.block)
    return (held.float() - zeros) * spread(matrix.scales, matrix.block)


def _gated(gate: Tensor, up: Tensor, activation: str | ClampedSwiglu) -> Tensor:
    if isinstance(activation, str):
        return _ACTIVATIONS[activation](gate) * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)


def _route(routed: routing.Routing, logits: Tensor, router: routing.Router, real: Tensor, load: Tensor) -> Pairs:
    masses, ranks, clear = logits.softmax(1), logits, torch.ones_like(logits[:, 0], dtype=torch.bool)
    if router.bias is not None:
        masses = logits.sigmoid()
        grouped = torch.unflatten(masses + router.bias, 1, (router.groups, -1))
        kept, clear = _best(grouped.topk(2).values.sum(-1), router.top_groups)
        ranks = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    picked, clear_picks = _best(ranks, router.top_k)
    weights = masses * picked
    if router.renormalise:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    if router.scales is not None:
        weights *= router.scales
    actual = torch.zeros_like(weights).scatter(1, routed.experts.long(), routed.weights)
    yield actual[clear & clear_picks], weights[clear & clear_picks]


def _best(ranks: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A mask of each row's best, and whether they are so far ahead that rounding could not pick others."""
    best = functional.pad(ranks, (0, 1), value=-torch.inf).topk(count + 1).values
    return ranks >= best[:, -2:-1], best[:, -2] - best[:, -1] > _NEAR_TIE


def _combine(out: Tensor, results: Tensor, weights: Tensor) -> Pairs:
    yield out, (torch.unflatten(results, 0, weights.shape) * weights[..., None]).sum(1)


def _rms_norm(out: Tensor, x: Tensor, width: int, gain: Tensor | None, eps: float, offset: float) -> Pairs:
    yield out, _normed(torch.unflatten(x.float(), 1, (-1, width)), gain, eps, offset)


def _normed(x: Tensor, gain: Tensor | None, eps: float, offset: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 if gain is None else gain.float() + offset)


def _angles(out: Tensor, positions: Tensor, frequencies: Tensor, magnitude: float) -> Pairs:
    radians = math.tau * frequencies * positions[:, None]
    yield out, torch.cat([radians.cos(), radians.sin()], 1) * magnitude


def _gate(out: Tensor, x: Tensor, gates: Tensor, activation: str) -> Pairs:
    yield out, _gated(gates.float(), x.float(), activation)


def _soft_cap(out: Tensor, x: Tensor, cap: float) -> Pairs:
    yield out, cap * torch.tanh(x.float() / cap)


def _store_kv(
    queries: Tensor,
    qkv: Tensor,
    head_dim: int,
    gains: kv_write.HeadGains | None,
    angles: Tensor | None,
    slots: kv_write.Slots | None,
) -> Pairs:
    vectors, kv_heads, page = slots.cache.shape[1:4] if slots else (0, 0, 0)
    sizes = [queries.shape[1], kv_heads, kv_heads * (vectors == 2)]
    q, k, v = torch.split(torch.unflatten(qkv.float(), 1, (-1, head_dim)), sizes, 1)
    if gains:
        q, k = _normed(q, gains.query, gains.eps, gains.offset), _normed(k, gains.key, gains.eps, gains.offset)
    if angles is not None:
        q, k = _rotated(q, angles), _rotated(k, angles)
    yield queries, q
    if slots:
        stored = slots.cache.float()[slots.blocks, :, :, slots.positions % page].unbind(1)
        for actual, expected, scale in zip(stored, (k, v), slots.kv_scales, strict=False):
            if slots.cache.dtype != torch.bfloat16:  # any value within FP8's rounding is as good as the exact one
                expected = (expected / scale).clamp(-fp8.LARGEST, fp8.LARGEST)
                expected = torch.where((actual - expected).abs() <= expected.abs() / 15 + 2**-10, actual, expected)
            yield actual, expected


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    rotary = angles.shape[1]
    (low, high), (cos, sin) = x[..., :rotary].chunk(2, -1), angles[:, None].chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., rotary:]], -1)


def _gated_delta(
    out: Tensor, qkv: Tensor, ba: Tensor, group: StateGroup, weights: delta.Weights, states: delta.States
) -> Pairs:
    heads, windows = group.kv_heads, functional.pad(qkv, (0, 0, group.taps - 1, 0)).unfold(0, group.taps, 1)
    mixed = functional.silu((windows * weights.convolution.view(-1, group.taps)).sum(-1))
    q, k = mixed[:, : 2 * heads * group.key_dim].view(len(qkv), 2, heads, -1).unbind(1)
    q, k = (
        (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(group.values_per_key, 1)
        for x in (q, k)
    )
    v = torch.unflatten(mixed[:, 2 * heads * group.key_dim :], 1, (-1, group.value_dim))
    b, a = ba.chunk(2, 1)
    beta, decay = b.sigmoid(), (-weights.a_log.exp() * functional.softplus(a + weights.dt_bias)).exp()
    state, expected = qkv.new_zeros(v.shape[1], group.key_dim, group.value_dim), []
    for t in range(len(qkv)):
        state *= decay[t, :, None, None]
        state += k[t, :, :, None] * beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state)
        expected.append(q[t, :, None] @ state / math.sqrt(group.key_dim))
    yield out, torch.stack(expected)


_REFERENCES: dict[Callable[..., Any], Callable[..., Pairs]] = {
    matmul.matmul: _matmul,
    matmul.head_matmul: _head_matmul,
    moe.grouped_matmul: _grouped_matmul,
    moe.combine: _combine,
    routing.route: _route,
    rows.rms_norm: _rms_norm,
    rows.angles: _angles,
    rows.gate: _gate,
    rows.soft_cap: _soft_cap,
    kv_write.store_kv: _store_kv,
    delta.gated_delta: _gated_delta,
}
