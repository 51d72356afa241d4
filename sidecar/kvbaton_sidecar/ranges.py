"""Lists of byte ranges: checked against a pool, merged, and cut into messages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvbaton.errors import InvalidRequest

Column = NDArray[np.uint64]


@dataclass(frozen=True)
class Copies:
    """Copy i is `lengths[i]` bytes, from `sources[i]` in another pool to `destinations[i]` in this one."""

    sources: Column
    destinations: Column
    lengths: Column

    def merged(self) -> "Copies":
        """The same bytes in fewer copies: without the empty ones, and with those that adjoin on both sides joined."""
        sources, destinations, lengths = (c[self.lengths > 0] for c in (self.sources, self.destinations, self.lengths))
        begins = np.ones(len(lengths), dtype=bool)
        begins[1:] = (sources[1:] != (sources + lengths)[:-1]) | (destinations[1:] != (destinations + lengths)[:-1])
        firsts = np.flatnonzero(begins)
        return Copies(sources[firsts], destinations[firsts], np.add.reduceat(lengths, firsts))


def columns(*lists: Sequence[int]) -> list[Column]:
    sizes = [len(values) for values in lists]
    if len(set(sizes)) > 1:
        raise InvalidRequest(f"the lists of offsets and lengths must be equally long, but have {sizes} entries")
    return [np.fromiter(values, np.uint64, len(values)) for values in lists]


def check_bounds(offsets: Column, lengths: Column, pool_bytes: int, side: str) -> None:
    size = np.uint64(pool_bytes)
    outside = (offsets > size) | (lengths > size - offsets)  # offset + length could wrap around
    if outside.any():
        i = int(outside.argmax())
        raise InvalidRequest(
            f"range {i}, of {lengths[i]} bytes at {offsets[i]}, is outside the {side} pool of {pool_bytes} bytes"
        )


def end_to_end(start: int, lengths: Column) -> Column:
    """The offsets of ranges that follow one another from `start`."""
    return np.uint64(start) + np.cumsum(lengths) - lengths


def size_of(parts: list[slice]) -> int:
    return sum(part.stop - part.start for part in parts)


def in_batches(offsets: Column, lengths: Column, batch_bytes: int) -> Iterator[list[slice]]:
    """The ranges in order, cut so that each batch but the last has just `batch_bytes`."""
    batch: list[slice] = []
    room = batch_bytes
    for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
        while length:
            part = min(length, room)
            batch.append(slice(offset, offset + part))
            offset, length, room = offset + part, length - part, room - part
            if not room:
                yield batch
                batch, room = [], batch_bytes
    if batch:
        yield batch
