"""gRPC servers and channels, set up the same way in every service."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvbaton.setup_error import SetupError

# A scored prompt, or a proposal with its distributions, is far past gRPC's default of 4 MB.
_MESSAGE_LIMITS = [("grpc.max_receive_message_length", 256 << 20), ("grpc.max_send_message_length", 256 << 20)]
_PINGS = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]
# The name under which health says that the process is alive, whatever its peers are doing.
LIVENESS = "liveness"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def dial(address: str, *, patient: bool = False) -> grpc.aio.Channel:
    """A channel to a peer in the cluster: direct, and quick to notice that the peer has (re)started.

    Its calls fail once the peer stops answering pings, as behind a cut link. A `patient` channel's never do.
    """
    options = [
        *_MESSAGE_LIMITS,
        *([] if patient else _PINGS),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time allowed for connecting
    ]
    return grpc.aio.insecure_channel(address, options)


@dataclass(frozen=True)
class Listener:
    """A running gRPC server."""

    port: int
    _server: grpc.aio.Server
    _health: health.aio.HealthServicer
    _services: tuple[str, ...]

    async def set_serving(self, serving: bool) -> None:
        answer = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, answer.SERVING if serving else answer.NOT_SERVING)

    async def finish(self) -> None:
        """Stops, with a moment for the last responses to go out."""
        await self._server.stop(grace=1)


@asynccontextmanager
async def listen(address: str, services: Mapping[str, Callable[[grpc.aio.Server], None]]) -> AsyncIterator[Listener]:
    """Serves `services` (full name -> what adds it to a server), with reflection and with health at NOT_SERVING."""
    # With SO_REUSEPORT, gRPC's default, a second server on a taken port would start and steal half its calls.
    server = grpc.aio.server(options=[*_MESSAGE_LIMITS, *_PINGS, ("grpc.so_reuseport", 0)])
    for add in services.values():
        add(server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"cannot listen on {address}: the port is taken, or the address is not this host's") from None
    listener = Listener(port, server, checks, tuple(services))
    await checks.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
    await listener.set_serving(False)
    await server.start()
    try:
        yield listener
    finally:
        await server.stop(grace=None)
