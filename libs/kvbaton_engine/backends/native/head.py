"""An EAGLE-3 head on the native kernels."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from kvbaton.model.architecture import CacheGroup
from kvbaton_engine import _native
from kvbaton_engine.backends.base import KvCache, Span, States
from kvbaton_engine.backends.native.logits import NativeLogits
from kvbaton_engine.backends.native.model import NativeModel
from kvbaton_engine.models.eagle3 import eagle3, fuse
from kvbaton_engine.models.head import Head
from kvbaton_engine.models.head_files import ABSENT


class NativeHead:
    def __init__(self, pool: _native.Pool, head: Head, kv: KvCache, max_tokens: int) -> None:
        self._pool = pool
        self._head = head
        groups = [CacheGroup(tuple(range(kv.shape[1])))]
        self._fuse, self._layer = (
            NativeModel(pool, partial(function, head=head), head.checkpoint, [kv], groups, max_tokens, lambda _: None)
            for function in (fuse, eagle3)
        )
        self.digest = self._layer.digest
        # Logits by the target's token ids. Rows are filled as they come into use, and so is their memory.
        self._spread = _native.Buffer(max_tokens, head.architecture.vocab_size, False, False)
        self._rows_filled = 0

    def fuse(self, spans: Sequence[Span], hidden: States) -> States:
        parts = np.split(hidden, len(self._head.captured), axis=1)
        self._fuse.run(spans, **{f"hidden.{n}": part for n, part in zip(self._head.captured, parts, strict=True)})
        return self._fuse.result("state")

    def forward(self, spans: Sequence[Span], states: States) -> tuple[NativeLogits, States]:
        logits = self._layer.forward(spans, state=states).values
        spread = self._spread.array()[: len(logits)]
        spread[self._rows_filled :] = ABSENT
        self._rows_filled = max(self._rows_filled, len(logits))
        for row, values in zip(spread, logits, strict=True):  # numpy is quickest at this in one dimension
            row[self._head.token_ids] = values
        return NativeLogits(self._pool, self._spread, len(logits)), self._layer.result("state")
