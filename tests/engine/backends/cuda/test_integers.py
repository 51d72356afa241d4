"""Integer weights against the native backend, whose own tests hold it to the arithmetic in weights/integer.py."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kvbaton.model.sharding import Columns, Shard
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda.kernels.matmul import matmul
from kvbaton_engine.backends.cuda.kernels.matrix import PLAIN_TILE, Matrix
from kvbaton_engine.models.ops import Experts
from kvbaton_engine.weights.checkpoint import Checkpoint
from support import native
from support.answers import ids
from support.cuda import DEVICE, compile_function, on_ranks
from support.cuda_family_runs import on_cuda
from support.families import write_example
from support.family_runs import in_one_pass
from support.native import assert_same_bits, noise
from support.published import KINDS, Kind, is_projection, make_integer_twins, pack, publish, rounded

INPUTS = 200  # the last block is short, and so is its last run
EXPERTS = Experts("mlp", count=4, top_k=2, width=40, renormalise=True)
HIDDEN = 70


def tensors_of(shapes):
    return {name: torch.from_numpy(noise(name, *shape, scale=shape[-1] ** -0.5)) for name, shape in shapes.items()}


DENSE = tensors_of({"a.weight": (45, INPUTS), "b.weight": (45, INPUTS), "a.bias": (45,), "b.bias": (45,)})
MOE = tensors_of(
    {"mlp.router.weight": (EXPERTS.count, HIDDEN)}
    | {
        f"mlp.experts.{expert}.{part}_proj.weight": (HIDDEN, EXPERTS.width)[:: 1 if part == "down" else -1]
        for expert in range(EXPERTS.count)
        for part in ("gate", "up", "down")
    }
)


def run(model, x):
    model.run([Span([0] * len(x), 0, [range(10)], 0)], x=x)
    return model.result("y")


def linear(ops, outputs=45):
    return {"y": ops.linear(ops.input("x", INPUTS), {"a": outputs, "b": outputs}, bias=True)}


def moe(ops):
    return {"y": ops.moe(ops.input("x", HIDDEN), EXPERTS)}


@pytest.mark.parametrize(
    "kind", ["awq", "gptq", "gptq with g_idx", "gptq 8 with g_idx", "w4a16 with g_idx", "w8a8", "w8a8 asymmetric"]
)
def test_a_product_has_the_bits_of_the_native_one_in_any_batch_and_shard(tmp_path, kind):
    publish(DENSE, tmp_path, KINDS[kind])
    x = noise("x", 67, INPUTS)
    x[0], x[1], x[2], x[3, 7] = 1, -1, 0, 3072
    x[4] = np.arange(INPUTS) % 32 - 15.5
    x[4, ::16] = 127  # so that the others lie halfway between two steps
    expected, model = run(native.compile_function(linear, tmp_path), x), compile_function(linear, tmp_path)
    assert_same_bits(run(model, x), expected)
    assert_same_bits(run(model, x[66:]), expected[66:])
    shard = compile_function(lambda ops: linear(ops, Columns(5, 22, 45)), tmp_path)
    assert_same_bits(run(shard, x[:3]), expected[:3, np.r_[5:22, 50:67]])


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_so_has_one_with_weights_that_are_converted_at_load(monkeypatch, quantization):
    def projection(ops):
        return {"y": ops.linear(ops.input("x", INPUTS), {"up_proj": 45})}

    monkeypatch.setattr(Checkpoint, "convert", property(lambda _: quantization, lambda *_: None))
    weights, x = {"up_proj.weight": DENSE["a.weight"].numpy()}, noise("x", 3, INPUTS)
    expected = run(native.compile_function(projection, weights), x)
    assert_same_bits(run(compile_function(projection, weights), x), expected)


def test_a_block_need_not_be_a_power_of_two():
    codes = torch.randint(256, (9, 192), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    scales, x = torch.from_numpy(noise("scales", 2, 9)), torch.from_numpy(noise("x", 3, 192)).bfloat16()

    def product(inputs, blocks):
        weight = codes[:, inputs].contiguous().to(DEVICE)
        matrix = Matrix(weight, scales[blocks].to(DEVICE), format="integer", bits=8, block=96)
        return matmul(PLAIN_TILE, x[:, inputs].contiguous().to(DEVICE), matrix)

    assert torch.equal(product(slice(192), [0, 1]), product(slice(96), [0]) + product(slice(96, 192), [1]))


def test_a_gated_product_is_within_a_step_of_bf16_of_the_native_one(tmp_path):
    def glu(ops):
        return {"y": ops.scale(ops.glu(ops.input("x", INPUTS), "a", "b", 45, bias=True), 1.0)}

    publish(DENSE, tmp_path, KINDS["gptq with g_idx"])
    x = noise("x", 5, INPUTS)
    expected = run(native.compile_function(glu, tmp_path), x)
    np.testing.assert_allclose(run(compile_function(glu, tmp_path), x), expected, rtol=2**-7)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_activation_that_is_no_number_spoils_its_own_row_alone(tmp_path, bad):
    publish(DENSE, tmp_path, KINDS["gptq"])
    model, x = compile_function(linear, tmp_path), noise("x", 3, INPUTS)
    sound = run(model, x)
    x[1, 150] = bad
    spoilt = run(model, x)
    assert np.isnan(spoilt[1]).all()
    assert_same_bits(spoilt[::2], sound[::2])


def publish_experts(folder, kind, first):
    """The first expert is of a kind of its own."""
    publish(MOE, folder, kind, wanted=lambda name: is_projection(name) and ".0." not in name)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if ".0." in name]:
        packed = pack(rounded(tensors.pop(name), first), first)
        tensors |= {name.replace("weight", key): tensor for key, tensor in packed.items()}
    settings = kind.settings | {"dynamic": {"0": first.settings}}
    publish(tensors, folder, kind, wanted=lambda name: False, settings=settings)


@pytest.mark.parametrize(
    ("kind", "first"),
    [(Kind("gptq", scattered=True), Kind("gptq")), (KINDS["gptq 8 by channel"],) * 2],
    ids=["each in its own order", "in no order"],
)
def test_experts_match_the_native_ones_and_no_batch_or_split_changes_a_bit(tmp_path, kind, first):
    publish_experts(tmp_path, kind, first)
    x, model = noise("x", 9, HIDDEN), compile_function(moe, tmp_path)
    whole = run(model, x)
    assert model.expert_load().all()
    errors = np.abs(whole - run(native.compile_function(moe, tmp_path), x)).max(1)
    # A row in which a gated value rounds to the other side is off by that one step.
    assert errors.max() < 1e-2
    assert np.mean(errors < 2e-6) > 0.75

    def rank(links):  # with a row of padding, whose picks have no expert
        return run(compile_function(moe, tmp_path, links=links, graphs=(4,)), x[[7, 2, 5]])

    parts = on_ranks([Shard(4, 1, n, 2) for n in range(4)], rank)
    assert_same_bits(np.concatenate(parts, 1), whole[[7, 2, 5]])


def test_experts_that_differ_in_more_than_their_order_are_refused(tmp_path):
    publish_experts(tmp_path, Kind("gptq"), Kind("gptq", bits=8))
    with pytest.raises(SetupError, match=r"the experts of mlp .* must be quantised alike"):
        compile_function(moe, tmp_path)


def test_a_whole_model_with_fused_projections_and_an_integer_output_layer_is_near_its_values_in_floats(tmp_path):
    packed, plain = make_integer_twins(write_example(tmp_path / "source", "phi3"), tmp_path, KINDS["w4a16 with g_idx"])
    expected = in_one_pass(plain, tokens := ids(5, 0))
    assert np.linalg.norm(on_cuda(packed, tokens) - expected) < 0.05 * np.linalg.norm(expected)
