"""The gated delta rule gives the oracle's values, and the same state however its tokens are cut into spans."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest
import torch

from kvbaton.model.architecture import StateGroup
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.native import NativeBackend
from kvbaton_engine.models.ops import DeltaWeights
from kvbaton_engine.weights.names import Vector
from support.native import (
    INSTRUCTION_SETS,
    assert_same_bits,
    backend,
    compile_function,
    digest,
    noise,
    saved,
    stale_region,
)
from support.torch_ops import TorchOps

TOKENS, BLOCKS, STRIP = 41, 8, 16


@dataclass(frozen=True)
class Layer:
    """The second of its group."""

    group: StateGroup

    @property
    def value_heads(self):
        return self.group.kv_heads * self.group.values_per_key

    @property
    def channels(self):
        return 2 * self.group.kv_heads * self.group.key_dim + self.value_heads * self.group.value_dim

    @cached_property
    def checkpoint(self):
        return saved(self.weights())

    @cached_property
    def plainly(self):
        return self.run(on=backend(threads=1))

    def weights(self):
        return {
            "taps": noise("taps", self.channels, 1, self.group.taps, scale=0.6),
            "a_log": noise("a_log", self.value_heads, scale=2) - 2,
            "dt_bias": noise("dt_bias", self.value_heads),
        }

    def inputs(self, label="own", tokens=slice(None)):
        qkv, ba = noise(label, TOKENS, self.channels), noise((label, "ba"), TOKENS, 2 * self.value_heads, scale=3)
        return {"qkv": qkv[tokens], "ba": ba[tokens]}

    def function(self, ops):
        taps = Vector("taps", (self.channels, 1, self.group.taps), (range(self.channels),))
        weights = DeltaWeights(taps, Vector.of("a_log", self.value_heads), Vector.of("dt_bias", self.value_heads))
        qkv, ba = ops.input("qkv", self.channels), ops.input("ba", 2 * self.value_heads)
        return {"out": ops.gated_delta(qkv, ba, 1, weights)}

    def load(self, on=None):
        states = stale_region(self.group, BLOCKS)
        return compile_function(self.function, self.checkpoint, states, 2 * TOKENS, on, group=self.group), states

    def run(self, chunk=TOKENS, on=None, mate=None):
        """The result and the last state. `mate` has the inputs of a sequence beside it."""
        (model, states), parts = self.load(on), []
        for turn, start in enumerate(range(0, TOKENS, chunk)):
            cut = slice(start, min(start + chunk, TOKENS))
            inputs, before, after = self.inputs(tokens=cut), turn % 2, 1 - turn % 2
            spans = [span(cut, before, after)]
            if mate:
                spans.insert(0, span(cut, before + 2, after + 2))
                inputs = {name: np.concatenate([mate[name][cut], rows]) for name, rows in inputs.items()}
            model.run(spans, **inputs)
            parts.append(model.result("out")[start - cut.stop :])
        return np.concatenate(parts), states[after, 1, 0, :, 0]


def span(cut, before, after):
    count = cut.stop - cut.start
    return Span([0] * count, cut.start, [[before, *[-1] * (count - 1), after]], 0)


def layer(heads, key_dim, value_dim, values_per_key, taps):
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "values_per_key": values_per_key, "taps": taps}
    return Layer(StateGroup((0, 1), kv_heads=heads, **sizes))


LAYERS = {"small": layer(3, 16, 16, 1, 4), "no convolution": layer(1, 48, 32, 3, 1), "Qwen's": layer(2, 128, 128, 2, 4)}
SMALL = LAYERS["small"]
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


@each_layer
def test_values_are_the_oracles(layer):
    group, weights = layer.group, {name: torch.from_numpy(weight) for name, weight in layer.weights().items()}
    oracle = TorchOps(weights, [0] * TOKENS, 0, groups=[group], **layer.inputs())
    out, state = layer.plainly
    np.testing.assert_allclose(out, layer.function(oracle)["out"].numpy(), rtol=1e-4, atol=1e-6)

    matrices, tail = np.split(state, [group.values_per_key * group.key_dim * group.value_dim], axis=1)
    by_rows = matrices.reshape(-1, group.value_dim // STRIP, group.key_dim, STRIP).swapaxes(1, 2)
    state = np.concatenate([by_rows.reshape(matrices.shape), tail], axis=1)
    np.testing.assert_allclose(state, oracle.states[1].numpy(), rtol=1e-4, atol=1e-6)


@each_layer
@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_bits_depend_on_nothing_but_the_sequence(layer, isa):
    expected = layer.plainly
    nans = {name: np.full_like(rows, np.nan) for name, rows in layer.inputs().items()}
    for threads, chunk, mate in [(2, 1, None), (3, 2, layer.inputs("mate")), (2, 17, nans)]:
        actual = layer.run(chunk, backend(isa, threads), mate)
        assert_same_bits(actual[0], expected[0])
        assert_same_bits(actual[1], expected[1])


def test_bits_move_only_with_numerics():
    """The state's layout counts too, since one worker reads what another wrote."""
    assert digest(*LAYERS["Qwen's"].plainly) == {1: "e39e0a059716b375"}.get(NativeBackend.numerics)


def test_a_sequence_resumes_from_any_state_that_a_pass_kept():
    (model, states), kept = SMALL.load(), {1: 0, 2: 1, 16: 2, 17: 3, 40: 4}
    model.run([Span([0] * TOKENS, 0, [[kept.get(i, -1) for i in range(TOKENS + 1)]], 0)], **SMALL.inputs())
    whole, written = model.result("out"), states[:5].copy()
    assert np.isnan(states[5:]).all()
    assert np.isnan(states[:, 0]).all()
    for start, block in kept.items():
        cut = slice(start, TOKENS)
        model.run([span(cut, block, 7)], **SMALL.inputs(tokens=cut))
        assert_same_bits(model.result("out"), whole[cut])
        assert_same_bits(states[7, 1, 0, :, 0], SMALL.plainly[1])
    assert_same_bits(states[:5], written)


@pytest.mark.parametrize("scale", [1e-39, 1e-19, 300, 1e18])
def test_instruction_sets_agree_near_underflow_and_overflow(scale):
    results = []
    for isa in INSTRUCTION_SETS:
        model, _ = SMALL.load(backend(isa))
        model.run(
            [span(slice(0, TOKENS), -1, 0)], **{name: x * np.float32(scale) for name, x in SMALL.inputs().items()}
        )
        results.append(model.result("out"))
    assert np.isfinite(results[0]).all()
    for other in results[1:]:
        assert_same_bits(other, results[0])


@pytest.mark.parametrize(
    ("table", "complaint"),
    [([0, 1], "do not fit its tokens"), ([-1, -1, 1], "block id -1"), ([0, -2, 1], "block id -2"), ([0, 1, 8], "id 8")],
)
def test_a_bad_table_is_refused_before_any_state_is_written(table, complaint):
    model, states = SMALL.load()
    with pytest.raises(ValueError, match=complaint):
        model.run([span(slice(0, 1), -1, 5), Span([0, 0], 3, [table], 0)], **SMALL.inputs(tokens=slice(3)))
    assert np.isnan(states).all()
