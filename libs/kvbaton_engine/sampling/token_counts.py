"""The tokens that penalties apply to."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray


class TokenCounts:
    """Counts one choice's tokens. It stores only what the output adds, so no step loops over the prompt in Python."""

    def __init__(self, in_prompt: NDArray[np.int32]) -> None:
        """`in_prompt` is the prompt's distinct tokens, in order of id. A job's choices share it."""
        self._in_prompt = in_prompt
        self._rows = len(in_prompt)
        self._entries: dict[int, int] = {}  # by token of the output: where it is in `_output`
        self._output = np.zeros((0, 3), np.int32)  # a token, its count, and its row in `table`

    def table(self) -> NDArray[np.int32]:
        """Rows of (token id, its count in the output), as `Draw.seen` takes them."""
        table, output = np.zeros((self._rows, 2), np.int32), self._output[: len(self._entries)]
        table[: len(self._in_prompt), 0] = self._in_prompt
        table[output[:, 2]] = output[:, :2]
        return table

    def add(self, token: int) -> None:
        if (entry := self._entries.get(token)) is None:
            entry = self._entries[token] = len(self._entries)
            if entry == len(self._output):
                self._output = np.concatenate([self._output, np.zeros((entry + 1, 3), np.int32)])
            self._output[entry] = token, 0, self._row_for(token)
        self._output[entry, 1] += 1

    def _row_for(self, token: int) -> int:
        row = bisect_left(self._in_prompt.data, token)
        if row < len(self._in_prompt) and self._in_prompt[row] == token:
            return row
        self._rows += 1
        return self._rows - 1
