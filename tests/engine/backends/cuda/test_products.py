"""Matrix products: each format's values, and that no tile, batch or shard changes a bit."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from kvbaton.model.sharding import Columns
from kvbaton_engine.backends.cuda.checks.reference import Comparer
from kvbaton_engine.backends.cuda.checks.tuner import candidates
from kvbaton_engine.backends.cuda.chip import Chip
from kvbaton_engine.backends.cuda.kernels import matmul as kernels
from kvbaton_engine.backends.cuda.kernels.matmul import matmul
from kvbaton_engine.backends.cuda.kernels.matrix import PLAIN_TILE, Matrix, Tile
from kvbaton_engine.backends.cuda.launcher import BATCH_SIZES, Choices
from kvbaton_engine.weights.mxfp4 import VALUES
from kvbaton_engine.weights.names import Rename
from support.cuda import DEVICE, FP8, ON_GPU, compile_function
from support.cuda_ops import BF16_STEP, in_fp8, run, weights_of
from support.native import assert_same_bits, noise

INPUTS, OUTPUTS = 1120, 70  # two segments, of which the second is short and ends inside a block
FP8_SUM = 2e-3 if ON_GPU else 1e-5  # Hopper's tensor cores sum FP8 in less than fp32


def on_device(*label_and_shape, scale=1.0):
    return torch.from_numpy(noise(*label_and_shape, scale=scale)).to(DEVICE)


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def matrix_of(kind):
    scales = on_device("scales", 9, OUTPUTS).abs() / 100
    if kind == "bf16":
        return Matrix(on_device("w", OUTPUTS, INPUTS).bfloat16())
    if kind == "fp8":
        return Matrix(on_device("w", OUTPUTS, INPUTS, scale=50).to(FP8), scales, format="fp8", bits=8)
    codes = random_bytes(0, 256, OUTPUTS, INPUTS // 2)
    if kind == "mxfp4":
        return Matrix(codes, random_bytes(118, 128, INPUTS // 32, OUTPUTS), format="mxfp4", bits=4)
    return Matrix(codes, scales, format="integer", bits=4, block=128, zeros=random_bytes(0, 16, 9, OUTPUTS))


@pytest.mark.parametrize("kind", ["bf16", "fp8", "mxfp4", "integer"])
def test_every_tile_gives_the_bits_of_the_plain_one(kind):
    matrix = replace(matrix_of(kind), unsharded_outputs=OUTPUTS, bias=on_device("bias", OUTPUTS).bfloat16())
    x, residual, chip = (
        on_device("x", 19, INPUTS).bfloat16(),
        on_device("r", 19, OUTPUTS),
        Chip.of(torch.device(DEVICE)),
    )
    tiles = {tile for size in BATCH_SIZES for tile in candidates(matrix.product, size, chip)}
    assert {tile.parallel for tile in tiles} == {False, True}
    expected = matmul(PLAIN_TILE, x, matrix, residual)
    for tile in tiles:
        assert torch.equal(matmul(tile, x, matrix, residual), expected), tile
    # It is the same sum in another order.
    whole = matmul(PLAIN_TILE, x, replace(matrix, unsharded_outputs=0), residual)
    assert not torch.equal(whole, expected)
    torch.testing.assert_close(whole, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


def test_segments_side_by_side_are_gated_as_one_and_rows_may_fill_several_bands(monkeypatch):
    matrix = replace(matrix_of("bf16"), unsharded_outputs=OUTPUTS, activation="silu")
    x = on_device("x", 35, INPUTS, scale=0.03).bfloat16()
    expected = matmul(PLAIN_TILE, x, matrix)
    monkeypatch.setattr(kernels, "_BAND", 2)
    assert torch.equal(matmul(Tile(64, 16, 128, 4, 3, parallel=True), x, matrix), expected)


@pytest.mark.parametrize(
    ("outputs", "inputs", "splits"),
    [(24576, 4096, 1), (6144, 4096, 2), (4096, 12288, 4), (256, 7168, 8), (64, 1000, 1)],
)
def test_the_narrower_the_matrix_the_more_segments_it_has(outputs, inputs, splits):
    assert Matrix(torch.empty(0, inputs), unsharded_outputs=outputs).product.splits == splits


def test_a_shard_of_a_wide_matrix_is_not_summed_as_a_narrow_one():
    weights, x = {"a.weight": np.tile(weights_of(a_weight=(8, 1024))["a.weight"], (1536, 1))}, noise("x", 2, 1024)
    cut = Columns(0, 8, 12288)
    shard = compile_function(lambda ops: {"y": ops.linear(ops.input("x", 1024), {"a": cut})}, weights)
    unsplit = Matrix(torch.from_numpy(weights["a.weight"][:8]).bfloat16().to(DEVICE))
    assert_same_bits(
        run(shard, x), matmul(PLAIN_TILE, torch.from_numpy(x).bfloat16().to(DEVICE), unsplit).cpu().numpy()
    )


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("blocks", [1, 3])
def test_fp8_weights_multiply_activations_that_are_scaled_by_their_own_row(blocks, activation):
    bits = torch.from_numpy(noise("w", 70, 300, scale=100)).clamp(-448, 448).to(FP8)
    bits[0] = (torch.arange(300) % 127).byte().view(FP8)  # every value, with the subnormals
    scales, x = torch.from_numpy(noise("s", blocks, 70)).abs() / 2000, torch.from_numpy(noise("x", 5, 300)).bfloat16()
    x[1], x[2, 7] = 0, 60
    matrix = Matrix(bits.to(DEVICE), scales.to(DEVICE), activation=activation, format="fp8", bits=8)
    expected = in_fp8(x) @ (bits.double() * scales.T.repeat_interleave(128 if blocks > 1 else 300, 1)[:, :300]).T
    if activation:
        expected = torch.nn.functional.silu(expected[:, ::2]) * expected[:, 1::2]
    actual, size = matmul(PLAIN_TILE, x.to(DEVICE), matrix), float(expected.abs().max())
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=BF16_STEP * bool(activation), atol=FP8_SUM * size)

    x[4, 200] = torch.inf
    spoilt = matmul(PLAIN_TILE, x[3:].to(DEVICE), matrix)
    assert torch.equal(spoilt[0], actual[3])
    assert spoilt[1].isnan().all()


def test_packed_mxfp4_gives_what_its_values_do_in_bf16(tmp_path):
    def function(ops):
        return {"y": ops.linear(ops.input("x", 160), {"up_proj": 75})}

    codes, scales = random_bytes(0, 256, 75, 5, 16).cpu().numpy(), random_bytes(110, 135, 75, 5).cpu().numpy()
    save_file({"up_proj_blocks": codes, "up_proj_scales": scales}, tmp_path / "model.safetensors")
    values = np.ldexp(
        VALUES[np.stack([codes & 15, codes >> 4], -1)].reshape(75, 5, 32), scales[..., None].astype(int) - 127
    )
    packed, x = (
        compile_function(function, tmp_path, rules=[Rename("up_proj_blocks", "up_proj.weight")]),
        noise("x", 5, 160),
    )
    expected = run(compile_function(function, {"up_proj.weight": values.reshape(75, 160)}), x)
    comparer = Comparer(Chip.of(torch.device(DEVICE)), Choices())
    comparer.run(matmul, PLAIN_TILE, on_device("x", 2, INPUTS).bfloat16(), matrix_of("mxfp4"), None)
    assert comparer.checks()[0].passed
    # A GPU may deal the inputs out to its instructions otherwise when it has to widen them.
    np.testing.assert_allclose(run(packed, x), expected, rtol=0, atol=1e-5 * np.abs(expected).max() * ON_GPU)
