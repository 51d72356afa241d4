"""A pass's spans, as the arrays that the kernels read. They stay in place, so that a graph can replay on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from kvbaton_engine.backends.base import Span
from kvbaton_engine.backends.cuda.device import fill, upload


@dataclass(frozen=True)
class Room:
    """The most that a pass may hold."""

    tokens: int
    spans: int
    positions: int  # in one sequence


class Batch:
    """A pass may be padded with rows that belong to no span. They write no KV, and no other row sees them."""

    def __init__(self, kv: torch.Tensor, room: Room) -> None:
        self.room = room
        self._pool_blocks, self.tokens_per_block = kv.shape[0], kv.shape[4]
        # Each column starts on a multiple of 16 bytes, since Triton compiles anew for one that does not.
        self._columns = torch.zeros(4, -(-room.tokens // 4) * 4, dtype=torch.int32, device=kv.device)
        most_blocks = room.spans * self._blocks_for(room.positions) + self._blocks_for(room.tokens)
        self.tables = torch.zeros(most_blocks, dtype=torch.int32, device=kv.device)  # each span's blocks, in turn
        self.spans: Sequence[Span] = ()
        self.row_starts = self.table_starts = np.zeros(1, np.int32)  # of each span, and then the end
        self.rows = self.logit_rows = 0  # with padding
        self.padded = False

    @property
    def tokens(self) -> torch.Tensor:
        return self._columns[0, : self.rows]

    @property
    def positions(self) -> torch.Tensor:
        return self._columns[1, : self.rows]

    @property
    def blocks(self) -> torch.Tensor:
        """Where each row's KV goes; -1 for nowhere."""
        return self._columns[2, : self.rows]

    @property
    def selected(self) -> torch.Tensor:
        """The rows that want logits."""
        return self._columns[3, : self.logit_rows]

    def load(self, spans: Sequence[Span], vocab_size: int, padded_to: int = 0) -> None:
        """Checks every index, because a bad one would end the GPU's context. Padding also pads the logit rows."""
        self.spans = spans = [span for span in spans if len(span.tokens)]
        starts, lengths, wanted, given = (
            np.array([(s.start, len(s.tokens), s.logit_rows, len(s.blocks[0])) for s in spans], np.int64)
            .reshape(-1, 4)
            .T
        )
        needed = -(-(starts + lengths) // self.tokens_per_block)
        if lengths.sum() > self.room.tokens or len(spans) > self.room.spans or needed.sum() > len(self.tables):
            raise ValueError(f"a pass of {lengths.sum()} tokens in {len(spans)} spans does not fit {self.room}")
        if ((starts < 0) | (needed > given) | (wanted < 0) | (wanted > lengths)).any():
            raise ValueError("a span lies outside its blocks, or wants more rows of logits than it has tokens")
        tokens = np.fromiter(chain.from_iterable(span.tokens for span in spans), np.int64)
        tables = np.fromiter(chain.from_iterable(s.blocks[0][:n] for s, n in zip(spans, needed, strict=True)), np.int64)
        for what, values, limit in (("token id", tokens, vocab_size), ("block", tables, self._pool_blocks)):
            if len(bad := values[(values < 0) | (values >= limit)]):
                raise ValueError(f"{what} {bad[0]} is not in [0, {limit})")

        self.row_starts, self.table_starts = (np.cumsum([0, *counts], dtype=np.int32) for counts in (lengths, needed))
        owner = np.arange(len(spans)).repeat(lengths)
        offset = np.arange(len(tokens)) - self.row_starts[owner]
        positions = starts[owner] + offset
        blocks = tables[self.table_starts[owner] + positions // self.tokens_per_block]
        selected = np.flatnonzero(offset >= (lengths - wanted)[owner])
        self.rows, self.logit_rows = padded_to or len(tokens), padded_to or len(selected)
        self.padded = bool(padded_to)

        columns = np.zeros((4, self.rows), np.int32)
        columns[2] = -1
        columns[:3, : len(tokens)] = tokens, positions, blocks
        columns[3, : len(selected)] = selected
        self._columns[:, : self.rows] = upload(columns, self.tables.device)
        fill(self.tables, tables.astype(np.int32))

    def rehearse(self, rows: int) -> None:
        """A padded pass of this size that changes nothing."""
        self.load([Span([0] * rows, 0, [[0] * self._blocks_for(rows)], rows)], vocab_size=1, padded_to=rows)
        self.blocks.fill_(-1)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)
