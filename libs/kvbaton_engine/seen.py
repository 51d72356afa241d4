"""The tokens that penalties apply to."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


class Seen:
    """Kept in the form that a sampler reads, so that no step walks a long context in Python."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._rows = {token: row for row, token in enumerate(dict.fromkeys(prompt))}
        self._counts = np.zeros((len(self._rows), 2), np.int32)
        self._counts[:, 0] = list(self._rows)

    @property
    def counts(self) -> NDArray[np.int32]:
        """As `Draw.seen`. A view, valid until the next `add`."""
        return self._counts[: len(self._rows)]

    def add(self, token: int) -> None:
        row = self._rows.setdefault(token, len(self._rows))
        if row == len(self._counts):
            self._counts = np.concatenate([self._counts, np.zeros((row + 1, 2), np.int32)])
        self._counts[row, 0] = token
        self._counts[row, 1] += 1
