"""Another worker's prefix cache, as a source. `worker/lender.py` is the other end."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

import grpc

from kvbaton.v1.job_pb2 import Job, Peer
from kvbaton.v1.peer_pb2 import BorrowRequest, BorrowResponse, FindRequest, Prefix
from kvbaton.v1.peer_pb2_grpc import PeerServiceStub
from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.kv_cache.pull_plan import PullPlan
from kvbaton_engine.kv_cache.transfer import transfer_bytes
from kvbaton_engine.worker.channels import ChannelCache
from kvbaton_engine.worker.core import Core
from kvbaton_engine.worker.fetch.source import FetchFailed, Origin, PrefixSource, Wanted
from kvbaton_engine.worker.offers import first_error, start_pulls
from kvbaton_engine.worker.sidecar import Sidecar

if TYPE_CHECKING:
    from kvbaton.v1.peer_pb2_grpc import PeerServiceAsyncStub

BorrowCall: TypeAlias = "grpc.aio.StreamStreamCall[BorrowRequest, BorrowResponse]"

# The share of the reader's timeout for which a lender may wait on its own prefill. The rest is for the reply to arrive.
WAIT_SHARE = 0.75


@dataclass(frozen=True)
class PeerReader:
    """What all of a worker's reads from peers share."""

    core: Core
    sidecars: Sequence[Sidecar]
    timeout_ms: int  # the timeout of a transfer
    always: bool
    channels: ChannelCache = field(default_factory=ChannelCache)

    def sources(self, job: Job) -> list[PrefixSource]:
        if any(sidecar.trouble.done() for sidecar in self.sidecars):
            return []
        return [_PeerSource(self, peer) for peer in job.peers]


class _PeerSource:
    origin: Origin = "peer"

    def __init__(self, reader: PeerReader, peer: Peer) -> None:
        self.id = f"{peer.address} ({peer.incarnation})"
        self.always = reader.always
        self._reader = reader
        self._peer = peer

    async def find(self, wanted: Wanted) -> int:
        if self._peer.tokens <= wanted.start:
            return 0
        request = FindRequest(
            prefix=self._prefix(wanted, wanted.limit), wait_ms=int(1000 * WAIT_SHARE * wanted.patience_s)
        )
        with self._calling() as stub:
            return (await stub.Find(request)).tokens

    async def fill(self, wanted: Wanted, end: int, allocation: Allocation) -> Mapping[str, range]:
        reader = self._reader
        opening = BorrowRequest.Open(prefix=self._prefix(wanted, end), lease_ms=int(1000 * wanted.patience_s))
        with self._calling() as stub:
            call = stub.Borrow()
            try:
                loan = (await _ask(call, BorrowRequest(open=opening), wanted.patience_s)).loan
                plan = PullPlan(loan.offer, reader.core.layouts, allocation)
                transfer = plan.advance(loan.ready.tokens, whole_blocks=False)
                if not plan.completes(end):
                    raise FetchFailed(f"it did not lend all the KV of {end} tokens")
                await (pulls := start_pulls(reader.sidecars, loan.offer, transfer, reader.timeout_ms, opening.lease_ms))
                if error := first_error(pulls):
                    raise error
                await _ask(call, BorrowRequest(release=BorrowRequest.Release()), wanted.patience_s)
            finally:
                call.cancel()
        reader.core.counters.kv_bytes_received += transfer_bytes(transfer)
        return plan.pulled

    def _prefix(self, wanted: Wanted, limit: int) -> Prefix:
        core = self._reader.core
        return Prefix(
            fingerprint=core.fingerprint,
            cache_salt=wanted.job.cache_salt,
            lineage=wanted.job.lineage,
            tokens=wanted.tokens[: limit + 1],
            limit=limit,
            tokens_per_block=core.layouts[0].tokens_per_block,
            whole_blocks=wanted.whole_blocks,
        )

    @contextmanager
    def _calling(self) -> Iterator["PeerServiceAsyncStub"]:
        channels, address = self._reader.channels, self._peer.address
        try:
            yield PeerServiceStub(channels.get(address))
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                channels.forget(address)
            raise FetchFailed(error.details()) from None


async def _ask(call: BorrowCall, request: BorrowRequest, seconds: float) -> BorrowResponse:
    async with asyncio.timeout(seconds):
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the stream has ended, and the read says why
            await call.write(request)
        response = await call.read()
    if not isinstance(response, BorrowResponse):
        raise FetchFailed("it ended the stream early")
    return response
