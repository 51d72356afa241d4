"""The spans' blocks in each kind of cache group, as arrays that stay in place on the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from kvbaton.model.architecture import CacheGroup
from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda.device import fill

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class BatchLimits:
    """The most that a pass may hold."""

    tokens: int
    spans: int
    positions: int | None = None  # in one sequence; None for as many as the pool allows


class BlockTables:
    """The spans' blocks in one cache group. Those before a span's window are left out, so no kernel can read them."""

    def __init__(self, group: CacheGroup, kv: torch.Tensor, limits: BatchLimits) -> None:
        self.group, self.window, self.kv = group, group.window, kv
        self._tokens_per_block = kv.shape[4]
        each = min(self.blocks_for(limits.positions), len(kv)) if limits.positions else len(kv)
        size = limits.spans * each + self.blocks_for(limits.tokens)  # the second term is for a rehearsal
        self.entries = torch.zeros(size, dtype=torch.int32, device=kv.device)  # each span's blocks, in turn
        self.host_entries = np.zeros(0, np.int32)
        self.starts = np.zeros(1, np.int32)  # of each span's entries, and then their end
        self.origins: NDArray[np.signedinteger] = np.zeros(0, np.int64)  # a span's block i is `entries[origin + i]`

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._tokens_per_block)

    def blank(self, tokens: int) -> list[int]:
        """A table for a rehearsal of so many tokens."""
        return [0] * self.blocks_for(tokens)

    def load(self, spans: Sequence[Span], group: int, row_spans: Integers, positions: Integers) -> Integers:
        """Given each row's span and position, returns the block that its KV goes to."""
        firsts = [max(0, s.start - self.window + 1) // self._tokens_per_block if self.window else 0 for s in spans]
        tables = []
        for span, first in zip(spans, firsts, strict=True):
            table, stop = span.blocks[group], self.blocks_for(span.start + len(span.tokens))
            if len(table) < stop:
                raise ValueError("a span lies outside its blocks")
            tables.append(table[first:stop])
        entries = np.fromiter(chain.from_iterable(tables), np.int64)
        if len(entries) > len(self.entries):
            raise ValueError(f"a pass over {len(entries)} blocks does not fit tables of {len(self.entries)}")
        require_below(entries, len(self.kv), "block")

        self.starts = np.cumsum([0, *map(len, tables)], dtype=np.int32)
        self.origins = self.starts[:-1] - np.array(firsts, np.int64)
        self.host_entries = entries.astype(np.int32)
        fill(self.entries, self.host_entries)
        return np.asarray(entries[self.origins[row_spans] + positions // self._tokens_per_block])


class StateTables:
    """Where each span's recurrent state comes from. A source of -1 stands for the zeros before the first token."""

    def __init__(self, group: CacheGroup, kv: torch.Tensor, limits: BatchLimits) -> None:
        self.group, self.kv = group, kv
        # A span's first row, its number of rows, and its source. Those past the last span have no rows.
        self.spans = torch.zeros(limits.spans, 3, dtype=torch.int32, device=kv.device)
        # A row's place in its span, and that span's source. Rows of padding keep older entries, which are safe to read.
        self.rows = torch.zeros(limits.tokens, 2, dtype=torch.int32, device=kv.device)

    def blank(self, tokens: int) -> list[int]:
        """A table for a rehearsal of so many tokens."""
        return [-1] * (tokens + 1)

    def load(self, spans: Sequence[Span], group: int, row_spans: Integers, positions: Integers) -> Integers:
        """Given each row's span and position, returns the block for the state after it, or -1."""
        if any(len(span.blocks[group]) != len(span.tokens) + 1 for span in spans):
            raise ValueError("a span's table of states needs one entry more than the span has tokens")
        shapes = [(span.start, len(span.tokens), span.blocks[group][0] if span.start else -1) for span in spans]
        starts, lengths, sources = np.array(shapes, np.int64).reshape(-1, 3).T
        destinations = np.fromiter(chain.from_iterable(span.blocks[group][1:] for span in spans), np.int64)
        require_below(np.concatenate([sources[starts > 0], destinations[destinations != -1]]), len(self.kv), "block")

        table = np.tile(np.array([0, 0, -1], np.int32), (len(self.spans), 1))
        table[: len(spans)] = np.stack([lengths.cumsum() - lengths, lengths, sources], 1)
        fill(self.spans, table)
        fill(self.rows, np.stack([positions - starts[row_spans], sources[row_spans]], 1).astype(np.int32))
        return destinations


def require_below(values: Integers, limit: int, what: str) -> None:
    if len(bad := values[(values < 0) | (values >= limit)]):
        raise ValueError(f"{what} {bad[0]} is not in [0, {limit})")
