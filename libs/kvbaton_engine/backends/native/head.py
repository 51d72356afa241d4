"""A drafter's head on the native kernels."""

from collections.abc import Sequence

import numpy as np

from kvbaton_engine import _native
from kvbaton_engine.backends.base import HeadFunction, KvCache, States
from kvbaton_engine.backends.native.logits import NativeLogits
from kvbaton_engine.backends.native.model import NativeModel
from kvbaton_engine.models.head_files import ABSENT, HeadFiles


class NativeHead:
    def __init__(
        self,
        pool: _native.Pool,
        head: HeadFiles,
        functions: Sequence[HeadFunction],
        kv: Sequence[KvCache],
        max_tokens: int,
    ) -> None:
        self._pool = pool
        groups, vocab_size = head.architecture.cache_groups, head.architecture.vocab_size
        self.programs = {
            function: NativeModel(pool, head.bind(function), head.checkpoint, kv, groups, max_tokens, lambda _: None)
            for function in functions
        }
        self.digest = self.programs[functions[0]].digest
        whole = np.array_equal(head.token_ids, np.arange(vocab_size))
        self._token_ids = slice(None) if whole else head.token_ids
        # Logits by the target's token ids. Rows are initialised at first use, so unused ones take no memory.
        self._spread = _native.Buffer(max_tokens, vocab_size, False, False)
        self._rows_filled = 0

    def spread(self, logits: NativeLogits, rows: Sequence[int], bias: NativeLogits | None = None) -> NativeLogits:
        picked = logits.values[list(rows)]
        if bias:
            picked += bias.values
        spread = self._spread.array()[: len(rows)]
        spread[self._rows_filled :] = ABSENT
        self._rows_filled = max(self._rows_filled, len(rows))
        for row, values in zip(spread, picked, strict=True):  # numpy is quickest at this in one dimension
            row[self._token_ids] = values
        return NativeLogits(self._pool, self._spread, len(rows))

    def join(self, parts: Sequence[States]) -> States:
        return np.concatenate(parts)
