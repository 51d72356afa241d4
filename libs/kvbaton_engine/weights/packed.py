"""The name and the shape of the matrix that a tensor of packed codes stands for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.names import Rename
from kvbaton_engine.weights.stored import StoredTensor

_LAYOUTS = {"qweight": ("awq", "gptq", "gptq_v2"), "weight_packed": ("compressed-tensors",)}  # that use each name
PACKED = tuple(f".{kind}" for kind in _LAYOUTS)
PLAIN_NAMES = tuple(Rename(kind, "weight") for kind in _LAYOUTS)
MXFP4_CODES = "_proj_blocks"  # ends their name
WORDS: dict[str, np.dtype[Any]] = {"I32": np.dtype("<i4")}
INDICES: dict[str, np.dtype[Any]] = {**WORDS, "I64": np.dtype("<i8")}


def mxfp4_shape(name: str, codes: StoredTensor) -> tuple[int, ...]:
    if len(codes.shape) < 3 or codes.shape[-1] != 16:
        raise SetupError(f"{name} has shape {codes.shape}, but MXFP4 has blocks of 16 bytes for each output")
    return *codes.shape[:-2], 32 * codes.shape[-2]


def unpacked_shape(name: str, tensors: Mapping[str, StoredTensor], layout: str) -> tuple[int, ...]:
    """[output, input], after the experts if it is a stack. The matrix's format checks that all its tensors agree."""
    module, _, kind = name.rpartition(".")
    if layout not in _LAYOUTS[kind]:
        declares = f"declares {layout}" if layout else "has no quantization_config that declares integers"
        raise SetupError(f"{name} is packed as in {' or '.join(_LAYOUTS[kind][:2])}, but config.json {declares}")
    tensors[name].check(name, WORDS)

    def beside(kind: str, axes: int) -> StoredTensor:
        if not (tensor := tensors.get(f"{module}.{kind}")):
            raise SetupError(f"{name} has no {module}.{kind}")
        if len(tensor.shape) != axes:
            raise SetupError(f"{module}.{kind} has shape {tensor.shape}, but should be {axes}-dimensional")
        return tensor

    if layout == "compressed-tensors":
        stated = beside("weight_shape", 1)
        stated.check(f"{module}.weight_shape", INDICES)
        if stated.shape not in ((2,), (3,)):
            raise SetupError(f"{module}.weight_shape has shape {stated.shape}, so it is not the shape of a matrix")
        return tuple(stated.read().view(INDICES[stated.dtype]).tolist())

    rows, outputs = beside("qweight", 2).shape[0], beside("scales", 2).shape[1]
    if layout == "awq":
        return outputs, rows
    if f"{module}.g_idx" in tensors:
        return outputs, beside("g_idx", 1).shape[0]
    in_a_word = 8 if beside("qzeros", 2).shape[1] == -(-outputs // 8) else 4
    return outputs, rows * in_a_word
