"""Where a tier keeps its records, and the kind that keeps them in host memory."""

import threading
from collections import OrderedDict
from typing import Protocol

_ENTRY_BYTES = 256  # what Python spends on a record beside its bytes, rounded up


class Store(Protocol):
    """A size-limited store of records with LRU eviction. Its methods are thread-safe, and may block."""

    def has(self, key: bytes) -> bool: ...

    def get(self, key: bytes) -> bytes | None: ...

    def touch(self, key: bytes) -> None:
        """Marks a record as the most recently used, if it exists. `has` and `get` do not count as uses."""

    def add(self, key: bytes, record: bytes) -> None:
        """Stores a record, unless its key exists already.

        This is the only method that may raise, and it raises OSError.
        """

    def remove(self, key: bytes) -> None: ...


class HostStore:
    def __init__(self, size: int) -> None:
        self._size = size
        self._used = 0
        self._records: OrderedDict[bytes, bytes] = OrderedDict()  # the least recently used first
        self._lock = threading.RLock()

    def has(self, key: bytes) -> bool:
        return key in self._records

    def get(self, key: bytes) -> bytes | None:
        return self._records.get(key)

    def touch(self, key: bytes) -> None:
        with self._lock:
            if key in self._records:
                self._records.move_to_end(key)

    def add(self, key: bytes, record: bytes) -> None:
        with self._lock:
            if key in self._records or _cost(record) > self._size:
                return
            while self._used + _cost(record) > self._size:
                self.remove(next(iter(self._records)))
            self._records[key] = record
            self._used += _cost(record)

    def remove(self, key: bytes) -> None:
        with self._lock:
            if (record := self._records.pop(key, None)) is not None:
                self._used -= _cost(record)


def _cost(record: bytes) -> int:
    return len(record) + _ENTRY_BYTES
