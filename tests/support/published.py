"""Integer checkpoints in the published layouts, from small packers that `make test-packers` holds to the real ones."""

import json
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file


@dataclass(frozen=True)
class Kind:
    layout: str  # awq, gptq, gptq_v2, pack-quantized or int-quantized
    bits: int = 4
    group: int = 32  # -1 for a whole row, and 0 for the whole tensor
    symmetric: bool = False
    scattered: bool = False  # whether a group's inputs are

    @property
    def settings(self):
        if self.layout == "awq":
            return {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": self.group, "zero_point": True}
        if self.layout.startswith("gptq"):
            own = {"bits": self.bits, "group_size": self.group, "sym": self.symmetric, "desc_act": self.scattered}
            return {"quant_method": "gptq", "checkpoint_format": self.layout} | own
        weights = {"type": "int", "num_bits": self.bits, "symmetric": self.symmetric}
        weights |= {"strategy": {-1: "channel", 0: "tensor"}.get(self.group, "group")}
        weights |= {"group_size": max(self.group, 0) or None, "actorder": "group" if self.scattered else None}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": "compressed-tensors", "format": self.layout, "config_groups": groups}


KINDS = {
    "awq": Kind("awq"),
    "awq by channel": Kind("awq", group=-1),
    "gptq": Kind("gptq", group=128, symmetric=True),
    "gptq with g_idx": Kind("gptq", scattered=True),
    "gptq 8 by channel": Kind("gptq", 8, -1, symmetric=True),
    "gptq 8 with g_idx": Kind("gptq", 8, 64, scattered=True),
    "gptq_v2": Kind("gptq_v2", group=256),
    "gptq_v2 8 in groups of 96": Kind("gptq_v2", 8, 96),
    "w4a16": Kind("pack-quantized", group=128, symmetric=True),
    "w4a16 asymmetric": Kind("pack-quantized"),
    "w4a16 with g_idx": Kind("pack-quantized", group=64, symmetric=True, scattered=True),
    "w8a16 asymmetric by channel": Kind("pack-quantized", 8, -1),
    "w8a8": Kind("int-quantized", 8, -1, symmetric=True),
    "w8a8 asymmetric": Kind("int-quantized", 8, -1),
    "w8a8 asymmetric by tensor": Kind("int-quantized", 8, 0),
    "w4a8": Kind("int-quantized", symmetric=True),
}


class Rounded(NamedTuple):
    codes: torch.Tensor  # [output, input], from 0
    scales: torch.Tensor  # [output, group], in fp16
    zeros: torch.Tensor  # [output, group]
    groups: torch.Tensor  # [input]

    @property
    def values(self):
        """In fp32, which holds them exactly."""
        return (self.codes - self.zeros[:, self.groups]) * self.scales[:, self.groups].float()


def rounded(weight, kind, seed=0):
    """To the nearest. The seed decides how the groups are scattered."""
    weight, top = weight.float(), 2**kind.bits - 1
    groups = torch.arange(inputs := weight.shape[1]) // (kind.group if kind.group > 0 else inputs)
    if kind.scattered:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    each = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([part.amin(1) for part in each], 1).clamp(max=-1e-3)
    high = torch.stack([part.amax(1) for part in each], 1).clamp(min=1e-3)
    if not kind.group:
        low, high = low.min().expand_as(low), high.max().expand_as(high)
    if kind.symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).half()
    zeros = torch.full_like(low, (top + 1) / 2) if kind.symmetric else (-low / scales).round().clamp(0, top)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return Rounded(codes.long(), scales, zeros.long(), groups)


def words(values, bits, order=range(8)):
    """Packs the last axis into int32, from the lowest bits up."""
    each = 32 // bits
    runs = torch.nn.functional.pad(values, (0, -values.shape[-1] % each)).unflatten(-1, (-1, each))
    return sum(runs[..., order[place]] << bits * place for place in range(each)).int()


def pack(matrix, kind):
    """A module's tensors."""
    (codes, scales, zeros, groups), bits = matrix, kind.bits
    if kind.layout == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}
    if kind.layout.startswith("gptq"):
        qzeros = words(zeros.T, bits) - (kind.layout == "gptq") * words(torch.ones_like(zeros.T), bits)
        return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}
    if not kind.group:
        scales, zeros = scales[0], zeros[0]
    if kind.layout == "pack-quantized":
        tensors = {"weight_packed": words(codes, bits), "weight_shape": torch.tensor(codes.shape)}
        zero_points = words(zeros.T, bits).T
    else:
        tensors, zero_points = {"weight": (codes - 2 ** (bits - 1)).char()}, (zeros - 2 ** (bits - 1)).char()
    tensors |= {} if kind.symmetric else {"weight_zero_point": zero_points}
    return tensors | {"weight_scale": scales} | ({"weight_g_idx": groups.int()} if kind.scattered else {})


def publish(tensors, folder, kind, pack=pack, wanted=lambda name: True, settings=None):
    """Writes them, with the wanted matrices packed, and declares it in config.json. Returns each such `Rounded`."""
    stored, matrices = dict(tensors), {}
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and wanted(name):
            module = name.removesuffix(".weight")
            parent, _, leaf = module.rpartition(".")
            # Matrices that read the same activations scatter their groups alike.
            seed = zlib.crc32(f"{parent} {leaf in ('o_proj', 'down_proj', 'w2')}".encode())
            del stored[name]
            each = [rounded(weight, kind, seed + n) for n, weight in enumerate(tensor.view(-1, *tensor.shape[-2:]))]
            own = pack(each[0], kind) if tensor.ndim == 2 else _stacked([pack(one, kind) for one in each], tensor.shape)
            stored |= {f"{module}.{key}": value for key, value in own.items()}
            matrices[name] = each[0] if tensor.ndim == 2 else each
    save_file({name: tensor.contiguous().clone() for name, tensor in stored.items()}, folder / "model.safetensors")
    config = json.loads(path.read_text()) if (path := folder / "config.json").exists() else {}
    path.write_text(json.dumps(config | {"quantization_config": settings or kind.settings}))
    return matrices


def _stacked(modules, shape):
    stack = {key: torch.stack([module[key] for module in modules]) for key in modules[0]}
    return stack | ({"weight_shape": torch.tensor(shape)} if "weight_shape" in stack else {})


def is_projection(name):
    """Or the output layer. As in published checkpoints, embeddings and routers are left alone."""
    left_alone = {"embed_tokens", "router", "gate", "conv1d", "vision_tower", "multi_modal_projector"}
    return not left_alone & set(name.split("."))


def make_integer_twins(source, folder, kind, **options):
    """Two copies of an unsharded checkpoint, whose matrices have equal values as integers and in fp32."""
    packed, plain = (Path(shutil.copytree(source, folder / name)) for name in ("packed", "plain"))
    tensors = load_file(source / "model.safetensors")
    for name, matrix in publish(tensors, packed, kind, wanted=is_projection, **options).items():
        tensors[name] = matrix.values if isinstance(matrix, Rounded) else torch.stack([one.values for one in matrix])
    save_file(tensors, plain / "model.safetensors")
    return packed, plain
