"""Integer checkpoints that the formats' own libraries pack: `make test-packers`.

Each library packs a tiny model and writes its settings. We must read from those files the values that the library
itself unpacks from them. Where the library can be given the codes, its tensors must also be those of
`support.published`, on which `make test` relies.
"""

import json
import shutil
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from itertools import accumulate

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.weights.registry import read_fp32
from support.answers import ids
from support.checkpoints import make_checkpoint
from support.family_runs import in_one_pass
from support.published import Kind, pack, publish

TOKENS = ids(30, 0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    return make_checkpoint(tmp_path_factory.mktemp("source"), "qwen2", **shape)


def imported(module):
    """Without running its packages' `__init__`, which in AutoAWQ and AutoGPTQ need an older transformers."""
    for package in accumulate(module.split(".")[:-1], "{}.{}".format):
        sys.modules.setdefault(package, module_from_spec(find_spec(package)))
    return import_module(module)


def assert_reads_as(folder, source, values):
    """And that the model runs, with about the logits that those values give as floats."""
    checkpoint = open_checkpoint(folder, load_architecture(folder))
    assert len(values) == 7
    for name, expected in values.items():
        assert checkpoint.stored(name).dtype in ("I32", "I8")
        np.testing.assert_array_equal(read_fp32(checkpoint, name), expected, name)
    plain = shutil.copytree(source, folder.parent / "plain")
    tensors = load_file(source / "model.safetensors") | {name: value.contiguous() for name, value in values.items()}
    save_file(tensors, plain / "model.safetensors")
    expected = in_one_pass(plain, TOKENS)
    assert np.linalg.norm(in_one_pass(folder, TOKENS) - expected) < 0.05 * np.linalg.norm(expected)


def assert_packs_as_we_read(source, folder, kind, settings, pack_module, least_zero=0):
    """`pack_module(linear, scales, zeros, g_idx)` gives a library's tensors, and the values that it unpacks."""
    tensors, values = load_file(source / "model.safetensors"), []
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name][2] = -tensors[name][2].abs()  # for the greatest zero point
        if not least_zero:
            tensors[name][4] = tensors[name][4].abs()

    def with_library(matrix, kind):
        linear = torch.nn.Linear(*matrix.codes.shape[::-1], bias=False)
        linear.weight.data = matrix.values
        theirs, unpacked = pack_module(linear, matrix.scales.float(), matrix.zeros.float(), matrix.groups.int())
        theirs["scales"] = theirs["scales"].half()
        torch.testing.assert_close(theirs, pack(matrix, kind), rtol=0, atol=0)
        values.append(unpacked)
        return theirs

    shutil.copytree(source, folder)
    matrices = publish(tensors, folder, kind, with_library, lambda name: name.endswith("_proj.weight"), settings)
    assert_reads_as(folder, source, dict(zip(matrices, values, strict=True)))


def tensors_of(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize("group", [32, 128])
def test_autoawq(source, tmp_path, group):
    gemm = imported("awq.modules.linear.gemm")
    settings = imported("awq.models._config").AwqConfig(q_group_size=group).to_transformers_dict()

    def pack_module(linear, scales, zeros, _):
        module = gemm.WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
        return tensors_of(module), gemm.dequantize_gemm(
            module.qweight, module.qzeros, module.scales.float(), 4, group
        ).T

    assert_packs_as_we_read(source, tmp_path / "model", Kind("awq", group=group), settings, pack_module)


GPTQ = [(4, 128, True, False), (4, 32, False, True), (8, -1, True, False), (8, 64, False, True)]


@pytest.mark.parametrize(("bits", "group", "symmetric", "scattered"), [*GPTQ, (4, 96, False, True)])
def test_autogptq(source, tmp_path, bits, group, symmetric, scattered):
    """It cannot store a zero point of 0."""
    kind = Kind("gptq", bits, group, symmetric, scattered)

    def pack_module(linear, scales, zeros, groups):
        inputs, outputs = linear.in_features, linear.out_features
        module = imported("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(bits, group, inputs, outputs, False)
        module.pack(linear, scales, zeros, groups)
        return tensors_of(module), module(torch.eye(inputs)).T

    assert_packs_as_we_read(source, tmp_path / "model", kind, kind.settings, pack_module, least_zero=1)


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("bits", "group", "symmetric", "scattered"), GPTQ)
def test_gptqmodel(source, tmp_path, layout, bits, group, symmetric, scattered):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model as versions

    keys = {"bits": bits, "group_size": group, "sym": symmetric, "desc_act": scattered}
    config = QuantizeConfig(format=layout, offload_to_disk=False, **keys)

    def pack_module(linear, scales, zeros, groups):
        module = TorchLinear(in_features=linear.in_features, out_features=linear.out_features, bias=False, **keys)
        module.pack_original(linear, scales, zeros, groups)
        if layout == "gptq":
            versions.convert_gptq_v2_to_v1_format_module(module, config)
        saved = tensors_of(module)
        if layout == "gptq":
            versions.convert_gptq_v1_to_v2_format_module(module, bits, torch.int32)
        module.scales = module.scales.float()
        return saved, module.dequantize_weight().T

    kind, settings = Kind(layout, bits, group, symmetric, scattered), json.loads(json.dumps(config.to_dict()))
    assert_packs_as_we_read(source, tmp_path / "model", kind, settings, pack_module)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W4A16", {}),
        ("W4A16_ASYM", {"group_size": 32}),
        pytest.param("W4A16", {"group_size": 64, "actorder": "group"}, id="g_idx"),
        ("W8A16", {"symmetric": False, "strategy": "channel", "group_size": None}),
        ("W8A8", {}),
        ("W8A8", {"symmetric": False}),
        ("W8A8", {"symmetric": False, "strategy": "tensor"}),
        ("W4A8", {}),
    ],
)
def test_compressed_tensors(source, tmp_path, preset, changes):
    """Here the library rounds the weights too, and transformers saves them."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    weights = scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    modules = {f"{name}.weight": module for name, module in model.named_modules() if name.endswith("_proj")}
    for module in modules.values():
        weight, inputs = module.weight.data, module.in_features
        if weights.actorder == "group":
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
            module.weight_g_idx.data, weight = (order.argsort() // weights.group_size).int(), weight[:, order]
        groups = weight.reshape(*module.weight_scale.shape, -1)
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), weights)
        module.weight_scale.data = scales
        if not weights.symmetric:
            module.weight_zero_point.data = zeros

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder := shutil.copytree(source, tmp_path / "model"))
    compressor.update_config(folder)
    compressor.decompress_model(model)
    assert_reads_as(folder, source, {name: module.weight.data for name, module in modules.items()})
