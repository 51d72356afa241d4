"""The gated delta rule gives the oracle's values, and the same state however its tokens are cut into spans."""

from itertools import pairwise

import numpy as np
import pytest

from kvbaton.model.architecture import StateGroup
from kvbaton.model.sharding import Columns
from kvbaton_engine.backends.base import Span
from kvbaton_engine.models.ops import DeltaWeights
from kvbaton_engine.weights.names import Vector
from support.cuda import compile_function, stale_region
from support.cuda_ops import oracle
from support.native import assert_same_bits, noise

TOKENS = 9
GROUPS = {
    "small": StateGroup((0, 1), kv_heads=2, key_dim=16, value_dim=16, values_per_key=1, taps=4),
    "odd, with no convolution": StateGroup((0, 1), kv_heads=1, key_dim=48, value_dim=16, values_per_key=3, taps=1),
    "Qwen's keys": StateGroup((0, 1), kv_heads=1, key_dim=128, value_dim=16, values_per_key=2, taps=3),
}


class Layer:
    """The second of its group."""

    def __init__(self, group, graphs=()):
        self.heads = group.kv_heads * group.values_per_key
        self.channels, self.taps = 2 * group.kv_heads * group.key_dim + self.heads * group.value_dim, group.taps
        self.x = noise("x", TOKENS, self.channels + 2 * self.heads, scale=2)
        self.weights = {
            "taps": noise("taps", self.channels, 1, group.taps, scale=0.6),
            "a_log": noise("a_log", self.heads, scale=2) - 2,
            "dt_bias": noise("dt_bias", self.heads),
        }
        self.states = stale_region(group, 8)
        self.model = compile_function(self.function, self.weights, self.states, group=group, graphs=graphs)

    def function(self, ops):
        x, width = ops.input("x", self.x.shape[1]), self.x.shape[1]
        taps = Vector("taps", (self.channels, 1, self.taps), (range(self.channels),))
        weights = DeltaWeights(taps, Vector.of("a_log", self.heads), Vector.of("dt_bias", self.heads))
        qkv, ba = (ops.columns(x, Columns(*ends, width)) for ends in pairwise([0, self.channels, width]))
        return {"y": ops.gated_delta(qkv, ba, 1, weights)}

    def run(self, start, table, mate=False):
        """A `mate` is a span of NaN before it."""
        spans, x = [Span([0] * (len(table) - 1), start, [table], 0)], self.x[start : start + len(table) - 1]
        self.model.run([Span([0], 0, [[-1, 7]], 0)] * mate + spans, x=np.concatenate([x[:1] * np.nan] * mate + [x]))
        return self.model.result("y")[mate:]

    def state(self, block):
        return self.states[block, 1, 0, :, 0].cpu().numpy().copy()


@pytest.mark.parametrize("group", GROUPS.values(), ids=GROUPS)
def test_values_are_the_oracles_and_no_chunk_mate_or_graph_changes_a_bit(group):
    layer = Layer(group, graphs=(4,))
    whole = layer.run(0, [-1] * TOKENS + [2])
    expected, ops = oracle(layer.function, layer.weights, layer.x, groups=[group])
    np.testing.assert_allclose(whole, expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(layer.state(2), ops.states[1].numpy(), rtol=1e-4, atol=1e-5)

    for turn, (start, end) in enumerate(pairwise([0, 1, 3, 8, 9])):
        table = [turn % 2, *[-1] * (end - start - 1), 1 - turn % 2]
        assert_same_bits(layer.run(start, table, mate=turn % 2), whole[start:end])
    assert_same_bits(layer.state(0), layer.state(2))
    assert layer.states[3:7].isnan().all()
    assert layer.states[:, 0].isnan().all()


def test_a_sequence_resumes_from_any_state_that_a_pass_kept():
    layer, kept = Layer(GROUPS["small"]), {1: 0, 2: 1, 7: 2, TOKENS: 3}
    whole = layer.run(0, [kept.get(count, -1) for count in range(TOKENS + 1)])
    for start in (1, 2, 7):
        assert_same_bits(layer.run(start, [kept[start], *[-1] * (TOKENS - start - 1), 4]), whole[start:])
        assert_same_bits(layer.state(4), layer.state(3))


@pytest.mark.parametrize(
    ("table", "complaint"),
    [([0, 1], "one entry more"), ([-1, -1, 1], "block -1"), ([0, -2, 1], "block -2"), ([0, 1, 8], "block 8")],
)
def test_a_bad_table_is_refused_before_the_gpu_sees_it(table, complaint):
    layer = Layer(GROUPS["small"])
    with pytest.raises(ValueError, match=complaint):
        layer.model.run([Span([0, 0], 3, [table], 0)], x=layer.x[:2])
