"""A product with packed MXFP4 has the bits of one with the same weights in bf16."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvbaton_engine.backends.base import Span
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.mxfp4 import VALUES
from kvbaton_engine.weights.names import Rename
from support.native import INSTRUCTION_SETS, assert_same_bits, backend, compile_function, noise, stale_cache

INPUTS, WIDTH = 160, 75
NAMES = ("gate_proj", "up_proj")


def function(ops):
    x = ops.input("x", INPUTS)
    return {"linear": ops.linear(x, dict.fromkeys(NAMES, WIDTH), True), "glu": ops.glu(x, *NAMES, WIDTH, True)}


def load(function, packed, folder, isa):
    save_file(packed, folder / "model.safetensors")
    checkpoint = Checkpoint(folder, rules=[Rename(f"{name}_blocks", f"{name}.weight") for name in NAMES])
    return backend(isa).compile(function, checkpoint, stale_cache(32), 32, lambda _: None)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("exponents", [(118, 128), (1, 6), (246, 253)], ids=["usual", "least", "greatest"])
def test_bits_are_those_of_bf16(tmp_path, isa, exponents):
    random, packed, plain = np.random.default_rng(0), {}, {}
    for name in NAMES:
        codes = random.integers(256, size=(WIDTH, INPUTS // 32, 16), dtype=np.uint8)
        scales = random.integers(*exponents, size=(WIDTH, INPUTS // 32, 1), dtype=np.uint8)
        values = VALUES[np.stack([codes & 15, codes >> 4], -1)].reshape(WIDTH, -1, 32)
        bias = {f"{name}.bias": noise(name, WIDTH)}
        packed |= {f"{name}_blocks": codes, f"{name}_scales": scales[..., 0]} | bias
        plain |= {f"{name}.weight": np.ldexp(values, scales.astype(int) - 127).reshape(WIDTH, -1)} | bias
    model = load(function, packed, tmp_path, isa)
    reference = compile_function(function, plain)

    for rows in (1, 2, 3, 4, 5, 13, 30):
        x = noise("x", rows, INPUTS, scale=2.0 ** (123 - exponents[0]) / 16)
        for each in (model, reference):
            each.run([Span([0] * rows, 0, [[0]], 0)], x=x)
        for name in ("linear", "glu"):
            assert_same_bits(model.result(name), reference.result(name))


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_a_scale_past_the_range_of_bf16_is_taken_as_the_nearest_in_it(tmp_path, isa):
    codes = np.zeros((4, 1, 16), np.uint8)
    codes[:, 0, 0] = [2, 1, 2, 0]  # the first input's weights are 1, 1/2, 1 and 0, and all others are 0
    packed = {"up_proj_blocks": codes, "up_proj_scales": np.uint8([[0], [0], [255], [255]])}
    model = load(lambda ops: {"out": ops.linear(ops.input("x", 32), {"up_proj": 4})}, packed, tmp_path, isa)
    model.run([Span([0], 0, [[0]], 0)], x=np.ones((1, 32), np.float32))
    assert model.result("out").tolist() == [[2.0**-126, 0, 2.0**125, 0]]
