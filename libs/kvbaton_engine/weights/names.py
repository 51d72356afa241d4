"""The rules by which a family says where its checkpoints keep each tensor.

Models and backends know only vectors and two-dimensional matrices, under plain names such as
`model.layers.0.mlp.experts.3.up_proj.weight`. A checkpoint may store that matrix under another name, as some rows of
a fused matrix, in another order, transposed, or inside a stack of all the experts.

Rules apply in order, each to the names that the one before gave. A rule that matches nothing does nothing, so one list
can cover several layouts. Rules match whole dotted parts of a name: `mlp.gate` does not match `mlp.gate_proj`. A
quantised matrix's scales need no rule, since its format looks for them beside the stored tensor.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Literal

from kvbaton.model.sharding import Columns
from kvbaton.setup_error import SetupError


@dataclass(frozen=True)
class Source:
    """Where a plain tensor lies: rows of a stored tensor, or of one expert's part of a stored stack."""

    stored: str  # the name in the checkpoint's files
    shape: tuple[int, ...]  # of the plain tensor
    expert: int | None = None
    rows: Sequence[int] | None = None  # where each of its rows is, unless it has them all, in order
    # If this is set, the tensor is the transpose of that matrix, and `rows` index the transpose. With several `parts`,
    # each part is transposed separately, and the results are stacked.
    transposes: "Source | None" = None
    parts: int = 1
    as_bf16: bool = False  # it is held in bf16, however it is stored

    def stored_rows(self, rows: range) -> Sequence[int]:
        return rows if self.rows is None else self.rows[rows.start : rows.stop]

    def taking(self, rows: Sequence[int]) -> "Source":
        within = rows if self.rows is None else tuple(self.rows[row] for row in rows)
        return replace(self, shape=(len(rows), *self.shape[1:]), rows=within)

    def transposed(self, parts: int = 1) -> "Source":
        rows, columns = self.shape
        return Source(self.stored, (parts * columns, rows // parts), transposes=self, parts=parts)


@dataclass(frozen=True)
class Vector:
    """Runs of rows of a small tensor, joined and flattened. `Checkpoint.vector` gives its values, in fp32."""

    name: str  # its plain name, whole
    shape: tuple[int, ...]  # of the whole tensor
    runs: tuple[range, ...]

    @staticmethod
    def of(name: str, rows: int | Columns) -> "Vector":
        """Some or all of the values of a one-dimensional tensor."""
        rows = Columns.of(rows)
        return Vector(name, (rows.total,), (range(rows.start, rows.stop),))

    @property
    def size(self) -> int:
        return sum(map(len, self.runs)) * math.prod(self.shape[1:])


Found = Iterator[tuple[str, Source]]


@dataclass(frozen=True)
class Rename:
    """Replaces `old` with `new`, wherever it first stands in a name."""

    old: str
    new: str

    def apply(self, name: str, source: Source) -> Found:
        yield f".{name}.".replace(f".{self.old}.", f".{self.new}.", 1)[1:-1], source


@dataclass(frozen=True)
class Ignore:
    """Leaves out a module that is never loaded, such as a vision tower, so that no memory is set aside for it."""

    module: str

    def apply(self, name: str, source: Source) -> Found:
        if f".{self.module}." not in f".{name}.":
            yield name, source


@dataclass(frozen=True)
class Unstack:
    """Takes apart a tensor of [expert, output, input], whose name ends in `stack` with or without `.weight`.

    Biases, of [expert, output], have `kind` set to `bias`.
    """

    stack: str
    each: str  # replaces `stack`, with `{}` for the expert's index
    count: int
    kind: Literal["weight", "bias"] = "weight"
    transposed: bool = False  # it is [expert, input, output]

    def apply(self, name: str, source: Source) -> Found:
        module = name.removesuffix(f".{self.kind}")
        if not f".{module}".endswith(f".{self.stack}"):
            yield name, source
            return
        axes, things = (3, "matrices") if self.kind == "weight" else (2, "biases")
        if len(source.shape) != axes or source.shape[0] != self.count:
            raise _misfit(source, f"{self.count} {things}")
        for expert in range(self.count):
            each = f"{module.removesuffix(self.stack)}{self.each.format(expert)}.{self.kind}"
            own = Source(source.stored, source.shape[1:], expert)
            yield each, own.transposed() if self.transposed else own


@dataclass(frozen=True)
class Split:
    """Cuts the weight and the bias of a fused projection into runs of rows."""

    fused: str
    parts: Mapping[str, int]  # each one's name and rows, in the stored order
    repeats: int = 1  # how often that order comes round, such as once for each head

    @cached_property
    def _rows(self) -> dict[str, Sequence[int]]:
        *starts, period = accumulate(self.parts.values(), initial=0)
        runs = {part: range(start, start + self.parts[part]) for part, start in zip(self.parts, starts, strict=True)}
        return {part: _repeated(run, period, self.repeats) for part, run in runs.items()}

    def apply(self, name: str, source: Source) -> Found:
        if not _is_of(name, self.fused):
            yield name, source
            return
        if source.shape[:1] != (total := sum(self.parts.values()) * self.repeats,):
            raise _misfit(source, f"{total} rows")
        module, _, kind = name.rpartition(".")
        for part, rows in self._rows.items():
            yield f"{module.removesuffix(self.fused)}{part}.{kind}", source.taking(rows)


@dataclass(frozen=True)
class Reorder:
    """Puts the rows of each head of a projection's weight and bias in another order."""

    module: str
    order: tuple[range, ...]  # one after another, they have each row of a head once
    heads: int = 1

    @cached_property
    def _rows(self) -> Sequence[int]:
        head = tuple(chain(*self.order))
        return _repeated(head, len(head), self.heads)

    def apply(self, name: str, source: Source) -> Found:
        if _is_of(name, self.module):
            if source.shape[:1] != (total := sum(map(len, self.order)) * self.heads,):
                raise _misfit(source, f"{total} rows")
            source = source.taking(self._rows)
        yield name, source


@dataclass(frozen=True)
class Transpose:
    """Transposes a weight that is stored as [input, output], or as a stack of `parts` such matrices."""

    module: str
    parts: int = 1

    def apply(self, name: str, source: Source) -> Found:
        if _is_of(name, self.module) and len(source.shape) == 2:
            source = source.transposed(self.parts)
        yield name, source


@dataclass(frozen=True)
class HoldInBf16:
    """Keeps a weight from being quantised at load, and dequantises it if it is stored quantised."""

    module: str

    def apply(self, name: str, source: Source) -> Found:
        yield name, replace(source, as_bf16=True) if _is_of(name, self.module) else source


Rule = Rename | Ignore | Unstack | Split | Reorder | Transpose | HoldInBf16


def find_sources(shapes: Mapping[str, tuple[int, ...]], rules: Sequence[Rule]) -> dict[str, Source]:
    """Each plain tensor's source, given each stored tensor's shape."""
    found = [(name, Source(name, shape)) for name, shape in shapes.items()]
    for rule in rules:
        found = [result for name, source in found for result in rule.apply(name, source)]
    sources: dict[str, Source] = {}
    for name, source in found:
        if sources.setdefault(name, source) is not source:
            raise SetupError(f"{sources[name].stored} and {source.stored} both hold {name}")
    return sources


def layer_of(name: str) -> int:
    """The number of the layer that a tensor belongs to, or -1 for one outside the layers."""
    found = re.search(r"\blayers\.(\d+)\.", name)
    return int(found[1]) if found else -1


def _is_of(name: str, module: str) -> bool:
    return f".{name}".endswith((f".{module}.weight", f".{module}.bias"))


def _repeated(rows: Sequence[int], period: int, repeats: int) -> Sequence[int]:
    return rows if repeats == 1 else tuple(start + row for start in range(0, period * repeats, period) for row in rows)


def _misfit(source: Source, implied: str) -> SetupError:
    return SetupError(f"{source.stored} has shape {source.shape}, but config.json implies {implied}")
