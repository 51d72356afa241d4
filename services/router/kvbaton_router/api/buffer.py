"""Serialises a large answer in pieces, so that it needs no extra copies in memory and does not block the event loop."""

import asyncio
from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import islice
from typing import Any, TypeVar

import orjson

from kvbaton.errors import InvalidRequest
from kvbaton_router.request import limits

T = TypeVar("T")

_BATCH = 64  # tokens serialised at a time, each with up to 20 top logprobs
_BYTES_BETWEEN_YIELDS = 32 << 10  # a few milliseconds' writing


class ResponseBuffer:
    """The bytes of one response or event. Other requests run between its pieces."""

    def __init__(self) -> None:
        self._bytes = BytesIO()
        self._next_yield_at = _BYTES_BETWEEN_YIELDS

    async def add(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._bytes.write(piece)
            if (size := self._bytes.tell()) > limits.ANSWER_BYTES:
                raise InvalidRequest(f"a response or event may have {limits.ANSWER_BYTES} bytes; ask for less")
            if size > self._next_yield_at:
                self._next_yield_at = size + _BYTES_BETWEEN_YIELDS
                await asyncio.sleep(0)

    def getvalue(self) -> bytes:
        return self._bytes.getvalue()


async def joined(pieces: Iterable[bytes]) -> bytes:
    buffer = ResponseBuffer()
    await buffer.add(pieces)
    return buffer.getvalue()


def json_pieces(value: Any) -> Iterator[bytes]:
    """Yields `orjson.dumps(value, default=list)` in pieces. An iterator becomes an array, and is read lazily."""
    if isinstance(value, dict) and value:
        for i, (key, item) in enumerate(value.items()):
            yield (b"," if i else b"{") + orjson.dumps(key) + b":"
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for i, batch in enumerate(batches(value)):
            yield (b"," if i else b"") + orjson.dumps(batch)[1:-1]
        yield b"]"
    else:
        yield orjson.dumps(value)


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, _BATCH)):
        yield batch
