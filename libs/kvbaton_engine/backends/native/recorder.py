"""The ops of a model, written down as calls that build a native program."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from kvbaton_engine import _native
from kvbaton_engine.backends.native.packing import Weight
from kvbaton_engine.models.ops import HeadNorms


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor while a model is recorded."""

    width: int
    rounded: bool = False  # bf16, not fp32
    selected: bool = False  # only the rows that want logits


class Recorder:
    """Implements `Ops`."""

    def __init__(self, kv_width: int) -> None:
        self._kv_width = kv_width  # of one token's keys in one layer
        # A method of the program, and its arguments, with Values for buffers and Weights for arrays.
        self._steps: list[tuple[Callable[..., None], tuple[object, ...]]] = []
        self.inputs: dict[str, Value] = {}

    def input(self, name: str, width: int) -> Value:
        return self.inputs.setdefault(name, Value(width))

    def embed(self, name: str, vocab_size: int, width: int) -> Value:
        table = Weight(((f"{name}.weight", vocab_size),), width)
        return self._step(_native.Program.embed, table, vocab_size, out=Value(width))

    def angles(self, frequencies: Sequence[float]) -> Value:
        return self._step(_native.Program.angles, frequencies, out=Value(2 * len(frequencies)))

    def rms_norm(self, x: Value, name: str, eps: float) -> Value:
        out = Value(x.width, True, x.selected)
        return self._step(_native.Program.rms_norm, self.widened(x), _gain(name, x.width), eps, out=out)

    def linear(self, x: Value, widths: Mapping[str, int], bias: bool = False, residual: Value | None = None) -> Value:
        out = Value(sum(widths.values()), False, x.selected)
        return self._product(x, list(widths.items()), bias, residual and self.widened(residual), out)

    def swiglu(self, x: Value, gate: str, up: str, width: int, bias: bool = False) -> Value:
        return self._product(x, [(gate, width), (up, width)], bias, None, Value(width, True, x.selected))

    def attention(self, qkv: Value, angles: Value, layer: int, norms: HeadNorms | None = None) -> Value:
        width = qkv.width - 2 * self._kv_width
        gains = [_gain(name, angles.width) for name in (norms.query, norms.key)] if norms else [None, None]
        eps = norms.eps if norms else 0.0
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

    def widened(self, x: Value) -> Value:
        """`x` in fp32."""
        return self._step(_native.Program.copy, x, 0, out=Value(x.width, False, x.selected)) if x.rounded else x

    def weights(self) -> list[Weight]:
        """In the order of their first use, which is then the order in which memory is read."""
        return list(dict.fromkeys(a for _, arguments in self._steps for a in arguments if isinstance(a, Weight)))

    def build(
        self, program: _native.Program, arrays: Mapping[Weight, NDArray[Any]], results: Collection[Value], rows: int
    ) -> dict[Value, _native.Buffer]:
        """Adds the steps to `program`. A value that is past its last use, and is no result, gives up its buffer."""
        kept = {*self.inputs.values(), *results}
        last_use = {a: i for i, (_, arguments) in enumerate(self._steps) for a in arguments if isinstance(a, Value)}
        buffers = {value: _native.Buffer(rows, value.width, False, False) for value in self.inputs.values()}
        spare: defaultdict[tuple[int, bool, bool], list[_native.Buffer]] = defaultdict(list)

        def resolve(argument: object) -> object:
            if isinstance(argument, Weight):
                return arrays[argument]
            if not isinstance(argument, Value):
                return argument
            if argument not in buffers:
                kind = (argument.width, argument.rounded, argument.selected)
                buffers[argument] = spare[kind].pop() if spare[kind] else _native.Buffer(rows, *kind)
            return buffers[argument]

        for i, (method, arguments) in enumerate(self._steps):
            method(program, *map(resolve, arguments))
            for a in arguments:
                if isinstance(a, Value) and last_use[a] == i and a not in kept and a in buffers:
                    spare[a.width, a.rounded, a.selected].append(buffers.pop(a))
        return buffers

    def _product(self, x: Value, parts: list[tuple[str, int]], bias: bool, residual: Value | None, out: Value) -> Value:
        matrix = Weight(tuple((f"{name}.weight", width) for name, width in parts), x.width, gated=out.rounded)
        biases = Weight(tuple((f"{name}.bias", width) for name, width in parts), gated=out.rounded) if bias else None
        x = x if x.rounded else self.concat([x])
        return self._step(_native.Program.linear, x, matrix, biases, residual, out=out)

    def _step(self, method: Callable[..., None], *arguments: object, out: Value) -> Value:
        self._steps.append((method, (*arguments, out)))
        return out


def _gain(name: str, width: int) -> Weight:
    return Weight(((f"{name}.weight", width),))
