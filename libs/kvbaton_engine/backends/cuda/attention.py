"""Attention over one model's cache: planned once for a pass, and run once for each layer."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

from kvbaton.setup_error import SetupError
from kvbaton_engine.backends.cuda.batch import Batch
from kvbaton_engine.backends.cuda.device import fill
from kvbaton_engine.backends.cuda.kernels.attention import TILE_QUERIES, attend


class Attention(Protocol):
    def plan(self) -> None:
        """Follows each change to the batch. It is no part of a graph, and writes only buffers that stay in place."""

    def run(self, queries: torch.Tensor, layer: int, scales: tuple[float, float]) -> torch.Tensor:
        """From bf16 [row, head, head_dim] to the same. `scales` are those of the stored keys and values."""


MakeAttention = Callable[[Batch, torch.Tensor, int], Attention]  # from a batch, the cache, and the query heads


class TritonAttention:
    def __init__(self, batch: Batch, kv: torch.Tensor, heads: int) -> None:
        self._batch, self._kv = batch, kv
        self._tile_tokens = TILE_QUERIES // (heads // kv.shape[3])
        if not self._tile_tokens:
            raise SetupError(f"the CUDA backend runs at most {TILE_QUERIES} attention heads for each KV head")
        self._tiles = torch.zeros(batch.room.tokens, 4, dtype=torch.int32, device=kv.device)
        self._count = 0

    def plan(self) -> None:
        batch, step = self._batch, self._tile_tokens
        tiles = [
            (row + at, min(step, len(span.tokens) - at), span.start + at, table)
            for span, row, table in zip(batch.spans, batch.row_starts, batch.table_starts, strict=False)
            for at in range(0, len(span.tokens), step)
        ]
        # A graph's launch must do for any spans, and they have at most one tile for each row.
        self._count = batch.rows if batch.padded else len(tiles)
        fill(self._tiles, np.array(tiles + [(0, 0, 0, 0)] * (self._count - len(tiles)), np.int32).reshape(-1, 4))

    def run(self, queries: torch.Tensor, layer: int, scales: tuple[float, float]) -> torch.Tensor:
        return attend(queries, self._kv[:, layer], self._tiles[: self._count], self._batch.tables, scales)
