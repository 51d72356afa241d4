"""Attention and the KV write: against the torch oracle, and against themselves in other chunks, tiles and segments."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch

from kvbaton.model.architecture import CacheGroup, LatentGroup
from kvbaton.model.sharding import Columns
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda import attention
from kvbaton_engine.backends.cuda.attention import AttentionSpec, TritonAttention
from kvbaton_engine.backends.cuda.checks.attention import AttentionTrial
from kvbaton_engine.backends.cuda.chip import Chip
from kvbaton_engine.backends.cuda.kernels.attention import SEGMENT
from kvbaton_engine.models.ops import HeadNorms
from kvbaton_engine.weights.names import Vector
from support.cuda import DEVICE, FP8, ON_GPU, compile_function, noted_launches, stale_cache, stale_region
from support.cuda_ops import BF16_STEP, oracle, run
from support.native import assert_same_bits, noise
from support.torch_ops import rounded

CHIP = Chip.of(torch.device(DEVICE))


def attention_of(heads, kv_heads, head_dim, norms=None, rotary=1.0, magnitude=1.0, scale=None, sinks=None):
    """`rotary` is the share of a head that is rotated."""

    def function(ops):
        qkv = ops.input("x", (heads + 2 * kv_heads) * head_dim)
        if norms:
            qkv = ops.norm_heads(qkv, norms)
        if rotary:
            frequencies = [0.1 * 0.6**pair for pair in range(int(rotary * head_dim) // 2)]
            qkv = ops.rotate(qkv, ops.angles(frequencies, magnitude))
        return {"y": ops.attend(qkv, 0, scale or head_dim**-0.5, sinks=sinks)}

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
    "widest": ((2, 1, 512), None, {}),
    "with sinks": ((4, 2, 16), 9, {"sinks": Vector.of("sinks", 4)}),
    "wide, in a short window": ((1, 1, 256), 7, {"norms": HeadNorms("q", "k", 1e-6, offset=1.0), "scale": 0.02}),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_matches_the_oracle_in_any_chunks_on_any_blocks(name):
    (heads, kv_heads, head_dim), window, settings = ATTENTIONS[name]
    function = attention_of(heads, kv_heads, head_dim, **settings)
    x = noise("qkv", 140, (heads + 2 * kv_heads) * head_dim)
    weights = {f"{name}.weight": 1 + noise(name, head_dim, scale=0.2) for name in "qk"} | {"sinks": noise(0, 4) + 2}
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
@pytest.mark.parametrize("latent", [False, True])
def test_a_value_that_is_not_finite_reaches_only_the_tokens_that_attend_to_it(latent, value, dtype):
    group = LatentGroup((0,), head_dim=32, value_dim=16) if latent else CacheGroup((0,), head_dim=16)
    x, kv = noise("qkv", 8, 64 if latent else 48), stale_region(group, 10, dtype=dtype)
    model = compile_function(lambda ops: {"y": ops.attend(ops.input("x", x.shape[1]), 0, 0.2)}, {}, kv, group=group)
    sound = run(model, x)
    x[5, -3] = value
    spoilt = run(model, x)
    assert_same_bits(spoilt[:5], sound[:5])
    assert np.isnan(spoilt[5:]).all()


@pytest.mark.parametrize(("rotary", "value_dim"), [(16, 48), (64, 512)])
def test_a_latent_is_every_heads_key_and_its_end_is_their_value(rotary, value_dim):
    group = LatentGroup((0,), head_dim=rotary + value_dim, value_dim=value_dim)

    def function(ops):
        qkv = ops.rotate(ops.concat([ops.input("x", 4 * group.head_dim)]), ops.angles([0.1] * (rotary // 2)))
        return {"y": ops.attend(qkv, 0, group.head_dim**-0.5)}

    x, kv = noise("qkv", 40, 4 * group.head_dim), stale_region(group, 10, 7)
    model = compile_function(function, {}, kv, group=group)
    whole, (expected, ops) = run(model, x), oracle(function, {}, x, groups=[group])
    np.testing.assert_allclose(whole, expected, atol=0.02)
    torch.testing.assert_close(stored(kv, 40), ops.cache[0], rtol=BF16_STEP, atol=1e-5)
    assert_same_bits(run(model, x[37:], 37), whole[37:])


@pytest.mark.parametrize("graphs", [(), (32,)])
def test_shared_kv_serves_every_row_or_only_those_that_want_logits(graphs):
    def function(ops):
        x, angles = ops.input("x", 64), ops.angles([0.1] * 8)
        ops.store_kv(ops.rotate(ops.columns(x, Columns(32, 64, 64)), angles), 0)
        queries = ops.columns(x, Columns(0, 32, 64))
        every = ops.attend_shared(ops.rotate(queries, angles), 0, 0.3)
        return {"y": every, "some": ops.attend_shared(ops.rotate(ops.select(queries), ops.select(angles)), 0, 0.3)}

    x, model = noise("x", 20, 64), compile_function(function, {}, window=6, graphs=graphs)
    whole = run(model, x)
    np.testing.assert_allclose(whole, oracle(function, {}, x, windows={0: 6})[0], atol=0.02)
    spans = [Span([0] * 4, 0, [[1]], 1), Span([0] * 3, 0, [[2]], 0), Span([0] * 9, 11, [[0]], 2)]
    model.run(spans, x=x[np.r_[:4, :3, 11:20]])
    assert_same_bits(model.result("some")[:3], whole[[3, 18, 19]])


@pytest.mark.parametrize(("window", "dtype", "sinks"), [(None, torch.bfloat16, True), (4096, FP8, False)])
def test_segments_give_the_same_bits_in_turn_and_side_by_side(window, dtype, sinks):
    group = CacheGroup((0,), window, 1, 16)
    trial = AttentionTrial(group, stale_region(group, 1, dtype=dtype), AttentionSpec(0, 2, 1.0, sinks=sinks))
    assert not trial.fault(partial(TritonAttention, chip=CHIP), like=partial(TritonAttention, chip=CHIP, plain=True))


def decoding_model(graphs=()):
    """Its cache already holds four segments."""
    kv = stale_cache(4 * SEGMENT, SEGMENT)
    kv.copy_(torch.from_numpy(noise("kv", *kv.shape)))
    return compile_function(attention_of(2, 1, 16), {}, kv, graphs=graphs)


DECODES = [Span([0], position, [range(4)], 1) for position in (3, 4 * SEGMENT - 1, 2 * SEGMENT)]


@pytest.mark.skipif(ON_GPU, reason="it watches the interpreter")
def test_a_long_sequence_decodes_with_a_program_for_each_segment():
    model = decoding_model()
    with noted_launches(run=False) as launches:
        model.run(DECODES, x=noise("qkv", 3, 64))
    assert [launch.frozen[:2] for launch in launches[-2:]] == [("_attend", (1 + 4 + 3,)), ("_fold_parts", (2,))]


def test_a_graph_of_few_programs_with_too_little_room_for_segments_changes_no_bit(monkeypatch):
    def decoded(model):
        model.run(DECODES, x=noise("qkv", 3, 64))
        return model.result("y")

    expected = decoded(decoding_model())
    monkeypatch.setattr(attention, "_PARTS_BYTES", 5 * 16 * 16 * 4)  # only the longest is split
    monkeypatch.setattr(Chip, "of", lambda device: Chip(CHIP.capability, CHIP.shared_memory, processors=1))
    assert_same_bits(decoded(decoding_model(graphs=(4,))), expected)
