"""The integer kernels against the arithmetic that weights/integer.py defines, bit for bit."""

from dataclasses import dataclass

import numpy as np
import pytest

from kvbaton_engine.backends.base import Span
from kvbaton_engine.weights import registry
from kvbaton_engine.weights.integer import Integer, Quantized
from kvbaton_engine.weights.integer_at_load import quantize
from support.native import INSTRUCTION_SETS, assert_same_bits, backend, compile_function, noise

OUTPUTS = 70


def bf16_bits(values):
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def widened(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


@pytest.fixture
def given_weights(monkeypatch):
    """Makes every matrix these codes."""

    def give(weights, **fields):
        @dataclass(frozen=True)
        class Given(Integer):
            @classmethod
            def of(cls, checkpoint, name):
                return cls(**fields)

            def quantized(self, checkpoint, name, outputs):
                return Quantized(*(array[outputs.start : outputs.stop] for array in weights))

        monkeypatch.setattr(registry, "FORMATS", (Given,))
        return {"w.weight": np.zeros(weights.codes.shape, np.float32)}

    return give


def random_weights(inputs, bits, block, symmetric):
    """The first two outputs are the extremes, which would saturate a sum in 16 bits."""
    random, blocks = np.random.default_rng(0), (OUTPUTS, -(-inputs // block))
    codes = random.integers(2**bits, size=(OUTPUTS, inputs), dtype=np.uint8)
    codes[0], codes[1] = 0, 2**bits - 1
    zeros = np.full(blocks, 2 ** (bits - 1)) if symmetric else random.integers(2**bits, size=blocks)
    return Quantized(codes, widened(bf16_bits(noise("scales", *blocks, scale=0.01))), zeros.astype(np.uint8))


def defined_product(x, weights, block):
    total = np.zeros((len(x), OUTPUTS), np.float32)
    for index, start in enumerate(range(0, x.shape[1], block)):
        part = x[:, start : start + block]
        peak = np.maximum(np.abs(part).max(axis=1, keepdims=True), np.float32(2.0**-100))
        levels = weights.codes[:, start : start + block].astype(int) - weights.zeros[:, index, None]
        sums = np.rint(part * (127 / peak)).astype(int) @ levels.T
        total += sums.astype(np.float32) * (peak / 127 * weights.scales[:, index])
    return total


def multiplier(tensors, inputs, isa):
    model = compile_function(
        lambda ops: {"logits": ops.linear(ops.input("x", inputs), {"w": OUTPUTS})}, tensors, on=backend(isa)
    )
    return lambda x: model.forward([Span([0] * len(x), 0, [range(20)], len(x))], x=x).values.copy()


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("inputs", "block", "symmetric", "shuffled"),
    [(256, 128, True, False), (201, 64, False, False), (40, 32, False, True), (300, 96, True, True)],
)
def test_a_product_has_the_defined_bits_for_any_number_of_rows(
    given_weights, isa, bits, inputs, block, symmetric, shuffled
):
    weights = random_weights(inputs, bits, block, symmetric)
    order = np.random.default_rng(1).permutation(inputs) if shuffled else np.arange(inputs)
    fields = {
        "bits": bits,
        "block": block,
        "symmetric": symmetric,
        "bf16_scales": block < 96,
        "order": tuple(order.tolist()) if shuffled else (),
    }
    multiply = multiplier(given_weights(weights, **fields), inputs, isa)
    x = widened(bf16_bits(noise("x", 500, inputs)))
    x[0], x[1], x[2], x[3, 7] = 1, -1, 0, 3072
    expected = defined_product(x[:, order], weights, block)
    for rows in (*range(1, 15), 25, 500):
        assert_same_bits(multiply(x[:rows]), expected[:rows])


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_activation_that_is_no_number_spoils_its_own_row_alone(given_weights, isa, bad):
    weights = random_weights(128, 4, 64, False)
    multiply = multiplier(given_weights(weights, bits=4, block=64, symmetric=False), 128, isa)
    x = widened(bf16_bits(noise("x", 3, 128)))
    expected = defined_product(x, weights, 64)
    x[1, 100] = bad
    out = multiply(x)
    assert not np.isfinite(out[1]).any()
    assert_same_bits(out[::2], expected[::2])


@pytest.mark.parametrize(("bits", "symmetric"), [(4, False), (8, True)])
def test_an_embedding_is_what_its_codes_stand_for(given_weights, bits, symmetric):
    weights = random_weights(100, bits, 64, symmetric)
    tensors = given_weights(weights, bits=bits, block=64, symmetric=symmetric, bf16_scales=symmetric)
    model = compile_function(lambda ops: {"logits": ops.embed("w", OUTPUTS, 100)}, tensors)
    expected = stood_for(weights, 64)
    assert_same_bits(model.forward([Span(list(range(OUTPUTS)), 0, [range(3)], OUTPUTS)]).values, expected)


def stood_for(weights, block=32):
    blocks = np.arange(weights.codes.shape[1]) // block
    return (weights.codes.astype(np.float32) - weights.zeros[:, blocks]) * weights.scales[:, blocks]


@pytest.mark.parametrize("bits", [4, 8])
def test_the_search_beats_scaling_by_the_extreme_and_is_the_same_everywhere(bits):
    stored = bf16_bits(noise("w", 200, 128 + 23))
    found, weights = quantize(stored, bits, "portable"), widened(stored)
    assert found.codes.max() < 2**bits
    assert_same_bits(widened(bf16_bits(found.scales)), found.scales)
    for isa in INSTRUCTION_SETS:
        assert [array.tobytes() for array in quantize(stored, bits, isa)] == [array.tobytes() for array in found]
    runs = weights[:, :128].reshape(-1, 32)
    step = np.abs(runs).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
    plain = np.square(np.rint(runs / step) * step - runs).mean()
    assert np.square(stood_for(found) - weights)[:, :128].mean() < (0.75 if bits == 4 else 0.95) * plain


@pytest.mark.parametrize("bits", [4, 8])
def test_odd_runs_of_weights_keep_their_meaning(bits):
    weights = np.zeros((6, 32), np.float32)
    weights[1], weights[2], weights[3, 5], weights[4, 9], weights[5, 0] = 0.5, -(2.0**20), 2.0**-30, np.nan, -np.inf
    values = stood_for(quantize(bf16_bits(weights), bits, INSTRUCTION_SETS[0]))
    np.testing.assert_allclose(values[:4], weights[:4], rtol=2**-8)
    assert np.isnan(values[4:]).all()
