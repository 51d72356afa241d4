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
        """Returns or raises, also when cancelled, only once no more bytes can land.

        `deadline` is on the event loop's clock. Missing it raises TimeoutError.
        """

    def close(self) -> None:
        """Called when no read is in flight."""


def exit_to_stop_transfers(reason: str) -> NoReturn:
    """NIXL cannot stop a transfer, and bytes that landed late could overwrite another request's KV."""
    logger.error("%s. Only the end of this process can stop it, so this sidecar exits, to be replaced", reason)
    os._exit(1)
