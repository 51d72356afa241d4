"""FP8 weights and KV scales in one form for every backend, whichever way the checkpoint has them.

FP8 is e4m3, as `torch.float8_e4m3fn`: no infinities, and 448 at most. Each value is also a bf16 value.

A matrix product stays one of bf16 activations. For each block of inputs in turn, the products with the widened
weights are summed from zero in fp32; that sum is multiplied by the block's scale, and added to the output.
The cache holds `narrow(bf16 key / scale)`, and likewise the values.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.quantization import BLOCK
from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.checkpoint import Checkpoint

LARGEST = 448.0
_STORED = "F8_E4M3"
# The embeddings and the output layer stay as they are, as they do in published checkpoints.
_CONVERTED = "model.layers."
_CHUNK = 1 << 16  # elements converted at a time, so that numpy's passes over them stay in the cache


@dataclass(frozen=True)
class Fp8Matrix:
    """weight[o, i] = widen(bits[o, i]) * scales[o, i // block]. The last block may be short."""

    bits: NDArray[np.uint8]  # [output, input]
    scales: NDArray[np.float32]  # [output, block of inputs]
    block: int


def scale_block(checkpoint: Checkpoint, name: str, shape: tuple[int, int]) -> int | None:
    """Checks the matrix `name`. Gives how many inputs share a scale, or None if it is to be held in bf16."""
    tensor = checkpoint.tensors.get(name)
    if tensor is None or tensor.dtype != _STORED:
        checkpoint.check(name, shape)
        return shape[1] if checkpoint.convert and name.startswith(_CONVERTED) else None
    checkpoint.check(name, shape, {_STORED: np.dtype(np.uint8)})
    return _sharing(checkpoint, name)[2]


def joint_block(checkpoint: Checkpoint, outputs: Mapping[str, int], inputs: int) -> int | None:
    """The `scale_block` of matrices that are multiplied as one, given each one's name and outputs."""
    blocks = {scale_block(checkpoint, name, (count, inputs)) for name, count in outputs.items()}
    if len(blocks) > 1:
        raise SetupError(f"{' and '.join(outputs)} in {checkpoint.folder} must be quantised alike, or not at all")
    return blocks.pop()


def read_fp8(checkpoint: Checkpoint, name: str, outputs: range | None = None) -> Fp8Matrix:
    """Consecutive outputs, or all, of a matrix that has a `scale_block`. An output's bits are the same in any slice."""
    tensor = checkpoint.tensors[name]
    outputs = range(tensor.shape[0]) if outputs is None else outputs
    if tensor.dtype != _STORED:
        return _convert(checkpoint.bf16(name, outputs))
    inputs = tensor.shape[1]
    bits = tensor.read(outputs).reshape(-1, inputs)
    scale, height, block = _sharing(checkpoint, name)
    scales = checkpoint.fp32(scale).reshape(-1, math.ceil(inputs / block))
    return Fp8Matrix(bits, scales[np.arange(outputs.start, outputs.stop) // height], block)


def read_fp32(checkpoint: Checkpoint, name: str) -> NDArray[np.float32]:
    """The values that a tensor stands for, whether or not it is stored in FP8."""
    if checkpoint.tensors[name].dtype != _STORED:
        return checkpoint.fp32(name)
    matrix = read_fp8(checkpoint, name)
    return widen(matrix.bits) * matrix.scales.repeat(matrix.block, axis=1)[:, : matrix.bits.shape[1]]


def held_bytes(checkpoint: Checkpoint) -> int:
    """About what the weights take in memory, where all that is not FP8 is bf16."""

    def width(name: str) -> int:
        tensor = checkpoint.tensors[name]
        converted = checkpoint.convert and name.startswith(_CONVERTED) and len(tensor.shape) == 2
        return 1 if converted or tensor.dtype == _STORED else 2

    return sum(math.prod(tensor.shape) * width(name) for name, tensor in checkpoint.tensors.items())


def kv_scales(checkpoint: Checkpoint, layer: int) -> tuple[float, float]:
    """For an FP8 cache: the scales of a layer's keys and values. They are 1 where the checkpoint has none."""

    def scale(kind: str) -> float:
        # compressed-tensors' name, ModelOpt's, and two older ones.
        endings = (f"{kind}_scale", f"{kind}_proj.{kind}_scale", f"{kind}_proj.output_scale", "kv_scale")
        names = (f"model.layers.{layer}.self_attn.{ending}" for ending in endings)
        name = next((name for name in names if name in checkpoint.tensors), None)
        if name is None:
            return 1.0
        shape = checkpoint.tensors[name].shape
        if math.prod(shape) != 1:
            raise SetupError(f"{name} has shape {shape}, but an FP8 cache takes one scale for a layer, not for a head")
        checkpoint.check(name, shape)
        if not 0 < (value := checkpoint.fp32(name).item()) < math.inf:
            raise SetupError(f"{name} in {checkpoint.folder} must be a positive number, not {value}")
        return value

    return scale("k"), scale("v")


def kv_scales_name(checkpoint: Checkpoint, layers: int) -> str:
    """For the fingerprint."""
    scales = [kv_scales(checkpoint, layer) for layer in range(layers)]
    return "1" if set(scales) == {(1, 1)} else hashlib.sha256(repr(scales).encode()).hexdigest()[:16]


def widen(bits: NDArray[np.uint8]) -> NDArray[np.float32]:
    return _values()[bits]


def narrow(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Rounds to the nearest, ties to even, and saturates."""
    bits = values.view(np.uint32)
    # Of the lower half, it matters only whether any bit is set.
    return _nearest().take((bits | (bits & 0xFFFF) + 0xFFFF) >> 16)


def _convert(rows: NDArray[np.uint16]) -> Fp8Matrix:
    """Each output gets the scale that takes its largest weight to the largest FP8 value."""
    bits, scales = np.empty(rows.shape, np.uint8), np.empty((len(rows), 1), np.float32)
    step = math.ceil(_CHUNK / rows.shape[1])
    for start in range(0, len(rows), step):
        chunk = slice(start, start + step)
        values = (rows[chunk].astype(np.uint32) << 16).view(np.float32)
        # The floor is for a row of zeros.
        scales[chunk] = np.maximum(np.abs(values).max(axis=1, keepdims=True) / np.float32(LARGEST), 2.0**-100)
        bits[chunk] = narrow(values / scales[chunk])
    return Fp8Matrix(bits, scales, rows.shape[1])


def _sharing(checkpoint: Checkpoint, name: str) -> tuple[str, int, int]:
    """A stored matrix's tensor of scales, and how many outputs and inputs share each."""
    outputs, inputs = checkpoint.tensors[name].shape
    # Despite its name, the first is a factor too: it is the inverse of what the weights were multiplied by.
    scale = f"{name}_scale_inv" if f"{name}_scale_inv" in checkpoint.tensors else f"{name}_scale"
    if scale not in checkpoint.tensors:
        raise SetupError(f"{name} in {checkpoint.folder} is FP8, but has no {scale} or {scale}_inv")
    shape = checkpoint.tensors[scale].shape
    checkpoint.check(scale, shape)
    if shape == (math.ceil(outputs / BLOCK), math.ceil(inputs / BLOCK)):
        return scale, BLOCK, min(BLOCK, inputs)
    if shape in ((outputs,), (outputs, 1)):
        return scale, 1, inputs
    if math.prod(shape) == 1:
        return scale, outputs, inputs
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
