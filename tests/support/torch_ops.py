"""Each op in plain torch, over one whole sequence, in double precision."""

import math
from functools import partial

import torch

from support.fp8 import narrowed, spread

ACTIVATIONS = {"silu": torch.nn.functional.silu, "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh")}


def rounded(x):
    return x.to(torch.bfloat16).double()


class TorchOps:
    def __init__(self, weights, tokens, logit_rows, kv_heads=1, head_dim=16, fp8_kv=False, windows=None, **inputs):
        self.weights = {name: _value(weights, name) for name in weights}
        self.fp8_kv = fp8_kv
        self.windows = windows or {}  # by layer
        self.tokens, self.logit_rows, self.inputs = tokens, logit_rows, inputs
        self.kv_heads, self.head_dim = kv_heads, head_dim
        self.cache = {}  # layer -> [K or V, head, token, head_dim]

    def input(self, name, width):
        return torch.from_numpy(self.inputs[name]).double()

    def embed(self, name, vocab_size, width):
        return self.weights[f"{name}.weight"][self.tokens]

    def angles(self, frequencies, magnitude=1.0):
        positions = torch.arange(len(self.tokens)).double()
        angles = math.tau * positions[:, None] * torch.tensor(frequencies, dtype=torch.double)
        return torch.cat([angles.cos(), angles.sin()], -1) * magnitude

    def rms_norm(self, x, name, eps, offset=0.0):
        return rounded(self._normed(x, name, eps, offset))

    def linear(self, x, widths, bias=False, residual=None):
        parts = [
            rounded(x) @ self.weights[f"{n}.weight"].T + (self.weights[f"{n}.bias"] if bias else 0) for n in widths
        ]
        return torch.cat(parts, -1) + (0 if residual is None else residual)

    def glu(self, x, gate, up, width, bias=False, activation="silu"):
        return rounded(ACTIVATIONS[activation](self.linear(x, [gate], bias)) * self.linear(x, [up], bias))

    def moe(self, x, experts):
        logits = self.linear(x, [f"{experts.name}.router"])
        picked = logits.argsort(dim=-1, descending=True, stable=True)[:, : experts.top_k]
        weights = torch.zeros_like(logits).scatter(-1, picked, logits.softmax(-1).gather(-1, picked))
        if experts.renormalise:
            weights = weights / weights.sum(-1, keepdim=True)
        out = torch.zeros_like(x)
        for expert in range(experts.count):
            name = f"{experts.name}.experts.{expert}"
            gated = self.glu(x, f"{name}.gate_proj", f"{name}.up_proj", experts.width)
            out += weights[:, expert, None] * self.linear(gated, [f"{name}.down_proj"])
        return out

    def norm_heads(self, qkv, norms):
        q, k, v = self._heads(qkv)
        q, k = (self._normed(x, name, norms.eps, norms.offset) for x, name in ((q, norms.query), (k, norms.key)))
        return _side_by_side(torch.cat([q, k, v]))

    def rotate(self, qkv, angles):
        q, k, v = self._heads(qkv)
        return _side_by_side(torch.cat([_rotated(q, angles), _rotated(k, angles), v]))

    def attend(self, qkv, layer, scale, causal=True):
        q, k, v = self._heads(rounded(qkv))
        if self.fp8_kv:
            k, v = self._stored(k, layer, "k_scale"), self._stored(v, layer, "v_scale")
        self.cache[layer] = torch.stack([k, v])
        seen = torch.ones(len(qkv), len(qkv), dtype=torch.bool).tril(0 if causal else len(qkv))
        seen = seen.triu(1 - (self.windows.get(layer) or len(qkv)))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
        return rounded(_side_by_side(out))

    def scale(self, x, factor):
        return x * factor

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

    def _heads(self, qkv):
        """Queries, keys and values, each as [head, token, head_dim]."""
        heads = qkv.unflatten(-1, (-1, self.head_dim)).transpose(0, 1)
        return heads.split([len(heads) - 2 * self.kv_heads, self.kv_heads, self.kv_heads])

    def _normed(self, x, name, eps, offset):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (offset + self.weights[f"{name}.weight"])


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
