"""A small case of each op, with the means to run it on the CPU backend and on the torch oracle."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch

from kvbaton.model.architecture import CacheGroup, LatentGroup
from kvbaton.model.sharding import Columns
from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.ops import ClampedSwiglu, Experts, GroupedSigmoid, HeadNorms
from kvbaton_engine.weights.fp8 import widen
from kvbaton_engine.weights.names import Vector
from support.fp8 import quantized
from support.native import (
    backend,
    compile_function,
    noise,
    saved,
    stale_region,
)
from support.torch_ops import TorchOps

ONE_BF16_STEP = {"rtol": 2**-7, "atol": 1e-5}
FP32_SUMS = {"rtol": 1e-5, "atol": 2e-5}
ATTENTION = {"rtol": 2**-7, "atol": 0.01}  # the softmax's weights are rounded to bf16
ONE_HEAD = CacheGroup((0,), None, 1, 16)


@dataclass
class Case:
    op: object  # takes the ops and `x`
    width: int
    tolerance: dict
    weights: dict = field(default_factory=dict)
    tokens: int = 53
    scale: float = 1.0
    group: CacheGroup = ONE_HEAD
    kv_scales: tuple = ()  # of keys and of values, for an FP8 cache

    def function(self, ops):
        return {"out": self.op(ops, ops.input("x", self.width))}

    def x(self, label="x"):
        return noise(label, self.tokens, self.width, scale=self.scale)

    def ids(self):
        return [7 * i % 45 for i in range(self.tokens)]

    @cached_property
    def checkpoint(self):
        return saved(self.weights)

    @cached_property
    def plainly(self):
        """What `run` gives in one pass, on one thread."""
        return self.run(on=backend(threads=1))

    def oracle(self):
        weights = {name: torch.from_numpy(weight) for name, weight in self.weights.items()}
        fp8 = bool(self.kv_scales)
        return TorchOps(weights, self.ids(), self.tokens, fp8_kv=fp8, groups=[self.group], x=self.x())

    def run(self, x=None, chunk=None, tokens_per_block=32, on=None, mate=None):
        """The result, and the KV as [K or V, head, token, head_dim]. `mate` is the input of a sequence beside it."""
        x, chunk = self.x() if x is None else x, chunk or self.tokens
        each = -(-self.tokens // tokens_per_block)
        fp8 = bool(self.kv_scales)
        kv = stale_region(self.group, 2 * each, tokens_per_block, fp8)
        mine, theirs = np.random.default_rng(0).permutation(2 * each).reshape(2, each).tolist()
        model = compile_function(self.function, self.checkpoint, kv, 2 * self.tokens, on, group=self.group)
        parts = []
        for start in range(0, self.tokens, chunk):
            ids, rows = self.ids()[start : start + chunk], x[start : start + chunk]
            spans = [Span(ids, start, [mine], len(ids))]
            if mate is not None:
                spans.insert(0, Span(ids, start, [theirs], 1))
                rows = np.concatenate([mate[start : start + chunk], rows])
            model.run(spans, x=rows)
            parts.append(model.result("out")[-len(ids) :])
        stored = np.concatenate(kv[mine, 0], axis=2)[:, :, : self.tokens]
        if fp8:
            return np.concatenate(parts), widen(stored) * np.float32(self.kv_scales[: len(stored)]).reshape(-1, 1, 1, 1)
        return np.concatenate(parts), (stored.astype(np.uint32) << 16).view(np.float32)


def projections(inputs, **widths):
    weights = {f"{name}.weight": noise(name, width, inputs, scale=inputs**-0.5) for name, width in widths.items()}
    return weights | {f"{name}.bias": noise((name, "bias"), width) for name, width in widths.items()}


def attention(
    heads, kv_heads, head_dim, tokens, normed=False, rotary=None, offset=0.0, scale=None, window=None, sinks=None
):
    """`sinks` is their deviation."""
    frequencies = [0.15 / (1 + i) ** 2 for i in range((head_dim if rotary is None else rotary) // 2)]

    def op(ops, x):
        x = ops.norm_heads(x, HeadNorms("q", "k", 1e-6, offset)) if normed else x
        x = ops.rotate(x, ops.angles(frequencies)) if frequencies else x
        return ops.attend(x, 0, scale or head_dim**-0.5, sinks=sinks and Vector.of("s", Columns(2, heads + 2, 99)))

    weights = {f"{name}.weight": 1 - offset + noise(name, head_dim, scale=0.2) for name in "qk"}
    weights["s"] = noise("s", 99, scale=sinks or 0)
    group = CacheGroup((0,), window, kv_heads, head_dim)
    return Case(op, (heads + 2 * kv_heads) * head_dim, ATTENTION, weights, tokens, 1.3, group)


def latent_attention(heads, rotary, latent, tokens):
    group = LatentGroup((0,), head_dim=rotary + latent, value_dim=latent)

    def op(ops, x):
        return ops.attend(ops.rotate(x, ops.angles([0.15 / (1 + i) for i in range(rotary // 2)])), 0, latent**-0.5)

    return Case(op, (heads + 1) * group.head_dim, ATTENTION, {}, tokens, 1.3, group)


def shared_attention(window=None, selected=False):
    """Two heads attend to the KV that four others have stored."""

    def op(ops, x):
        angles, queries = ops.angles([0.15, 0.02, 0.003]), ops.columns(x, Columns(16, 112, 384))
        ops.attend(ops.rotate(x, angles), 0, 0.1)
        if selected:
            angles, queries = ops.select(angles), ops.select(queries)
        return ops.attend_shared(ops.rotate(queries, angles), 0, 0.2)

    return Case(op, 384, ATTENTION, {}, 70, 1.3, CacheGroup((0,), window, 2, 48))


def by_heads(heads, inputs, outputs, kept=0, tokens=53):
    weights = {"h.weight": noise("h", heads.total * outputs, inputs, scale=inputs**-0.5)}
    width = heads.width * (kept + inputs)
    return Case(lambda ops, x: ops.head_linear(x, "h", heads, outputs, kept), width, ONE_BF16_STEP, weights, tokens)


def gated(activation, gates):
    def op(ops, x):
        return ops.gate(ops.columns(x, Columns(0, 37, 74)), ops.columns(x, Columns(37, 37 + gates, 74)), activation)

    return Case(op, 74, FP32_SUMS, scale=4)


def mixture(hidden, count, top_k, width, renormalise=True, made_by=projections, router_bias=False, **options):
    weights = projections(hidden, **{"m.router": count})
    weights |= {"ranks": noise("ranks", count, scale=0.2) - 0.7, "scales": 1 + noise("scales", count, scale=0.2)}
    for name in (f"m.experts.{expert}" for expert in range(count)):
        weights |= made_by(hidden, **{f"{name}.gate_proj": width, f"{name}.up_proj": width})
        weights |= made_by(width, **{f"{name}.down_proj": hidden})
    experts = Experts("m", count, top_k, width, renormalise, **options)

    def op(ops, x):
        return ops.moe(x, experts, ops.linear(x, {"m.router": count}, True) if router_bias else None)

    # A sum that differs in its last bit may round an expert's inner value the other way.
    return Case(op, hidden, {"rtol": 1e-5, "atol": 1e-3}, weights)


def fp8_projections(sharing, inputs, **widths):
    weights = projections(inputs, **widths)
    for name, width in widths.items():
        # Larger towards one corner, so that no two scales are alike.
        slope = np.outer(np.linspace(0.3, 1.5, width), np.linspace(0.3, 1.5, inputs))
        bits, scales = quantized(torch.from_numpy(weights[f"{name}.weight"] * slope), sharing)
        weights |= {f"{name}.weight": bits.view(torch.uint8).numpy(), f"{name}.weight_scale": scales.numpy()}
    return weights


def fp8_cache(case, *scales):
    named = {f"model.layers.0.self_attn.{n}_scale": np.float32([s]) for n, s in zip("kv", scales, strict=False)}
    return replace(case, weights=case.weights | named, kv_scales=scales or (1, 1))


CASES = {
    "embed": Case(lambda ops, x: ops.embed("e", 45, 37), 1, {"rtol": 0}, {"e.weight": noise("e", 45, 37)}),
    "angles": Case(lambda ops, x: ops.angles([0.159, 0.01, 1e-7]), 1, {"atol": 1e-7}, tokens=300),
    "rms_norm": Case(lambda ops, x: ops.rms_norm(x, "n", 0.1), 203, ONE_BF16_STEP, {"n.weight": noise("n", 203)}),
    "linear": Case(lambda ops, x: ops.linear(x, {"a": 96}), 64, FP32_SUMS, projections(64, a=96)),
    "linear of ragged parts with bias and residual": Case(
        lambda ops, x: ops.linear(x, {"a": 50, "b": 21}, True, x), 71, FP32_SUMS, projections(71, a=50, b=21)
    ),
    "linear in blocks of rows": Case(
        lambda ops, x: ops.linear(x, {"a": 40}), 4100, FP32_SUMS, projections(4100, a=40), tokens=101
    ),
    "glu": Case(lambda ops, x: ops.glu(x, "g", "u", 75, True), 40, ONE_BF16_STEP, projections(40, g=75, u=75)),
    "glu far from zero": Case(
        lambda ops, x: ops.glu(x, "g", "u", 16),
        8,
        {"rtol": 2**-7, "atol": 1e-3},
        projections(8, g=16, u=16),
        scale=100,
    ),
    "glu with GELU": Case(
        lambda ops, x: ops.glu(x, "g", "u", 75, True, "gelu_tanh"),
        40,
        ONE_BF16_STEP,
        projections(40, g=75, u=75),
        scale=3,
    ),
    "angles with a magnitude": Case(lambda ops, x: ops.angles([0.159, 0.01], 1.19), 1, {"atol": 2e-7}),
    "rms_norm with an offset": Case(
        lambda ops, x: ops.rms_norm(x, "n", 0.1, 1.0), 203, ONE_BF16_STEP, {"n.weight": noise("n", 203, scale=0.01)}
    ),
    "scale and add": Case(lambda ops, x: ops.add(ops.scale(ops.scale(x, 12), 0.22), ops.concat([x])), 19, FP32_SUMS),
    "columns": Case(lambda ops, x: ops.columns(ops.concat([x]), Columns(5, 42, 70)), 70, {"rtol": 0}),
    "moe": mixture(64, 8, 2, 32),
    "moe of ragged sizes, not renormalised": mixture(71, 37, 5, 21, renormalise=False),
    "moe with every expert": mixture(40, 3, 3, 24),
    "FP8 moe": mixture(136, 4, 2, 130, made_by=partial(fp8_projections, "block")),
    "concat": Case(lambda ops, x: ops.concat([x, ops.concat([x]), x]), 19, {"rtol": 0}),
    "select": Case(lambda ops, x: ops.select(x), 19, {"rtol": 0}),
    "attention over three softmax blocks": attention(6, 2, 64, 531),
    "attention with small heads": attention(2, 2, 16, 270),
    "attention with ragged heads and norms": attention(5, 1, 48, 70, normed=True),
    "attention with small heads and norms": attention(4, 2, 16, 33, normed=True),
    "attention with a large group": attention(50, 1, 128, 9),
    "attention with no rotation, and a scale": attention(4, 2, 64, 40, rotary=0, scale=1 / 64),
    "attention with three quarters rotated": attention(3, 1, 96, 40, normed=True, rotary=72),
    "attention with a few dimensions rotated": attention(2, 1, 80, 40, normed=True, rotary=6),
    "attention with large heads and offset norms": attention(2, 1, 256, 70, normed=True, offset=1.0),
    "attention in a window of one": attention(2, 1, 16, 70, window=1),
    "attention in a small window": attention(1, 1, 16, 330, window=5),
    "attention in a window of several runs": attention(3, 1, 48, 420, window=130),
    "attention in a window over a softmax block": attention(2, 1, 16, 600, window=301),
    "attention with usual heads in a window": attention(4, 1, 128, 300, window=37),
    "FP8 attention in a window": fp8_cache(attention(4, 2, 64, 290, window=24), 0.037, 0.011),
    "FP8 linear in ragged blocks": Case(
        lambda ops, x: ops.linear(x, {"a": 150, "b": 151}, True, x),
        301,
        FP32_SUMS,
        fp8_projections("block", 301, a=150, b=151),
    ),
    "FP8 linear by channel": Case(
        lambda ops, x: ops.linear(x, {"a": 40}), 4101, FP32_SUMS, fp8_projections("channel", 4101, a=40)
    ),
    "FP8 glu by tensor": Case(
        lambda ops, x: ops.glu(x, "g", "u", 75, True), 40, ONE_BF16_STEP, fp8_projections("tensor", 40, g=75, u=75)
    ),
    "FP8 glu in blocks": Case(
        lambda ops, x: ops.glu(x, "g", "u", 136), 192, ONE_BF16_STEP, fp8_projections("block", 192, g=136, u=136)
    ),
    "FP8 attention over two softmax blocks": fp8_cache(attention(4, 2, 64, 275), 0.037, 0.011),
    "FP8 attention with no scales": fp8_cache(attention(2, 2, 16, 70)),
    "FP8 attention with ragged heads and norms": fp8_cache(attention(3, 1, 112, 40, normed=True), 3, 0.02),
    "FP8 attention that saturates": fp8_cache(attention(4, 1, 128, 20), 0.003, 0.002),
    "rms_norm by heads": Case(
        lambda ops, x: ops.rms_norm(x, "n", 0.1, head_dim=48), 144, ONE_BF16_STEP, {"n.weight": noise("n", 48)}
    ),
    "rms_norm with no weight": Case(lambda ops, x: ops.rms_norm(x, None, 0.1, head_dim=16), 48, ONE_BF16_STEP),
    "scale by a weight": Case(
        lambda ops, x: ops.scale(x, Vector.of("s", 1)), 19, {"rtol": 1e-7}, {"s": np.float32([1.2345])}
    ),
    "gate by SiLU": gated("silu", 37),
    "gate by GELU": gated("gelu_tanh", 37),
    "gate by one sigmoid": gated("sigmoid", 1),
    "soft cap": Case(lambda ops, x: ops.soft_cap(x, 30.0), 203, FP32_SUMS, scale=40),
    "linear by heads": by_heads(Columns.of(3), 32, 64, tokens=101),
    "linear by some heads that share panels, with kept columns": by_heads(Columns(1, 4, 5), 48, 48, kept=32),
    "moe routed by groups": mixture(40, 12, 3, 24, routing=GroupedSigmoid(Vector.of("ranks", 12), 4, 2)),
    "moe routed by sigmoids, not renormalised": mixture(
        40, 5, 2, 24, False, routing=GroupedSigmoid(Vector.of("ranks", 5), 1, 1)
    ),
    "moe with biases and a clamped SwiGLU": mixture(
        40, 6, 2, 24, router_bias=True, activation=ClampedSwiglu(1.702, 1.5), bias=True
    ),
    "moe with GELU and scales": mixture(40, 6, 2, 24, activation="gelu_tanh", scales=Vector.of("scales", 6)),
    "attention with sinks": attention(10, 2, 16, 270, sinks=3),
    "attention with extreme sinks in a window": attention(4, 1, 64, 40, window=9, sinks=100),
    "FP8 attention with sinks": fp8_cache(attention(2, 1, 64, 20, sinks=3), 0.037, 0.011),
    "attention with heads of 512": attention(2, 1, 512, 20, normed=True, rotary=128),
    "latent attention": latent_attention(3, 16, 48, 270),
    "latent attention of DeepSeek's size": latent_attention(16, 64, 512, 19),
    "FP8 latent attention": fp8_cache(latent_attention(2, 32, 80, 70), 0.037, 0.011),
    "attention to shared KV": shared_attention(),
    "attention of selected rows to shared KV in a window": shared_attention(9, selected=True),
}
