"""Each op gives the oracle's values, and the same bits however it is run."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch

from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.ops import HeadNorms
from kvbaton_engine.weights.fp8 import widen
from support.fp8 import quantized
from support.native import INSTRUCTION_SETS, NAN, assert_same_bits, backend, compile_function, noise, stale_cache
from support.torch_ops import TorchOps

ONE_BF16_STEP = {"rtol": 2**-7, "atol": 1e-5}
FP32_SUMS = {"rtol": 1e-5, "atol": 2e-5}


@dataclass
class Case:
    op: object  # takes the ops and `x`
    width: int
    tolerance: dict
    weights: dict = field(default_factory=dict)
    tokens: int = 53
    scale: float = 1.0
    kv_heads: int = 1
    head_dim: int = 16
    kv_scales: tuple = ()  # of keys and of values, for an FP8 cache

    def function(self, ops):
        return {"out": self.op(ops, ops.input("x", self.width))}

    def x(self, label="x"):
        return noise(label, self.tokens, self.width, scale=self.scale)

    def ids(self):
        return [7 * i % 45 for i in range(self.tokens)]

    def oracle(self):
        weights = {name: torch.from_numpy(weight) for name, weight in self.weights.items()}
        return TorchOps(
            weights, self.ids(), self.tokens, self.kv_heads, self.head_dim, bool(self.kv_scales), x=self.x()
        )

    def run(self, x=None, chunk=None, tokens_per_block=32, on=None, mate=None):
        """The result, and the KV as [K or V, head, token, head_dim]. `mate` is the input of a sequence beside it."""
        x, chunk = self.x() if x is None else x, chunk or self.tokens
        each = -(-self.tokens // tokens_per_block)
        fp8 = bool(self.kv_scales)
        kv = stale_cache(2 * each * tokens_per_block, tokens_per_block, 1, self.kv_heads, self.head_dim, fp8)
        mine, theirs = np.random.default_rng(0).permutation(2 * each).reshape(2, each).tolist()
        model = compile_function(self.function, self.weights, kv, 2 * self.tokens, on)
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
            return np.concatenate(parts), widen(stored) * np.float32(self.kv_scales).reshape(2, 1, 1, 1)
        return np.concatenate(parts), (stored.astype(np.uint32) << 16).view(np.float32)


def projections(inputs, **widths):
    weights = {f"{name}.weight": noise(name, width, inputs, scale=inputs**-0.5) for name, width in widths.items()}
    return weights | {f"{name}.bias": noise((name, "bias"), width) for name, width in widths.items()}


def attention(heads, kv_heads, head_dim, tokens, normed=False):
    norms = HeadNorms("q", "k", 1e-6) if normed else None
    frequencies = [0.15 / (1 + i) ** 2 for i in range(head_dim // 2)]
    return Case(
        lambda ops, x: ops.attention(x, ops.angles(frequencies), 0, norms),
        (heads + 2 * kv_heads) * head_dim,
        {"rtol": 2**-7, "atol": 0.01},  # the softmax's weights are rounded to bf16
        {f"{name}.weight": 1 + noise(name, head_dim, scale=0.2) for name in "qk"},
        tokens,
        1.3,
        kv_heads,
        head_dim,
    )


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
    "swiglu": Case(lambda ops, x: ops.swiglu(x, "g", "u", 75, True), 40, ONE_BF16_STEP, projections(40, g=75, u=75)),
    "swiglu far from zero": Case(
        lambda ops, x: ops.swiglu(x, "g", "u", 16),
        8,
        {"rtol": 2**-7, "atol": 1e-3},
        projections(8, g=16, u=16),
        scale=100,
    ),
    "concat": Case(lambda ops, x: ops.concat([x, ops.concat([x]), x]), 19, {"rtol": 0}),
    "select": Case(lambda ops, x: ops.select(x), 19, {"rtol": 0}),
    "attention over three stretches": attention(6, 2, 64, 531),
    "attention with small heads": attention(2, 2, 16, 270),
    "attention with ragged heads and norms": attention(5, 1, 48, 70, normed=True),
    "attention with small heads and norms": attention(4, 2, 16, 33, normed=True),
    "attention with a large group": attention(50, 1, 128, 9),
    "FP8 linear in ragged blocks": Case(
        lambda ops, x: ops.linear(x, {"a": 150, "b": 151}, True, x),
        301,
        FP32_SUMS,
        fp8_projections("block", 301, a=150, b=151),
    ),
    "FP8 linear by channel": Case(
        lambda ops, x: ops.linear(x, {"a": 40}), 4101, FP32_SUMS, fp8_projections("channel", 4101, a=40)
    ),
    "FP8 swiglu by tensor": Case(
        lambda ops, x: ops.swiglu(x, "g", "u", 75, True), 40, ONE_BF16_STEP, fp8_projections("tensor", 40, g=75, u=75)
    ),
    "FP8 swiglu in blocks": Case(
        lambda ops, x: ops.swiglu(x, "g", "u", 136), 192, ONE_BF16_STEP, fp8_projections("block", 192, g=136, u=136)
    ),
    "FP8 attention over two stretches": fp8_cache(attention(4, 2, 64, 275), 0.037, 0.011),
    "FP8 attention with no scales": fp8_cache(attention(2, 2, 16, 70)),
    "FP8 attention with ragged heads and norms": fp8_cache(attention(3, 1, 112, 40, normed=True), 3, 0.02),
    "FP8 attention that saturates": fp8_cache(attention(4, 1, 128, 20), 0.003, 0.002),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
def test_values_are_the_oracles(case):
    oracle = case.oracle()
    out, kv = case.run()
    np.testing.assert_allclose(out, case.function(oracle)["out"].numpy(), **case.tolerance)
    if oracle.cache:
        np.testing.assert_allclose(kv, oracle.cache[0].numpy(), **ONE_BF16_STEP)


@each_case
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_bits_depend_on_nothing_but_the_sequence(case, isa):
    expected = case.run(on=backend(threads=1))
    for threads, chunk, tokens_per_block, mate in [
        (1, None, 32, None),
        (2, 1, 5, None),
        (3, 7, 1, case.x("mate")),
        (2, 29, 300, np.full_like(case.x(), np.nan)),
    ]:
        actual = case.run(None, chunk, tokens_per_block, backend(isa, threads), mate)
        assert_same_bits(actual[0], expected[0])
        assert_same_bits(actual[1], expected[1])


@pytest.mark.parametrize("name", ["linear", "swiglu", "rms_norm", "attention with small heads"])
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
@pytest.mark.parametrize("name", ["attention with small heads", "FP8 attention over two stretches"])
def test_a_nan_touches_no_earlier_token_of_its_own_span(isa, position, name):
    case = CASES[name]
    x = case.x()
    x[position] = np.nan
    out, _ = case.run(x, on=backend(isa))
    assert_same_bits(out[:position], case.run()[0][:position])
    assert np.isnan(out[position:]).all()


def test_a_span_reads_the_kv_that_a_later_span_of_the_pass_writes():
    case = CASES["attention with small heads and norms"]
    model = compile_function(case.function, case.weights, stale_cache(64, 16, 1, 2))
    x = case.x()
    model.run([Span([0] * 17, 16, [[3, 1, 2]], 0), Span([0] * 16, 0, [[3]], 0)], x=np.concatenate([x[16:], x[:16]]))
    assert_same_bits(model.result("out")[:17], case.run()[0][16:])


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
        return {"out": ops.attention(ops.embed("e", 45, 48), ops.angles([0.1] * 8), 0)}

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
        (lambda ops, x: ops.attention(x, ops.angles([0.1] * 8), 1), "KV layer 1"),
        (lambda ops, x: ops.attention(x, ops.angles([0.1] * 4), 0), "do not fit"),
        (lambda ops, x: ops.linear(x, {"a": 8}, residual=x), "residual"),
        (lambda ops, x: ops.concat([x, ops.select(x)]), "selected rows"),
    ],
)
def test_ops_that_do_not_fit_together_are_refused_at_load(op, complaint):
    with pytest.raises(ValueError, match=complaint):
        Case(op, 48, {}, projections(48, a=8)).run()


def test_a_cache_that_would_have_to_be_copied_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        compile_function(lambda ops: {}, {}, stale_cache(64)[:, :, :, :, ::2])
    with pytest.raises(TypeError):
        compile_function(lambda ops: {}, {}, stale_cache(64).astype(np.float32))
