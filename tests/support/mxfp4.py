"""gpt-oss checkpoints with their experts in MXFP4, as they are published."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def make_mxfp4_twins(source, folder):
    """Two copies of a checkpoint: one with random packed experts, and one with what transformers unpacks of those."""
    packed, bf16 = (Path(shutil.copytree(source, folder / name)) for name in ("mxfp4", "bf16"))
    narrow, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    wide = dict(narrow)
    for name in [name for name, tensor in narrow.items() if tensor.ndim == 3]:
        experts, inputs, outputs = narrow.pop(name).shape
        codes = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 125, codes.shape[:-1], generator=generator, dtype=torch.uint8)
        narrow |= {f"{name}_blocks": codes, f"{name}_scales": scales}
        wide[name] = convert_moe_packed_tensors(codes, scales).contiguous()
    save_file(narrow, packed / "model.safetensors")
    save_file(wide, bf16 / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (packed / "config.json").write_text(json.dumps(config))
    return packed, bf16
