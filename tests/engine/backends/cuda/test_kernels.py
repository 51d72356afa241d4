"""Each op against the torch oracle, and against itself in other company."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from kvbaton.model.sharding import Columns
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda.attention import TritonAttention
from kvbaton_engine.backends.cuda.kernels.matmul import Matrix, matmul
from kvbaton_engine.backends.cuda.self_check import fault
from kvbaton_engine.models.ops import HeadNorms
from support.cuda import DEVICE, FP8, compile_function, stale_cache
from support.native import assert_same_bits, noise
from support.torch_ops import TorchOps, rounded

BF16_STEP = 2**-7  # a result that is rounded to bf16 may fall to either side of the oracle's


def run(model, x, start=0, blocks=range(10)):
    model.run([Span([0] * len(x), start, [blocks], len(x))], x=x)
    return model.result("y")


def oracle(function, weights, x, **options):
    ops = TorchOps({name: torch.from_numpy(w) for name, w in weights.items()}, [0] * len(x), len(x), x=x, **options)
    return function(ops)["y"].numpy(), ops


def weights_of(**shapes):
    return {name.replace("_", "."): noise(name, *shape, scale=shape[-1] ** -0.5) for name, shape in shapes.items()}


WEIGHTS = weights_of(a_weight=(70, 1100), a_bias=(70,), b_weight=(70, 1100), b_bias=(70,), n_weight=(1100,))
SOME = Columns(3, 73, 1100)
ROW_OPS = {
    "norm": (lambda ops, x: ops.rms_norm(x, "n", 1e-5), BF16_STEP),
    "norm with an offset": (lambda ops, x: ops.rms_norm(x, "n", 1e-5, offset=1.0), BF16_STEP),
    "linear": (lambda ops, x: ops.linear(x, {"a": 70, "b": 70}, bias=True), 1e-5),
    "residual": (lambda ops, x: ops.linear(x, {"a": 70}, residual=ops.columns(x, SOME)), 1e-5),
    "silu": (lambda ops, x: ops.glu(x, "a", "b", 70, bias=True), BF16_STEP),
    "gelu": (lambda ops, x: ops.glu(ops.scale(x, 2), "a", "b", 70, activation="gelu_tanh"), BF16_STEP),
    "scale and add": (lambda ops, x: ops.add(ops.concat([x]), ops.scale(ops.concat([x]), 0.22)), 1e-6),
    "concat": (lambda ops, x: ops.select(ops.concat([x, x])), 0),
}


@pytest.mark.parametrize("name", ROW_OPS)
def test_an_op_matches_the_oracle_and_gives_a_row_the_same_bits_in_any_batch(name):
    op, tolerance = ROW_OPS[name]

    def function(ops):
        return {"y": op(ops, ops.input("x", 1100))}

    model, x = compile_function(function, WEIGHTS), noise("x", 67, 1100)
    together = run(model, x)
    np.testing.assert_allclose(together, oracle(function, WEIGHTS, x)[0], rtol=tolerance, atol=2e-5)
    for rows in ([66], range(50, 66)):
        assert_same_bits(run(model, x[rows]), together[rows])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("blocks", [1, 3])
def test_fp8_weights_are_widened_and_scaled_by_output_or_by_block(blocks, gated):
    bits = torch.from_numpy(noise("w", 70, 300, scale=100)).clamp(-448, 448).to(FP8)
    bits[0] = (torch.arange(300) % 127).byte().view(FP8)  # every value, with the subnormals
    scales, x = torch.from_numpy(noise("s", blocks, 70)).abs() / 2000, torch.from_numpy(noise("x", 5, 300)).bfloat16()
    matrix = Matrix(bits.to(DEVICE), scales.to(DEVICE), gated=gated)
    expected = x.double() @ (bits.double() * scales.T.repeat_interleave(128 if blocks > 1 else 300, 1)[:, :300]).T
    if gated:
        expected = torch.nn.functional.silu(expected[:, ::2]) * expected[:, 1::2]
    actual = matmul(x.to(DEVICE), matrix)
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=BF16_STEP if gated else 1e-5, atol=2e-5)
    assert torch.equal(matmul(x[3:4].to(DEVICE), matrix), actual[3:4])


def attention_of(heads, kv_heads, head_dim, norms=None, rotary=1.0, magnitude=1.0, scale=None):
    """`rotary` is the share of a head that is rotated."""

    def function(ops):
        qkv = ops.input("x", (heads + 2 * kv_heads) * head_dim)
        if norms:
            qkv = ops.norm_heads(qkv, norms)
        if rotary:
            frequencies = [0.1 * 0.6**pair for pair in range(int(rotary * head_dim) // 2)]
            qkv = ops.rotate(qkv, ops.angles(frequencies, magnitude))
        return {"y": ops.attend(qkv, 0, scale or head_dim**-0.5)}

    return function


def stored(kv, tokens):
    """[K or V, head, token, head_dim] of the sequence in the first blocks."""
    return kv[:, 0].cpu().double().permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :tokens]


ATTENTIONS = {  # (heads, KV heads, head_dim), the window, and the rest
    "plain": ((2, 2, 16), None, {}),
    "normed": ((6, 2, 48), None, {"norms": HeadNorms("q", "k", 1e-6)}),
    "odd group": ((3, 1, 64), None, {}),
    "partial rotary": ((1, 1, 80), None, {"rotary": 0.4, "magnitude": 1.2, "norms": HeadNorms("q", "k", 1e-6)}),
    "unrotated, in a long window": ((1, 1, 96), 70, {"rotary": 0, "scale": 1 / 64}),
    "wide, in a short window": ((1, 1, 256), 7, {"norms": HeadNorms("q", "k", 1e-6, offset=1.0), "scale": 0.02}),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_matches_the_oracle_in_any_chunks_on_any_blocks(name):
    (heads, kv_heads, head_dim), window, settings = ATTENTIONS[name]
    function = attention_of(heads, kv_heads, head_dim, **settings)
    x = noise("qkv", 140, (heads + 2 * kv_heads) * head_dim)
    weights = {f"{name}.weight": 1 + noise(name, head_dim, scale=0.2) for name in "qk"}
    kv = stale_cache(320, 32, 1, kv_heads, head_dim)
    whole = run(compile_function(function, weights, kv, window=window), x)
    expected, ops = oracle(function, weights, x, kv_heads=kv_heads, head_dim=head_dim, windows={0: window})
    np.testing.assert_allclose(whole, expected, atol=0.02)
    torch.testing.assert_close(stored(kv, 140), ops.cache[0], rtol=BF16_STEP, atol=1e-5)
    assert stored(kv, 320)[:, :, 140:].isnan().all()

    kv, blocks, cuts = stale_cache(150, 5, 1, kv_heads, head_dim), list(range(30))[::-1], [0, 1, 63, 64, 65, 129, 140]
    model = compile_function(function, weights, kv, window=window)
    for start, end in pairwise(cuts):
        for position in range(start - window + 1 if window else 0):  # as after a handoff of only the window
            kv[29 - position // 5, ..., position % 5, :] = torch.nan
            if position % 5 == 4:
                blocks[position // 5] = -1
        assert_same_bits(run(model, x[start:end], start, blocks), whole[start:end])


def test_a_window_lets_a_sequence_be_longer_than_the_pool():
    function, x = attention_of(1, 1, 16), noise("qkv", 36, 48)
    whole = run(compile_function(function, {}, window=5), x)
    model = compile_function(function, {}, stale_cache(16, 4), window=5)
    for start in range(0, 36, 9):
        assert_same_bits(run(model, x[start : start + 9], start, [0, 1, 2, 3] * 3), whole[start : start + 9])


def test_an_fp8_cache_holds_scaled_saturated_values_and_attention_reads_them():
    function, x = attention_of(2, 1, 32), noise("qkv", 70, 128)
    x[5, -1] = 1000
    scales = torch.tensor([0.02, 0.3])
    weights = {f"model.layers.0.self_attn.{name}_scale": s.numpy() for name, s in zip("kv", scales, strict=True)}
    plain, kv = (stale_cache(320, head_dim=32, dtype=dtype) for dtype in (torch.bfloat16, FP8))
    run(compile_function(function, {}, plain), x)
    model = compile_function(function, weights, kv)
    whole = run(model, x)

    scales = scales.view(2, 1, 1, 1)
    assert torch.equal(stored(kv, 70), (stored(plain, 70).float() / scales).clamp(-448, 448).to(FP8).double())
    _, ops = oracle(function, {}, np.concatenate([x[:, :64]] * 3, 1), kv_heads=2, head_dim=32)  # rotates the queries
    keys, values = stored(kv, 70) * scales
    expected = torch.nn.functional.scaled_dot_product_attention(ops.cache[0][0], keys, values, is_causal=True)
    np.testing.assert_allclose(whole, rounded(expected.transpose(0, 1).flatten(1)), rtol=0.02, atol=0.02)
    assert_same_bits(run(model, x[69:], 69), whole[69:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_the_tokens_that_attend_to_it(value, dtype):
    model, x = compile_function(attention_of(1, 1, 16), {}, stale_cache(320, dtype=dtype)), noise("qkv", 8, 48)
    sound = run(model, x)
    x[5, -3] = value
    spoilt = run(model, x)
    assert_same_bits(spoilt[:5], sound[:5])
    assert np.isnan(spoilt[5:]).all()


@pytest.mark.parametrize("windowed", [False, True])
def test_attention_passes_the_check_that_a_gpu_makes_at_start(windowed):
    assert fault(TritonAttention, stale_cache(16, 16, head_dim=32, dtype=FP8), 2, windowed) is None


def test_the_check_finds_a_window_that_is_one_too_short():
    def make(batch, group, heads, scale):
        group.window -= 1
        return TritonAttention(batch, group, heads, scale)

    assert "its results are off by" in fault(make, stale_cache(16, 16), 1, windowed=True)


def test_angles_are_as_precise_at_a_far_position():
    model = compile_function(lambda ops: {"y": ops.angles([1 / (2 * np.pi)])}, {}, stale_cache(131072, 4096))
    model.run([Span([0], 131071, [range(32)], 0)])
    np.testing.assert_allclose(model.result("y"), [[np.cos(131071), np.sin(131071)]], atol=1e-7)
