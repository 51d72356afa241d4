"""The ops of a model, each queued on the GPU as it is called. None waits for a result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvbaton.model.sharding import Columns, Shard
from kvbaton_engine.backends.base import Links
from kvbaton_engine.backends.cuda.attention import Attention, MakeAttention, TritonAttention
from kvbaton_engine.backends.cuda.batch import Batch
from kvbaton_engine.backends.cuda.device import Heartbeat
from kvbaton_engine.backends.cuda.kernels import rows
from kvbaton_engine.backends.cuda.kernels.matmul import matmul
from kvbaton_engine.backends.cuda.moe import MoeLayer
from kvbaton_engine.backends.cuda.weights import Weights
from kvbaton_engine.models.ops import Activation, Experts, HeadNorms, Ops

ModelFunction = Callable[[Ops[Any]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class DeferredQkv:
    """What `norm_heads` and `rotate` return. Their work is done by the kernel with which `attend` writes the KV."""

    qkv: Tensor
    norms: HeadNorms | None = None
    angles: Tensor | None = None

    @staticmethod
    def of(qkv: "Tensor | DeferredQkv") -> "DeferredQkv":
        return qkv if isinstance(qkv, DeferredQkv) else DeferredQkv(qkv)


class CudaOps:
    """Implements `Ops` for whatever `batch` holds. The first pass loads the weights, and sets up all that is kept."""

    def __init__(
        self, batch: Batch, weights: Weights, shard: Shard, full_attention: MakeAttention, heartbeat: Heartbeat
    ) -> None:
        """`full_attention` serves the causal layers with no window. Triton's kernel serves the others."""
        self._batch, self._weights, self._shard = batch, weights, shard
        self._full_attention, self._heartbeat = full_attention, heartbeat
        # Each layer's cache group, and its place among that group's layers.
        self._places = {
            layer: (group, place)
            for group, tables in enumerate(batch.groups)
            for place, layer in enumerate(tables.layers)
        }
        self._attentions: dict[tuple[int, float, bool], Attention] = {}  # by cache group, scale and causality
        self._frequencies: dict[tuple[float, ...], Tensor] = {}
        self._selected = False  # whether this pass has gone on to only its logit rows
        self.writes_kv = False
        self.moe_layers: dict[Experts, MoeLayer] = {}
        self.links: Links | None = None  # with none, other ranks' rows read as zeros
        self.inputs: dict[str, Tensor] = {}  # each as long as the largest pass
        self.vocab_size = 2**31  # of the embeddings, if there are any

    def plan(self) -> None:
        """Follows each change to the batch."""
        self._heartbeat.beat()
        for attention in self._attentions.values():
            attention.plan()

    def run(self, function: ModelFunction) -> Mapping[str, Tensor]:
        self._selected = False
        return function(self)

    def input(self, name: str, width: int) -> Tensor:
        if name not in self.inputs:
            self.inputs[name] = self._zeros(self._batch.limits.tokens, width)
        return self.inputs[name][: self._batch.rows]

    def embed(self, name: str, vocab_size: int, width: int | Columns) -> Tensor:
        self.vocab_size = vocab_size
        table = self._weights.table(name, Columns.of(vocab_size), Columns.of(width))
        return table.index_select(0, self._batch.tokens).float()

    def angles(self, frequencies: Sequence[float], magnitude: float = 1.0) -> Tensor:
        if (key := tuple(frequencies)) not in self._frequencies:
            self._frequencies[key] = torch.tensor(key, dtype=torch.float64, device=self._batch.device)
        return rows.angles(self._batch.positions, self._frequencies[key], magnitude)

    def rms_norm(self, x: Tensor, name: str, eps: float, offset: float = 0.0) -> Tensor:
        return rows.rms_norm(x, self._weights.gain(name, x.shape[1]), eps, offset)

    def linear(
        self, x: Tensor, widths: Mapping[str, int | Columns], bias: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        parts = tuple((name, Columns.of(width)) for name, width in widths.items())
        return matmul(x.bfloat16(), self._weights.matrix(parts, x.shape[1], bias, False), residual)

    def glu(
        self, x: Tensor, gate: str, up: str, width: int | Columns, bias: bool = False, activation: Activation = "silu"
    ) -> Tensor:
        parts = ((gate, Columns.of(width)), (up, Columns.of(width)))
        return matmul(x.bfloat16(), self._weights.matrix(parts, x.shape[1], bias, True), activation=activation)

    def moe(self, x: Tensor, experts: Experts) -> Tensor:
        if experts not in self.moe_layers:
            self.moe_layers[experts] = MoeLayer(experts, x.shape[1], self._weights, self._shard, self.gather)
        return self.moe_layers[experts](x.bfloat16(), self._batch.real(self._selected))

    def norm_heads(self, qkv: Tensor, norms: HeadNorms) -> DeferredQkv:
        return DeferredQkv(qkv, norms)

    def rotate(self, qkv: Tensor | DeferredQkv, angles: Tensor) -> DeferredQkv:
        return replace(DeferredQkv.of(qkv), angles=angles)

    def store_kv(self, kv: Tensor | DeferredQkv, layer: int) -> None:
        self._store_kv(DeferredQkv.of(kv), layer)

    def attend(self, qkv: Tensor | DeferredQkv, layer: int, scale: float, causal: bool = True) -> Tensor:
        batch, (group, place) = self._batch, self._places[layer]
        tables, key = batch.groups[group], (group, scale, causal)
        queries = self._store_kv(DeferredQkv.of(qkv), layer)
        if key not in self._attentions:
            make = partial(TritonAttention, causal=causal) if tables.window or not causal else self._full_attention
            self._attentions[key] = make(batch, tables, queries.shape[1], scale)
            self._attentions[key].plan()
        if not batch.padded:  # a long prefill must not look like a hang
            self._heartbeat.beat()
        return self._attentions[key].run(queries, place, self._kv_scales(layer)).flatten(1)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.float() * factor

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x.float() + y

    def columns(self, x: Tensor, columns: Columns) -> Tensor:
        # Always a copy. A view of a single row could be misaligned, and Triton would compile another kernel for it.
        return x[:, columns.start : columns.stop].to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.bfloat16() for part in parts], 1)

    def select(self, x: Tensor) -> Tensor:
        self._selected = True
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
        out = self._zeros(self._batch.rows, width)
        if self.links:
            self.links.receive(out)
        return out

    def _store_kv(self, deferred: DeferredQkv, layer: int) -> Tensor:
        self.writes_kv = True
        batch, (group, place) = self._batch, self._places[layer]
        cache, blocks, gains = batch.groups[group].kv[:, place], batch.blocks(group), None
        if norms := deferred.norms:
            query, key = (self._weights.gain(name, cache.shape[-1]) for name in (norms.query, norms.key))
            gains = rows.HeadGains(query, key, norms.eps, norms.offset)
        return rows.store_kv(
            deferred.qkv, gains, deferred.angles, batch.positions, blocks, cache, self._kv_scales(layer)
        )

    def _kv_scales(self, layer: int) -> tuple[float, float]:
        in_bf16 = self._batch.groups[self._places[layer][0]].kv.dtype == torch.bfloat16
        return (1.0, 1.0) if in_bf16 else self._weights.kv_scales(layer)

    def _zeros(self, count: int, width: int) -> Tensor:
        return torch.zeros(count, width, dtype=torch.float32, device=self._batch.device)
