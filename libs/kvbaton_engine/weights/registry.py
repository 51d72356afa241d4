"""Which format each of a checkpoint's matrices has."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.awq import Awq
from kvbaton_engine.weights.base import Format
from kvbaton_engine.weights.bf16 import BF16, Bf16
from kvbaton_engine.weights.checkpoint import Checkpoint, transposed
from kvbaton_engine.weights.compressed_tensors import CompressedTensors
from kvbaton_engine.weights.fp8 import Fp8, Fp8AtLoad
from kvbaton_engine.weights.gptq import Gptq, GptqV2
from kvbaton_engine.weights.integer_at_load import IntegerAtLoad
from kvbaton_engine.weights.mxfp4 import Mxfp4
from kvbaton_engine.weights.stored import FLOATS, to_bf16

# A matrix gets the first of these formats that recognises it.
FORMATS: tuple[type[Format], ...] = (Awq, Gptq, GptqV2, CompressedTensors, Mxfp4, Fp8, Fp8AtLoad, IntegerAtLoad, Bf16)
_PARAMETERS = (".weight", ".bias")


@dataclass(frozen=True)
class MultipliedOut(Bf16):
    """A matrix that is dequantised to bf16 at load. A transposed one must be, since its scales run the wrong way."""

    def check(self, checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> None:
        checkpoint.check_shape(name, shape)
        stored = self._as_stored(checkpoint, name)
        format_of(stored, name).check(stored, name, stored.source(name).shape)

    def read(self, checkpoint: Checkpoint, name: str, outputs: range) -> Sequence[NDArray[Any]]:
        return [to_bf16(self.dequantize(checkpoint, name)[outputs.start : outputs.stop])]

    def dequantize(self, checkpoint: Checkpoint, name: str) -> NDArray[np.float32]:
        source, values = checkpoint.source(name), read_fp32(self._as_stored(checkpoint, name), name)
        return transposed(values, source, range(source.shape[0])) if source.transposes else values

    @staticmethod
    def _as_stored(checkpoint: Checkpoint, name: str) -> Checkpoint:
        source = checkpoint.source(name)
        return checkpoint.with_only(name, replace(source.transposes or source, as_bf16=False))


def format_of(checkpoint: Checkpoint, name: str) -> Format:
    source = checkpoint.source(name)
    if (source.as_bf16 or source.transposes) and checkpoint.stored(name).dtype not in FLOATS:
        return MultipliedOut()
    if source.as_bf16:
        return BF16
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
