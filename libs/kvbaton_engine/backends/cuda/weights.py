"""A checkpoint's tensors on the GPU. Each is read when it is first asked for, and only the part that is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvbaton.model.sharding import Columns
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.cuda.kernels.matrix import Matrix
from kvbaton_engine.models.ops import Activation, ClampedSwiglu
from kvbaton_engine.weights.base import Format
from kvbaton_engine.weights.bf16 import BF16
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.integer import Integer
from kvbaton_engine.weights.kv_scales import kv_scales
from kvbaton_engine.weights.names import Vector
from kvbaton_engine.weights.registry import joint_format

Parts = tuple[tuple[str, Columns], ...]  # each projection's name, and which of its outputs are taken
Gating = Activation | ClampedSwiglu | None  # if it is set, the first of two projections gates the second
# The type of each format's plane of values, and the bits of one weight.
_HELD = {"bf16": (torch.bfloat16, 16), "fp8": (torch.float8_e4m3fn, 8), "mxfp4": (torch.uint8, 4)}


class Weights:
    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, on_read: Callable[[int], None] = lambda _: None
    ) -> None:
        """`on_read` is given the bytes that have been loaded so far."""
        self._checkpoint, self._device, self._on_read = checkpoint, device, on_read
        self._loaded = 0
        self.matrix, self.table, self.gain = cache(self._matrix), cache(self._table), cache(self._gain)
        self.experts, self.heads, self.vector = cache(self._experts), cache(self._heads), cache(self._vector)
        self.kv_scales = cache(lambda layer: kv_scales(checkpoint, layer))

    def _matrix(self, parts: Parts, inputs: int, bias: bool = False, gating: Gating = None) -> Matrix:
        held_as = self._format(parts, inputs)
        if held_as == BF16 and len(parts) == 1:  # it may be the embeddings too
            matrix = Matrix(self.table(*parts[0], Columns.of(inputs)))
        else:
            matrix = self._on_device(held_as, self._planes(held_as, parts, bool(gating)), _order(held_as))
        biases = self._bf16(self._biases(parts, bool(gating))) if bias else None
        return replace(matrix, bias=biases, activation=gating, unsharded_outputs=sum(cut.total for _, cut in parts))

    def _heads(self, name: str, heads: Columns, outputs: int, inputs: int) -> Matrix:
        """A matrix for each head, stacked."""
        rows = Columns(heads.start * outputs, heads.stop * outputs, heads.total * outputs)
        matrix = self.matrix(((name, rows),), inputs)
        if matrix.format != "bf16":
            raise SetupError(f"{name} in {self._checkpoint.folder} must be held in bf16, not in {matrix.format}")
        return matrix.as_stack(heads.width)

    def _experts(self, name: str, experts: range, parts: Parts, inputs: int, bias: bool, gating: Gating) -> Matrix:
        """The same projections of each expert, stacked: [expert, output, input], and scales [expert, block, output]."""
        each = [tuple((f"{name}.experts.{expert}.{part}", cut) for part, cut in parts) for expert in experts]
        formats = [self._format(own, inputs) for own in each]
        if len({replace(own, order=()) if isinstance(own, Integer) else own for own in formats}) > 1:
            raise SetupError(f"the experts of {name} in {self._checkpoint.folder} must be quantised alike")
        planes = zip(*map(partial(self._planes, gated=bool(gating)), formats, each), strict=True)
        orders = [_order(own) or range(inputs) for own in formats] if any(map(_order, formats)) else ()
        stack = self._on_device(formats[0], [np.stack(plane) for plane in planes], orders)
        biases = self._bf16(np.stack([self._biases(own, bool(gating)) for own in each])) if bias else None
        return replace(stack, bias=biases, activation=gating)

    def _biases(self, parts: Parts, gated: bool) -> NDArray[np.uint16]:
        return _joined([self._read(f"{name}.bias", cut) for name, cut in parts], gated)

    def _format(self, parts: Parts, inputs: int) -> Format:
        return joint_format(self._checkpoint, {f"{name}.weight": cut.total for name, cut in parts}, inputs)

    def _planes(self, held_as: Format, parts: Parts, gated: bool) -> list[NDArray[Any]]:
        read = [held_as.read(self._checkpoint, f"{name}.weight", range(cut.start, cut.stop)) for name, cut in parts]
        return [_joined(plane, gated) for plane in zip(*read, strict=True)]

    def _on_device(self, held_as: Format, planes: Sequence[NDArray[Any]], order: Sequence[object]) -> Matrix:
        values = self._moved(planes[0].view(np.uint8))
        scales, zeros = (self._moved(planes[n].swapaxes(-1, -2)) if n < len(planes) else None for n in (1, 2))
        if not isinstance(held_as, Integer):
            dtype, bits = _HELD[held_as.name]
            return Matrix(values.view(dtype), scales, format=held_as.name, bits=bits)
        if scales is not None and scales.dtype == torch.uint16:
            scales = scales.view(torch.bfloat16)
        columns = self._moved(np.array(order, np.int32)) if order else None
        return Matrix(
            values, scales, format="integer", bits=held_as.bits, block=held_as.block, zeros=zeros, order=columns
        )

    def _table(self, name: str, rows: Columns, columns: Columns) -> torch.Tensor:
        return self._bf16(self._read(f"{name}.weight", rows, columns.total)[:, columns.start : columns.stop])

    def _gain(self, name: str, width: int) -> torch.Tensor:
        return self._bf16(self._read(f"{name}.weight", Columns.of(width)))

    def _vector(self, vector: Vector) -> torch.Tensor:
        return self._moved(self._checkpoint.vector(vector))

    def _read(self, name: str, rows: Columns, *columns: int) -> NDArray[np.uint16]:
        self._checkpoint.check(name, (rows.total, *columns))
        return self._checkpoint.bf16(name, range(rows.start, rows.stop))

    def _bf16(self, bits: NDArray[np.uint16]) -> torch.Tensor:
        return self._moved(bits.view(np.int16)).view(torch.bfloat16)

    def _moved(self, array: NDArray[Any]) -> torch.Tensor:
        self._loaded += array.nbytes
        self._on_read(self._loaded)
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device, copy=True)


def _order(held_as: Format) -> tuple[int, ...]:
    return held_as.order if isinstance(held_as, Integer) else ()


def _joined(parts: Sequence[NDArray[Any]], gated: bool) -> NDArray[Any]:
    """Joins matrices along their outputs. If `gated`, the rows of the gate and up projections are interleaved."""
    return np.stack(parts, 1).reshape(-1, *parts[0].shape[1:]) if gated else np.concatenate(parts)
