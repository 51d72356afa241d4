"""Checks that a lease on a pool is still valid, and that it covers the ranges being read."""

import secrets

import numpy as np
from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.kv.signed_lease import is_genuine
from kvbaton.v1.transfer_pb2 import SignedLease
from kvbaton_sidecar.ranges import Column, columns


class NotLeased(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(StatusCode.PERMISSION_DENIED, message)


class Leases:
    """Tracks which leases are live. The worker signs leases itself, and tells the sidecar only when one ends.

    Serial numbers count up, so it is enough to keep the highest that has ended, and the live ones below it.
    """

    def __init__(self) -> None:
        self.key = secrets.token_bytes(32)
        self._highest_ended = 0
        self._live_below: set[int] = set()

    def check(self, lease: SignedLease) -> None:
        self._check_genuine(lease)
        self.check_live(lease.serial)

    def check_live(self, serial: int) -> None:
        if serial <= self._highest_ended and serial not in self._live_below:
            raise NotLeased("the lease has ended")

    def end(self, lease: SignedLease) -> None:
        self._check_genuine(lease)
        self._live_below.update(range(self._highest_ended + 1, lease.serial))
        self._live_below.discard(lease.serial)
        self._highest_ended = max(self._highest_ended, lease.serial)

    def _check_genuine(self, lease: SignedLease) -> None:
        if not is_genuine(self.key, lease):
            raise NotLeased("the lease was not signed by this pool's worker")


def check_covered(lease: SignedLease, offsets: Column, lengths: Column) -> None:
    """Raises if a range is outside the lease. Call `check_bounds` first, so that no sum here can overflow."""
    starts, sizes = columns(lease.offsets, lease.lengths)
    ends = np.concatenate([np.zeros(1, np.uint64), starts + sizes])  # the first is for what lies before every range
    outside = (offsets + lengths > ends[np.searchsorted(starts, offsets, side="right")]) & (lengths > 0)
    if outside.any():
        i = int(outside.argmax())
        raise NotLeased(f"range {i}, of {lengths[i]} bytes at {offsets[i]}, is outside the lease")
