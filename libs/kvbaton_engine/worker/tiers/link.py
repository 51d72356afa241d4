"""A worker's calls to one tier, which each rank's sidecar serves."""

import asyncio
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import grpc

from kvbaton.v1 import tier_pb2 as pb
from kvbaton.v1.worker_pb2 import Fingerprint
from kvbaton_engine.worker.fetch.source import FetchFailed, Origin
from kvbaton_engine.worker.sidecar import Sidecar


class TierLink:
    def __init__(self, name: Origin, sidecars: Sequence[Sidecar], fingerprint: Fingerprint) -> None:
        self.name = name
        self.fingerprint = hashlib.sha256(fingerprint.SerializeToString(deterministic=True)).digest()
        self._sidecars = sidecars

    @property
    def is_up(self) -> bool:
        return not any(sidecar.trouble.done() for sidecar in self._sidecars)

    async def share_layout(self, layout: bytes) -> Sequence[bytes]:
        with _as_failed_fetch():
            request = pb.ShareLayoutRequest(tier=self._address(0), layout=layout)
            return (await self._sidecars[0].tiers.ShareLayout(request)).layouts

    async def probe(self, rank: int, keys: Sequence[bytes]) -> Sequence[bool]:
        with _as_failed_fetch():
            return (await self._sidecars[rank].tiers.Probe(pb.ProbeRequest(tier=self._address(rank), keys=keys))).stored

    async def load(self, rank: int, blocks: Sequence[pb.LoadRequest.Block], seconds: float) -> None:
        """Loads stored blocks into a rank's pool.

        Never cancel it: only its end shows that nothing more will be written.
        """
        request = pb.LoadRequest(tier=self._address(rank), blocks=blocks, timeout_ms=int(1000 * seconds))
        sidecar = self._sidecars[rank]
        with _as_failed_fetch():
            if problem := (await sidecar.until_landed(sidecar.tiers.Load(request))).problem:
                raise FetchFailed(problem)

    async def save(
        self, rank: int, blocks: Sequence[pb.SaveRequest.Block], stale: Callable[[], list[int]]
    ) -> pb.SaveResponse.Done:
        """Saves blocks of a rank's pool. `stale` gives the indexes of those that may have been overwritten so far."""
        call, request = self._sidecars[rank].tiers.Save(), pb.SaveRequest(tier=self._address(rank), blocks=blocks)
        try:
            while True:
                with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # it has ended, and the read says why
                    await call.write(request)
                response = await call.read()
                if not isinstance(response, pb.SaveResponse):
                    return pb.SaveResponse.Done(problem="its sidecar ended the stream early")
                if response.HasField("done"):
                    return response.done
                request = pb.SaveRequest(stale=stale())
        except grpc.aio.AioRpcError as error:
            return pb.SaveResponse.Done(problem=error.details() or error.code().name)
        finally:
            call.cancel()

    def _address(self, rank: int) -> pb.TierAddress:
        incarnation = self._sidecars[rank].identity.sidecar.incarnation
        return pb.TierAddress(incarnation=incarnation, name=self.name, fingerprint=self.fingerprint)


@contextmanager
def _as_failed_fetch() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise FetchFailed(error.details()) from None
