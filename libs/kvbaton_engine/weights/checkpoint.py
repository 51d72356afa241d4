"""A folder's safetensors files, single or sharded.

They are read here because the safetensors package hands out bf16 only through torch, which takes seconds to import.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvbaton.model.files import read_config
from kvbaton.model.hub import MissingWeights, listed_shards
from kvbaton.model.quantization import AT_LOAD, Integers, declared_integers
from kvbaton.setup_error import SetupError
from kvbaton_engine.weights.names import Rule, Source, Vector, find_sources, layer_of
from kvbaton_engine.weights.packed import MXFP4_CODES, PACKED, PLAIN_NAMES, mxfp4_shape, unpacked_shape
from kvbaton_engine.weights.stamps import Stamp
from kvbaton_engine.weights.stored import FLOATS, PIECE, StoredTensor, piece_checksums, to_bf16, to_fp32

_DIGEST_LENGTH = 32
_HASHED_AT_ONCE = 16 * PIECE  # bytes. One embedding, or one stack of experts, can take several GB


@dataclass(frozen=True)
class Contents:
    """The hashes of a whole checkpoint, from one pass over its tensors."""

    digest: str  # names the tensors by their contents, however they are spread over files
    checksums: tuple[int, ...]  # of each piece of each tensor, in the order of their names

    @staticmethod
    def size(checkpoint: "Checkpoint") -> int:
        """The length of what `to_bytes` gives for that checkpoint."""
        return _DIGEST_LENGTH + 8 * sum(len(tensor.pieces) for tensor in checkpoint.tensors.values())

    def to_bytes(self) -> bytes:
        return self.digest.encode() + np.array(self.checksums, "<u8").tobytes()

    @staticmethod
    def from_bytes(data: bytes) -> "Contents":
        return Contents(data[:_DIGEST_LENGTH].decode(), tuple(np.frombuffer(data[_DIGEST_LENGTH:], "<u8").tolist()))


class Checkpoint:
    """`tensors` is keyed by the names in the files. Methods take the plain names that `rules` make of those."""

    convert = ""  # `fp8`, `int8` or `int4`, if its matrices are to be turned into that as they are read
    rules: Sequence[Rule] = ()

    def __init__(self, folder: Path, quantization: str = "", rules: Sequence[Rule] = ()) -> None:
        """Reads the headers of the folder's files. `quantization` is `Architecture.quantization`."""
        self.folder = folder
        self.convert = quantization.removesuffix(AT_LOAD) if quantization.endswith(AT_LOAD) else ""
        self.rules = rules
        self.tensors = {name: tensor for path in _files(folder) for name, tensor in _read_header(path).items()}

    @cached_property
    def integers(self) -> Integers:
        """The integer quantisation that config.json declares.

        It is read only if the checkpoint has integer matrices.
        """
        return declared_integers(read_config(self.folder))

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each stored tensor's values, once they are unpacked."""

        def shape(name: str, tensor: StoredTensor) -> tuple[int, ...]:
            if name.endswith(PACKED):
                return unpacked_shape(name, self.tensors, self.integers.layout)
            return mxfp4_shape(name, tensor) if name.endswith(MXFP4_CODES) else tensor.shape

        return {name: shape(name, tensor) for name, tensor in self.tensors.items()}

    @cached_property
    def sources(self) -> dict[str, Source]:
        """Where each plain tensor is stored, by its name. No tensor may be added after this is first used."""
        try:
            return find_sources(self.shapes, [*PLAIN_NAMES, *self.rules])
        except SetupError as error:
            raise SetupError(f"the checkpoint in {self.folder}: {error}") from None

    @cached_property
    def layers(self) -> int:
        return 1 + max(map(layer_of, self.sources), default=-1)

    def __contains__(self, name: str) -> bool:
        return name in self.sources

    def source(self, name: str) -> Source:
        if name not in self:
            raise SetupError(f"the checkpoint in {self.folder} has no tensor {name}")
        return self.sources[name]

    def stored(self, name: str) -> StoredTensor:
        """The whole of the stored tensor in which `name` lies."""
        return self.tensors[self.source(name).stored]

    @property
    def stamps(self) -> list[Stamp]:
        """The version of each file that holds its tensors, with symbolic links resolved."""
        files = dict.fromkeys(tensor.file for tensor in self.tensors.values())
        return [replace(stamp, path=stamp.path.resolve()) for stamp in files]

    def check(self, name: str, shape: tuple[int, ...], dtypes: Mapping[str, np.dtype[Any]] = FLOATS) -> None:
        self.check_shape(name, shape)
        self.stored(name).check(self.source(name).stored, dtypes)

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        source, tensor = self.source(name), self.stored(name)
        if source.shape != shape:
            called = name if name == source.stored else f"{name} (from {source.stored})"
            raise SetupError(f"{called} in {tensor.path} has shape {source.shape}, but config.json implies {shape}")

    def read(self, name: str, rows: range | None = None) -> NDArray[np.uint8]:
        """The bytes of a tensor that passed `check`, or of some of its rows."""
        source = self.source(name)
        if not source.shape:
            return self.stored(name).read()
        return self.read_rows(source, range(source.shape[0]) if rows is None else rows)

    def read_rows(self, source: Source, rows: range) -> NDArray[np.uint8]:
        tensor = self.tensors[source.stored]
        if inner := source.transposes:
            values = self.read_rows(inner, range(inner.shape[0])).view(FLOATS[tensor.dtype])
            return transposed(values, source, rows).view(np.uint8).ravel()
        count = tensor.shape[0 if source.expert is None else 1]
        first = (source.expert or 0) * count
        row_bytes = tensor.size // (count if source.expert is None else count * tensor.shape[0])
        span, picked = spanning(source.stored_rows(rows))
        data = tensor.read((first + span.start) * row_bytes, (first + span.stop) * row_bytes)
        return data.reshape(-1, row_bytes)[picked].ravel()

    def with_only(self, name: str, source: Source) -> "Checkpoint":
        """A copy of the checkpoint whose only plain tensor is `name`, read from `source` with no conversion."""
        other = copy(self)
        other.sources, other.convert = {name: source}, ""
        return other

    def subset(self, modules: Sequence[str], rules: Sequence[Rule]) -> "Checkpoint":
        """A copy with only these modules' tensors, so that nothing else is hashed.

        `rules` apply after the existing ones.
        """
        prefixes = tuple(f"{module}." for module in modules)
        kept = {source.stored for name, source in self.sources.items() if name.startswith(prefixes)}
        other = copy(self)
        other.tensors = {name: tensor for name, tensor in self.tensors.items() if name in kept}
        other.rules = [*self.rules, *rules]
        for cached in ("shapes", "sources", "layers"):
            vars(other).pop(cached, None)
        return other

    def bf16(self, name: str, rows: range | None = None) -> NDArray[np.uint16]:
        """The bits of a tensor that passed `check`, rounded to the nearest bf16, ties to even."""
        dtype = self.stored(name).dtype
        values = self.read(name, rows).view(FLOATS[dtype]).reshape(-1, *self.source(name).shape[1:])
        if dtype == "BF16":
            return values
        return to_bf16(values.astype(np.float32, copy=False))

    def fp32(self, name: str) -> NDArray[np.float32]:
        """The values of a tensor that passed `check`."""
        return to_fp32(self.read(name), self.stored(name).dtype).reshape(self.source(name).shape)

    def vector(self, vector: Vector) -> NDArray[np.float32]:
        self.check(vector.name, vector.shape)
        values = self.fp32(vector.name)
        return np.concatenate([values[run.start : run.stop].ravel() for run in vector.runs])

    def contents(self, progress: Callable[[float], None]) -> Contents:
        """Reads every tensor, to compute the checkpoint's digest and checksums."""
        for stamp in self.stamps:
            stamp.wait_until_distinct()
        digest = hashlib.sha256()
        checksums: list[int] = []
        done, total = 0, sum(tensor.size for tensor in self.tensors.values())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
            for start in range(0, tensor.size, _HASHED_AT_ONCE):
                data = tensor.read(start, min(start + _HASHED_AT_ONCE, tensor.size))
                digest.update(data.data)
                checksums += piece_checksums(data)
            done += tensor.size
            progress(done / max(total, 1))
        return Contents(digest.hexdigest()[:_DIGEST_LENGTH], tuple(checksums))

    def expect(self, contents: Contents) -> None:
        """Makes later reads verify these checksums, since a file's stamp can miss a write that was under way."""
        checksums = iter(contents.checksums)
        for name, tensor in sorted(self.tensors.items()):
            self.tensors[name] = replace(tensor, checksums=tuple(islice(checksums, len(tensor.pieces))))


def spanning(rows: Sequence[int]) -> tuple[slice, slice | NDArray[np.intp]]:
    """The shortest run that has all these rows, and where in that run they are."""
    if isinstance(rows, range):
        return slice(rows.start, rows.stop), slice(None)
    first = min(rows)
    return slice(first, max(rows) + 1), np.array(rows) - first


def transposed(values: NDArray[Any], source: Source, rows: range) -> NDArray[Any]:
    """Some rows of a source, from all the values of the matrix that it transposes."""
    inputs = source.shape[1]
    whole = values.reshape(source.parts, inputs, -1).swapaxes(1, 2).reshape(-1, inputs)
    return np.ascontiguousarray(whole[np.array(source.stored_rows(rows), np.intp)])


def _files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    files = [folder / name for name in listed_shards(folder)]
    # An index may list more files beside the single one, such as a next-token layer's. One that omits it is stale.
    if single.is_file() and single not in files:
        return [single]
    if not index.is_file():
        raise MissingWeights(folder, f"{folder} has no {single.name} or {index.name}; kvbaton reads only safetensors")
    if not files:
        raise SetupError(f"{index} has no weight_map")
    if missing := [path for path in files if not path.exists()]:
        raise MissingWeights(folder, f"there is no {missing[0]}, which {index.name} lists")
    return files


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        stamp = Stamp.of(path)
        with stamp.open() as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > stamp.size:
                raise SetupError(f"{path} is truncated, or is not a safetensors file; download it again")
            header = json.loads(file.read(start - 8))
        tensors = {}
        for name, entry in header.items():
            if name != "__metadata__":
                first, last = map(int, entry["data_offsets"])
                if not 0 <= first <= last <= stamp.size - start:
                    raise SetupError(f"{path} is truncated: it lacks the bytes of {name}; download it again")
                tensors[name] = StoredTensor(
                    stamp, str(entry["dtype"]), tuple(entry["shape"]), start + first, last - first
                )
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise SetupError(f"{path} is not a safetensors file; download it again") from None
    return tensors
