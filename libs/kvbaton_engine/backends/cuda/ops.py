"""The ops of a model, each queued on the GPU as it is called. None waits for a result."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kvbaton.model.sharding import Columns
from kvbaton_engine.backends.base import Links
from kvbaton_engine.backends.cuda.attention import Attention, MakeAttention
from kvbaton_engine.backends.cuda.batch import Batch
from kvbaton_engine.backends.cuda.device import Pulse
from kvbaton_engine.backends.cuda.kernels import rows
from kvbaton_engine.backends.cuda.kernels.matmul import matmul
from kvbaton_engine.backends.cuda.weights import Weights
from kvbaton_engine.models.ops import HeadNorms


class CudaOps:
    """Implements `Ops` for whatever `batch` holds. The first pass loads the weights, and sets up all that is kept."""

    def __init__(
        self, batch: Batch, weights: Weights, kv: Tensor, attention: MakeAttention, pulse: Pulse, first_layer: int
    ) -> None:
        self._batch, self._weights, self._kv, self._pulse = batch, weights, kv, pulse
        self._make_attention, self._first_layer = attention, first_layer
        self._attention: Attention | None = None
        self._frequencies: dict[tuple[float, ...], Tensor] = {}
        self.links: Links | None = None  # with none, other ranks' rows read as zeros
        self.inputs: dict[str, Tensor] = {}  # with room for the largest pass
        self.vocab_size = 2**31  # of the embeddings, if there are any

    def plan(self) -> None:
        """Follows each change to the batch."""
        self._pulse.beat()
        if self._attention:
            self._attention.plan()

    def input(self, name: str, width: int) -> Tensor:
        if name not in self.inputs:
            self.inputs[name] = self._kv.new_zeros(self._batch.room.tokens, width, dtype=torch.float32)
        return self.inputs[name][: self._batch.rows]

    def embed(self, name: str, vocab_size: int, width: int | Columns) -> Tensor:
        self.vocab_size = vocab_size
        table = self._weights.table(name, Columns.of(vocab_size), Columns.of(width))
        return table.index_select(0, self._batch.tokens).float()

    def angles(self, frequencies: Sequence[float]) -> Tensor:
        if (key := tuple(frequencies)) not in self._frequencies:
            self._frequencies[key] = self._kv.new_tensor(key, dtype=torch.float64)
        return rows.angles(self._batch.positions, self._frequencies[key])

    def rms_norm(self, x: Tensor, name: str, eps: float) -> Tensor:
        return rows.rms_norm(x, self._weights.gain(name, x.shape[1]), eps)

    def linear(
        self, x: Tensor, widths: Mapping[str, int | Columns], bias: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        parts = tuple((name, Columns.of(width)) for name, width in widths.items())
        return matmul(x.bfloat16(), self._weights.matrix(parts, x.shape[1], bias, False), residual)

    def swiglu(self, x: Tensor, gate: str, up: str, width: int | Columns, bias: bool = False) -> Tensor:
        parts = ((gate, Columns.of(width)), (up, Columns.of(width)))
        return matmul(x.bfloat16(), self._weights.matrix(parts, x.shape[1], bias, True))

    def attention(self, qkv: Tensor, angles: Tensor, layer: int, norms: HeadNorms | None = None) -> Tensor:
        batch, gain, size, own = self._batch, self._weights.gain, angles.shape[1], layer - self._first_layer
        scales = (1.0, 1.0) if self._kv.dtype == torch.bfloat16 else self._weights.kv_scales(layer)
        gains, eps = ((gain(norms.query, size), gain(norms.key, size)), norms.eps) if norms else (None, 0.0)
        queries = rows.store_kv(qkv, angles, batch.positions, batch.blocks, self._kv[:, own], scales, gains, eps)
        if self._attention is None:
            self._attention = self._make_attention(batch, self._kv, queries.shape[1])
            self._attention.plan()
        if not batch.padded:  # a long prefill must not look like a hang
            self._pulse.beat()
        return self._attention.run(queries, own, scales).flatten(1)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.bfloat16() for part in parts], 1)

    def select(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._batch.selected)

    def gather(self, x: Tensor, width: int) -> Tensor:
        if x.shape[1] == width:
            return x
        if self.links is None:
            return x.new_zeros(len(x), width)
        self.links.gather(x, out := x.new_empty(len(x), width))
        return out

    def send(self, x: Tensor) -> None:
        if self.links:
            self.links.send(x.float())

    def receive(self, width: int) -> Tensor:
        out = self._kv.new_zeros(self._batch.rows, width, dtype=torch.float32)
        if self.links:
            self.links.receive(out)
        return out
