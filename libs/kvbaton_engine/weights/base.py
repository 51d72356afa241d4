"""What every weight format does. A new format is one subclass of `Format`, listed in registry.py."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from kvbaton_engine.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class Plane:
    """One of the arrays that hold a matrix, such as its values or its scales. It has a row for each output."""

    dtype: type[np.generic]
    width: int
    group: int = 1  # consecutive columns that a CPU kernel loads together, and that packing keeps side by side

    @property
    def groups(self) -> int:
        return -(-self.width // self.group)

    @property
    def row_bytes(self) -> int:
        """The bytes of one row, with its last group padded."""
        return self.groups * self.group * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Format(ABC):
    """How a matrix is held in memory. Matrices whose formats are equal can be joined along their outputs."""

    name: ClassVar[str]  # by which a backend picks its kernel
    block: int = 0  # consecutive inputs that share a scale; 0 if there are no scales

    @classmethod
    @abstractmethod
    def of(cls, checkpoint: Checkpoint, name: str) -> Self | None:
        """The format of the matrix `name`, if it is of this type."""

    def check(self, checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> None:
        """Refuses a matrix that `read` could not give in this shape. It looks only at the files' headers."""
        checkpoint.check(name, shape)

    @abstractmethod
    def planes(self, inputs: int) -> Sequence[Plane]: ...

    @abstractmethod
    def read(self, checkpoint: Checkpoint, name: str, outputs: range) -> Sequence[NDArray[Any]]:
        """One shard's outputs, as an array for each plane. An output has the same bits in any shard."""

    @abstractmethod
    def dequantize(self, checkpoint: Checkpoint, name: str) -> NDArray[np.float32]:
        """The values that the whole matrix stands for."""
