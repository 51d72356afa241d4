"""The ops of a model, written down as calls that build a native program."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from kvbaton.model.architecture import Architecture
from kvbaton.model.sharding import Columns
from kvbaton_engine import _native
from kvbaton_engine.backends.base import Links, States
from kvbaton_engine.backends.native.packing import Weight, matrix
from kvbaton_engine.models.ops import HeadNorms
from kvbaton_engine.weights.checkpoint import Checkpoint
from kvbaton_engine.weights.fp8 import Fp8


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor while a model is recorded."""

    width: int
    rounded: bool = False  # bf16, not fp32
    selected: bool = False  # only the rows that want logits
    # Written by an exchange, which leaves the padding alone. So it shares no buffer with what a kernel writes.
    exchanged: bool = False


@dataclass(frozen=True)
class Exchange:
    """A call to the other ranks, between two programs."""

    call: Callable[..., None]
    selected: bool = False
    arrays: Sequence[States] = ()  # its arguments, less the rows that a pass does not use


class Recorder:
    """Implements `Ops`."""

    def __init__(
        self, kv_width: int, links: Links | None = None, first_layer: int = 0, checkpoint: Checkpoint | None = None
    ) -> None:
        self._kv_width = kv_width  # of one token's keys in one layer
        self._links = links
        self._first_layer = first_layer  # of the cache
        self._checkpoint = checkpoint  # says which matrices are FP8
        # A method of the program, and its arguments, with Values for buffers and Weights for arrays.
        self._steps: list[tuple[Callable[..., None] | Exchange, tuple[object, ...]]] = []
        self.inputs: dict[str, Value] = {}

    def input(self, name: str, width: int) -> Value:
        return self.inputs.setdefault(name, Value(width))

    def embed(self, name: str, vocab_size: int, width: int | Columns) -> Value:
        columns = Columns.of(width)
        table = Weight(((f"{name}.weight", Columns.of(vocab_size)),), columns)
        return self._step(_native.Program.embed, table, vocab_size, out=Value(columns.width))

    def angles(self, frequencies: Sequence[float]) -> Value:
        return self._step(_native.Program.angles, frequencies, out=Value(2 * len(frequencies)))

    def rms_norm(self, x: Value, name: str, eps: float) -> Value:
        out = Value(x.width, True, x.selected)
        return self._step(_native.Program.rms_norm, self.widened(x), _gain(name, x.width), eps, out=out)

    def linear(
        self, x: Value, widths: Mapping[str, int | Columns], bias: bool = False, residual: Value | None = None
    ) -> Value:
        parts = [(name, Columns.of(width)) for name, width in widths.items()]
        out = Value(sum(columns.width for _, columns in parts), False, x.selected)
        return self._product(x, parts, bias, residual and self.widened(residual), out)

    def swiglu(self, x: Value, gate: str, up: str, width: int | Columns, bias: bool = False) -> Value:
        columns = Columns.of(width)
        return self._product(x, [(gate, columns), (up, columns)], bias, None, Value(columns.width, True, x.selected))

    def attention(self, qkv: Value, angles: Value, layer: int, norms: HeadNorms | None = None) -> Value:
        width = qkv.width - 2 * self._kv_width
        gains = [_gain(name, angles.width) for name in (norms.query, norms.key)] if norms else [None, None]
        eps = norms.eps if norms else 0.0
        layer -= self._first_layer
        queries = self._step(_native.Program.store_kv, qkv, angles, *gains, eps, layer, out=Value(width, True))
        return self._step(_native.Program.attend, queries, layer, out=Value(width, True))

    def concat(self, parts: Sequence[Value]) -> Value:
        out = Value(sum(part.width for part in parts), True, parts[0].selected)
        column = 0
        for part in parts:
            self._step(_native.Program.copy, part, column, out=out)
            column += part.width
        return out

    def select(self, x: Value) -> Value:
        return self._step(_native.Program.copy, x, 0, out=Value(x.width, x.rounded, True))

    def gather(self, x: Value, width: int) -> Value:
        if x.width == width:
            return x
        assert self._links
        out = Value(width, False, x.selected, exchanged=True)
        return self._step(Exchange(self._links.gather, x.selected), self.widened(x), out=out)

    def send(self, x: Value) -> None:
        assert self._links
        self._steps.append((Exchange(self._links.send), (self.widened(x),)))

    def receive(self, width: int) -> Value:
        assert self._links
        return self._step(Exchange(self._links.receive), out=Value(width, exchanged=True))

    def widened(self, x: Value) -> Value:
        """`x` in fp32."""
        return self._step(_native.Program.copy, x, 0, out=Value(x.width, False, x.selected)) if x.rounded else x

    def weights(self) -> list[Weight]:
        """In the order of their first use, which is then the order in which memory is read."""
        return list(dict.fromkeys(a for _, arguments in self._steps for a in arguments if isinstance(a, Weight)))

    def build(
        self,
        new_program: Callable[[], _native.Program],
        arrays: Mapping[Weight, Any],
        results: Collection[Value],
        rows: int,
    ) -> tuple[list[_native.Program | Exchange], dict[Value, _native.Buffer]]:
        """A pass's legs and buffers. A value that is past its last use, and is no result, gives up its buffer."""
        kept = {*self.inputs.values(), *results}
        last_use = {a: i for i, (_, arguments) in enumerate(self._steps) for a in arguments if isinstance(a, Value)}
        buffers = {value: _native.Buffer(rows, value.width, False, False) for value in self.inputs.values()}
        spare: defaultdict[tuple[object, ...], list[_native.Buffer]] = defaultdict(list)

        def resolve(argument: object) -> Any:
            if isinstance(argument, Weight):
                return arrays[argument]
            if not isinstance(argument, Value):
                return argument
            if argument not in buffers:
                free, kind = spare[astuple(argument)], (argument.width, argument.rounded, argument.selected)
                buffers[argument] = free.pop() if free else _native.Buffer(rows, *kind)
            return buffers[argument]

        legs: list[_native.Program | Exchange] = [new_program()]
        for i, (method, arguments) in enumerate(self._steps):
            if isinstance(method, Exchange):
                legs.append(replace(method, arrays=[resolve(a).array() for a in arguments]))
            else:
                if isinstance(legs[-1], Exchange):
                    legs.append(new_program())
                method(legs[-1], *map(resolve, arguments))
            for a in arguments:
                if isinstance(a, Value) and last_use[a] == i and a not in kept and a in buffers:
                    spare[astuple(a)].append(buffers.pop(a))
        return legs, buffers

    def _product(
        self, x: Value, parts: list[tuple[str, Columns]], bias: bool, residual: Value | None, out: Value
    ) -> Value:
        weight = matrix(self._checkpoint, tuple((f"{name}.weight", cut) for name, cut in parts), x.width, out.rounded)
        biases = Weight(tuple((f"{name}.bias", cut) for name, cut in parts), gated=out.rounded) if bias else None
        x = x if x.rounded else self.concat([x])
        method = _linear_fp8 if isinstance(weight.format, Fp8) else _native.Program.linear
        return self._step(method, x, weight, biases, residual, out=out)

    def _step(self, method: Callable[..., None] | Exchange, *arguments: object, out: Value) -> Value:
        self._steps.append((method, (*arguments, out)))
        return out


def check_tensors(function: Callable[[Recorder], object], architecture: Architecture, checkpoint: Checkpoint) -> None:
    """Refuses, by its headers alone, a checkpoint that lacks what a model would read of it on any backend."""
    recorder = Recorder(architecture.kv_heads * architecture.head_dim, checkpoint=checkpoint)
    function(recorder)
    for weight in recorder.weights():
        weight.check(checkpoint)


def _linear_fp8(program: _native.Program, x: _native.Buffer, weight: Any, *others: Any) -> None:
    program.linear_fp8(x, *weight, *others)


def _gain(name: str, width: int) -> Weight:
    return Weight(((f"{name}.weight", Columns.of(width)),))
