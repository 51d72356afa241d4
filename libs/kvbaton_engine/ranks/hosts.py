"""The other hosts of a worker that spans several, as its leader sees them. worker/other_host.py is their end."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

from kvbaton.config import WorkerConfig
from kvbaton.kv.fingerprint import PROTOCOL
from kvbaton.model.architecture import Architecture
from kvbaton.runtime.liveness import BEATS_PER_TIMEOUT, Watchdog, race
from kvbaton.runtime.supervisor import hang_seconds
from kvbaton.setup_error import SetupError
from kvbaton.v1 import ranks_pb2 as pb
from kvbaton.v1.ranks_pb2_grpc import RankServiceServicer
from kvbaton_engine.backends.choice import usable_gpus

log = logging.getLogger(__name__)

Message = TypeVar("Message", pb.JoinRequest, pb.JoinResponse)

_SHARED_KEYS = {
    "num_hosts",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "moe_expert_parallel_size",
    "moe_tensor_parallel_size",
    "quantization",
    "max_seq_len",
}


def terms_of(role: str, config: WorkerConfig, freeze_ms: int, architecture: Architecture) -> dict[str, str]:
    """The settings that all of a worker's hosts must agree on. Weights are compared later, once they are read."""
    terms = {
        "protocol": PROTOCOL,
        "role": role,
        "device": "GPU" if usable_gpus() else "CPU",
        **config.model_dump(include=_SHARED_KEYS),
        "freeze_timeout_ms": freeze_ms,
        "architecture": architecture.digest,
        "rope": architecture.rope,
    }
    return {name: "unset" if value is None else str(value) for name, value in terms.items()}


@dataclass(frozen=True)
class OtherHost:
    hello: pb.HostHello
    requests: AsyncIterator[pb.JoinRequest]
    outbox: asyncio.Queue[pb.JoinResponse] = field(default_factory=asyncio.Queue)


class OtherHosts(RankServiceServicer):
    def __init__(self, num_hosts: int, freeze_s: float, on_status: Callable[[pb.RankStatus], None]) -> None:
        self.drain_asked = asyncio.Event()
        self.sidecars: dict[int, asyncio.Queue[pb.SidecarState]] = defaultdict(asyncio.Queue)  # by rank
        self._freeze_s = freeze_s
        self._on_status = on_status
        self._arrivals = {index: asyncio.Event() for index in range(1, num_hosts)}
        self._joined: dict[int, OtherHost] = {}
        self._terms = pb.HostTerms()
        self._inviting = asyncio.Event()
        self._store: dict[str, bytes] = {}
        self._stored = asyncio.Condition()

    async def run(self) -> None:
        """Raises when a host that has joined is lost."""
        await race(asyncio.Future(), *map(self._watch, self._arrivals))

    async def gather(self, terms: Mapping[str, str], report: Callable[[str], None]) -> list[OtherHost]:
        """Waits for all the other hosts to join."""
        self._loop = asyncio.get_running_loop()
        self._terms.values.update(terms)
        self._inviting.set()
        for index, arrival in self._arrivals.items():
            report(waiting := f"waiting for its host {index} to join")
            log.info("%s", waiting)
            await arrival.wait()
        return [self._joined[index] for index in self._arrivals]

    def tell(self, step: bytes) -> None:
        """Queues an encoded pass on each host. Any thread may call it."""
        if self._joined:
            self._loop.call_soon_threadsafe(self._send, pb.JoinResponse(step=step))

    def dismiss(self) -> None:
        self._send(pb.JoinResponse(dismissed=True))

    async def Join(self, requests: AsyncIterator[pb.JoinRequest], context: object) -> AsyncIterator[pb.JoinResponse]:
        await self._inviting.wait()
        yield pb.JoinResponse(terms=self._terms)
        hello = (await anext(requests, pb.JoinRequest())).hello
        if hello.host not in self._arrivals.keys() - self._joined.keys():
            yield pb.JoinResponse(refusal=f"it is not waiting for a host {hello.host}")
            return
        host = self._joined[hello.host] = OtherHost(hello, requests)
        self._arrivals[hello.host].set()
        while True:
            yield (response := await host.outbox.get())
            if response.dismissed:
                return

    async def SetKey(self, request: pb.SetKeyRequest, context: object) -> pb.SetKeyResponse:
        async with self._stored:
            self._store[request.key] = request.value
            self._stored.notify_all()
        return pb.SetKeyResponse()

    async def GetKey(self, request: pb.GetKeyRequest, context: object) -> pb.GetKeyResponse:
        async with self._stored:
            await self._stored.wait_for(lambda: request.key in self._store or not request.wait)
        return pb.GetKeyResponse(value=self._store.get(request.key))

    def _send(self, response: pb.JoinResponse) -> None:
        for host in self._joined.values():
            host.outbox.put_nowait(response)

    async def _watch(self, index: int) -> NoReturn:
        await self._arrivals[index].wait()
        host, hang_s = self._joined[index], hang_seconds(self._freeze_s)
        watchdog = Watchdog(hang_s)

        async def hear() -> None:
            async for request in host.requests:
                watchdog.feed()
                match request.WhichOneof("kind"):
                    case "status":
                        self._on_status(request.status)
                    case "sidecar":
                        self.sidecars[request.sidecar.rank].put_nowait(request.sidecar)
                    case "drain":
                        self.drain_asked.set()
                    case "error":
                        raise SetupError(f"its host {index} ended: {request.error}")

        silent = await race(hear(), watchdog.expiry(), beat(self._freeze_s, host.outbox, pb.JoinResponse()))
        cause = f"it was silent for {hang_s:g} seconds" if silent else "its connection ended"
        raise SetupError(f"it lost its host {index}: {cause}")


async def beat(freeze_s: float, outbox: asyncio.Queue[Message], heartbeat: Message) -> NoReturn:
    while True:
        await asyncio.sleep(freeze_s / BEATS_PER_TIMEOUT)
        outbox.put_nowait(heartbeat)
