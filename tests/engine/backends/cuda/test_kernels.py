"""Each op that keeps to its own row: against the torch oracle, and against itself in other company."""

import numpy as np
import pytest

from kvbaton.model.sharding import Columns
from kvbaton_engine.backends.base import Span
from kvbaton_engine.weights.names import Vector
from support.cuda import compile_function, stale_cache
from support.cuda_ops import BF16_STEP, oracle, run, weights_of
from support.native import assert_same_bits, noise

WEIGHTS = weights_of(a_weight=(70, 1100), a_bias=(70,), b_weight=(70, 1100), b_bias=(70,), n_weight=(1100,))
WEIGHTS |= weights_of(h_weight=(48,), heads_weight=(4 * 80, 32), factor=(1,))
HEADS = Columns(0, 144, 1100)  # three of 48
SOME = Columns(3, 73, 1100)
ROW_OPS = {
    "norm": (lambda ops, x: ops.rms_norm(x, "n", 1e-5), BF16_STEP),
    "norm with an offset": (lambda ops, x: ops.rms_norm(x, "n", 1e-5, offset=1.0), BF16_STEP),
    "linear": (lambda ops, x: ops.linear(x, {"a": 70, "b": 70}, bias=True), 1e-5),
    "residual": (lambda ops, x: ops.linear(x, {"a": 70}, residual=ops.columns(x, SOME)), 1e-5),
    "silu": (lambda ops, x: ops.glu(x, "a", "b", 70, bias=True), BF16_STEP),
    "gelu": (lambda ops, x: ops.glu(ops.scale(x, 2), "a", "b", 70, activation="gelu_tanh"), BF16_STEP),
    "scale and add": (lambda ops, x: ops.add(ops.concat([x]), ops.scale(ops.concat([x]), 0.22)), 1e-6),
    "norm by head": (lambda ops, x: ops.rms_norm(ops.columns(x, HEADS), "h", 1e-5, head_dim=48), BF16_STEP),
    "norm with no weight": (lambda ops, x: ops.rms_norm(x, None, 1e-5), BF16_STEP),
    "by head": (lambda ops, x: ops.head_linear(ops.columns(x, HEADS), "heads", Columns(1, 4, 4), 80, 16), BF16_STEP),
    "learnt scale": (lambda ops, x: ops.scale(x, Vector.of("factor", 1)), 1e-6),
    "gate": (lambda ops, x: ops.gate(ops.concat([x]), ops.scale(x, -3), "gelu_tanh"), 1e-5),
    "one gate": (lambda ops, x: ops.gate(x, ops.columns(x, Columns(7, 8, 1100)), "sigmoid"), 1e-5),
    "soft cap": (lambda ops, x: ops.soft_cap(ops.scale(x, 40), 30), 1e-5),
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


def test_angles_are_as_precise_at_a_far_position():
    model = compile_function(lambda ops: {"y": ops.angles([1 / (2 * np.pi)])}, {}, stale_cache(131072, 4096))
    model.run([Span([0], 131071, [range(32)], 0)])
    np.testing.assert_allclose(model.result("y"), [[np.cos(131071), np.sin(131071)]], atol=1e-7)
