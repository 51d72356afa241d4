"""Each op gives the oracle's values, and the same bits however it is run."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import pytest
import torch

from kvbaton.model.architecture import CacheGroup, LatentGroup
from kvbaton.model.sharding import Columns, Shard
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.backends.native.recorder import Recorder
from kvbaton_engine.backends.native.steps import fused
from kvbaton_engine.models.ops import ClampedSwiglu, Experts, GroupedSigmoid, HeadNorms
from kvbaton_engine.weights.fp8 import widen
from kvbaton_engine.weights.names import Vector
from support.fp8 import quantized
from support.native import (
    INSTRUCTION_SETS,
    NAN,
    assert_same_bits,
    backend,
    compile_function,
    digest,
    noise,
    saved,
    stale_cache,
    stale_region,
)
from support.thread_links import on_threads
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
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
def test_values_are_the_oracles(case):
    oracle = case.oracle()
    out, kv = case.plainly
    np.testing.assert_allclose(out, case.function(oracle)["out"].numpy(), **case.tolerance)
    if oracle.cache:
        np.testing.assert_allclose(kv, oracle.cache[0].numpy(), **ONE_BF16_STEP)


@each_case
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_bits_depend_on_nothing_but_the_sequence(case, isa):
    expected = case.plainly
    for threads, chunk, tokens_per_block, mate in [
        (1, None, 32, None),
        (2, 1, 5, None),
        (3, 7, 1, case.x("mate")),
        (2, 29, 300, np.full_like(case.x(), np.nan)),
    ]:
        actual = case.run(None, chunk, tokens_per_block, backend(isa, threads), mate)
        assert_same_bits(actual[0], expected[0])
        assert_same_bits(actual[1], expected[1])


def test_bits_move_only_with_numerics():
    """Of the ops that the models of test_golden.py lack."""
    names = ["rms_norm by heads", "gate by GELU", "gate by one sigmoid", "soft cap", "linear by heads"]
    names += ["moe routed by groups", "moe with biases and a clamped SwiGLU", "moe with GELU and scales"]
    names += ["attention with sinks", "latent attention", "FP8 latent attention"]
    assert digest(*(CASES[name].plainly[0] for name in names)) == {1: "3b6cd6ae96d0e415"}.get(NativeBackend.numerics)


@pytest.mark.parametrize("name", ["linear", "glu", "rms_norm", "attention with small heads"])
@pytest.mark.parametrize("scale", [1e-39, 3e-38, 1e-19, 1e18, 3e37])
def test_instruction_sets_agree_near_underflow_and_overflow(name, scale):
    x = CASES[name].x() * np.float32(scale)
    first, *others = (CASES[name].run(x, on=backend(isa))[0] for isa in INSTRUCTION_SETS)
    for other in others:
        assert_same_bits(other, first)


def test_the_callers_denormals_survive_a_pass():
    CASES["linear"].run()
    assert np.float32(1e-38) / np.float32(4) > 0


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("position", [1, 40, 41, 256, 257])
@pytest.mark.parametrize("name", ["attention with small heads", "FP8 attention over two softmax blocks"])
def test_a_nan_touches_no_earlier_token_of_its_own_span(isa, position, name):
    case = CASES[name]
    x = case.x()
    x[position] = np.nan
    out, _ = case.run(x, on=backend(isa))
    assert_same_bits(out[:position], case.plainly[0][:position])
    assert np.isnan(out[position:]).all()


@pytest.mark.parametrize("chunk", [1, 5])
@pytest.mark.parametrize("position", [42, 43, 254])
def test_a_nan_touches_no_decode_or_draft_outside_its_window(position, chunk):
    case = CASES["attention with usual heads in a window"]
    x = case.x()
    x[position] = np.nan
    unseen = np.r_[:position, position + case.group.window : case.tokens]
    assert_same_bits(case.run(x, chunk)[0][unseen], case.plainly[0][unseen])


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("position", [0, 41, 254])
@pytest.mark.parametrize("name", ["attention in a small window", "FP8 attention in a window"])
def test_a_nan_touches_no_token_whose_window_has_passed_it(isa, position, name):
    case = CASES[name]
    x = case.x()
    x[position] = np.nan
    out, _ = case.run(x, on=backend(isa))
    assert np.isnan(out[position : position + case.group.window]).all()
    assert_same_bits(out[position + case.group.window :], case.plainly[0][position + case.group.window :])


def test_blocks_that_a_span_does_not_need_may_be_freed():
    case = CASES["attention in a window of several runs"]
    kv, x = stale_cache(420, 10, head_dim=48), case.x()
    model = compile_function(case.function, case.weights, kv, group=case.group)
    model.run([Span([0] * 394, 0, [[*range(40), -1, -1]], 0)], x=x[:394])
    kv[:26], kv[26, :, :, :, :5] = NAN, NAN  # the next token sees positions 265 to 394
    model.run([Span([0] * 26, 394, [[-1] * 26 + [*range(26, 42)]], 0)], x=x[394:])
    assert_same_bits(model.result("out"), case.plainly[0][394:])
    with pytest.raises(ValueError, match="block id -1"):
        model.run([Span([0], 394, [[-1] * 27 + [*range(27, 42)]], 0)], x=x[:1])


@pytest.mark.parametrize("case", [CASES["linear of ragged parts with bias and residual"], CASES["moe"]])
def test_scale_and_add_are_fused_into_their_source_and_keep_their_bits(case):
    def function(ops):
        x = ops.input("x", case.width)
        branch = ops.linear(x, {"a": 50, "b": 21}, True) if "a.weight" in case.weights else case.op(ops, x)
        return {"branch": branch, "out": ops.add(x, ops.scale(branch, 0.22))}

    results = function(recorder := Recorder([ONE_HEAD]))
    assert len(fused(recorder.steps, [results["out"]])) == len(recorder.steps) - 2
    apart = compile_function(function, case.weights)
    apart.run([Span(case.ids(), 0, [[0, 1]], 0)], x=case.x())
    together = compile_function(lambda ops: {"out": function(ops)["out"]}, case.weights)
    together.run([Span(case.ids(), 0, [[0, 1]], 0)], x=case.x())
    for model in (apart, together):
        assert_same_bits(model.result("out"), case.x() + apart.result("branch") * np.float32(0.22))


def test_tied_experts_go_to_the_lower_index_and_are_counted():
    case = mixture(40, 6, 3, 24)
    router = np.zeros((6, 40), np.float32)
    router[:, 0] = [0, 1, 0, 1, 0, 0]  # a token's logits are these, times its first value
    x = case.x()
    x[:, 0] = np.resize([1, -1, 0, 1], len(x))
    case = replace(case, weights=case.weights | {"m.router.weight": router})
    model = compile_function(case.function, case.weights)
    for _ in range(2):
        model.run([Span(case.ids(), 0, [[0, 1]], 0)], x=x)

    picks = {1: [0, 1, 3], -1: [0, 2, 4], 0: [0, 1, 2]}
    assert model.expert_load().tolist() == [(2 * np.bincount([e for v in x[:, 0] for e in picks[v]], None, 6)).tolist()]
    oracle = case.oracle()
    oracle.inputs["x"] = x
    np.testing.assert_allclose(model.result("out"), case.function(oracle)["out"].numpy(), **case.tolerance)


@pytest.mark.parametrize("logit_rows", [0, 1, 5])
def test_selected_rows_attend_to_shared_kv_as_they_would_among_all(logit_rows):
    case = CASES["attention of selected rows to shared KV in a window"]
    model = compile_function(case.function, {}, stale_region(case.group, 4), group=case.group)
    spans = [Span([0] * 3, 0, [[3]], 0), Span(case.ids(), 0, [[0, 1, 2]], logit_rows)]
    model.run(spans, x=np.concatenate([case.x("mate")[:3], case.x()]))
    assert_same_bits(model.result("out"), shared_attention(9).run()[0][case.tokens - logit_rows :])


def test_tied_groups_of_experts_go_to_the_lower_index():
    case = CASES["moe routed by groups"]
    tied = {"m.router.weight": np.zeros((12, 40), np.float32), "ranks": np.tile(np.float32([-2, -1, -1]), 4)}
    model = compile_function(case.function, case.weights | tied)
    model.run([Span([0], 0, [[0]], 0)], x=case.x()[:1])
    assert np.flatnonzero(model.expert_load()).tolist() == [1, 2, 4]


def test_a_dense_model_has_no_expert_load():
    assert compile_function(CASES["linear"].function, CASES["linear"].weights).expert_load().shape == (0, 0)


@pytest.mark.parametrize(
    "name", ["moe of ragged sizes, not renormalised", "FP8 moe", "moe with biases and a clamped SwiGLU"]
)
@pytest.mark.parametrize(("ranks", "expert_size"), [(2, 1), (2, 2), (4, 2), (3, 3), (6, 2)])
def test_no_split_of_the_experts_changes_a_bit(name, ranks, expert_size):
    case = CASES[name]
    checkpoint = case.checkpoint

    def run(links):
        def function(ops):
            return {"out": ops.gather(case.op(ops, ops.select(ops.input("x", case.width))), case.width)}

        model = compile_function(function, checkpoint, on=backend(threads=1), links=links)
        for logit_rows in (0, 1, case.tokens):
            model.run([Span(case.ids(), 0, [[0, 1]], logit_rows)], x=case.x())
        return model.result("out")

    for out in on_threads(run, [Shard(ranks, rank=rank, expert_size=expert_size) for rank in range(ranks)]):
        assert_same_bits(out, case.plainly[0])


def test_a_span_reads_the_kv_that_a_later_span_of_the_pass_writes():
    case = CASES["attention with small heads and norms"]
    model = compile_function(case.function, case.weights, stale_cache(64, 16, 1, 2))
    x = case.x()
    model.run([Span([0] * 17, 16, [[3, 1, 2]], 0), Span([0] * 16, 0, [[3]], 0)], x=np.concatenate([x[16:], x[:16]]))
    assert_same_bits(model.result("out")[:17], case.plainly[0][16:])


def test_a_pass_writes_only_its_own_slots():
    case = CASES["attention with small heads"]
    kv = stale_cache(64, 16, 2, 2)
    compile_function(case.function, case.weights, kv).run([Span([0] * 3, 15, [[2, 0]], 0)], x=case.x()[:3])
    assert (kv[2, 0, :, :, 15] != NAN).all()
    assert (kv[0, 0, :, :, :2] != NAN).all()
    assert (kv.base != NAN).sum() == 3 * 2 * 2 * 16


def test_angles_stay_accurate_at_far_positions():
    model = compile_function(lambda ops: {"out": ops.angles([0.159])}, {}, stale_cache(1024, 1024))
    model.run([Span([0], 1_000_003, [[0] * 1024], 0)])
    angle = 2 * np.pi * 0.159 * 1_000_003
    np.testing.assert_allclose(model.result("out")[0], [np.cos(angle), np.sin(angle)], atol=1e-7)


@pytest.mark.parametrize(
    ("span", "complaint"),
    [
        (Span([45], 0, [[0]], 1), "token id 45"),
        (Span([-1], 0, [[0]], 1), "token id -1"),
        (Span([1], 0, [[2]], 1), "block id 2"),
        (Span([1], 0, [[-1]], 1), "block id -1"),
        (Span([1], -1, [[0]], 1), "outside its blocks"),
        (Span([1, 1], 31, [[0]], 1), "outside its blocks"),
        (Span([1], 2**63 - 1, [[0]], 1), "outside its blocks"),
        (Span([1], 0, [[0]], 2), "logit_rows 2"),
        (Span([1], 0, [[0]], -1), "logit_rows -1"),
        (Span([], 0, [[0]], 0), "no tokens"),
        (Span([1] * 8, 0, [[0]], 0), "max_tokens"),
    ],
)
def test_a_bad_span_is_refused_before_any_kv_is_written(span, complaint):
    def function(ops):
        return {"out": ops.attend(ops.embed("e", 45, 48), 0, 0.25)}

    kv = stale_cache(64)
    model = compile_function(function, {"e.weight": noise("e", 45, 48)}, kv, max_tokens=8)
    with pytest.raises(ValueError, match=complaint):
        model.run([Span([1], 0, [[1]], 1), span])
    assert (kv == NAN).all()
    model.run([Span([1], 0, [[1]], 1)])
    assert np.isfinite(model.result("out")).all()


@pytest.mark.parametrize(
    ("op", "complaint"),
    [
        (lambda ops, x: ops.attend(x, 1, 0.25), "KV layer 1"),
        (lambda ops, x: ops.attend(ops.rotate(x, ops.angles([0.1] * 9)), 0, 0.25), "do not fit"),
        (lambda ops, x: ops.attend(x, 0, 0.0), "scale"),
        (lambda ops, x: ops.linear(ops.rotate(x, ops.angles([0.1])), {"a": 8}), "only to rotate and attend"),
        (lambda ops, x: ops.norm_heads(ops.rotate(x, ops.angles([0.1])), HeadNorms("q", "k", 1)), "before rotate"),
        (lambda ops, x: ops.add(x, ops.linear(x, {"a": 8})), "differ in their width"),
        (lambda ops, x: ops.moe(x, Experts("m", 2, 3, 8, True)), "top_k"),
        (lambda ops, x: ops.linear(x, {"a": 8}, residual=x), "residual"),
        (lambda ops, x: ops.concat([x, ops.select(x)]), "selected rows"),
        (lambda ops, x: ops.rms_norm(x, None, 0.1, head_dim=24), "multiples of 16"),
        (lambda ops, x: ops.head_linear(x, "a", Columns.of(1), 8), "multiples of 16"),
        (lambda ops, x: ops.gate(x, ops.linear(x, {"a": 8}), "silu"), "gate has the wrong width"),
        (lambda ops, x: ops.soft_cap(x, 0.0), "soft cap"),
    ],
)
def test_ops_that_do_not_fit_together_are_refused_at_load(op, complaint):
    with pytest.raises(ValueError, match=complaint):
        Case(op, 48, {}, projections(48, a=8)).run()


def test_a_cache_that_would_have_to_be_copied_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        compile_function(lambda ops: {}, {}, stale_cache(64)[:, :, :, :, ::2])
    with pytest.raises(TypeError):
        compile_function(lambda ops: {}, {}, stale_cache(64).astype(np.float64))
