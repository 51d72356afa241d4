"""Each op in plain torch, over one whole sequence, in double precision."""

import math

import torch

from support.fp8 import narrowed, spread


def rounded(x):
    return x.to(torch.bfloat16).double()


class TorchOps:
    def __init__(self, weights, tokens, logit_rows, kv_heads=1, head_dim=16, fp8_kv=False, **inputs):
        self.weights = {name: _value(weights, name) for name in weights}
        self.fp8_kv = fp8_kv
        self.tokens, self.logit_rows, self.inputs = tokens, logit_rows, inputs
        self.kv_heads, self.head_dim = kv_heads, head_dim
        self.cache = {}  # layer -> [K or V, head, token, head_dim]

    def input(self, name, width):
        return torch.from_numpy(self.inputs[name]).double()

    def embed(self, name, vocab_size, width):
        return self.weights[f"{name}.weight"][self.tokens]

    def angles(self, frequencies):
        positions = torch.arange(len(self.tokens)).double()
        angles = math.tau * positions[:, None] * torch.tensor(frequencies, dtype=torch.double)
        return torch.cat([angles.cos(), angles.sin()], -1)

    def rms_norm(self, x, name, eps):
        return rounded(self._normed(x, name, eps))

    def linear(self, x, widths, bias=False, residual=None):
        parts = [
            rounded(x) @ self.weights[f"{n}.weight"].T + (self.weights[f"{n}.bias"] if bias else 0) for n in widths
        ]
        return torch.cat(parts, -1) + (0 if residual is None else residual)

    def swiglu(self, x, gate, up, width, bias=False):
        return rounded(torch.nn.functional.silu(self.linear(x, [gate], bias)) * self.linear(x, [up], bias))

    def attention(self, qkv, angles, layer, norms=None):
        heads = qkv.unflatten(-1, (-1, self.head_dim)).transpose(0, 1)  # [head, token, head_dim]
        q, k, v = heads.split([len(heads) - 2 * self.kv_heads, self.kv_heads, self.kv_heads])
        if norms:
            q, k = self._normed(q, norms.query, norms.eps), self._normed(k, norms.key, norms.eps)
        q, k, v = rounded(_rotated(q, angles)), rounded(_rotated(k, angles)), rounded(v)
        if self.fp8_kv:
            k, v = self._stored(k, layer, "k_scale"), self._stored(v, layer, "v_scale")
        self.cache[layer] = torch.stack([k, v])
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return rounded(out.transpose(0, 1).flatten(1))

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

    def _normed(self, x, name, eps):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * self.weights[f"{name}.weight"]


def _value(weights, name):
    """FP8, which may come as uint8, is multiplied out."""
    weight = weights[name]
    if weight.element_size() == 1:
        scales = weights.get(f"{name}_scale_inv", weights.get(f"{name}_scale"))
        return weight.view(torch.float8_e4m3fn).double() * spread(scales, weight.shape)
    return weight.double() if "_scale" in name else rounded(weight)


def _rotated(x, angles):
    (a, b), (cos, sin) = x.chunk(2, -1), angles.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
