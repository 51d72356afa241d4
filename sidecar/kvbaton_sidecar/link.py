"""What a transport offers: a way to read one other pool."""

import logging
import os
from typing import NoReturn, Protocol

from kvbaton.v1.transfer_pb2 import SignedLease, Transport
from kvbaton_sidecar.ranges import Copies

logger = logging.getLogger(__name__)

# How long a transfer that nobody wants any more may take to end by itself.
GRACE_SECONDS = 2.0


class Link(Protocol):
    @property
    def transport(self) -> Transport.ValueType: ...

    async def read(self, lease: SignedLease, copies: Copies, deadline: float) -> None:
        """Copies the ranges into this pool.

        Even if it fails or is cancelled, it ends only when nothing more can be written.

        `deadline` is on the event loop's clock. Missing it raises TimeoutError.
        """

    def close(self) -> None:
        """Called when no read is in flight."""


def exit_to_stop_transfers(reason: str) -> NoReturn:
    """Ends the process. NIXL cannot cancel a transfer, and a late write could overwrite another request's KV."""
    logger.error("%s. Only the end of this process can stop it, so this sidecar exits, to be replaced", reason)
    os._exit(1)
