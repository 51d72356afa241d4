"""The ops of a model, each queued on the GPU as it is called. None waits for a result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvbaton.model.architecture import LatentGroup, StateGroup
from kvbaton.model.sharding import Columns, Shard
from kvbaton_engine.backends.base import Links
from kvbaton_engine.backends.cuda.attention import Attention, AttentionSpec, TritonAttention
from kvbaton_engine.backends.cuda.batch import Batch
from kvbaton_engine.backends.cuda.device import Heartbeat
from kvbaton_engine.backends.cuda.flashinfer_attention import FlashInferAttention
from kvbaton_engine.backends.cuda.kernels import delta, kv_write, rows
from kvbaton_engine.backends.cuda.kernels.attention import Layer
from kvbaton_engine.backends.cuda.kernels.matmul import head_matmul, matmul
from kvbaton_engine.backends.cuda.launcher import Launcher
from kvbaton_engine.backends.cuda.moe import MoeLayer
from kvbaton_engine.backends.cuda.tables import StateTables
from kvbaton_engine.backends.cuda.weights import Weights
from kvbaton_engine.models.ops import Activation, DeltaWeights, Experts, GateActivation, HeadNorms, Ops
from kvbaton_engine.weights.names import Vector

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

    def __init__(self, batch: Batch, weights: Weights, shard: Shard, launcher: Launcher, heartbeat: Heartbeat) -> None:
        self._batch, self._weights, self._shard = batch, weights, shard
        self._launcher, self._heartbeat = launcher, heartbeat
        # Each layer's cache group, and its place among that group's layers.
        self._places = {
            layer: (group, place)
            for group, tables in enumerate(batch.groups)
            for place, layer in enumerate(tables.group.layers)
        }
        self.attentions: dict[AttentionSpec, Attention] = {}
        self._frequencies: dict[tuple[float, ...], Tensor] = {}
        self._selected = False  # whether this pass has gone on to only its logit rows
        self.writes_kv = False
        self.moe_layers: dict[Experts, MoeLayer] = {}
        self.links: Links | None = None  # with none, other ranks' rows read as zeros
        self.inputs: dict[str, Tensor] = {}  # each as long as the largest pass
        self.vocab_size = 2**31  # of the embeddings, if there are any

    def plan(self) -> None:
        """Prepares attention for the batch. Call it after each change to the batch."""
        self._heartbeat.beat()
        for attention in self.attentions.values():
            attention.plan()

    def run(self, function: ModelFunction) -> Mapping[str, Tensor]:
        self._selected = False
        return function(self)

    def input(self, name: str, width: int) -> Tensor:
        if name not in self.inputs:
            self.inputs[name] = self._zeros(self._batch.limits.tokens, width)
        return self.inputs[name][: self._batch.rows]

    def embed(self, name: str, vocab_size: int, width: int | Columns) -> Tensor:
        self.vocab_size = min(self.vocab_size, vocab_size)
        table = self._weights.table(name, Columns.of(vocab_size), Columns.of(width))
        return table.index_select(0, self._batch.tokens).float()

    def angles(self, frequencies: Sequence[float], magnitude: float = 1.0) -> Tensor:
        if (key := tuple(frequencies)) not in self._frequencies:
            self._frequencies[key] = torch.tensor(key, dtype=torch.float64, device=self._batch.device)
        return self._launcher.run(rows.angles, self._batch.positions, self._frequencies[key], magnitude)

    def rms_norm(
        self, x: Tensor, name: str | None, eps: float, offset: float = 0.0, head_dim: int | None = None
    ) -> Tensor:
        width = head_dim or x.shape[1]
        gain = self._weights.gain(name, width) if name else None
        return self._launcher.run(rows.rms_norm, x, width, gain, eps, offset)

    def linear(
        self, x: Tensor, widths: Mapping[str, int | Columns], bias: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        parts = tuple((name, Columns.of(width)) for name, width in widths.items())
        matrix = self._weights.matrix(parts, x.shape[1], bias)
        return self._launcher.multiply(matmul, len(x), x.bfloat16(), matrix, residual)

    def head_linear(self, x: Tensor, name: str, heads: Columns, outputs: int, kept: int = 0) -> Tensor:
        stack = self._weights.heads(name, heads, outputs, x.shape[1] // heads.width - kept)
        return self._launcher.multiply(head_matmul, len(x), x.bfloat16(), stack, kept)

    def glu(
        self, x: Tensor, gate: str, up: str, width: int | Columns, bias: bool = False, activation: Activation = "silu"
    ) -> Tensor:
        parts = ((gate, Columns.of(width)), (up, Columns.of(width)))
        matrix = self._weights.matrix(parts, x.shape[1], bias, activation)
        return self._launcher.multiply(matmul, len(x), x.bfloat16(), matrix, None)

    def moe(self, x: Tensor, experts: Experts, logits: Tensor | None = None) -> Tensor:
        if experts not in self.moe_layers:
            layer = MoeLayer(experts, x.shape[1], self._weights, self._shard, self.gather, self._launcher)
            self.moe_layers[experts] = layer
        return self.moe_layers[experts](x.bfloat16(), logits, self._batch.real(self._selected))

    def norm_heads(self, qkv: Tensor, norms: HeadNorms) -> DeferredQkv:
        return DeferredQkv(qkv, norms)

    def rotate(self, qkv: Tensor | DeferredQkv, angles: Tensor) -> DeferredQkv:
        return replace(DeferredQkv.of(qkv), angles=angles)

    def store_kv(self, kv: Tensor | DeferredQkv, layer: int) -> None:
        self._queries(kv, layer, write=True)

    def attend(
        self, qkv: Tensor | DeferredQkv, layer: int, scale: float, causal: bool = True, sinks: Vector | None = None
    ) -> Tensor:
        queries = self._queries(qkv, layer, write=True)
        spec = AttentionSpec(self._places[layer][0], queries.shape[1], scale, causal, sinks=sinks is not None)
        return self._attend(queries, spec, layer, self._weights.vector(sinks) if sinks else None)

    def attend_shared(self, queries: Tensor | DeferredQkv, layer: int, scale: float) -> Tensor:
        heads = self._queries(queries, layer, write=False)
        spec = AttentionSpec(self._places[layer][0], heads.shape[1], scale, shared=True, selected=self._selected)
        return self._attend(heads, spec, layer, None)

    def gated_delta(self, qkv: Tensor, ba: Tensor, layer: int, weights: DeltaWeights) -> Tensor:
        self.writes_kv = True
        batch, (group, place) = self._batch, self._places[layer]
        tables = batch.groups[group]
        assert isinstance(tables, StateTables)
        assert isinstance(tables.group, StateGroup)
        spans = tables.spans[: batch.rows if batch.padded else len(batch.spans)]
        states = delta.States(tables.kv[:, place, 0, :, 0], spans, tables.rows, batch.blocks(group))
        loaded = delta.Weights(*map(self._weights.vector, (weights.convolution, weights.a_log, weights.dt_bias)))
        self._beat()
        return self._launcher.run(delta.gated_delta, qkv.float(), ba.float(), tables.group, loaded, states)

    def scale(self, x: Tensor, factor: float | Vector) -> Tensor:
        return x.float() * (self._weights.vector(factor) if isinstance(factor, Vector) else factor)

    def gate(self, x: Tensor, gate: Tensor, activation: GateActivation) -> Tensor:
        return self._launcher.run(rows.gate, x, gate, activation)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._launcher.run(rows.soft_cap, x, cap)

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

    def _queries(self, qkv: Tensor | DeferredQkv, layer: int, write: bool) -> Tensor:
        """As [row, head, head_dim], normed and rotated. With `write`, `qkv` also has KV, which goes to the cache."""
        batch, (group, place), deferred = self._batch, self._places[layer], DeferredQkv.of(qkv)
        cache, gains, slots = batch.groups[group].kv[:, place], None, None
        if norms := deferred.norms:
            query, key = (self._weights.gain(name, cache.shape[-1]) for name in (norms.query, norms.key))
            gains = kv_write.HeadGains(query, key, norms.eps, norms.offset)
        if write:
            self.writes_kv = True
            slots = kv_write.Slots(cache, batch.blocks(group), batch.positions, self._kv_scales(layer))
        return self._launcher.run(kv_write.store_kv, deferred.qkv, cache.shape[-1], gains, deferred.angles, slots)

    def _attend(self, queries: Tensor, spec: AttentionSpec, layer: int, sinks: Tensor | None) -> Tensor:
        batch, chip, choices = self._batch, self._launcher.chip, self._launcher.choices
        if spec not in self.attentions:
            if choices.flashinfer and FlashInferAttention.serves(batch, spec):
                self.attentions[spec] = FlashInferAttention(batch, spec)
            else:
                self.attentions[spec] = TritonAttention(batch, spec, chip, choices.plain_attention)
            self.attentions[spec].plan()
        self._beat()
        cache = batch.groups[spec.group].kv[:, self._places[layer][1]]
        return self.attentions[spec].run(queries, Layer(cache, self._kv_scales(layer), sinks)).flatten(1)

    def _beat(self) -> None:
        """Reports progress within a pass, so that a long prefill does not look like a hang."""
        if not self._batch.padded:
            self._heartbeat.beat()

    def _kv_scales(self, layer: int) -> tuple[float, float]:
        tables = self._batch.groups[self._places[layer][0]]
        if tables.kv.dtype == torch.bfloat16:
            return 1.0, 1.0
        keys, values = self._weights.kv_scales(layer)
        return keys, keys if isinstance(tables.group, LatentGroup) else values

    def _zeros(self, count: int, width: int) -> Tensor:
        return torch.zeros(count, width, dtype=torch.float32, device=self._batch.device)
