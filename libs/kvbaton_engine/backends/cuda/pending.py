"""Results that the host has queued and not read: using them on the GPU, and fetching them in one copy."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvbaton_engine.backends.base import Pending, TokenId
from kvbaton_engine.backends.cuda.device import upload


def pending_rows(array: Tensor) -> list[Pending]:
    return [Pending(array, index) for index in range(len(array))]


def token_ids(tokens: Sequence[TokenId], device: torch.device) -> Tensor:
    """The tokens as one array on the GPU. One that is pending on another rank is 0."""
    known = upload(np.array([0 if isinstance(token, Pending) else token for token in tokens], np.int64), device)
    pending = {at: token for at, token in enumerate(tokens) if isinstance(token, Pending) and token.array is not None}
    if not pending:
        return known
    arrays = {id(token.array): token.array for token in pending.values()}
    starts = dict(zip(arrays, accumulate(map(len, arrays.values()), initial=len(known)), strict=False))
    places = np.arange(len(known))
    places[list(pending)] = [starts[id(token.array)] + token.index for token in pending.values()]
    return torch.cat([known, *arrays.values()]).index_select(0, upload(places, device))


def read(arrays: Sequence[Tensor]) -> list[NDArray[np.float64]]:
    """Waits for the GPU, and copies all the arrays to the host at once. fp64 holds any token id or fp32 exactly."""
    flat = torch.cat([array.flatten().double() for array in arrays]).cpu().numpy()
    ends = accumulate(array.numel() for array in arrays)
    return [flat[end - array.numel() : end].reshape(array.shape) for array, end in zip(arrays, ends, strict=True)]


def read_pending(results: Sequence[Pending]) -> list[Any]:
    """As `Model.read`."""
    arrays = {id(result.array): result.array for result in results}
    copies = dict(zip(arrays, read(list(arrays.values())), strict=True))
    rows = (copies[id(result.array)][result.index] for result in results)
    return [row.astype(np.float32) if row.ndim else int(row) for row in rows]
