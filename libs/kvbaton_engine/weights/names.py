"""The rules by which a family says where its checkpoints keep each tensor.

Models and backends know only vectors and two-dimensional matrices, under plain names such as
`model.layers.0.mlp.experts.3.up_proj.weight`. A checkpoint may store that matrix under another name, as some rows of
a fused matrix, or inside a stack of all the experts.

Rules apply in order, each to the names that the one before gave. A rule that matches nothing does nothing, so one list
can cover several layouts. Rules match whole dotted parts of a name: `mlp.gate` does not match `mlp.gate_proj`. A
quantised matrix's scales need no rule, since its format looks for them beside the stored tensor.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kvbaton.setup_error import SetupError


@dataclass(frozen=True)
class Source:
    """Where a plain tensor lies: consecutive rows of a stored tensor, or of one expert's matrix in a stored stack."""

    stored: str  # the name in the checkpoint's files
    shape: tuple[int, ...]  # of the plain tensor
    expert: int | None = None
    first_row: int = 0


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
    """Takes apart a tensor of [expert, output, input], whose name ends in `stack` with or without `.weight`."""

    stack: str
    each: str  # replaces `stack`, with `{}` for the expert's index
    count: int

    def apply(self, name: str, source: Source) -> Found:
        module = name.removesuffix(".weight")
        if not f".{module}".endswith(f".{self.stack}"):
            yield name, source
            return
        if len(source.shape) != 3 or source.shape[0] != self.count:
            raise SetupError(f"{source.stored} has shape {source.shape}, but config.json implies {self.count} matrices")
        for expert in range(self.count):
            each = f"{module.removesuffix(self.stack)}{self.each.format(expert)}.weight"
            yield each, Source(source.stored, source.shape[1:], expert)


@dataclass(frozen=True)
class Split:
    """Cuts the weight and the bias of a fused projection into runs of rows."""

    fused: str
    parts: Mapping[str, int]  # each one's name and rows, in the stored order

    def apply(self, name: str, source: Source) -> Found:
        module, _, kind = name.rpartition(".")
        if kind not in ("weight", "bias") or not f".{module}".endswith(f".{self.fused}"):
            yield name, source
            return
        if source.shape[:1] != (total := sum(self.parts.values()),):
            raise SetupError(f"{source.stored} has shape {source.shape}, but config.json implies {total} rows")
        first_row = source.first_row
        for part, rows in self.parts.items():
            shape = (rows, *source.shape[1:])
            yield f"{module.removesuffix(self.fused)}{part}.{kind}", replace(source, shape=shape, first_row=first_row)
            first_row += rows


Rule = Rename | Ignore | Unstack | Split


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
    """-1 for a tensor outside the layers."""
    found = re.search(r"\blayers\.(\d+)\.", name)
    return int(found[1]) if found else -1
