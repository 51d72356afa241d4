"""Weights as the kernels read them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from mmap import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.sharding import Columns
from kvbaton_engine._native import PANEL, Matrix
from kvbaton_engine.weights.base import Format, Plane
from kvbaton_engine.weights.bf16 import BF16
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.integer import Integer
from kvbaton_engine.weights.names import Vector
from kvbaton_engine.weights.registry import joint_format

# Raise it when the same weights would be packed differently.
VERSION = 1
# The most weights that are packed at a time, of a matrix that can be cut. One embedding can have billions.
_RUN = 1 << 26


@dataclass(frozen=True)
class Weight:
    """Tensors of a checkpoint, joined along their outputs and padded with zeros to whole panels.

    Each plane of a matrix's format is packed as [panel, group of columns, output, column], one plane after another.
    A vector is rounded to bf16, and packed as fp32.
    """

    parts: tuple[tuple[str, Columns], ...]  # each tensor's name, and which of its outputs are taken
    inputs: Columns | None = None  # None for a vector. Only an embedding ever takes fewer than all.
    gated: bool = False  # the two parts, gate and up, are interleaved by half panels
    format: Format = BF16

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.parts]

    @property
    def outputs(self) -> int:
        widths = [outputs.width for _, outputs in self.parts]
        return 2 * _padded(widths[0]) if self.gated else _padded(sum(widths))

    @property
    def size(self) -> int:
        """In bytes, once packed."""
        return self.outputs * sum(plane.row_bytes for plane in self._planes)

    def check(self, checkpoint: Checkpoint) -> None:
        inputs = () if self.inputs is None else (self.inputs.total,)
        for name, outputs in self.parts:
            self.format.check(checkpoint, name, (outputs.total, *inputs))

    def pack(self, checkpoint: Checkpoint) -> Iterator[NDArray[Any]]:
        """Arrays whose bytes, one after another, are what `view` reads."""
        later = []  # each run's other planes, which are small
        for run in self._runs():
            parts = [run._read(checkpoint, name, range(cut.start, cut.stop)) for name, cut in run.parts]
            first, *others = (run._in_panels(plane, arrays) for plane, *arrays in zip(run._planes, *parts, strict=True))
            yield first
            later.append(others)
        for plane in zip(*later, strict=True):
            yield from plane

    def view(self, memory: mmap, offset: int) -> Matrix | NDArray[np.float32]:
        """The packed weight at `offset`, in the form that a native program takes."""
        planes: list[NDArray[Any]] = []
        for plane in self._planes:
            shape = (self.outputs // PANEL, plane.groups, PANEL, plane.group)
            planes.append(np.ndarray(shape, plane.dtype, memory, offset))
            offset += planes[-1].nbytes
        if self.inputs is None:
            return planes[0].ravel()
        if isinstance(self.format, Integer):
            return Matrix(self.format.name, planes, self.format.block, self.format.bits, self.format.order)
        return Matrix(self.format.name, planes, self.format.block)

    @property
    def _planes(self) -> Sequence[Plane]:
        return [Plane(np.float32, 1)] if self.inputs is None else self.format.planes(self.inputs.width)

    def _runs(self) -> list["Weight"]:
        """The same weight, cut at panel boundaries into parts that are small enough to pack at once."""
        if self.inputs is None or len(self.parts) > 1:
            return [self]
        [(name, cut)], step = self.parts, _padded(-(-_RUN // self.inputs.total))
        runs = (Columns(start, min(start + step, cut.stop), cut.total) for start in range(cut.start, cut.stop, step))
        return [replace(self, parts=((name, run),)) for run in runs]

    def _read(self, checkpoint: Checkpoint, name: str, outputs: range) -> Sequence[NDArray[Any]]:
        if self.inputs is None:
            return [(checkpoint.bf16(name, outputs).astype(np.uint32) << 16).view(np.float32)[:, None]]
        if self.inputs.width < self.inputs.total:
            return [checkpoint.bf16(name, outputs)[:, self.inputs.start : self.inputs.stop]]
        return self.format.read(checkpoint, name, outputs)

    def _in_panels(self, plane: Plane, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """From each part's [output, column] to one [panel, group, output], with a group's columns as one integer."""
        rows = np.zeros((self.outputs, plane.groups * plane.group), plane.dtype)
        start = 0
        for part in parts:
            rows[start : start + len(part), : plane.width] = part
            start += _padded(len(part)) if self.gated else len(part)
        groups = rows.view(f"u{plane.group * rows.itemsize}")
        sides = 2 if self.gated else 1
        return np.ascontiguousarray(groups.reshape(sides, -1, PANEL // sides, plane.groups).transpose(1, 3, 0, 2))


@dataclass(frozen=True)
class Unrounded:
    """A `Vector`, packed as fp32 and padded with zeros to whole panels."""

    vector: Vector

    @property
    def names(self) -> list[str]:
        return [self.vector.name]

    @property
    def size(self) -> int:
        return 4 * _padded(self.vector.size)

    def check(self, checkpoint: Checkpoint) -> None:
        checkpoint.check(self.vector.name, self.vector.shape)

    def pack(self, checkpoint: Checkpoint) -> Iterator[NDArray[Any]]:
        yield np.pad(checkpoint.vector(self.vector), (0, -self.vector.size % PANEL))

    def view(self, memory: mmap, offset: int) -> NDArray[np.float32]:
        return np.ndarray(_padded(self.vector.size), np.float32, memory, offset)


Packable = Weight | Unrounded


def matrix(checkpoint: Checkpoint | None, parts: tuple[tuple[str, Columns], ...], inputs: int, gated: bool) -> Weight:
    """A `Weight` made of these parts, in the format that the checkpoint has them in."""
    held_as = joint_format(checkpoint, {name: cut.total for name, cut in parts}, inputs) if checkpoint else BF16
    return Weight(parts, Columns.of(inputs), gated, held_as)


def _padded(width: int) -> int:
    return -(-width // PANEL) * PANEL
