"""Whole models in FP8, whose checkpoints fuse or stack their matrices."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvbaton_engine.models.checkpoint import open_checkpoint
from kvbaton_engine.models.registry import load_architecture
from kvbaton_engine.weights.registry import held_bytes
from support.answers import ids
from support.families import write_example
from support.family_runs import in_one_pass
from support.fp8 import compressed_tensors, quantized
from support.native import assert_same_bits

TOKENS = ids(30, 0)


def published_in_fp8(source, folder):
    """With a scale for each output. As in published checkpoints, the routers are left alone."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    for name, tensor in list(tensors.items()):
        if ".layers." in name and tensor.ndim > 1 and not {"router", "gate"} & set(name.split(".")):
            bits, scales = quantized(tensor.flatten(0, -2), "channel")
            tensors[name], tensors[f"{name}_scale"] = bits.view(tensor.shape), scales.view(*tensor.shape[:-1], 1)
    assert any(tensor.dtype == torch.float8_e4m3fn for tensor in tensors.values())
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": compressed_tensors("channel")}))
    return folder


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_moe", "mixtral stacked, with a window", "phi3"])
def test_a_published_checkpoint_gives_the_bits_of_conversion_at_load(tmp_path, name):
    source = write_example(tmp_path / "bf16", name)
    folder, converted = published_in_fp8(source, tmp_path / "fp8"), load_architecture(source, quantize="fp8")
    logits = in_one_pass(folder, TOKENS)
    assert_same_bits(logits, in_one_pass(source, TOKENS, converted))
    assert (logits != in_one_pass(source, TOKENS)).any()
    assert held_bytes(open_checkpoint(folder, load_architecture(folder))) == held_bytes(
        open_checkpoint(source, converted)
    )
