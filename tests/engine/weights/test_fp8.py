"""Each published FP8 format, and conversion at load, on tiny models."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton.config import WorkerConfig
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.base import Span
from kvbaton_engine.kv_cache.layout import pool_bytes
from kvbaton_engine.models.registry import forward, load_architecture, read_architecture
from kvbaton_engine.training.heads.base import TargetWeights
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.kv_scales import kv_scales
from kvbaton_engine.weights.registry import format_of, held_bytes, read_fp32
from kvbaton_engine.worker.plan import plan_worker
from support.fp8 import FORMATS, QWEN, compressed_tensors, make_fp8_checkpoint, quantized
from support.native import assert_same_bits, load_model
from support.torch_ops import TorchOps

TOKENS = np.random.default_rng(0).integers(1003, size=40).tolist()
UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
ATTENTION = "model.layers.1.self_attn"


@pytest.fixture(scope="module")
def source(small):
    """In bf16. Its matrices have several blocks of scales each way, and short last ones."""
    return small("qwen3", hidden_size=144, intermediate_size=264)


def logits(folder, **options):
    return load_model(folder, **options)[0].forward([Span(TOKENS, 0, [range(2)], len(TOKENS))]).values


def assert_near_the_oracle(folder, fp8_kv=False):
    arch = load_architecture(folder)
    oracle = TorchOps(
        load_file(folder / "model.safetensors"), TOKENS, len(TOKENS), arch.kv_heads, arch.head_dim, fp8_kv
    )
    expected = forward(oracle, arch)["logits"].numpy()
    share = 0.03 if fp8_kv else 0.015  # a key that rounds the other way moves further in FP8
    assert np.linalg.norm(logits(folder, fp8_kv=fp8_kv) - expected) < share * np.linalg.norm(expected)


def rewrite(folder, changes):
    """None drops a tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "model.safetensors")


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_the_oracles_logits_and_stays_in_fp8(source, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("KVBATON_CACHE", str(tmp_path / "cache"))
    folder = make_fp8_checkpoint(source, tmp_path / "model", kind, kv_scales=True)
    assert load_architecture(folder).quantization.startswith("fp8 ")
    assert load_architecture(folder, quantize="fp8") == load_architecture(folder)
    assert kv_scales(Checkpoint(folder), 1) == pytest.approx((0.042, 0.026))
    assert_near_the_oracle(folder)
    assert_near_the_oracle(folder, fp8_kv=True)
    [packed] = (tmp_path / "cache").glob("*.weights")
    assert packed.stat().st_size == pytest.approx(held_bytes(Checkpoint(folder)), rel=0.1)
    assert packed.stat().st_size < 0.8 * held_bytes(Checkpoint(source))


def test_modules_that_were_left_in_bf16_run_beside_the_others(source, tmp_path):
    assert_near_the_oracle(make_fp8_checkpoint(source, tmp_path, skip=["layers.0.mlp", "o_proj"]))


def test_conversion_at_load_is_torchs_by_channel(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[f"{name}_scale"] = quantized(tensors[name], "channel")
    rewrite(folder, tensors)
    assert_same_bits(logits(source, quantize="fp8"), logits(folder))
    assert (logits(source, quantize="fp8") != logits(source)).any()
    converted = Checkpoint(source, load_architecture(source, quantize="fp8").quantization)
    assert held_bytes(converted) == pytest.approx(held_bytes(Checkpoint(folder)), rel=0.01)


def test_a_row_of_zeros_converts_to_zeros(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    rewrite(folder, {UP: torch.zeros(264, 144)})
    assert not read_fp32(Checkpoint(folder, "fp8 at load"), UP).any()
    assert np.isfinite(logits(folder, quantize="fp8")).all()


@pytest.mark.parametrize("kind", [None, "qwen", "compressed channel", "compressed tensor"])
def test_any_slice_of_outputs_has_the_bits_of_the_whole(source, tmp_path, kind):
    checkpoint = Checkpoint(make_fp8_checkpoint(source, tmp_path, kind) if kind else source, "fp8 at load")
    read = format_of(checkpoint, UP).read
    whole_bits, whole_scales = read(checkpoint, UP, range(264))
    for start, stop in [(0, 1), (88, 176), (127, 129), (256, 264)]:
        bits, scales = read(checkpoint, UP, range(start, stop))
        np.testing.assert_array_equal(bits, whole_bits[start:stop])
        np.testing.assert_array_equal(scales, whole_scales[start:stop])


@pytest.mark.parametrize(
    ("names", "expected"),
    [([], (1, 1)), (["kv_scale"], (0.5, 0.5)), (["k_proj.output_scale", "v_proj.output_scale"], (0.5, 0.25))],
)
def test_older_names_of_kv_scales(source, tmp_path, names, expected):
    folder = shutil.copytree(source, tmp_path / "model")
    rewrite(folder, {f"{ATTENTION}.{name}": torch.tensor([0.5 / (i + 1)]).bfloat16() for i, name in enumerate(names)})
    assert kv_scales(Checkpoint(folder), 1) == expected


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({f"{UP}_scale_inv": None}, f"{UP} .* has no {UP}_scale"),
        ({f"{UP}_scale_inv": torch.ones(264, 2)}, rf"{UP}_scale_inv .* shape \(264, 2\)"),
        ({f"{UP}_scale_inv": torch.ones(3, 2, dtype=torch.uint8)}, f"{UP}_scale_inv .* is U8"),
        ({UP: torch.ones(264, 144).to(torch.float8_e5m2)}, f"{UP} .* is F8_E5M2"),
        ({UP: torch.ones(144, 264).to(torch.float8_e4m3fn)}, rf"{UP} .* shape \(144, 264\)"),
        ({UP: torch.ones(264, 144)}, f"gate_proj.weight and {UP} .* quantised alike"),
        (
            {EMBEDDING: torch.ones(1003, 144).to(torch.float8_e4m3fn), f"{EMBEDDING}_scale": torch.ones(1)},
            "embed_tokens.* is F8_E4M3",
        ),
        ({f"{ATTENTION}.k_scale": torch.ones(2, 1, 1)}, "k_scale .* not for a head"),
        ({f"{ATTENTION}.v_scale": torch.tensor(0.0)}, "v_scale .* must be a positive number"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(source, tmp_path, changes, complaint):
    rewrite(make_fp8_checkpoint(source, tmp_path), changes)
    with pytest.raises(SetupError, match=complaint):
        load_model(tmp_path, fp8_kv=True)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": ["fp8"]}, "quantization_config"),
        ("fp8", "quantization_config"),
        (QWEN | {"fmt": "e5m2"}, "e5m2"),
        (QWEN | {"weight_block_size": [32, 32]}, r"weight_block_size \(\[32, 32\]\)"),
        (compressed_tensors("channel", type="int"), "float-quantized"),
        (compressed_tensors("tensor_group", num_bits=4), "float4"),
        (compressed_tensors("group"), r"strategy \(group\)"),
        (compressed_tensors("channel", symmetric=False), "symmetric"),
        (compressed_tensors("channel") | {"format": "pack-quantized"}, "pack-quantized"),
        (compressed_tensors("channel") | {"format": "dense"}, "dense"),
        (compressed_tensors("channel") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed_tensors("channel") | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed_tensors("channel") | {"config_groups": {"a": 3}}, "must be an object"),
        (compressed_tensors("channel") | {"kv_cache_scheme": {"type": "int", "num_bits": 8}}, "kv_cache_scheme"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
    ],
)
def test_other_quantisations_are_refused_by_name(source, settings, named):
    config = json.loads((source / "config.json").read_text())
    with pytest.raises(SetupError, match=named):
        read_architecture(config | {"quantization_config": settings})


def test_modelopts_own_file_is_refused_by_name_too(source, tmp_path):
    shutil.copy(source / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A16_AWQ"}}')
    with pytest.raises(SetupError, match=r"hf_quant_config\.json: quant_algo \(W4A16_AWQ\)"):
        load_architecture(tmp_path)


def test_an_fp8_pool_is_half_the_size_with_a_drafters_region_too(tiny, tmp_path):
    drafter = {"decoding_type": "DraftTarget", "speculative_model": str(make_fp8_checkpoint(tiny, tmp_path))}
    bf16, fp8 = (
        plan_worker(tiny, WorkerConfig(kv_cache_config={"dtype": dtype, "max_tokens": 64}, speculative_config=drafter))
        for dtype in ("auto", "fp8")
    )
    assert pool_bytes(bf16.layout) == 2 * pool_bytes(fp8.layout)
    assert (bf16.kv_scales, fp8.kv_scales) == ("", "1")


def test_training_a_head_reads_an_fp8_output_layer(source, tmp_path):
    weight = load_file(source / "model.safetensors")["lm_head.weight"]
    bits, scales = quantized(weight, "block")
    rewrite(make_fp8_checkpoint(source, tmp_path), {"lm_head.weight": bits, "lm_head.weight_scale_inv": scales})
    torch.testing.assert_close(TargetWeights.load(tmp_path, torch.device("cpu")).lm_head, weight, rtol=0.07, atol=1e-4)
    assert_near_the_oracle(tmp_path)
