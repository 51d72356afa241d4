"""FP8 checkpoints in the published formats, made with torch's own e4m3."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def compressed_tensors(strategy, **weights):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": strategy} | weights
    activations = {"num_bits": 8, "type": "float", "dynamic": True, "strategy": "token"}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": activations}},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "sparsity_config": {},
    }


QWEN = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# The quantization_config, what shares a scale, and the scales' name and type.
FORMATS = {
    "qwen": (QWEN, "block", "weight_scale_inv", torch.bfloat16),
    "fp8 static": ({"quant_method": "fp8", "activation_scheme": "static"}, "scalar", "weight_scale", torch.float32),
    "compressed block": (compressed_tensors("block", block_structure=[128, 128]), "block", "weight_scale", torch.float),
    "compressed channel": (compressed_tensors("channel"), "channel", "weight_scale", torch.bfloat16),
    "compressed tensor": (compressed_tensors("tensor"), "tensor", "weight_scale", torch.float16),
    "modelopt": (None, "scalar", "weight_scale", torch.float32),
}


def quantized(weight, sharing, dtype=torch.float32):
    """The weight in e4m3, and its scales as a checkpoint has them."""
    magnitudes = weight.float().abs()
    if sharing == "block":
        peaks = torch.nn.functional.max_pool2d(magnitudes[None], 128, ceil_mode=True)[0]
    else:
        peaks = magnitudes.amax(1, keepdim=True) if sharing == "channel" else magnitudes.max()
    scales = (peaks / 448).to(dtype).reshape(1 if sharing == "tensor" else peaks.shape)
    return narrowed(weight.float() / spread(scales, weight.shape).float()), scales


def narrowed(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn)


def spread(scales, shape):
    """A scale for each weight."""
    if scales.numel() == 1 or scales.shape == (shape[0], 1):
        return scales.double().expand(shape)
    return scales.double().repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]


def make_fp8_twins(source, folder, in_blocks=False):
    """Two copies of a checkpoint in any layout, whose layers' matrices have equal values in FP8 and in bf16.

    Each output has its own scale, or each block of 128 by 128. Scales are powers of two, so they round nothing.
    """
    fp8, bf16 = (Path(shutil.copytree(source, folder / name)) for name in ("fp8", "bf16"))
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    narrow, wide = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if ".layers." in name and weight.ndim > 1 and not name.endswith(("bias", "conv1d.weight")):
            shape = [-(-size // 128) for size in weight.shape] if in_blocks else (*weight.shape[:-1], 1)
            scales = 2.0 ** torch.randint(-8, -4, shape, generator=generator)
            factors = spread(scales, weight.shape).float() if in_blocks else scales
            narrow[name], narrow[f"{name}_scale{'_inv' * in_blocks}"] = narrowed(weight / factors), scales
            wide[name] = (narrow[name].float() * factors).bfloat16()
    save_file(narrow, fp8 / "model.safetensors")
    save_file(wide, bf16 / "model.safetensors")
    settings = QWEN if in_blocks else compressed_tensors("channel")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (fp8 / "config.json").write_text(json.dumps(config))
    return fp8, bf16


def make_fp8_checkpoint(source, folder, kind="qwen", kv_scales=False, skip=()) -> Path:
    """Copies an unsharded checkpoint, with its layers' matrices in FP8, other than those whose names hold a `skip`."""
    settings, sharing, scale_name, dtype = FORMATS[kind]
    folder = Path(shutil.copytree(source, folder, dirs_exist_ok=True))
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight") and not any(s in name for s in skip)]:
        module = name.removesuffix(".weight")
        tensors[name], tensors[f"{module}.{scale_name}"] = quantized(tensors[name], sharing, dtype)
        if sharing in ("scalar", "tensor"):
            tensors[f"{module}.input_scale"] = torch.tensor(0.03)
    for layer in range(config["num_hidden_layers"] if kv_scales else 0):
        for letter, scale in [("k", 0.021), ("v", 0.013)]:
            name = f"{letter}_proj.{letter}_scale" if kind == "modelopt" else f"{letter}_scale"
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(scale * (layer + 1))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if settings:
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    else:
        algorithms = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8" if kv_scales else None}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": algorithms}))
    return folder
