"""Attention over one cache group: planned once for a pass, and run once for each of the group's layers."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from kvbaton.model.architecture import LatentGroup
from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.cuda.batch import Batch
from kvbaton_engine.backends.cuda.chip import Chip
from kvbaton_engine.backends.cuda.device import fill
from kvbaton_engine.backends.cuda.kernels.attention import (
    ITEM_FIELDS,
    SEGMENT,
    AttentionShape,
    Layer,
    QueryTile,
    Work,
    attend,
    programs_per_item,
)
from kvbaton_engine.backends.cuda.tables import BlockTables, Integers

_WIDEST_VALUE = 512
_FEW_QUERIES = 48  # a span with no more than this for each KV head takes the small tile
_PARTS_BYTES = 128 << 20  # for the results of segments that run side by side
_BEGIN, _END, _PART = map(ITEM_FIELDS.index, ("begin", "end", "part"))


@dataclass(frozen=True)
class AttentionSpec:
    """Layers that agree in all of this share a plan."""

    group: int  # which of the batch's
    heads: int
    scale: float
    causal: bool = True
    sinks: bool = False
    shared: bool = False  # it reads another layer's KV
    selected: bool = False  # only the rows that want logits have queries


class Attention(Protocol):
    def plan(self) -> None:
        """Prepares for the batch. Call it after each change to the batch, outside any graph."""

    def run(self, queries: torch.Tensor, layer: Layer) -> torch.Tensor:
        """From bf16 [row, head, key_dim] to bf16 [row, head, value_dim]."""


def block_tables(batch: Batch, spec: AttentionSpec) -> BlockTables:
    tables = batch.groups[spec.group]
    assert isinstance(tables, BlockTables)
    return tables


def softmax_block(value_dim: int, chip: Chip) -> int:
    """The positions in one step of the online softmax. Fewer fit in shared memory or registers if heads are wide."""
    return 64 if value_dim <= (128 if chip.has_large_tiles else 64) else 32


def query_tiles(width: int, fp8: bool, chip: Chip) -> tuple[QueryTile, QueryTile]:
    """The tiles for a span with few queries and for one with many: the largest that spill no register."""
    if width > 256:
        return QueryTile(16, width, 8, 2), QueryTile(16, width, 8, 2)
    small = QueryTile(16, width, 4, 5 if chip.has_large_tiles and width <= 128 else 3)
    if chip.has_large_tiles:
        return small, QueryTile(128 if chip.capability == 90 or width <= 64 else 64, min(width, 128), 8, 3)
    if width > 128:
        return small, QueryTile(32, width, 8, 2)
    return small, QueryTile(64, min(width, 64) if fp8 else width, 4, 3)


class TritonAttention:
    def __init__(self, batch: Batch, spec: AttentionSpec, chip: Chip, plain: bool = False) -> None:
        """With `plain`, every span uses the large tile and none is split. That is the reference for the faster way."""
        self._batch, self._spec, self._tables = batch, spec, block_tables(batch, spec)
        group, (_, _, _, kv_heads, tokens_per_block, key_dim) = self._tables.group, self._tables.kv.shape
        value_dim = group.value_dim if isinstance(group, LatentGroup) else key_dim
        if value_dim > _WIDEST_VALUE:
            raise SetupError(f"the CUDA backend runs heads of at most {_WIDEST_VALUE} dimensions, not {value_dim}")
        block = softmax_block(value_dim, chip)
        self._shape = AttentionShape(spec.heads, kv_heads, key_dim, value_dim, tokens_per_block, block, spec.causal)
        small, large = query_tiles(self._shape.padded, self._tables.kv.dtype != torch.bfloat16, chip)
        self._large = _Planner(batch, self._tables, self._shape, large, chip, splits=not plain)
        self._small = None if plain else _Planner(batch, self._tables, self._shape, small, chip, splits=True)
        self._work: list[Work] = []
        self._rows = 0  # that the work covers

    def plan(self) -> None:
        batch, group = self._batch, self._shape.group
        shapes = [
            (s.start + len(s.tokens), s.logit_rows if self._spec.selected else len(s.tokens)) for s in batch.spans
        ]
        ends, lengths = np.array(shapes, np.int64).reshape(-1, 2).T
        spans = np.stack([lengths.cumsum() - lengths, ends - lengths, lengths, self._tables.origins], 1)
        if self._small is None:
            planned = [self._large.plan(spans)]
        else:
            few = lengths * group <= _FEW_QUERIES
            planned = [self._small.plan(spans[few])]
            if batch.rows * group > _FEW_QUERIES:  # a graph has the launch if any pass of its size could need it
                planned.append(self._large.plan(spans[~few]))
        self._work, self._rows = [work for work in planned if work.programs], int(lengths.sum())

    def run(self, queries: torch.Tensor, layer: Layer) -> torch.Tensor:
        assert self._rows <= len(queries), "a plan for another batch would write out of bounds"
        tables, out = self._tables, queries.new_empty(*queries.shape[:2], self._shape.value_dim)
        for work in self._work:
            attend(queries, layer, tables.entries, work, self._shape, self._spec.scale, tables.window, out)
        return out


class _Planner:
    """Cuts spans into tiles of one size, and cuts into segments those tiles that would otherwise finish last."""

    def __init__(
        self, batch: Batch, tables: BlockTables, shape: AttentionShape, tile: QueryTile, chip: Chip, splits: bool
    ) -> None:
        self._batch, self._window, self._shape, self._tile = batch, tables.window, shape, tile
        self._each = programs_per_item(shape, tile)
        self._resident = chip.processors * (4 if tile.queries == 16 else 2)  # about as many programs as run at once
        self._most_parts = _PARTS_BYTES // (4 * self._each * tile.queries * tile.values) if splits else 0
        rows = 1 + self._most_tiles(batch.limits.tokens) + self._most_parts
        self._table = torch.zeros(rows, len(ITEM_FIELDS), dtype=torch.int32, device=batch.device)

    def plan(self, spans: Integers) -> Work:
        """Each span is (its first row, that row's position, its rows, the origin of its block table)."""
        tiles = self._tiles(spans)
        segments = (tiles[:, _END] - 1) // SEGMENT - tiles[:, _BEGIN] // SEGMENT + 1
        order = np.argsort(-segments, kind="stable")  # the longest start first
        tiles, segments = tiles[order], segments[order]
        # A tile is split if it has more segments than each program would have with the work spread evenly.
        split = (segments > max(1, segments.sum() * self._each / self._resident)) & (
            segments.cumsum() <= self._most_parts
        )

        folds, counts = tiles[split], segments[split]
        parts = folds.repeat(counts, 0)
        boundaries = (parts[:, _BEGIN] // SEGMENT + _places(counts)) * SEGMENT
        parts[:, _BEGIN] = np.maximum(parts[:, _BEGIN], boundaries)
        parts[:, _END] = np.minimum(parts[:, _END], boundaries + SEGMENT)
        parts[:, _PART] = np.arange(len(parts))
        folds[:, _BEGIN], folds[:, _END] = counts.cumsum() - counts, counts.cumsum()

        items = np.concatenate([tiles[~split], parts])
        header = np.zeros((1, len(ITEM_FIELDS)), np.int64)
        header[0, :2] = len(items), len(folds)
        if len(items) or self._batch.padded:
            fill(self._table, np.concatenate([header, items, folds]).astype(np.int32))
        if not self._batch.padded:
            return Work(self._tile, self._table, len(items) * self._each, len(folds) * self._each, len(parts))
        # A graph's launch must do for any spans.
        most_tiles = self._most_tiles(self._batch.rows)
        programs = min((most_tiles + self._most_parts) * self._each, self._resident)
        folding = min(min(most_tiles, self._most_parts) * self._each, self._resident)
        return Work(self._tile, self._table, programs, folding, self._most_parts)

    def _tiles(self, spans: Integers) -> Integers:
        """One work item for each tile of queries, with all the positions that it attends to."""
        size, group = self._tile.queries, self._shape.group
        counts = -(-spans[:, 2] * group // size)
        row, start, length, origin = spans.repeat(counts, 0).T
        first = _places(counts) * size
        queries = np.minimum(size, length * group - first)
        begin = np.maximum(start + first // group - self._window + 1, 0) if self._window else np.zeros_like(first)
        end = start + ((first + queries - 1) // group + 1 if self._shape.causal else length)
        return np.stack([row, start, first, queries, origin, begin, end, np.full_like(first, -1)], 1)

    def _most_tiles(self, rows: int) -> int:
        """An upper bound on the tiles for this many rows. Only a span's last tile can be partly full."""
        return rows * self._shape.group // self._tile.queries + min(rows, self._batch.limits.spans)


def _places(counts: Integers) -> Integers:
    """0 to n - 1 for each count n in turn."""
    return np.asarray(np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts))
