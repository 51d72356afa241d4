"""Reading AWQ, GPTQ and compressed-tensors' integers: their values, their shards, and what is refused."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.config import WorkerConfig
from kvbaton.model.quantization import declared
from kvbaton.setup_error import SetupError
from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.training.heads.base import TargetWeights
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.registry import format_of, held_bytes, read_fp32
from kvbaton_engine.worker.plan import plan_worker
from support.families import write_example
from support.native import noise
from support.published import KINDS, Kind, make_integer_twins, pack, publish, rounded

WEIGHT = torch.from_numpy(noise("w", 43, 300))  # neither side is a whole number of words or of groups
WEIGHT[2], WEIGHT[9] = WEIGHT[2].abs(), -WEIGHT[9].abs()  # for the least and the greatest zero point
UP = "model.layers.1.mlp.up_proj"
AWQ, GPTQ, W4A16 = (KINDS[name].settings for name in ("awq", "gptq", "w4a16"))


def rewrite(folder, changes):
    """None drops a tensor, and a function changes it."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {name: change(tensors[name]) if callable(change) else change for name, change in changes.items()}
    save_file({name: t.contiguous() for name, t in tensors.items() if t is not None}, folder / "model.safetensors")


def assert_has_values(folder, matrix, name="w.weight"):
    np.testing.assert_array_equal(read_fp32(Checkpoint(folder), name), matrix.values)


def with_weights(**keys):
    [group] = W4A16["config_groups"].values()
    return W4A16 | {"config_groups": {"group_0": group | {"weights": group["weights"] | keys}}}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_matrix_has_its_own_values_and_any_shard_has_its_rows(tmp_path, kind):
    [matrix] = publish({"w.weight": WEIGHT}, tmp_path, kind).values()
    assert_has_values(tmp_path, matrix)
    held_as = format_of(checkpoint := Checkpoint(tmp_path), "w.weight")
    assert (held_as.bits, held_as.symmetric, bool(held_as.order)) == (kind.bits, kind.symmetric, kind.scattered)
    whole = held_as.read(checkpoint, "w.weight", range(43))
    assert [(plane.dtype, plane.shape[1]) for plane in whole] == [(p.dtype, p.width) for p in held_as.planes(300)]
    assert held_bytes(checkpoint) == sum(plane.nbytes for plane in whole)
    for outputs in (range(3), range(5, 27), range(41, 43), range(43, 43)):
        for part, plane in zip(held_as.read(checkpoint, "w.weight", outputs), whole, strict=True):
            np.testing.assert_array_equal(part, plane[outputs.start : outputs.stop])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("phi3", "awq"),
        ("phi3", "gptq with g_idx"),
        ("phi3", "w4a16 asymmetric"),
        ("mixtral", "gptq 8 with g_idx"),
        ("granitemoe", "w4a16 asymmetric"),
        ("granitemoe", "w8a8 asymmetric"),
        ("qwen3_moe stacked, renormalised", "w4a16 with g_idx"),
        ("gemma3 multimodal", "awq"),
    ],
)
def test_fused_stacked_and_renamed_matrices_have_their_plain_names(tmp_path, name, kind):
    twins = make_integer_twins(write_example(tmp_path / "source", name), tmp_path, KINDS[kind])
    packed, plain = (open_checkpoint(folder, load_architecture(folder)) for folder in twins)
    for tensor in plain.sources:
        np.testing.assert_array_equal(read_fp32(packed, tensor), read_fp32(plain, tensor), tensor)
    assert held_bytes(packed) < 0.9 * held_bytes(plain)
    assert plan_worker(twins[0], WorkerConfig()).architecture.quantization == declared(
        {"quantization_config": KINDS[kind].settings}
    )


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gptq", {"w.g_idx": None}),
        ("gptq 8 by channel", {"w.g_idx": None}),
        ("w4a16", {"w.weight_g_idx": torch.full((296,), -1, dtype=torch.int32)}),
        ("w4a16", {"w.weight_zero_point": torch.zeros(43, 3, dtype=torch.int8), "w.weight_shape": torch.Tensor.int}),
        ("w8a8", {"w.input_scale": torch.ones(1), "w.weight_scale": torch.Tensor.float}),
    ],
)
def test_older_releases_wrote_other_tensors(tmp_path, kind, changes):
    [matrix] = publish({"w.weight": WEIGHT[:, :296]}, tmp_path, KINDS[kind]).values()
    rewrite(tmp_path, changes)
    assert_has_values(tmp_path, matrix)


def test_zero_points_of_packed_weights_need_not_be_packed(tmp_path):
    [matrix] = publish({"w.weight": WEIGHT}, tmp_path, KINDS["w4a16 asymmetric"]).values()
    rewrite(tmp_path, {"w.weight_zero_point": (matrix.zeros - 8).char()})
    assert_has_values(tmp_path, matrix)


@pytest.mark.parametrize(
    "kinds",
    [
        [Kind("gptq", 4, 128, True), Kind("gptq", 8, 64, True), Kind("gptq", 4, 128), Kind("gptq", 4, 32, True, True)],
        [Kind("pack-quantized", 4, 128, True), Kind("pack-quantized", 8, 64, True), Kind("pack-quantized", 4, 128)],
        [Kind("pack-quantized", 4, -1, True), Kind("int-quantized", 8, -1, True)],
    ],
    ids=["dynamic", "packed groups", "mixed precision"],
)
def test_modules_may_have_settings_of_their_own(tmp_path, kinds):
    each, matrices = [kind.settings for kind in kinds], [rounded(WEIGHT, kind) for kind in kinds]
    if kinds[0].layout == "gptq":
        settings = each[0] | {"dynamic": {f"+:{n}": own for n, own in enumerate(each)} | {"-:skipped": {}}}
    else:
        groups = {str(n): own["config_groups"]["group_0"] | {"format": own["format"]} for n, own in enumerate(each)}
        settings = each[0] | {"format": "mixed-precision", "config_groups": groups}
    modules = enumerate(map(pack, matrices, kinds))
    tensors = {f"{n}.{key}": tensor for n, module in modules for key, tensor in module.items()}
    publish(tensors, tmp_path, None, wanted=lambda name: False, settings=settings)
    for n, matrix in enumerate(matrices):
        assert_has_values(tmp_path, matrix, f"{n}.weight")


def test_settings_that_change_the_values_of_the_same_tensors_change_the_fingerprint_and_the_cache_key(tmp_path):
    kind, names, keys = Kind("gptq", group=256), set(), set()
    for other in (kind, replace(kind, layout="gptq_v2"), replace(kind, group=288), replace(kind, symmetric=True)):
        publish({"w.weight": WEIGHT[:, :296]}, tmp_path, kind, settings=other.settings)
        rewrite(tmp_path, {"w.g_idx": None})
        names.add(declared({"quantization_config": other.settings}))
        keys.add(repr(format_of(Checkpoint(tmp_path), "w.weight")))
    assert len(names) == len(keys) == 4


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "awq", "version": "GEMM"}, "awq int4 group 128 asymmetric"),
        ({"quant_method": "gptq", "bits": 4}, "gptq int4 group 128"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1, "format": "gptq_v2"}, "gptq_v2 int8 channel"),
        (KINDS["w8a8"].settings, "compressed-tensors int8 channel"),
    ],
)
def test_the_fingerprint_names_the_format(settings, name):
    assert declared({"quantization_config": settings}) == name


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (AWQ | {"version": "gemv"}, r"version \(gemv\)"),
        (AWQ | {"version": "marlin"}, r"version \(marlin\)"),
        (AWQ | {"format": "gemv_fast"}, r"format \(gemv_fast\)"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, r"bits \(8\) is not supported, only 4;"),
        (GPTQ | {"bits": 3}, r"bits \(3\) is not supported, only 4 or 8"),
        (GPTQ | {"group_size": 16}, r"group_size \(16\)"),
        (GPTQ | {"group_size": 0}, r"group_size \(0\)"),
        (GPTQ | {"group_size": "128"}, r"group_size \(128\)"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "bitblas"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"rotation": "hadamard"}, "hadamard"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, r"bits \(2\)"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": 4}}, "must be an object"),
        (W4A16 | {"format": "marlin-24"}, "marlin-24"),
        (W4A16 | {"format": "dense"}, "dense"),
        (W4A16 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (with_weights(num_bits=2), "int2"),
        (with_weights(group_size=48), r"group_size \(48\)"),
        (with_weights(strategy="block"), r"strategy \(block\)"),
    ],
)
def test_variants_that_we_lack_are_refused_by_name(settings, named):
    with pytest.raises(SetupError, match=named):
        declared({"quantization_config": settings})


@pytest.mark.parametrize(
    ("kind", "changes", "complaint"),
    [
        ("awq", {"qzeros": None}, f"{UP}.qweight .* has no {UP}.qzeros"),
        ("awq", {"scales": None}, f"{UP}.qweight has no {UP}.scales"),
        ("awq", {"scales": torch.flatten}, f"{UP}.scales .* should be 2-dimensional"),
        ("awq", {"scales": lambda t: t[:1]}, rf"{UP}.scales .* shape \(1, 136\), but config.json implies \(2, 136\)"),
        ("awq", {"qweight": lambda t: t[:32]}, rf"{UP}.weight \(from {UP}.qweight\) .* shape \(136, 32\)"),
        ("awq", {"qweight": torch.Tensor.short}, f"{UP}.qweight .* is I16"),
        ("awq", {"qweight": torch.Tensor.float}, f"{UP}.qweight .* is F32"),
        ("awq", {"weight": torch.ones(136, 64)}, f"both hold {UP}.weight"),
        ("gptq", {"qweight": torch.t}, rf"{UP}.qweight .* implies \(8, 136\) .* gptq int4 group 128"),
        ("gptq", {"scales": torch.Tensor.int}, f"{UP}.scales .* is I32"),
        ("gptq with g_idx", {"g_idx": torch.zeros_like}, f"{UP}.g_idx .* does not put 32 inputs in each group"),
        ("gptq with g_idx", {"g_idx": lambda t: 5 * t}, f"{UP}.g_idx .* does not put 32 inputs in each group"),
        ("gptq with g_idx", {"g_idx": torch.Tensor.float}, f"{UP}.g_idx .* is F32"),
        ("gptq with g_idx", {"g_idx": lambda t: t.flip(0)}, f"gate_proj.weight and {UP}.weight .* quantised alike"),
        ("w4a16", {"weight_shape": None}, f"has no {UP}.weight_shape"),
        ("w4a16", {"weight_shape": torch.tensor([136])}, "not the shape of a matrix"),
        ("w4a16", {"weight_shape": torch.Tensor.float}, f"{UP}.weight_shape .* is F32"),
        ("w4a16", {"weight_packed": lambda t: t.repeat(1, 2)}, rf"{UP}.weight_packed .* shape \(136, 16\)"),
        ("w4a16 asymmetric", {"weight_zero_point": None}, f"has no {UP}.weight_zero_point"),
        ("w8a8", {"weight_scale": None}, f"has no {UP}.weight_scale"),
        ("w8a8", {"weight_scale": torch.ones(1, dtype=torch.int32)}, f"{UP}.weight_scale .* is I32"),
    ],
)
def test_a_bad_tensor_is_refused_by_name_before_any_weight_is_read(tiny, tmp_path, kind, changes, complaint):
    folder, _ = make_integer_twins(tiny, tmp_path, KINDS[kind])
    rewrite(folder, {f"{UP}.{key}": change for key, change in changes.items()})
    with pytest.raises(SetupError, match=complaint):
        plan_worker(folder, WorkerConfig())


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (None, "qweight is packed as in awq or gptq, but config.json has no quantization_config"),
        (W4A16, "qweight is packed as in awq or gptq, but config.json declares compressed-tensors"),
        (AWQ, r"has shape \(\d+, 8\), but config.json implies"),
        (GPTQ | {"bits": 8}, "qweight .* gptq int8 group 128"),
        (GPTQ | {"group_size": 32}, "qzeros .* gptq int4 group 32"),
    ],
)
def test_a_config_that_does_not_fit_the_tensors_is_refused(tiny, tmp_path, settings, complaint):
    folder, plain = make_integer_twins(tiny, tmp_path, KINDS["gptq"])
    config = json.loads((plain / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with pytest.raises(SetupError, match=complaint):
        plan_worker(folder, WorkerConfig())


def test_integer_embeddings_are_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    publish(load_file(tiny / "model.safetensors"), folder, KINDS["w4a16"])
    with pytest.raises(SetupError, match=r"embed_tokens\.weight_packed .* is I32"):
        plan_worker(folder, WorkerConfig())


@pytest.mark.parametrize(
    ("kind", "settings", "complaint"),
    [
        (KINDS["gptq"], GPTQ | {"checkpoint_format": "gptq_v2"}, "zero points other than 8"),
        (KINDS["w8a8"], Kind("int-quantized", 4, -1, True).settings, "values beyond the 4 bits"),
    ],
)
def test_values_that_belie_the_config_are_refused_as_they_are_read(tmp_path, kind, settings, complaint):
    publish({"w.weight": WEIGHT}, tmp_path, kind, settings=settings)
    with pytest.raises(SetupError, match=complaint):
        read_fp32(Checkpoint(tmp_path), "w.weight")


def test_training_a_head_reads_an_integer_output_layer(tiny, tmp_path):
    twins = make_integer_twins(tiny, tmp_path, KINDS["gptq with g_idx"])
    assert torch.equal(*(TargetWeights.load(folder, torch.device("cpu")).lm_head for folder in twins))
