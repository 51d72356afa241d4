"""A recorded model as a list of steps: fusing them, giving them buffers, and building native programs from them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from kvbaton_engine import _native
from kvbaton_engine.backends.base import States
from kvbaton_engine.backends.native.packing import Packable


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor while a model is recorded."""

    width: int
    rounded: bool = False  # bf16, not fp32
    selected: bool = False  # only the tokens that want logits
    rows_per_token: int = 1  # top_k inside a mixture of experts
    # Written by an exchange, which leaves the padding alone. So it shares no buffer with what a kernel writes.
    exchanged: bool = False

    def like(self, width: int | None = None, rounded: bool = False) -> "Value":
        """A new value with the same rows."""
        return Value(self.width if width is None else width, rounded, self.selected, self.rows_per_token)

    def buffer(self, max_tokens: int) -> _native.Buffer:
        return _native.Buffer(max_tokens, self.width, self.rounded, self.selected, self.rows_per_token)


@dataclass(frozen=True)
class Exchange:
    """A call to the other ranks, between two programs."""

    call: Callable[..., None]
    rows: Value  # a value with the same rows as the call's arguments
    arrays: Sequence[States] = ()  # those arguments, with room for the largest pass


@dataclass(frozen=True, eq=False)
class Step:
    """A method of `_native.Program`, or an exchange. Its arguments have Values for buffers and Packables for arrays."""

    op: Callable[..., None] | Exchange
    arguments: Mapping[str, Any]

    def values(self) -> list[Value]:
        return [argument for argument in self.arguments.values() if isinstance(argument, Value)]

    def weights(self) -> Iterator[Packable]:
        for argument in self.arguments.values():
            yield from (each for each in _listed(argument) if isinstance(each, Packable))


def fused(steps: Sequence[Step], results: Collection[Value]) -> list[Step]:
    """Folds each `scale` and `add` into the step that feeds it, where that can apply a factor and a residual itself.

    No bit changes: either way the result is multiplied and rounded, and then added to and rounded.
    """
    mentions = Counter(value for step in steps for value in step.values()) + Counter(results)
    open_ended: dict[Value, Step] = {}  # by its output, each step that has no residual yet and only one reader
    kept: dict[Step, None] = {}
    for step in steps:
        if step.op is _native.Program.scale_add and (pair := _fused_with_source(step, open_ended)):
            source, step = pair
            del kept[source]
        kept[step] = None
        if "factor" in step.arguments and not step.arguments["residual"] and mentions[step.arguments["out"]] == 2:
            open_ended[step.arguments["out"]] = step
    return list(kept)


def _fused_with_source(step: Step, open_ended: Mapping[Value, Step]) -> tuple[Step, Step] | None:
    """The step that feeds this `scale_add`, and one that does the work of both."""
    x, factor, residual, out = (step.arguments[name] for name in ("x", "factor", "residual", "out"))
    if x.width != out.width:
        return None
    if residual in open_ended and factor == 1:
        x, residual = residual, x
    source = open_ended.get(x)
    if source is None or 1 not in (factor, source.arguments["factor"]):
        return None
    ending = {"factor": factor * source.arguments["factor"], "residual": residual, "out": out}
    return source, Step(source.op, {**source.arguments, **ending})


def build(
    steps: Sequence[Step],
    new_program: Callable[[], _native.Program],
    packed: Mapping[Packable, Any],
    inputs: Collection[Value],
    results: Collection[Value],
    max_tokens: int,
) -> tuple[list[_native.Program | Exchange], dict[Value, _native.Buffer]]:
    """A pass's programs and exchanges, in order, and the buffers of its inputs and results.

    Any other value gives up its buffer after its last use.
    """
    steps = fused(steps, results)
    last_use = {value: step for step in steps for value in step.values() if value not in (*inputs, *results)}
    buffers = {value: value.buffer(max_tokens) for value in inputs}
    spare: defaultdict[tuple[object, ...], list[_native.Buffer]] = defaultdict(list)

    def resolve(argument: object) -> Any:
        if isinstance(argument, list):
            return [resolve(each) for each in argument]
        if isinstance(argument, Packable):
            return packed[argument]
        if not isinstance(argument, Value):
            return argument
        if argument not in buffers:
            free = spare[astuple(argument)]
            buffers[argument] = free.pop() if free else argument.buffer(max_tokens)
        return buffers[argument]

    segments: list[_native.Program | Exchange] = [new_program()]
    for step in steps:
        arguments = {name: resolve(argument) for name, argument in step.arguments.items()}
        if isinstance(step.op, Exchange):
            segments.append(replace(step.op, arrays=[buffer.array() for buffer in arguments.values()]))
        else:
            if isinstance(segments[-1], Exchange):
                segments.append(new_program())
            step.op(segments[-1], **arguments)
        for value in step.values():
            if last_use.get(value) is step and value in buffers:
                spare[astuple(value)].append(buffers.pop(value))
    return segments, buffers


def _listed(argument: object) -> list[object]:
    return argument if isinstance(argument, list) else [argument]
