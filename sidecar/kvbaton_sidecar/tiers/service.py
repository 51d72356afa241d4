"""The tiers of the worker that is attached, as a gRPC service."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.setup_error import SetupError
from kvbaton.v1 import tier_pb2 as pb
from kvbaton.v1.tier_pb2_grpc import TierServiceServicer
from kvbaton.v1.transfer_pb2 import TierConfig
from kvbaton_sidecar.answering import Context, answering
from kvbaton_sidecar.memory import Memory
from kvbaton_sidecar.tiers.disk_store import NO_ROOM, DiskStore
from kvbaton_sidecar.tiers.store import HostStore, Store
from kvbaton_sidecar.tiers.tier import Tier


def open_stores(config: TierConfig, check: bool) -> dict[str, Store]:
    """Opens the configured stores. With `check`, an unusable folder is refused, but a full disk is not."""
    stores: dict[str, Store] = {}
    if config.host_bytes:
        stores["host"] = HostStore(config.host_bytes)
    if config.disk_bytes:
        disk = stores["disk"] = DiskStore(Path(config.disk_path), config.disk_bytes)
        try:
            if check:
                disk.check()
        except OSError as error:
            if error.errno not in NO_ROOM:
                advice = "set kv_cache_config.disk_cache_path to a folder that the sidecar can write"
                raise SetupError(f"cannot keep KV in {disk.folder} ({error.strerror}); {advice}") from None
    return stores


class TierService(TierServiceServicer):
    def __init__(self) -> None:
        self._tiers: dict[tuple[str, str], Tier] = {}  # by the pool's incarnation, and the tier's name

    @contextmanager
    def serving(self, incarnation: str, stores: Mapping[str, Store], memory: Memory) -> Iterator[None]:
        self._tiers = {(incarnation, name): Tier(store, memory) for name, store in stores.items()}
        try:
            yield
        finally:
            while self._tiers:
                self._tiers.popitem()[1].close()

    async def Probe(self, request: pb.ProbeRequest, context: Context) -> pb.ProbeResponse:
        async with answering(context):
            return pb.ProbeResponse(stored=await self._tier(request.tier).probe(request.keys))

    async def Load(self, request: pb.LoadRequest, context: Context) -> pb.LoadResponse:
        try:
            async with answering(context), asyncio.timeout(request.timeout_ms / 1000):
                failed = await self._tier(request.tier).load(request.tier.fingerprint, request.blocks)
        except TimeoutError:
            return pb.LoadResponse(problem=f"it took more than {request.timeout_ms} ms")
        problem = f"{failed} of {len(request.blocks)} stored blocks are damaged or gone"
        return pb.LoadResponse(problem=problem if failed else "")

    async def Save(self, requests: AsyncIterator[pb.SaveRequest], context: Context) -> AsyncIterator[pb.SaveResponse]:
        async with answering(context):
            first = await anext(requests, pb.SaveRequest())
            async for response in self._tier(first.tier).save(first, requests):
                yield response

    async def ShareLayout(self, request: pb.ShareLayoutRequest, context: Context) -> pb.ShareLayoutResponse:
        async with answering(context):
            layouts = await self._tier(request.tier).share_layout(request.tier.fingerprint, request.layout)
            return pb.ShareLayoutResponse(layouts=layouts)

    def _tier(self, address: pb.TierAddress) -> Tier:
        if (tier := self._tiers.get((address.incarnation, address.name))) is None:
            raise RequestError(StatusCode.FAILED_PRECONDITION, "that pool has been replaced, or has no such tier")
        return tier
