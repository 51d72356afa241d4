"""Signed leases: a worker writes them, and its sidecar checks them."""

import hmac

import numpy as np
from numpy.typing import NDArray

from kvbaton.v1.transfer_pb2 import SignedLease


def sign(key: bytes, serial: int, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> SignedLease:
    """Signs a lease on byte ranges that do not overlap. Adjacent ones are merged, since one read may span them."""
    offsets = np.setdiff1d(starts, ends, assume_unique=True)
    offsets.sort()
    lengths = np.sort(np.setdiff1d(ends, starts, assume_unique=True)) - offsets
    lease = SignedLease(serial=serial, offsets=offsets.tolist(), lengths=lengths.tolist())
    lease.signature = _signature(key, lease)
    return lease


def is_genuine(key: bytes, lease: SignedLease) -> bool:
    return hmac.compare_digest(lease.signature, _signature(key, lease))


def _signature(key: bytes, lease: SignedLease) -> bytes:
    terms = np.array([lease.serial, len(lease.offsets), *lease.offsets, *lease.lengths], "<u8")
    return hmac.digest(key, terms.tobytes(), "sha256")
