"""Unquantised weights. Those that are stored in fp16 or fp32 are rounded to bf16 as they are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvbaton_engine.weights.base import Format, Plane
from kvbaton_engine.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Bf16(Format):
    name = "bf16"

    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str) -> Self:
        """Accepts any matrix, and leaves it to `check` to refuse an unknown type."""
        return cls()

    def planes(self, inputs: int) -> Sequence[Plane]:
        return [Plane(np.uint16, inputs, group=2)]

    def read(self, checkpoint: Checkpoint, name: str, outputs: range) -> Sequence[NDArray[Any]]:
        return [checkpoint.bf16(name, outputs)]

    def dequantize(self, checkpoint: Checkpoint, name: str) -> NDArray[np.float32]:
        return checkpoint.fp32(name)


BF16 = Bf16()
