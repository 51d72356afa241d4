"""A worker's link to its sidecar."""

import logging
from mmap import mmap
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kvbaton.rpc import dial
from kvbaton.shared_memory import Attachment, attach
from kvbaton.v1.transfer_pb2 import AttachRequest, AttachResponse, PullRequest, SidecarAddress, Transport
from kvbaton.v1.transfer_pb2_grpc import TransferServiceStub

log = logging.getLogger(__name__)


class Sidecar:
    def __init__(self, socket: Path, request: AttachRequest, attachment: Attachment) -> None:
        self.memory = mmap(attachment.pool_fd, request.pool_bytes)
        self._socket = socket
        self._request = request
        self._adopt(attachment)

    @staticmethod
    async def connect(socket: Path, pool_bytes: int, transport: Transport.ValueType) -> "Sidecar":
        request = AttachRequest(pool_bytes=pool_bytes, transport=transport)
        return Sidecar(socket, request, await attach(socket, request))

    @property
    def identity(self) -> AttachResponse:
        return self._attachment.response

    async def stay_attached(self) -> None:
        """The pool is the worker's to keep, so a sidecar can be replaced under running requests."""
        while True:
            await self._attachment.closed()
            self._attachment.close()
            log.warning("the sidecar has gone; handoffs fall back to recomputing until it is replaced")
            self._adopt(await attach(self._socket, self._request, self._attachment.pool_fd))
            log.info("a new sidecar has taken over the pool")

    async def pull(self, source: SidecarAddress, ranges: NDArray[np.int64], timeout_ms: int) -> None:
        """Copies rows of (source offset, destination offset, length). When it ends, however, no more can land."""
        sources, destinations, lengths = ranges.T.tolist()
        request = PullRequest(
            source=source,
            source_offsets=sources,
            destination_offsets=destinations,
            lengths=lengths,
            timeout_ms=timeout_ms,
        )
        self.transport = (await self._stub.Pull(request)).transport

    def _adopt(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._stub = TransferServiceStub(dial(attachment.response.sidecar.address))
        self.transport = attachment.response.transport  # then that of the last pull
