"""Every FP8 value widens, and every bf16 value narrows, as in torch."""

import numpy as np
import pytest
import torch

from kvbaton_engine.backends.base import Span
from kvbaton_engine.weights.fp8 import narrow, widen
from support.fp8 import narrowed
from support.native import INSTRUCTION_SETS, backend, compile_function, noise, stale_cache

CODES = np.arange(256, dtype=np.uint8)
VALUES = torch.from_numpy(CODES).view(torch.float8_e4m3fn).float().numpy()
EVERY_BF16 = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)


def by_torch(values):
    return narrowed(torch.from_numpy(values)).float().numpy()


def test_numpy_widens_every_value():
    np.testing.assert_array_equal(widen(CODES), VALUES)


def test_numpy_narrows_to_the_nearest_and_saturates():
    ties_broken = (EVERY_BF16.view(np.uint32) + 1).view(np.float32)
    for values in (EVERY_BF16, ties_broken, noise("x", 9999, scale=200), noise("x", 9999, scale=0.01)):
        np.testing.assert_array_equal(widen(narrow(values)), by_torch(values))


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("rows", [1, 13])
def test_the_kernels_widen_every_value(isa, rows):
    weights = {"a.weight": CODES[:, None], "a.weight_scale": np.float32([1])}
    model = compile_function(lambda ops: {"out": ops.linear(ops.input("x", 1), {"a": 256})}, weights, on=backend(isa))
    model.run([Span([0] * rows, 0, [[0]], 0)], x=np.ones((rows, 1), np.float32))
    np.testing.assert_array_equal(model.result("out"), np.tile(VALUES, (rows, 1)))


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("scale", [1, 0.037])
def test_the_kernels_narrow_every_value(isa, scale):
    kv = stale_cache(256, 256, head_dim=256, fp8=True)
    model = compile_function(
        lambda ops: {"out": ops.attend(ops.input("x", 768), 0, 1 / 16)},
        {"model.layers.0.self_attn.v_scale": np.float32([scale])},
        kv,
        on=backend(isa),
    )
    model.run([Span([0] * 256, 0, [[0]], 0)], x=np.pad(EVERY_BF16.reshape(256, 256), [(0, 0), (512, 0)]))
    expected = by_torch((torch.from_numpy(EVERY_BF16) / scale).numpy())
    np.testing.assert_array_equal(widen(kv[0, 0, 1].ravel()), expected)
