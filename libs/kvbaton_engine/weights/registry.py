"""Which format each of a checkpoint's matrices has."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.awq import Awq
from kvbaton_engine.weights.base import Format
from kvbaton_engine.weights.bf16 import Bf16
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.compressed_tensors import CompressedTensors
from kvbaton_engine.weights.fp8 import Fp8, Fp8AtLoad
from kvbaton_engine.weights.gptq import Gptq, GptqV2
from kvbaton_engine.weights.integer_at_load import IntegerAtLoad

# The first to recognise a matrix has it.
FORMATS: tuple[type[Format], ...] = (Awq, Gptq, GptqV2, CompressedTensors, Fp8, Fp8AtLoad, IntegerAtLoad, Bf16)
_PARAMETERS = (".weight", ".bias")


def format_of(checkpoint: Checkpoint, name: str) -> Format:
    return next(found for kind in FORMATS if (found := kind.of(checkpoint, name)))


def joint_format(checkpoint: Checkpoint, outputs: Mapping[str, int], inputs: int) -> Format:
    """Checks matrices that are multiplied as one, given each one's name and outputs, and gives their one format."""
    for name, count in outputs.items():  # before the scales are looked at, which a wrong shape would not fit either
        checkpoint.check_shape(name, (count, inputs))
    formats = {name: format_of(checkpoint, name) for name in outputs}
    first_name, first = next(iter(formats.items()))
    for name, own in formats.items():
        own.check(checkpoint, name, (outputs[name], inputs))
        if own != first:
            raise SetupError(f"{first_name} and {name} in {checkpoint.folder} must be quantised alike, or not at all")
    return first


def read_fp32(checkpoint: Checkpoint, name: str) -> NDArray[np.float32]:
    """The values that a tensor stands for, in whatever format it is stored."""
    return format_of(checkpoint, name).dequantize(checkpoint, name)


def held_bytes(checkpoint: Checkpoint) -> int:
    """About what the weights take in memory: each matrix in its format, scales included, and each vector in fp32."""

    def size(name: str, shape: tuple[int, ...]) -> int:
        if len(shape) != 2 or 0 in shape:
            return 4 * math.prod(shape)
        return shape[0] * sum(plane.row_bytes for plane in format_of(checkpoint, name).planes(shape[1]))

    return sum(size(name, source.shape) for name, source in checkpoint.sources.items() if name.endswith(_PARAMETERS))
