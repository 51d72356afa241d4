"""Attention over one cache group: planned once for a pass, and run once for each of the group's layers."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.cuda.batch import Batch, BlockTables
from kvbaton_engine.backends.cuda.device import fill
from kvbaton_engine.backends.cuda.kernels.attention import TILE_QUERIES, attend


class Attention(Protocol):
    def plan(self) -> None:
        """Follows each change to the batch. It is no part of a graph, and writes only buffers that stay in place."""

    def run(self, queries: torch.Tensor, layer: int, kv_scales: tuple[float, float]) -> torch.Tensor:
        """From bf16 [row, head, head_dim] to the same. `layer` counts within the group's region of the pool."""


# From a batch, one of its groups, the number of query heads, and the scale of the scores.
MakeAttention = Callable[[Batch, BlockTables, int, float], Attention]


class TritonAttention:
    def __init__(self, batch: Batch, group: BlockTables, heads: int, scale: float, causal: bool = True) -> None:
        self._batch, self._group, self._scale = batch, group, scale
        self._tile_tokens = TILE_QUERIES // (heads // group.kv.shape[3])
        if not self._tile_tokens:
            raise SetupError(f"the CUDA backend runs at most {TILE_QUERIES} attention heads for each KV head")
        self._tiles = torch.zeros(batch.limits.tokens, 4, dtype=torch.int32, device=batch.device)
        # Where each tile's span ends, if its tokens see that far.
        self._ends = None if causal else torch.zeros(batch.limits.tokens, dtype=torch.int32, device=batch.device)
        self._count = 0

    def plan(self) -> None:
        batch, step = self._batch, self._tile_tokens
        tiles = [
            (row + at, min(step, len(span.tokens) - at), span.start + at, origin)
            for span, row, origin in zip(batch.spans, batch.row_starts, self._group.origins, strict=False)
            for at in range(0, len(span.tokens), step)
        ]
        # A graph's launch must do for any spans, and they have at most one tile for each row.
        self._count = batch.rows if batch.padded else len(tiles)
        fill(self._tiles, np.array(tiles + [(0, 0, 0, 0)] * (self._count - len(tiles)), np.int32).reshape(-1, 4))
        if self._ends is not None:
            ends = [span.start + len(span.tokens) for span in batch.spans for _ in range(0, len(span.tokens), step)]
            fill(self._ends, np.array(ends + [0] * (self._count - len(ends)), np.int32))

    def run(self, queries: torch.Tensor, layer: int, kv_scales: tuple[float, float]) -> torch.Tensor:
        group, tiles, cache = self._group, self._tiles[: self._count], self._group.kv[:, layer]
        return attend(queries, cache, tiles, group.entries, self._scale, kv_scales, group.window, self._ends)
