"""Weights as the kernels read them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbaton.split import Columns
from kvbaton_engine._native import PANEL
from kvbaton_engine.models.checkpoint import Checkpoint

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
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32 if self.inputs is None else np.uint16)

    def check(self, checkpoint: Checkpoint) -> None:
        for name, outputs in self.parts:
            checkpoint.check(name, (outputs.total,) if self.inputs is None else (outputs.total, self.inputs.total))

    def pack(self, checkpoint: Checkpoint) -> NDArray[Any]:
        inputs = self.inputs or Columns.of(1)
        rows = np.zeros((self.outputs, inputs.width + inputs.width % 2), np.uint16)
        start = 0
        for name, outputs in self.parts:
            values = checkpoint.bf16(name, range(outputs.start, outputs.stop)).reshape(outputs.width, inputs.total)
            rows[start : start + outputs.width, : inputs.width] = values[:, inputs.start : inputs.stop]
            start += _padded(outputs.width) if self.gated else outputs.width
        pairs = rows.view(np.uint32)
        if self.gated:
            pairs = pairs.reshape(2, -1, PANEL // 2, pairs.shape[1]).swapaxes(0, 1).reshape(pairs.shape)
        if self.inputs is None:
            return (pairs[:, 0] << 16).view(np.float32)
        panels = np.ascontiguousarray(pairs.reshape(-1, PANEL, pairs.shape[1]).swapaxes(1, 2))
        return panels.view(np.uint16).reshape(self.shape)


def _padded(width: int) -> int:
    return -(-width // PANEL) * PANEL
