"""Records the ops of a model as the steps of a native program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from kvbaton.model.architecture import Architecture, CacheGroup, LatentGroup, StateGroup
from kvbaton.model.sharding import WHOLE, Columns, Shard
from kvbaton_engine import _native
from kvbaton_engine._native import Program
from kvbaton_engine.backends.base import Links
from kvbaton_engine.backends.native.packing import Packable, Unrounded, Weight, matrix
from kvbaton_engine.backends.native.steps import Exchange, Step, Value
from kvbaton_engine.models.ops import Activation, ClampedSwiglu, DeltaWeights, Experts, GateActivation, HeadNorms
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.integer import Integer
from kvbaton_engine.weights.names import Vector

_Projections = Sequence[tuple[str, Columns]]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Heads(Value):
    """Queries, keys and values whose norms and rotation wait for `attend`, which does them as it writes the cache."""

    qkv: Value
    norms: HeadNorms | None = None
    angles: Value | None = None

    @staticmethod
    def of(qkv: Value) -> "_Heads":
        return qkv if isinstance(qkv, _Heads) else _Heads(qkv.width, selected=qkv.selected, qkv=qkv)


class Recorder:
    """Implements `Ops`. `cache_groups` have only this rank's layers and heads."""

    def __init__(
        self, cache_groups: Sequence[CacheGroup], checkpoint: Checkpoint | None = None, links: Links | None = None
    ) -> None:
        self._checkpoint = checkpoint  # says in which format each matrix comes
        self._cache_groups = cache_groups
        self._links = links
        self._shard = links.shard if links else WHOLE
        self.steps: list[Step] = []
        self.inputs: dict[str, Value] = {}
        self.routings: list[_native.Routing] = []  # one for each `moe`

    def weights(self) -> list[Packable]:
        """The weights in order of first use, so that a pass reads their memory sequentially."""
        return list(dict.fromkeys(weight for step in self.steps for weight in step.weights()))

    def input(self, name: str, width: int) -> Value:
        return self.inputs.setdefault(name, Value(width))

    def embed(self, name: str, vocab_size: int, width: int | Columns) -> Value:
        columns = Columns.of(width)
        table = self._matrix([(name, Columns.of(vocab_size))], columns.total)
        if isinstance(table.format, Integer):  # its blocks cannot be cut among ranks, so each looks up whole rows
            rows = self._step(Program.embed, Value(columns.total), table=table, vocab_size=vocab_size)
            return self.columns(rows, columns)
        return self._step(
            Program.embed, Value(columns.width), table=Weight(table.parts, columns), vocab_size=vocab_size
        )

    def angles(self, frequencies: Sequence[float], magnitude: float = 1.0) -> Value:
        return self._step(Program.angles, Value(2 * len(frequencies)), frequencies=frequencies, magnitude=magnitude)

    def rms_norm(
        self, x: Value, name: str | None, eps: float, offset: float = 0.0, head_dim: int | None = None
    ) -> Value:
        out, size = x.like(rounded=True), head_dim or x.width
        gain = _gain(name, size) if name else None
        return self._step(Program.rms_norm, out, x=self.widened(x), weight=gain, offset=offset, eps=eps, head_dim=size)

    def linear(
        self, x: Value, widths: Mapping[str, int | Columns], bias: bool = False, residual: Value | None = None
    ) -> Value:
        parts = [(name, Columns.of(width)) for name, width in widths.items()]
        return self._step(
            Program.linear,
            x.like(sum(columns.width for _, columns in parts)),
            x=self._rounded(x),
            matrix=self._matrix(parts, x.width),
            bias=_biases(parts) if bias else None,
            factor=1.0,
            residual=residual and self.widened(residual),
        )

    def head_linear(self, x: Value, name: str, heads: Columns, outputs: int, kept: int = 0) -> Value:
        rows = Columns(heads.start * outputs, heads.stop * outputs, heads.total * outputs)
        weight = self._matrix([(name, rows)], x.width // heads.width - kept)
        out = x.like(heads.width * (kept + outputs), rounded=True)
        return self._step(Program.head_linear, out, x=self._rounded(x), matrix=weight, heads=heads.width, kept=kept)

    def glu(
        self, x: Value, gate: str, up: str, width: int | Columns, bias: bool = False, activation: Activation = "silu"
    ) -> Value:
        columns = Columns.of(width)
        parts = [(gate, columns), (up, columns)]
        return self._step(
            Program.glu,
            x.like(columns.width, rounded=True),
            x=self._rounded(x),
            matrix=self._matrix(parts, x.width, gated=True),
            bias=_biases(parts, gated=True) if bias else None,
            activation=_activation(activation),
        )

    def moe(self, x: Value, experts: Experts, logits: Value | None = None) -> Value:
        """Every rank routes every token, and computes its own columns of its own experts' rows."""
        shard, hidden_size, x = self._shard, x.width, self._rounded(x)
        own = shard.experts(experts.count)
        names = [f"{experts.name}.experts.{expert}" for expert in own]
        routing = _native.Routing(experts.count, experts.top_k, experts.renormalise, own.start, len(own))
        self.routings.append(routing)

        def project(rows: Value, width: Columns, *projections: str) -> Value:
            """Applies each expert's projection to its rows. Two projections are the gate and up of a GLU."""
            each = [[(f"{name}.{projection}", width) for projection in projections] for name in names]
            gated = len(projections) == 2
            return self._step(
                Program.expert_linear,
                rows.like(width.width, rounded=gated),
                x=rows,
                routing=routing,
                matrices=[self._matrix(parts, rows.width, gated) for parts in each],
                biases=[_biases(parts, gated) for parts in each] if experts.bias else [],
                activation=_activation(experts.activation),
            )

        rows = self._dispatch(x, logits or self.linear(x, {f"{experts.name}.router": experts.count}), experts, routing)
        rows = project(rows, shard.expert_columns(experts.width), "gate_proj", "up_proj")
        if shard.expert_tensor_size > 1:
            rows = self._from_their_ranks(rows, routing, experts.count, Columns.of(experts.width))
        rows = project(rows, shard.expert_columns(hidden_size), "down_proj")
        if shard.expert_size > 1:
            rows = self._from_their_ranks(rows, routing, experts.count, shard.columns(hidden_size))
        return self._step(Program.combine, x.like(rows.width), x=rows, routing=routing, factor=1.0, residual=None)

    def norm_heads(self, qkv: Value, norms: HeadNorms) -> Value:
        if isinstance(qkv, _Heads):
            raise ValueError("norm_heads must come once, and before rotate")
        return replace(_Heads.of(qkv), norms=norms)

    def rotate(self, qkv: Value, angles: Value) -> Value:
        if (heads := _Heads.of(qkv)).angles:
            raise ValueError("the heads are already rotated")
        return replace(heads, angles=angles)

    def store_kv(self, kv: Value, layer: int) -> None:
        self._store_kv(kv, layer, None)

    def attend(self, qkv: Value, layer: int, scale: float, causal: bool = True, sinks: Vector | None = None) -> Value:
        group = self._group(layer)
        queries = Value(qkv.width - group.vectors * group.kv_heads * group.head_dim, rounded=True)
        self._store_kv(qkv, layer, queries)
        return self._attend(queries, layer, scale, causal, sinks)

    def attend_shared(self, queries: Value, layer: int, scale: float) -> Value:
        rotated = queries.like(rounded=True)
        self._store_kv(queries, layer, rotated)  # only rotates, since there are no keys to store
        return self._attend(rotated, layer, scale)

    def gated_delta(self, qkv: Value, ba: Value, layer: int, weights: DeltaWeights) -> Value:
        if not isinstance(group := self._group(layer), StateGroup):
            raise ValueError(f"layer {layer} keeps no state")
        return self._step(
            Program.gated_delta,
            qkv.like(group.kv_heads * group.values_per_key * group.value_dim),
            qkv=self.widened(qkv),
            ba=self.widened(ba),
            shape=_native.DeltaShape(group.key_dim, group.value_dim, group.values_per_key, group.taps),
            convolution=Unrounded(weights.convolution),
            a_log=Unrounded(weights.a_log),
            dt_bias=Unrounded(weights.dt_bias),
            **self._place_in_cache(layer),
        )

    def scale(self, x: Value, factor: float | Vector) -> Value:
        if isinstance(factor, Vector):
            return self._step(Program.scale, x.like(), x=self.widened(x), by=Unrounded(factor))
        return self._step(Program.scale_add, x.like(), x=self.widened(x), column=0, factor=factor, residual=None)

    def gate(self, x: Value, gate: Value, activation: GateActivation) -> Value:
        x, gate = self.widened(x), self.widened(gate)
        return self._step(Program.gate, x.like(), x=x, gates=gate, activation=_activation(activation))

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._step(Program.soft_cap, x.like(), x=self.widened(x), cap=cap)

    def add(self, x: Value, y: Value) -> Value:
        if (x.width, x.selected) != (y.width, y.selected):
            raise ValueError("the terms of a sum differ in their width or in their rows")
        x, y = self.widened(x), self.widened(y)
        return self._step(Program.scale_add, x.like(), x=x, column=0, factor=1.0, residual=y)

    def columns(self, x: Value, columns: Columns) -> Value:
        if x.width != columns.total:
            raise ValueError(f"a tensor of width {x.width} has no {columns}")
        x = self.widened(x)
        if columns.width == x.width:
            return x
        return self._step(
            Program.scale_add, x.like(columns.width), x=x, column=columns.start, factor=1.0, residual=None
        )

    def concat(self, parts: Sequence[Value]) -> Value:
        out = parts[0].like(sum(part.width for part in parts), rounded=True)
        column = 0
        for part in parts:
            self._step(Program.copy, out, x=part, column=column)
            column += part.width
        return out

    def select(self, x: Value) -> Value:
        return self._step(Program.copy, Value(x.width, x.rounded, selected=True), x=x, column=0)

    def gather(self, x: Value, width: int) -> Value:
        if x.width == width:
            return x
        assert self._links
        return self._step(Exchange(self._links.gather, x), replace(x.like(width), exchanged=True), x=self.widened(x))

    def send(self, x: Value) -> None:
        assert self._links
        self.steps.append(Step(Exchange(self._links.send, x), {"x": self.widened(x)}))

    def receive(self, width: int) -> Value:
        assert self._links
        out = Value(width, exchanged=True)
        return self._step(Exchange(self._links.receive, out), out)

    def widened(self, x: Value) -> Value:
        """`x` in fp32."""
        return self._step(Program.copy, x.like(), x=x, column=0) if _computed(x).rounded else x

    def _rounded(self, x: Value) -> Value:
        return x if x.rounded else self.concat([x])

    def _matrix(self, parts: _Projections, inputs: int, gated: bool = False) -> Weight:
        return matrix(self._checkpoint, tuple((f"{name}.weight", columns) for name, columns in parts), inputs, gated)

    def _dispatch(self, x: Value, logits: Value, experts: Experts, routing: _native.Routing) -> Value:
        grouped = experts.routing
        return self._step(
            Program.dispatch,
            Value(x.width, True, x.selected, rows_per_token=experts.top_k),
            x=x,
            logits=self.widened(logits),
            routing=routing,
            bias=grouped and Unrounded(grouped.bias),
            groups=grouped.groups if grouped else 1,
            top_groups=grouped.top_groups if grouped else 1,
            scales=experts.scales and Unrounded(experts.scales),
        )

    def _from_their_ranks(self, rows: Value, routing: _native.Routing, experts: int, wanted: Columns) -> Value:
        """The `wanted` columns of the experts' rows, of which each rank has computed a part.

        Ranks swap values that are already whole, never partial sums, so the split changes no bit.
        """
        size = self._shard.tensor_size
        peers = [Shard(size, rank=rank, expert_size=self._shard.expert_size) for rank in range(size)]
        each = peers[0].expert_columns(wanted.total).width
        pieces = []
        for peer in peers:
            held, columns = peer.experts(experts), peer.expert_columns(wanted.total)
            start, stop = max(columns.start, wanted.start), min(columns.stop, wanted.stop)
            if start < stop:
                source = peer.rank * each + start - columns.start
                pieces.append((held.start, held.stop, source, start - wanted.start, stop - start))
        out = rows.like(wanted.width, rows.rounded)
        if rows.rounded or rows.width < each:
            rows = self._step(Program.copy, rows.like(each), x=rows, column=0)
        return self._step(Program.assemble, out, x=self.gather(rows, size * each), routing=routing, pieces=pieces)

    def _store_kv(self, qkv: Value, layer: int, queries: Value | None) -> None:
        heads, head_dim = _Heads.of(qkv), self._group(layer).head_dim
        norms = heads.norms
        arguments = {
            "qkv": self.widened(heads.qkv),
            "q_norm": norms and _gain(norms.query, head_dim),
            "k_norm": norms and _gain(norms.key, head_dim),
            "offset": norms.offset if norms else 0.0,
            "eps": norms.eps if norms else 0.0,
            "angles": heads.angles,
            "out": queries,
        }
        self.steps.append(Step(Program.store_kv, arguments | self._place_in_cache(layer)))

    def _attend(
        self, queries: Value, layer: int, scale: float, causal: bool = True, sinks: Vector | None = None
    ) -> Value:
        group, place = self._group(layer), self._place_in_cache(layer)
        value_dim = group.value_dim if isinstance(group, LatentGroup) else group.head_dim
        out = queries.like(queries.width // group.head_dim * value_dim, rounded=True)
        each = sinks and Unrounded(sinks)
        return self._step(Program.attend, out, queries=queries, scale=scale, causal=causal, sinks=each, **place)

    def _group(self, layer: int) -> CacheGroup:
        for group in self._cache_groups:
            if layer in group.layers:
                return group
        raise ValueError(f"KV layer {layer} is in no cache group of this rank")

    def _place_in_cache(self, layer: int) -> dict[str, int]:
        group = self._group(layer)
        return {"group": self._cache_groups.index(group), "layer": group.layers.index(layer)}

    def _step(self, op: Callable[..., None] | Exchange, out: Value, **arguments: object) -> Value:
        step = Step(op, {**arguments, "out": out})
        for value in step.values():
            _computed(value)
        self.steps.append(step)
        return out


def check_tensors(
    function: Callable[[Recorder], object], architecture: Architecture, checkpoint: Checkpoint
) -> set[str]:
    """Checks from the headers that the checkpoint has every tensor that the model reads, and returns their names."""
    recorder = Recorder(architecture.cache_groups, checkpoint)
    function(recorder)
    for weight in recorder.weights():
        weight.check(checkpoint)
    return {name for weight in recorder.weights() for name in weight.names}


def _computed(x: Value) -> Value:
    if isinstance(x, _Heads):
        raise ValueError("what norm_heads and rotate give may go only to rotate and attend")
    return x


def _activation(activation: GateActivation | ClampedSwiglu) -> _native.Activation:
    if isinstance(activation, ClampedSwiglu):
        return _native.Activation(_native.ActivationKind.clamped_swiglu, activation.alpha, activation.limit)
    return _native.Activation(_native.ActivationKind[activation])


def _gain(name: str, width: int) -> Weight:
    return Weight(((f"{name}.weight", Columns.of(width)),))


def _biases(parts: _Projections, gated: bool = False) -> Weight:
    return Weight(tuple((f"{name}.bias", columns) for name, columns in parts), gated=gated)
