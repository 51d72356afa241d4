"""Each op gives the oracle's values, and the same bits however it is run."""

from dataclasses import replace

import numpy as np
import pytest

from kvbaton.model.sharding import Columns, Shard
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.backends.native.recorder import Recorder
from kvbaton_engine.backends.native.steps import fused
from kvbaton_engine.models.ops import Experts, HeadNorms
from support.native import (
    INSTRUCTION_SETS,
    NAN,
    assert_same_bits,
    backend,
    compile_function,
    digest,
    noise,
    stale_cache,
    stale_region,
)
from support.op_cases import CASES, ONE_BF16_STEP, ONE_HEAD, Case, mixture, projections, shared_attention
from support.thread_links import on_threads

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
