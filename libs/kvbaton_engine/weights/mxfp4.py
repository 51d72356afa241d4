"""MXFP4, as gpt-oss's experts are published. It stays packed in memory, at 4.25 bits for each weight.

    weight[o, i] = VALUES[code[o, i]] * 2 ** (scales[o, i // 32] - 127)

Byte j of a row holds the code of input 2j in its low half, and that of input 2j + 1 in its high half.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.base import Format, Plane
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.packed import MXFP4_CODES

BLOCK = 32
VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)  # e2m1
_BYTES: dict[str, np.dtype[Any]] = {"U8": np.dtype(np.uint8)}


@dataclass(frozen=True)
class Mxfp4(Format):
    """`up_proj` is stored as `up_proj_blocks`, of [output, block, 16], and `up_proj_scales`, of [output, block]."""

    name = "mxfp4"

    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str) -> Self | None:
        return cls(BLOCK) if checkpoint.source(name).stored.endswith(MXFP4_CODES) else None

    def check(self, checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> None:
        checkpoint.check(name, shape, _BYTES)
        scales, wanted = _scales_name(checkpoint, name), checkpoint.stored(name).shape[:-1]
        if scales not in checkpoint.tensors or checkpoint.tensors[scales].shape != wanted:
            raise SetupError(f"the checkpoint in {checkpoint.folder} has no {scales} of shape {wanted}")
        checkpoint.tensors[scales].check(scales, _BYTES)

    def planes(self, inputs: int) -> Sequence[Plane]:
        return [Plane(np.uint8, inputs // 2, group=4), Plane(np.uint8, inputs // BLOCK)]

    def read(self, checkpoint: Checkpoint, name: str, outputs: range) -> Sequence[NDArray[Any]]:
        codes = checkpoint.source(name)
        scales = replace(codes, stored=_scales_name(checkpoint, name))
        return [checkpoint.read_rows(source, outputs).reshape(len(outputs), -1) for source in (codes, scales)]

    def dequantize(self, checkpoint: Checkpoint, name: str) -> NDArray[np.float32]:
        codes, scales = self.read(checkpoint, name, range(checkpoint.source(name).shape[0]))
        values = VALUES[np.stack([codes & 15, codes >> 4], -1)].reshape(len(codes), -1)
        scaled: NDArray[np.float32] = np.ldexp(values, scales.repeat(BLOCK, axis=1).astype(np.int32) - 127)
        return scaled


def _scales_name(checkpoint: Checkpoint, name: str) -> str:
    return f"{checkpoint.source(name).stored.removesuffix('_blocks')}_scales"
