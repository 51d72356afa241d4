"""FP8 weights in one form for every backend, whichever way the checkpoint has them.

FP8 is e4m3, as `torch.float8_e4m3fn`: no infinities, and 448 at most. Each value is also a bf16 value.

On a CPU, a product stays one of bf16 activations. For each block of inputs in turn, the products with the widened
weights are summed from zero in fp32; that sum is multiplied by the block's scale, and added to the output.
A GPU narrows the activations to FP8 too, for its tensor cores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.quantization import BLOCK
from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.base import Format, Plane
from kvbaton_engine.weights.checkpoint import Checkpoint

LARGEST = 448.0
_STORED = "F8_E4M3"
_CHUNK = 1 << 16  # elements converted at a time, so that numpy's passes over them stay in the cache


@dataclass(frozen=True)
class Fp8(Format):
    """A matrix that is stored in FP8, with one scale for the tensor, for each output or for each square block.

    All three are held as weight[o, i] = widen(bits[o, i]) * scales[o, i // block]. The last block may be short.
    """

    name = "fp8"

    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str) -> Self | None:
        if checkpoint.stored(name).dtype != _STORED or len(checkpoint.source(name).shape) != 2:
            return None
        return cls(_find_scales(checkpoint, name).inputs)

    def check(self, checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> None:
        checkpoint.check(name, shape, {_STORED: np.dtype(np.uint8)})

    def planes(self, inputs: int) -> Sequence[Plane]:
        return [Plane(np.uint8, inputs, group=2), Plane(np.float32, math.ceil(inputs / self.block))]

    def read(self, checkpoint: Checkpoint, name: str, outputs: range) -> Sequence[NDArray[Any]]:
        source, found = checkpoint.source(name), _find_scales(checkpoint, name)
        scales = checkpoint.tensors[found.stored].fp32()
        if source.expert is not None and scales.size > 1:
            scales = scales[source.expert]
        inputs = source.shape[1]
        # A part of a fused matrix need not begin where a block of scales does.
        rows = np.array(source.stored_rows(outputs), np.intp) // found.outputs
        bits = checkpoint.read(name, outputs).reshape(-1, inputs)
        return [bits, scales.reshape(-1, math.ceil(inputs / self.block))[rows]]

    def dequantize(self, checkpoint: Checkpoint, name: str) -> NDArray[np.float32]:
        outputs, inputs = checkpoint.source(name).shape
        bits, scales = self.read(checkpoint, name, range(outputs))
        values: NDArray[np.float32] = widen(bits) * scales.repeat(self.block, axis=1)[:, :inputs]
        return values


@dataclass(frozen=True)
class Fp8AtLoad(Fp8):
    """An unquantised matrix under `quantization: fp8`. Each output's scale takes its largest weight to `LARGEST`."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str) -> Self | None:
        # The embeddings, the output layer and the routers stay as they are, as they do in published checkpoints.
        wanted = name.startswith("model.layers.") and not name.endswith(".router.weight")
        shape = checkpoint.source(name).shape
        return cls(shape[1]) if checkpoint.convert == "fp8" and wanted and len(shape) == 2 else None

    def check(self, checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> None:
        checkpoint.check(name, shape)

    def read(self, checkpoint: Checkpoint, name: str, outputs: range) -> Sequence[NDArray[Any]]:
        rows = checkpoint.bf16(name, outputs)
        bits, scales = np.empty(rows.shape, np.uint8), np.empty((len(rows), 1), np.float32)
        step = math.ceil(_CHUNK / rows.shape[1])
        for start in range(0, len(rows), step):
            chunk = slice(start, start + step)
            values = (rows[chunk].astype(np.uint32) << 16).view(np.float32)
            # The floor is for a row of zeros.
            scales[chunk] = np.maximum(np.abs(values).max(axis=1, keepdims=True) / np.float32(LARGEST), 2.0**-100)
            bits[chunk] = narrow(values / scales[chunk])
        return [bits, scales]


def widen(bits: NDArray[np.uint8]) -> NDArray[np.float32]:
    return _values()[bits]


def narrow(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Rounds to the nearest, ties to even, and saturates."""
    bits = values.view(np.uint32)
    # Of the lower half, it matters only whether any bit is set.
    return _nearest().take((bits | (bits & 0xFFFF) + 0xFFFF) >> 16)


class _Scales(NamedTuple):
    stored: str  # their name in the checkpoint's files
    outputs: int  # that share one scale
    inputs: int


def _find_scales(checkpoint: Checkpoint, name: str) -> _Scales:
    """Finds a matrix's scales.

    They cover the whole stored tensor, which may be a fused matrix or a stack of experts.
    """
    stored = checkpoint.source(name).stored
    *stack, outputs, inputs = checkpoint.tensors[stored].shape
    # Despite its name, the first is a factor too: it is the inverse of what the weights were multiplied by.
    scale = f"{stored}_scale_inv" if f"{stored}_scale_inv" in checkpoint.tensors else f"{stored}_scale"
    if scale not in checkpoint.tensors:
        raise SetupError(f"{stored} in {checkpoint.folder} is FP8, but has no {scale} or {scale}_inv")
    checkpoint.tensors[scale].check(scale)
    shape = checkpoint.tensors[scale].shape
    if shape == (*stack, math.ceil(outputs / BLOCK), math.ceil(inputs / BLOCK)):
        return _Scales(scale, BLOCK, min(BLOCK, inputs))
    if shape in ((*stack, outputs), (*stack, outputs, 1)):
        return _Scales(scale, 1, inputs)
    if math.prod(shape) == 1 or (shape[:1] == tuple(stack) and math.prod(shape[1:]) == 1):
        return _Scales(scale, outputs, inputs)
    raise SetupError(
        f"{scale} in {checkpoint.folder} has shape {shape}, which is not a scale for the whole of a {outputs}x{inputs} "
        f"matrix, for each output, or for each {BLOCK}x{BLOCK} block"
    )


@cache
def _values() -> NDArray[np.float32]:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponent, np.ldexp(8.0 + mantissa, exponent - 10), np.ldexp(mantissa * 1.0, -9))
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


@cache
def _nearest() -> NDArray[np.uint8]:
    """The FP8 bits for each bf16."""
    magnitudes = (np.arange(1 << 15, dtype=np.uint32) << 16).view(np.float32)
    midpoints = (_values()[:126] + _values()[1:127]) / 2
    down, up = np.searchsorted(midpoints, magnitudes, "left"), np.searchsorted(midpoints, magnitudes, "right")
    codes = np.where(np.isnan(magnitudes), 0x7F, np.where(down % 2, up, down))
    return np.concatenate([codes, codes | 0x80]).astype(np.uint8)
