"""A pass's spans, as the arrays that the kernels read. They stay in place, so that a graph can replay on them."""

from collections.abc import Sequence

import numpy as np
import torch

from kvbaton.model.architecture import CacheGroup, StateGroup
from kvbaton_engine.backends.base import Pending, Span
from kvbaton_engine.backends.cuda.device import upload
from kvbaton_engine.backends.cuda.tables import BatchLimits, BlockTables, StateTables, require_below

# Each cache group, with only the layers that this rank has, and the region of the pool that holds their KV.
Caches = Sequence[tuple[CacheGroup, torch.Tensor]]


class Batch:
    """A pass may be padded with rows that belong to no span. They write no KV, and no other row sees them."""

    # What is kept for each row. After these comes the row's block in each cache group.
    _TOKEN, _POSITION, _REAL, _SELECTED, _REAL_SELECTED, _BLOCK = range(6)

    def __init__(self, caches: Caches, limits: BatchLimits) -> None:
        self.limits, self.device = limits, caches[0][1].device
        self.groups = [
            (StateTables if isinstance(group, StateGroup) else BlockTables)(group, kv, limits) for group, kv in caches
        ]
        # Each field starts on a multiple of 16 bytes, since Triton compiles anew for an array that does not.
        shape = (self._BLOCK + len(caches), -(-limits.tokens // 4) * 4)
        self._fields = torch.zeros(shape, dtype=torch.int32, device=self.device)
        self.spans: Sequence[Span] = ()
        self.row_starts = np.zeros(1, np.int32)  # of each span, and then the end
        self.rows = self.logit_rows = 0  # with padding
        self.padded = False

    @property
    def tokens(self) -> torch.Tensor:
        return self._fields[self._TOKEN, : self.rows]

    @property
    def positions(self) -> torch.Tensor:
        return self._fields[self._POSITION, : self.rows]

    @property
    def selected(self) -> torch.Tensor:
        """The rows that want logits."""
        return self._fields[self._SELECTED, : self.logit_rows]

    def real(self, selected: bool) -> torch.Tensor:
        """For each row, or each selected one: 0 if it is padding, and otherwise 1."""
        return self._fields[self._REAL_SELECTED if selected else self._REAL]

    def blocks(self, group: int) -> torch.Tensor:
        """Where each row's KV or state goes in that cache group; -1 for nowhere."""
        return self._fields[self._BLOCK + group, : self.rows]

    def load(self, spans: Sequence[Span], vocab_size: int, padded_to: int = 0) -> None:
        """Uploads a pass's spans. Every index is checked, because a bad one would kill the CUDA context.

        `padded_to` pads the logit rows as well as the tokens.
        """
        self.spans = spans = [span for span in spans if len(span.tokens)]
        shapes = [(span.start, len(span.tokens), span.logit_rows) for span in spans]
        starts, lengths, wanted = np.array(shapes, np.int64).reshape(-1, 3).T
        if lengths.sum() > self.limits.tokens or len(spans) > self.limits.spans:
            raise ValueError(f"a pass of {lengths.sum()} tokens in {len(spans)} spans does not fit {self.limits}")
        if ((starts < 0) | (wanted < 0) | (wanted > lengths)).any():
            raise ValueError("a span starts before position 0, or wants more rows of logits than it has tokens")
        if any(len(span.blocks) != len(self.groups) for span in spans):
            raise ValueError(f"a span needs a block table for each of {len(self.groups)} cache groups")
        tokens = np.array([0 if isinstance(t, Pending) else t for span in spans for t in span.tokens], np.int64)
        require_below(tokens, vocab_size, "token id")

        self.row_starts = np.cumsum([0, *lengths], dtype=np.int32)
        row_spans = np.arange(len(spans)).repeat(lengths)
        offset = np.arange(len(tokens)) - self.row_starts[row_spans]
        positions = starts[row_spans] + offset
        selected = np.flatnonzero(offset >= (lengths - wanted)[row_spans])
        self.rows, self.logit_rows = padded_to or len(tokens), padded_to or len(selected)
        self.padded = bool(padded_to)

        fields = np.zeros((len(self._fields), self.rows), np.int32)
        fields[self._BLOCK :] = -1
        rows, logit_rows = fields[:, : len(tokens)], fields[:, : len(selected)]
        rows[self._TOKEN], rows[self._POSITION], rows[self._REAL] = tokens, positions, 1
        logit_rows[self._SELECTED], logit_rows[self._REAL_SELECTED] = selected, 1
        rows[self._BLOCK :] = [tables.load(spans, at, row_spans, positions) for at, tables in enumerate(self.groups)]
        self._fields[:, : self.rows] = upload(fields, self.device)

    def rehearse(self, rows: int, logit_rows: int | None = None) -> None:
        """Loads a pass of this size that is all padding, and so changes nothing. By default each row has logits."""
        tables = [group.blank(rows) for group in self.groups]
        self.load([Span([0] * rows, 0, tables, 0)], vocab_size=1, padded_to=rows)
        self.logit_rows = min(rows, logit_rows or rows)
        self._fields[self._REAL] = 0
        self._fields[self._BLOCK :] = -1
