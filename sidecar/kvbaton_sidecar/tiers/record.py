"""A stored block: a header with its fingerprint and a checksum, and then its bytes."""

import struct

from xxhash import xxh3_128

_HEADER = struct.Struct("16s32s16s")  # the format's name, the fingerprint, the checksum
_FORMAT = b"kvbaton block 1\n"


def seal(key: bytes, fingerprint: bytes, payload: bytes) -> bytes:
    return _header(key, fingerprint, payload) + payload


def unseal(key: bytes, fingerprint: bytes, record: bytes) -> memoryview | None:
    """The payload. None if the record is damaged or cut short, or was sealed under another key or fingerprint."""
    payload = memoryview(record)[_HEADER.size :]
    return payload if record.startswith(_header(key, fingerprint, payload)) else None


def _header(key: bytes, fingerprint: bytes, payload: bytes | memoryview) -> bytes:
    checksum = xxh3_128(key)
    checksum.update(payload)
    return _HEADER.pack(_FORMAT, fingerprint, checksum.digest())
