"""The other sidecars that one pool pulls from."""

import asyncio
import time
from contextlib import suppress

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvbaton.errors import InvalidRequest, RequestError
from kvbaton.net.rpc import dial
from kvbaton.v1.transfer_pb2 import DescribeRequest, DescribeResponse, PullResponse, SidecarAddress, SignedLease
from kvbaton.v1.transfer_pb2_grpc import TransferServiceStub
from kvbaton_sidecar.grpc_transport import GrpcLink
from kvbaton_sidecar.leases import NotLeased, check_covered
from kvbaton_sidecar.link import Link
from kvbaton_sidecar.memory import Memory
from kvbaton_sidecar.nixl_transport import NixlAgent, NixlLink
from kvbaton_sidecar.ranges import Copies, check_bounds
from kvbaton_sidecar.staging import StagedLink, Staging

# A peer that is unused for this long is dropped. Nothing else would remove one that has left the cluster for good.
_IDLE_SECONDS = 600


class _Peer:
    def __init__(self, source: SidecarAddress) -> None:
        self.source = source
        self.channel = dial(source.address)
        self.stub = TransferServiceStub(self.channel)
        self.link: Link | None = None
        self.pulls = 0
        self.last_used = time.monotonic()
        self.stale = False  # to be dropped when its last pull ends
        self.watch: asyncio.Task[None] | None = None  # ends with the channel

    async def close(self) -> None:
        if self.link is not None:
            self.link.close()
        await self.channel.close()


class Peers:
    def __init__(self, memory: Memory, agent: NixlAgent | None, staging: Staging | None) -> None:
        self._memory = memory
        self._agent = agent
        self._staging = staging
        self._peers: dict[tuple[str, str], _Peer] = {}

    async def pull(self, source: SidecarAddress, copies: Copies, timeout_ms: int, patience_ms: int) -> PullResponse:
        """Copies ranges from another sidecar's pool.

        Whether it returns or raises, nothing more is written afterwards.
        """
        now, patience_ms = asyncio.get_running_loop().time(), min(patience_ms or timeout_ms, timeout_ms)
        key = (source.address, source.incarnation)
        peer = self._peers[key] = self._peers.get(key) or _Peer(source)
        peer.pulls += 1
        try:
            return await self._pull(peer, source.lease, copies, now + patience_ms / 1000, now + timeout_ms / 1000)
        except (InvalidRequest, NotLeased):
            raise
        except TimeoutError:
            peer.stale = True
            message = f"the pull from {source.address} took more than {patience_ms} ms"
            raise RequestError(grpc.StatusCode.DEADLINE_EXCEEDED, message) from None
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.PERMISSION_DENIED:
                raise NotLeased(f"cannot pull from {source.address}: {error.details()}") from None
            peer.stale = True
            replaced = error.code() is grpc.StatusCode.FAILED_PRECONDITION
            status = error.code() if replaced else grpc.StatusCode.UNAVAILABLE
            raise RequestError(status, f"cannot pull from {source.address}: {error.details()}") from None
        except RequestError:
            peer.stale = True
            raise
        finally:
            peer.pulls -= 1
            peer.last_used = time.monotonic()
            await self._drop_unwanted()

    async def close(self) -> None:
        while self._peers:
            await self._peers.popitem()[1].close()

    async def _pull(
        self, peer: _Peer, lease: SignedLease, copies: Copies, deadline: float, nixl_deadline: float
    ) -> PullResponse:
        # Call Describe before every pull. A one-sided read would not notice that the pool has been replaced or that the
        # lease has ended, and a read from a peer that is already frozen could not be cancelled.
        async with asyncio.timeout_at(deadline):
            description = await peer.stub.Describe(DescribeRequest(incarnation=peer.source.incarnation, lease=lease))
        if peer.link is None:
            peer.link = self._link(peer, description)
            for other in self._peers.values():
                other.stale |= other is not peer and other.source.address == peer.source.address
        check_bounds(copies.sources, copies.lengths, description.pool_bytes, "source")
        check_covered(lease, copies.sources, copies.lengths)  # the source does not see a one-sided read's ranges
        if copies.lengths.any():
            await peer.link.read(lease, copies.merged(), deadline if isinstance(peer.link, GrpcLink) else nixl_deadline)
        cuda_ipc = isinstance(peer.link, NixlLink) and peer.link.holds_pool_open
        return PullResponse(transport=peer.link.transport, cuda_ipc=cuda_ipc)

    def _link(self, peer: _Peer, description: DescribeResponse) -> Link:
        incarnation = peer.source.incarnation
        if self._agent is None or not description.HasField("nixl"):
            staged = self._memory.gpu is not None or description.staged or description.nixl.HasField("gpu")
            return GrpcLink(peer.stub, incarnation, self._memory, staged=staged)
        if description.nixl.HasField("gpu"):
            peer.watch = asyncio.create_task(self._drop_when_gone(peer))
        link = NixlLink(self._agent, peer.source.address, description)
        if self._staging or description.staged:
            return StagedLink(link, self._staging, peer.stub if description.staged else None, incarnation)
        return link

    async def _drop_when_gone(self, peer: _Peer) -> None:
        """Drops a peer once it stops serving. The link may hold its pool open, and its next worker needs that VRAM."""
        with suppress(grpc.aio.AioRpcError):
            async for health in HealthStub(peer.channel).Watch(HealthCheckRequest()):  # type: ignore[attr-defined]
                if health.status != HealthCheckResponse.SERVING:
                    break
        peer.stale = True
        await self._drop_unwanted()

    async def _drop_unwanted(self) -> None:
        long_ago = time.monotonic() - _IDLE_SECONDS
        keys = [k for k, peer in self._peers.items() if not peer.pulls and (peer.stale or peer.last_used < long_ago)]
        for peer in [self._peers.pop(key) for key in keys]:
            await peer.close()
