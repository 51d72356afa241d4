"""Weights as the kernels read them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from mmap import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.sharding import Columns
from kvbaton_engine._native import PANEL
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.fp8 import joint_block, read_fp8

# Raise it when the same weights would be packed differently.
VERSION = 1


@dataclass(frozen=True)
class Weight:
    """Tensors of a checkpoint, joined along their outputs and padded with zeros to whole panels.

    A matrix is packed as bf16 [panel, pair of inputs, output, 2], and a vector as fp32.
    """

    parts: tuple[tuple[str, Columns], ...]  # each tensor's name, and which of its outputs are taken
    inputs: Columns | None = None  # None for a vector. Only an embedding ever takes fewer than all.
    gated: bool = False  # two parts, which take turns by half panels, so that a gate lies beside what it gates

    @property
    def outputs(self) -> int:
        widths = [outputs.width for _, outputs in self.parts]
        return 2 * _padded(widths[0]) if self.gated else _padded(sum(widths))

    @property
    def shape(self) -> tuple[int, ...]:
        return (
            (self.outputs,) if self.inputs is None else (self.outputs // PANEL, (self.inputs.width + 1) // 2, PANEL, 2)
        )

    @property
    def size(self) -> int:
        """In bytes, once packed."""
        return math.prod(self.shape) * (4 if self.inputs is None else 2)

    def check(self, checkpoint: Checkpoint) -> None:
        for name, outputs in self.parts:
            checkpoint.check(name, (outputs.total,) if self.inputs is None else (outputs.total, self.inputs.total))

    def pack(self, checkpoint: Checkpoint) -> list[NDArray[Any]]:
        """Arrays whose bytes, one after another, are what `view` reads."""
        inputs = self.inputs or Columns.of(1)
        parts = [checkpoint.bf16(name, range(cut.start, cut.stop)) for name, cut in self.parts]
        rows = self._joined([part.reshape(-1, inputs.total)[:, inputs.start : inputs.stop] for part in parts], 2)
        pairs = rows.view(np.uint32)
        return [pairs[:, 0] << 16 if self.inputs is None else _in_panels(pairs)]

    def view(self, memory: mmap, offset: int) -> Any:
        """As a program takes it."""
        return np.ndarray(self.shape, np.float32 if self.inputs is None else np.uint16, memory, offset)

    def _joined(self, parts: Sequence[NDArray[Any]], unit: int) -> NDArray[Any]:
        """A row for each output, padded to a multiple of `unit`."""
        width = parts[0].shape[1]
        rows = np.zeros((self.outputs, width + -width % unit), parts[0].dtype)
        start = 0
        for part in parts:
            rows[start : start + len(part), :width] = part
            start += _padded(len(part)) if self.gated else len(part)
        if self.gated:
            return rows.reshape(2, -1, PANEL // 2, rows.shape[1]).swapaxes(0, 1).reshape(rows.shape)
        return rows


@dataclass(frozen=True, kw_only=True)
class Fp8Weight(Weight):
    """A matrix that is packed in the same order as FP8, and followed by its scales as fp32 [panel, block, output]."""

    inputs: Columns
    block: int  # inputs that share a scale

    @property
    def size(self) -> int:
        return math.prod(self.shape) + 4 * math.prod(self._scales_shape)

    def check(self, checkpoint: Checkpoint) -> None:
        """`matrix` did."""

    def pack(self, checkpoint: Checkpoint) -> list[NDArray[Any]]:
        parts = [read_fp8(checkpoint, name, range(cut.start, cut.stop)) for name, cut in self.parts]
        pairs = self._joined([part.bits for part in parts], 2).view(np.uint16)
        return [_in_panels(pairs), _in_panels(self._joined([part.scales for part in parts], 1))]

    def view(self, memory: mmap, offset: int) -> Any:
        bits = np.ndarray(self.shape, np.uint8, memory, offset)
        return bits, np.ndarray(self._scales_shape, np.float32, memory, offset + bits.size).ravel(), self.block

    @property
    def _scales_shape(self) -> tuple[int, int, int]:
        return self.outputs // PANEL, -(-self.inputs.width // self.block), PANEL


def matrix(checkpoint: Checkpoint | None, parts: tuple[tuple[str, Columns], ...], inputs: int, gated: bool) -> Weight:
    """In FP8 if that is how the checkpoint gives its parts."""
    block = joint_block(checkpoint, {name: cut.total for name, cut in parts}, inputs) if checkpoint else None
    if block is None:
        return Weight(parts, Columns.of(inputs), gated)
    return Fp8Weight(parts, gated=gated, inputs=Columns.of(inputs), block=block)


def _in_panels(rows: NDArray[Any]) -> NDArray[Any]:
    """From [output, column] to [panel, column, output]."""
    return np.ascontiguousarray(rows.reshape(-1, PANEL, rows.shape[1]).swapaxes(1, 2))


def _padded(width: int) -> int:
    return -(-width // PANEL) * PANEL
