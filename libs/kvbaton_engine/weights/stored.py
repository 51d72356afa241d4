"""One tensor in a safetensors file: its header's entry, and its bytes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.stamps import FileChanged, Stamp

FLOATS: dict[str, np.dtype[Any]] = {"BF16": np.dtype("<u2"), "F16": np.dtype("<f2"), "F32": np.dtype("<f4")}
# Bytes of a tensor under one checksum, so that one rank's rows or one expert can be verified without reading the rest.
PIECE = 512 << 10


@dataclass(frozen=True)
class StoredTensor:
    file: Stamp
    dtype: str
    shape: tuple[int, ...]
    offset: int  # bytes, from the start of the file
    size: int
    checksums: tuple[int, ...] = ()  # of each of its pieces, once they are known

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def pieces(self) -> range:
        """The offset of each run of bytes that has its own checksum."""
        return range(0, self.size, PIECE)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """All its bytes, or a range of them. Raises `FileChanged` rather than give another version's."""
        stop = self.size if stop is None else stop
        first, last = start // PIECE, math.ceil(stop / PIECE)
        data = self._bytes(first * PIECE, min(last * PIECE, self.size))
        if self.checksums and piece_checksums(data) != self.checksums[first:last]:
            raise FileChanged(self.path)
        return data[start - first * PIECE : stop - first * PIECE]

    def fp32(self) -> NDArray[np.float32]:
        """The values of a tensor that passed `check`."""
        return to_fp32(self.read(), self.dtype).reshape(self.shape)

    def check(self, name: str, dtypes: Mapping[str, np.dtype[Any]] = FLOATS) -> None:
        if self.dtype not in dtypes:
            raise SetupError(f"{name} in {self.path} is {self.dtype}; kvbaton reads it as {', '.join(dtypes)}")
        if self.size != math.prod(self.shape) * dtypes[self.dtype].itemsize:
            raise SetupError(f"{name} in {self.path} has {self.size} bytes, which does not fit its shape")

    def _bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        with self.file.open() as file:
            return np.fromfile(file, np.uint8, stop - start, offset=self.offset + start)


def to_fp32(data: NDArray[np.uint8], dtype: str) -> NDArray[np.float32]:
    values = data.view(FLOATS[dtype])
    if dtype == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def to_bf16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """The bits of the nearest bf16, with ties to even."""
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def piece_checksums(data: NDArray[np.uint8]) -> tuple[int, ...]:
    return tuple(xxh3_64_intdigest(data[start : start + PIECE].data) for start in range(0, len(data), PIECE))
