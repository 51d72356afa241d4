"""The `moe` op against the torch oracle, and against itself in other batches and on other splits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kvbaton.model.sharding import Shard
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda import moe
from kvbaton_engine.backends.cuda.kernels.moe import combine
from kvbaton_engine.backends.cuda.kernels.routing import Router, route
from kvbaton_engine.models.ops import ClampedSwiglu, Experts, GroupedSigmoid
from kvbaton_engine.weights.names import Vector
from support.cuda import DEVICE, ON_GPU, compile_function, noted_launches, on_ranks
from support.cuda_ops import oracle
from support.fp8 import quantized
from support.native import assert_same_bits, noise

EXPERTS = Experts("mlp", count=5, top_k=3, width=21, renormalise=True)
HIDDEN = 39


def weights_of(experts=EXPERTS, hidden=HIDDEN, sharing=None):
    """`sharing` says what shares an FP8 scale. Without it, the experts are in bf16."""
    weights = {"mlp.router.weight": noise("router", experts.count, hidden, scale=hidden**-0.5)}
    weights |= {name: noise(name, experts.count, scale=0.2) - 1 for name in ("bias", "scales")}
    shapes = {"gate": (experts.width, hidden), "up": (experts.width, hidden), "down": (hidden, experts.width)}
    for expert in range(experts.count):
        for part, shape in shapes.items():
            name = f"mlp.experts.{expert}.{part}_proj.weight"
            weights[name] = noise(name, *shape, scale=shape[1] ** -0.5)
            weights[name.replace("weight", "bias")] = noise((name, "bias"), shape[0])
            if sharing:
                bits, scales = quantized(torch.from_numpy(weights[name]), sharing)
                weights[name], weights[f"{name}_scale"] = bits.view(torch.uint8).numpy(), scales.numpy()
    return weights


def layer(experts=EXPERTS, hidden=HIDDEN):
    return lambda ops: {"y": ops.moe(ops.input("x", hidden), experts)}


def run(model, x, logit_rows=0):
    model.run([Span([0] * len(x), 0, [range(10)], logit_rows)], x=x)
    return model.result("y")


def routed(logits, top_k, **grouping):
    logits = torch.tensor(logits, dtype=torch.float32, device=DEVICE)
    real, load = logits.new_ones(len(logits), dtype=torch.int32), logits.new_zeros(logits.shape[1], dtype=torch.int64)
    return route(logits, Router(top_k, True, **grouping), real, load)


@pytest.mark.parametrize(
    ("experts", "hidden", "sharing", "rows"),
    [
        (EXPERTS, HIDDEN, None, 130),  # more than a tile of rows for most experts
        (replace(EXPERTS, count=3, top_k=2, renormalise=False), HIDDEN, "channel", 9),
        (replace(EXPERTS, count=2, top_k=1, width=130, renormalise=False), 130, "block", 9),
        (replace(EXPERTS, activation=ClampedSwiglu(1.7, 0.8), bias=True), HIDDEN, None, 9),
        (replace(EXPERTS, activation="gelu_tanh", scales=Vector.of("scales", 5)), HIDDEN, None, 9),
        (replace(EXPERTS, count=9, routing=GroupedSigmoid(Vector.of("bias", 9), 3, 2)), HIDDEN, None, 20),
        (replace(EXPERTS, routing=GroupedSigmoid(Vector.of("bias", 5), 1, 1), renormalise=False), HIDDEN, None, 9),
    ],
    ids=["bf16", "fp8 by output", "fp8 by block", "clamped, with biases", "scaled", "by groups", "by sigmoids"],
)
def test_it_matches_the_oracle_and_gives_a_row_the_same_bits_in_any_batch(experts, hidden, sharing, rows):
    function, weights, x = layer(experts, hidden), weights_of(experts, hidden, sharing), noise("x", rows, hidden)
    model = compile_function(function, weights)
    together = run(model, x)
    errors = np.abs(together - oracle(function, weights, x)[0])
    if sharing and ON_GPU:  # Hopper sums FP8 in less than fp32, so many gated values round to the other side
        assert errors.max() < 0.05
    else:  # a row in which one does is off by that step of bf16
        assert errors.max() < 4e-3
        assert np.mean(errors.max(1) < 2e-6) > 0.85
    for some in ([rows - 1], [5, 2, 7]):
        assert_same_bits(run(model, x[some]), together[some])


def test_ties_go_to_the_lower_index_and_picks_ascend():
    routing = routed([[0, 0, 0, 0, 0], [1, 0, 1, 1, 2], [-0.0, -1, 0, -0.0, -1], [-200, -300, -150, 0, -300]], 2)
    assert routing.experts.tolist() == [[0, 1], [0, 4], [0, 2], [2, 3]]
    np.testing.assert_allclose(routing.weights[1].cpu(), np.array([1, np.e]) / (1 + np.e), rtol=1e-6)


def test_ties_between_groups_go_to_the_lower_and_a_dropped_group_loses_to_any_rank():
    bias = torch.tensor([-5.0, -5, -5, -5, -5, -5], device=DEVICE)
    routing = routed([[0] * 6, [9, -9, 1, 1, 1, 1], [np.nan] * 6], 2, bias=bias, groups=3, top_groups=1)
    assert routing.experts.tolist() == [[0, 1], [2, 3], [0, 1]]


def test_each_pick_is_listed_under_its_expert_however_many_there_are():
    routing = routed(noise("logits", 220, 6), 5)  # more picks than are looked through at a time
    for expert, (picks, count) in enumerate(zip(routing.picks.tolist(), routing.counts.tolist(), strict=True)):
        assert picks[:count] == np.flatnonzero(routing.experts.cpu() == expert).tolist()


def test_a_tokens_experts_are_added_in_ascending_order():
    results = torch.tensor([[2.0**24, 1], [1, 1], [1, 2.0**24]], device=DEVICE)
    assert combine(results, results.new_ones(1, 3)).tolist() == [[2**24, 2**24 + 2]]


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_still_picks_experts_that_exist(fault):
    routing = routed([[fault] * 5, [0, 1, 2, fault, 3]], 3)
    assert all(0 <= a < b < c < 5 for a, b, c in routing.experts.tolist())
    assert routing.weights[0].isnan().all()


def test_a_row_that_is_not_finite_spoils_no_other():
    model, x = compile_function(layer(), weights_of()), noise("x", 3, HIDDEN)
    sound = run(model, x)
    x[1, 0] = np.nan
    spoilt = run(model, x)
    assert np.isnan(spoilt[1]).all()
    assert_same_bits(spoilt[::2], sound[::2])


def test_the_load_counts_routed_tokens_but_neither_padding_nor_start_up():
    first = replace(EXPERTS, count=3, top_k=1)
    weights, x = weights_of(first), noise("x", 5, HIDDEN)
    weights |= {name.replace("mlp", "last"): weight for name, weight in weights.items()}

    def function(ops):
        x = ops.input("x", HIDDEN)
        return {"y": ops.moe(x, first), "last": ops.moe(ops.select(x), replace(first, name="last"))}

    model = compile_function(function, weights, graphs=(4,))
    assert model.expert_load().tolist() == [[0] * 3] * 2
    eager = run(model, x)
    assert_same_bits(run(model, x[:3], logit_rows=2), eager[:3])
    picks = (x @ weights["mlp.router.weight"].T).argmax(1)
    expected = [np.bincount(rows, minlength=3) for rows in ([*picks, *picks[:3]], picks[1:3])]
    np.testing.assert_array_equal(model.expert_load(), expected)


@pytest.mark.skipif(ON_GPU, reason="there the graphs themselves are tested")
def test_no_launch_depends_on_the_routing():
    model, passes = compile_function(layer(), weights_of(), graphs=(4,)), []
    for x in (noise("x", 4, HIDDEN), np.zeros((1, HIDDEN), np.float32)):
        with noted_launches() as launches:
            run(model, x)
        passes.append([launch.frozen for launch in launches])
    assert len(passes[0]) == 6
    assert passes[0] == passes[1]


@pytest.mark.parametrize(("tensor_size", "expert_size"), [(2, 1), (3, 3), (4, 2)])
def test_no_split_changes_a_bit(tensor_size, expert_size, monkeypatch):
    monkeypatch.setattr(moe, "_GATHERED_PICKS", 5)
    weights, x = weights_of(sharing="channel"), noise("x", 3, HIDDEN)
    whole = compile_function(layer(), weights)
    expected = run(whole, x)

    def rank(links):
        # The rows are padded, so that picks of no expert are gathered too.
        model = compile_function(layer(), weights, links=links, graphs=(4,))
        return run(model, x), model.expert_load()

    parts, loads = zip(
        *on_ranks([Shard(tensor_size, 1, n, expert_size) for n in range(tensor_size)], rank), strict=True
    )
    assert_same_bits(np.concatenate(parts, 1), expected)
    assert all(np.array_equal(load, whole.expert_load()) for load in loads)
