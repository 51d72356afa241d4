"""Each op in plain torch, over one whole sequence, in double precision."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch

from kvbaton.model.architecture import CacheGroup, LatentGroup
from kvbaton_engine.models.ops import ClampedSwiglu
from kvbaton_engine.weights.names import Vector
from support.fp8 import narrowed, spread

ACTIVATIONS = {"silu": torch.nn.functional.silu, "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh")}
GATES = ACTIVATIONS | {"sigmoid": torch.sigmoid}


def rounded(x):
    return x.to(torch.bfloat16).double()


@dataclass(frozen=True)
class _Heads:
    """What `norm_heads` and `rotate` give. Only the op that names a layer knows where the heads are."""

    qkv: torch.Tensor
    norms: object = None
    angles: torch.Tensor | None = None


class TorchOps:
    """A layer that is in none of `groups` keeps K and V of `kv_heads`, `head_dim` and its entry in `windows`."""

    def __init__(
        self, weights, tokens, logit_rows, kv_heads=1, head_dim=16, fp8_kv=False, windows=None, groups=(), **inputs
    ):
        self.unrounded = weights
        self.weights = {name: _value(weights, name) for name in weights}
        self.fp8_kv = fp8_kv
        self.windows = windows or {}  # by layer
        self.tokens, self.logit_rows, self.inputs = tokens, logit_rows, inputs
        self.kv_heads, self.head_dim, self.groups = kv_heads, head_dim, groups
        self.cache = {}  # layer -> [K or V, head, token, head_dim]
        self.states = {}  # layer -> [key head, head_dim], after the last token
        self.router_margins = []  # for each `moe`, how far each token's logits are from other picks

    def input(self, name, width):
        return torch.from_numpy(self.inputs[name]).double()

    def embed(self, name, vocab_size, width):
        return self.weights[f"{name}.weight"][self.tokens, _slice(width)]

    def angles(self, frequencies, magnitude=1.0):
        positions = torch.arange(len(self.tokens)).double()
        angles = math.tau * positions[:, None] * torch.tensor(frequencies, dtype=torch.double)
        return torch.cat([angles.cos(), angles.sin()], -1) * magnitude

    def rms_norm(self, x, name, eps, offset=0.0, head_dim=None):
        return rounded(self._normed(x.unflatten(-1, (-1, head_dim or x.shape[-1])), name, eps, offset).flatten(-2))

    def linear(self, x, widths, bias=False, residual=None):
        cuts = {name: _slice(widths[name] if isinstance(widths, dict) else None) for name in widths}
        parts = [
            rounded(x) @ self.weights[f"{n}.weight"][cut].T + (self.weights[f"{n}.bias"][cut] if bias else 0)
            for n, cut in cuts.items()
        ]
        return torch.cat(parts, -1) + (0 if residual is None else residual)

    def head_linear(self, x, name, heads, outputs, kept=0):
        x = rounded(x).unflatten(-1, (heads.width, -1))
        weight = self.weights[f"{name}.weight"].unflatten(0, (heads.total, outputs))[_slice(heads)]
        return rounded(torch.cat([x[..., :kept], torch.einsum("thi,hoi->tho", x[..., kept:], weight)], -1).flatten(1))

    def glu(self, x, gate, up, width, bias=False, activation="silu"):
        gate, up = self.linear(x, [gate], bias), self.linear(x, [up], bias)
        if isinstance(activation, ClampedSwiglu):
            gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
            return rounded(gate * torch.sigmoid(activation.alpha * gate) * (up + 1))
        return rounded(ACTIVATIONS[activation](gate) * up)

    def moe(self, x, experts, logits=None):
        weights = self._route(self.linear(x, [f"{experts.name}.router"]) if logits is None else logits, experts)
        out = torch.zeros_like(x)
        for expert in range(experts.count):
            name, bias = f"{experts.name}.experts.{expert}", experts.bias
            gated = self.glu(x, f"{name}.gate_proj", f"{name}.up_proj", experts.width, bias, experts.activation)
            out += weights[:, expert, None] * self.linear(gated, [f"{name}.down_proj"], bias)
        return out

    def norm_heads(self, qkv, norms):
        return _Heads(qkv, norms)

    def rotate(self, qkv, angles):
        return replace(qkv, angles=angles) if isinstance(qkv, _Heads) else _Heads(qkv, angles=angles)

    def store_kv(self, kv, layer):
        self._store_kv(kv, layer)

    def attend(self, qkv, layer, scale, causal=True, sinks=None):
        return self._attend(self._store_kv(qkv, layer), layer, scale, causal, sinks)

    def attend_shared(self, queries, layer, scale):
        return self._attend(self._heads(queries, self._group(layer).head_dim, 0, 0)[0], layer, scale)

    def gated_delta(self, qkv, ba, layer, weights):
        group = self._group(layer)
        widths = [
            group.kv_heads * size for size in (group.key_dim, group.key_dim, group.values_per_key * group.value_dim)
        ]
        padded = torch.nn.functional.pad(qkv, (0, 0, group.taps - 1, 0))
        mixed = (padded.unfold(0, group.taps, 1) * self._vector(weights.convolution).view(-1, group.taps)).sum(-1)
        q, k, v = (x.unflatten(-1, (group.kv_heads, -1)) for x in ACTIVATIONS["silu"](mixed).split(widths, -1))
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q, k = (x.repeat_interleave(group.values_per_key, 1)[:, :, None] for x in (q / math.sqrt(group.key_dim), k))
        v = v.reshape(len(v), -1, 1, group.value_dim)
        b, a = ba.chunk(2, -1)
        steps = torch.nn.functional.softplus(a + self._vector(weights.dt_bias))
        beta, decay = (x[..., None, None] for x in (b.sigmoid(), (-self._vector(weights.a_log).exp() * steps).exp()))
        state, out = qkv.new_zeros(v.shape[1], group.key_dim, group.value_dim), []
        for t in range(len(qkv)):
            state = state * decay[t]
            state = state + k[t].mT * (beta[t] * (v[t] - k[t] @ state))
            out.append((q[t] @ state).flatten())
        tail = torch.cat([x.unflatten(-1, (group.kv_heads, -1)) for x in padded[len(qkv) :].split(widths, -1)], -1)
        self.states[layer] = torch.cat([state.view(group.kv_heads, -1), _side_by_side(tail)], -1)
        return torch.stack(out)

    def scale(self, x, factor):
        return x * (self._vector(factor) if isinstance(factor, Vector) else factor)

    def gate(self, x, gate, activation):
        return x * GATES[activation](gate)

    def soft_cap(self, x, cap):
        return cap * torch.tanh(x / cap)

    def add(self, x, y):
        return x + y

    def columns(self, x, columns):
        return x[:, columns.start : columns.stop]

    def concat(self, parts):
        return rounded(torch.cat(parts, -1))

    def select(self, x):
        return x[len(x) - self.logit_rows :]

    def gather(self, x, width):
        return x

    def _stored(self, x, layer, ending):
        names = [name for name in self.weights if f"layers.{layer}." in name and name.endswith(ending)]
        scale = float(self.weights[names[0]]) if names else 1
        return narrowed(x / scale).double() * scale

    def _group(self, layer):
        plain = CacheGroup((layer,), self.windows.get(layer), self.kv_heads, self.head_dim)
        return next((group for group in self.groups if layer in group.layers), plain)

    def _vector(self, vector):
        values = self.unrounded[vector.name].double()
        assert values.shape == vector.shape
        return torch.cat([values[run.start : run.stop].flatten() for run in vector.runs])

    def _route(self, logits, experts):
        """Each token's weight for each expert."""
        scores, ranks, margin = logits.softmax(-1), logits, math.inf
        if routing := experts.routing:
            scores = logits.sigmoid()
            ranks = (scores + self._vector(routing.bias)).unflatten(-1, (routing.groups, -1))
            best, margin = _best(ranks.topk(2).values.sum(-1), routing.top_groups)
            ranks = ranks.masked_fill(~best[..., None], -math.inf).flatten(1)
        picked, ahead = _best(ranks, experts.top_k)
        self.router_margins.append(ahead.clamp(max=margin) * (4 if routing else 1))  # a sigmoid's slope is 1/4 at most
        weights = scores * picked
        if experts.renormalise:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights * self._vector(experts.scales) if experts.scales else weights

    def _store_kv(self, qkv, layer):
        """Gives the queries."""
        group = self._group(layer)
        q, *kv = self._heads(qkv, group.head_dim, group.kv_heads, group.kv_heads * (group.vectors - 1))
        if self.fp8_kv:
            kv = [self._stored(x, layer, ending) for x, ending in zip(kv, ("k_scale", "v_scale"), strict=True)]
        self.cache[layer] = torch.stack(kv[: group.vectors])
        return q

    def _attend(self, q, layer, scale, causal=True, sinks=None):
        """The queries are those of the last tokens."""
        group, tokens = self._group(layer), len(self.tokens)
        k, v = (self.cache[layer][n].repeat_interleave(len(q) // group.kv_heads, 0) for n in (0, -1))
        if isinstance(group, LatentGroup):
            v = v[..., -group.value_dim :]
        seen = torch.ones(tokens, tokens, dtype=torch.bool).tril(0 if causal else tokens)
        seen = seen.triu(1 - (group.window or tokens))[tokens - q.shape[1] :]
        scores = (q @ k.mT * scale).masked_fill(~seen, -math.inf)
        if sinks:
            scores = torch.cat([scores, self._vector(sinks)[:, None, None].expand(-1, q.shape[1], 1)], -1)
        return rounded(_side_by_side(scores.softmax(-1)[..., :tokens] @ v))

    def _heads(self, qkv, head_dim, keys, values):
        """Queries, keys and values, normalised and rotated, each as [head, token, head_dim]."""
        asked = qkv if isinstance(qkv, _Heads) else _Heads(qkv)
        heads = asked.qkv.unflatten(-1, (-1, head_dim)).transpose(0, 1)
        q, k, v = heads.split([len(heads) - keys - values, keys, values])
        if norms := asked.norms:
            q, k = (self._normed(x, name, norms.eps, norms.offset) for x, name in ((q, norms.query), (k, norms.key)))
        if asked.angles is not None:
            q, k = _rotated(q, asked.angles), _rotated(k, asked.angles)
        return rounded(q), rounded(k), rounded(v)

    def _normed(self, x, name, eps, offset):
        weight = offset + self.weights[f"{name}.weight"] if name else 1
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def _slice(columns):
    return slice(None) if columns is None or isinstance(columns, int) else slice(columns.start, columns.stop)


def _best(ranks, count):
    """A mask of each row's best, with ties to the lower index, and how far the last of them is ahead of the next."""
    ordered, order = torch.nn.functional.pad(ranks, (0, 1), value=-math.inf).sort(dim=-1, descending=True, stable=True)
    mask = torch.zeros_like(ranks, dtype=torch.bool).scatter(-1, order[:, :count], True)
    return mask, ordered[:, count - 1] - ordered[:, count]


def _value(weights, name):
    """FP8, which may come as uint8, is multiplied out."""
    weight = weights[name]
    if weight.element_size() == 1:
        scales = weights.get(f"{name}_scale_inv", weights.get(f"{name}_scale"))
        return weight.view(torch.float8_e4m3fn).double() * spread(scales, weight.shape)
    return weight.double() if "_scale" in name else rounded(weight)


def _side_by_side(heads):
    return heads.transpose(0, 1).flatten(1)


def _rotated(x, angles):
    rotary = angles.shape[-1]
    (a, b), (cos, sin) = x[..., :rotary].chunk(2, -1), angles.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., rotary:]], -1)
