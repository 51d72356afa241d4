"""A checkpoint's tensors on the GPU. Each is read when it is first asked for, and only the part that is asked for."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvbaton.model.sharding import Columns
from kvbaton_engine.backends.cuda.kernels.matmul import Matrix
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.fp8 import joint_block, kv_scales, read_fp8

Parts = tuple[tuple[str, Columns], ...]  # each projection's name, and which of its outputs are taken


class Weights:
    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, on_read: Callable[[int], None] = lambda _: None
    ) -> None:
        """`on_read` is given the bytes that have been loaded so far."""
        self._checkpoint, self._device, self._on_read = checkpoint, device, on_read
        self._loaded = 0
        self.matrix, self.table, self.gain = cache(self._matrix), cache(self._table), cache(self._gain)
        self.kv_scales = cache(lambda layer: kv_scales(checkpoint, layer))

    def _matrix(self, parts: Parts, inputs: int, bias: bool, gated: bool) -> Matrix:
        def joined(arrays: list[NDArray[Any]]) -> NDArray[Any]:
            return np.stack(arrays, 1).reshape(-1, *arrays[0].shape[1:]) if gated else np.concatenate(arrays)

        block = joint_block(self._checkpoint, {f"{name}.weight": outputs.total for name, outputs in parts}, inputs)
        biases = self._bf16(joined([self._read(f"{n}.bias", outputs) for n, outputs in parts])) if bias else None
        if block:
            read = [read_fp8(self._checkpoint, f"{n}.weight", range(o.start, o.stop)) for n, o in parts]
            weight = self._moved(joined([part.bits for part in read])).view(torch.float8_e4m3fn)
            return Matrix(weight, self._moved(joined([part.scales for part in read]).T), biases, gated)
        if len(parts) == 1:  # it may be the embeddings too
            return Matrix(self.table(*parts[0], Columns.of(inputs)), None, biases)
        weight = self._bf16(joined([self._read(f"{name}.weight", outputs, inputs) for name, outputs in parts]))
        return Matrix(weight, None, biases, gated)

    def _table(self, name: str, rows: Columns, columns: Columns) -> torch.Tensor:
        return self._bf16(self._read(f"{name}.weight", rows, columns.total)[:, columns.start : columns.stop])

    def _gain(self, name: str, width: int) -> torch.Tensor:
        return self._bf16(self._read(f"{name}.weight", Columns.of(width)))

    def _read(self, name: str, rows: Columns, *columns: int) -> NDArray[np.uint16]:
        self._checkpoint.check(name, (rows.total, *columns))
        return self._checkpoint.bf16(name, range(rows.start, rows.stop))

    def _bf16(self, bits: NDArray[np.uint16]) -> torch.Tensor:
        return self._moved(bits.view(np.int16)).view(torch.bfloat16)

    def _moved(self, array: NDArray[Any]) -> torch.Tensor:
        self._loaded += array.nbytes
        self._on_read(self._loaded)
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device, copy=True)
