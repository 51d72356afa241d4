"""A folder's safetensors files, single or sharded.

They are read here because the safetensors package hands out bf16 only through torch, which takes seconds to import.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbaton.quantization import AT_LOAD
from kvbaton.setup_error import SetupError
from kvbaton.vocabulary import read_json

_FLOATS: dict[str, np.dtype[Any]] = {"BF16": np.dtype("<u2"), "F16": np.dtype("<f2"), "F32": np.dtype("<f4")}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int  # bytes, from the start of the file
    size: int

    def read(self, rows: range | None = None) -> NDArray[np.uint8]:
        """All its bytes, or only those of some rows."""
        if rows is None:
            return np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        row_bytes = self.size // self.shape[0]
        return np.fromfile(self.path, np.uint8, len(rows) * row_bytes, offset=self.offset + rows.start * row_bytes)


class Checkpoint:
    convert = False  # whether its layers' matrices are to be turned into FP8 as they are read

    def __init__(self, folder: Path, quantization: str = "") -> None:
        """`quantization` is the architecture's."""
        self.folder = folder
        self.convert = quantization == AT_LOAD
        self.files = _files(folder)
        self.tensors = {name: tensor for path in self.files for name, tensor in _read_header(path).items()}

    def check(self, name: str, shape: tuple[int, ...], dtypes: Mapping[str, np.dtype[Any]] = _FLOATS) -> None:
        tensor = self.tensors.get(name)
        if tensor is None:
            raise SetupError(f"the checkpoint in {self.folder} has no tensor {name}")
        if tensor.shape != shape:
            raise SetupError(f"{name} in {tensor.path} has shape {tensor.shape}, but config.json implies {shape}")
        if tensor.dtype not in dtypes:
            raise SetupError(f"{name} in {tensor.path} is {tensor.dtype}; kvbaton reads it as {', '.join(dtypes)}")
        if tensor.size != math.prod(shape) * dtypes[tensor.dtype].itemsize:
            raise SetupError(f"{name} in {tensor.path} has {tensor.size} bytes, which does not fit its shape")

    def bf16(self, name: str, rows: range | None = None) -> NDArray[np.uint16]:
        """The bits of a tensor that passed `check`, rounded to the nearest bf16, ties to even."""
        tensor = self.tensors[name]
        values = tensor.read(rows).view(_FLOATS[tensor.dtype]).reshape(-1, *tensor.shape[1:])
        if tensor.dtype == "BF16":
            return values
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)

    def fp32(self, name: str) -> NDArray[np.float32]:
        """The values of a tensor that passed `check`."""
        tensor = self.tensors[name]
        values = tensor.read().view(_FLOATS[tensor.dtype])
        if tensor.dtype == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(tensor.shape)

    def stamp(self) -> str:
        """Changes when a file does, and costs no reading."""
        stats = [(path.resolve(), path.stat()) for path in self.files]
        # ctime also catches a copy that kept its source's mtime.
        marks = [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
        return hashlib.sha256(repr(marks).encode()).hexdigest()[:32]

    def digest(self, progress: Callable[[float], None]) -> str:
        """Names the tensors by their contents, however they are spread over files."""
        digest = hashlib.sha256()
        done, total = 0, sum(tensor.size for tensor in self.tensors.values())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
            digest.update(tensor.read().data)
            done += tensor.size
            progress(done / max(total, 1))
        return digest.hexdigest()[:32]


def _files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        raise SetupError(f"{folder} has no {single.name} or {index.name}; kvbaton reads only safetensors")
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise SetupError(f"{index} has no weight_map")
    return [folder / name for name in sorted({str(name) for name in shards.values()})]


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > size:
                raise SetupError(f"{path} is truncated, or is not a safetensors file; download it again")
            header = json.loads(file.read(start - 8))
        tensors = {}
        for name, entry in header.items():
            if name != "__metadata__":
                first, last = map(int, entry["data_offsets"])
                if not 0 <= first <= last <= size - start:
                    raise SetupError(f"{path} is truncated: it lacks the bytes of {name}; download it again")
                tensors[name] = StoredTensor(
                    path, str(entry["dtype"]), tuple(entry["shape"]), start + first, last - first
                )
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise SetupError(f"{path} is not a safetensors file; download it again") from None
    return tensors
