"""gRPC servers and channels, set up the same way in every service."""

import asyncio
import ipaddress
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvbaton.net import port_limits
from kvbaton.net.credentials import ALLOW_ANONYMOUS, API_KEY, CLUSTER_SECRET, Keys, Tls, cluster_tls, server_tls
from kvbaton.runtime.launch import split_address
from kvbaton.setup_error import SetupError

log = logging.getLogger(__name__)

# A scored prompt, or a proposal with its distributions, is far past gRPC's default of 4 MB.
_MESSAGE_BYTES = 256 << 20
_PINGS = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]
_IDLE_S = 30  # then a connection with no call is closed. A channel opens another when it next needs one.
# The name under which health says that the process is alive, whatever its peers are doing.
LIVENESS = "liveness"
# Probes carry no key, and reflection tells only what the published protos do.
_OPEN_METHODS = (f"/{health.SERVICE_NAME}/", "/grpc.reflection.")
_WARN_EVERY_S = 60.0


@dataclass(frozen=True)
class Access:
    """Who may call a server, and the limits on their requests and connections."""

    variable: str  # where the keys come from
    keys: Keys
    tls: Tls | None
    refusal: str
    request_bytes: int = _MESSAGE_BYTES
    connections: int = port_limits.CONNECTIONS
    on_refusal: Callable[[str, Mapping[str, Any]], None] = lambda method, metadata: None

    @property
    def knows_callers(self) -> bool:
        """Whether a caller needs a key or a certificate."""
        return bool(self.keys or (self.tls and self.tls.ca))

    def is_open_at(self, host: str) -> bool:
        """Whether a server that listened at `host` would take calls from anyone on the network."""
        return not (self.knows_callers or is_loopback(host))

    def check_host(self, host: str) -> None:
        """Refuses to open a server to the network by oversight. Call it before any port is bound."""
        if os.environ.get(ALLOW_ANONYMOUS) != "1" and self.is_open_at(host):
            raise SetupError(
                f"anyone who can reach {host} could use this server. Make a key with "
                f"`export {self.variable}=$(openssl rand -hex 32)`, and give the same one to all that call it. "
                f"To serve without one, set {ALLOW_ANONYMOUS}=1"
            )


@cache
def cluster_access() -> Access:
    refusal = f"the cluster secret is missing or wrong: give every process the same {CLUSTER_SECRET}"
    return Access(CLUSTER_SECRET, Keys.read(CLUSTER_SECRET), cluster_tls(), refusal)


def public_access(request_bytes: int = _MESSAGE_BYTES) -> Access:
    refusal = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`"
    return Access(API_KEY, Keys.read(API_KEY), server_tls(), refusal, request_bytes)


def is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError):
        raise SetupError(f"cannot listen on {host}: it is not an address of this host") from None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def dial(address: str, *, patient: bool = False) -> grpc.aio.Channel:
    """A channel to a peer in the cluster: direct, and quick to notice that the peer has (re)started.

    Its calls fail once the peer stops answering pings, as when the network is cut. A `patient` channel sends no pings.
    """
    options: list[tuple[str, Any]] = [
        *_message_limits(_MESSAGE_BYTES),
        *([] if patient else _PINGS),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time allowed for connecting
    ]
    access = cluster_access()
    if access.tls:
        if name := os.environ.get("KVBATON_CLUSTER_TLS_NAME"):  # certificates are issued before pods have addresses
            options.append(("grpc.ssl_target_name_override", name))
        channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*access.tls.pem()), options)
    else:
        channel = grpc.aio.insecure_channel(address, options)

    # Add the secret to each call directly: gRPC's call credentials need TLS, and its interceptors slow every stream.
    def with_secret(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return partial(make(*args, **kwargs), metadata=access.keys.headers)

    for kind in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
        setattr(channel, kind, partial(with_secret, getattr(channel, kind)))
    return channel


def _message_limits(received_bytes: int) -> list[tuple[str, int]]:
    return [("grpc.max_receive_message_length", received_bytes), ("grpc.max_send_message_length", _MESSAGE_BYTES)]


def _server_options(request_bytes: int, connections: int) -> list[tuple[str, int]]:
    return [
        *_message_limits(request_bytes),
        *_PINGS,
        ("grpc.max_metadata_size", port_limits.METADATA_BYTES),  # past this it refuses some calls, and past twice, all
        ("grpc.absolute_max_metadata_size", 2 * port_limits.METADATA_BYTES),
        ("grpc.server_handshake_timeout_ms", int(1000 * port_limits.HANDSHAKE_S)),
        ("grpc.max_connection_idle_ms", int(1000 * _IDLE_S)),
        ("grpc.max_allowed_incoming_connections", port_limits.affordable(connections)),
        # With SO_REUSEPORT, gRPC's default, a second server on a taken port would start and steal half its calls.
        ("grpc.so_reuseport", 0),
    ]


class _RequestDeadline(grpc.aio.ServerInterceptor):
    """Ends a call whose one request does not arrive in time. gRPC has no option for that, and would wait for ever."""

    def __init__(self, methods: str | tuple[str, ...]) -> None:
        """`methods` are prefixes of the methods to guard. Their handlers must be coroutines, not generators."""
        self._methods = methods

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler.request_streaming or not handler_call_details.method.startswith(self._methods):
            return handler

        async def serve(requests: AsyncIterator[Any], context: grpc.aio.ServicerContext[Any, Any]) -> None:
            try:
                async with asyncio.timeout(port_limits.BODY_S):
                    request = await anext(requests, None)
            except TimeoutError:
                message = f"the request did not arrive within {port_limits.BODY_S:g} seconds"
                await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, message)
            if request is None:  # the call has been cancelled, or its request was over the limit
                return
            if (response := await (handler.unary_unary or handler.unary_stream)(request, context)) is not None:
                await context.write(response)

        return grpc.stream_stream_rpc_method_handler(serve, handler.request_deserializer, handler.response_serializer)


class _Guard(grpc.aio.ServerInterceptor):
    """Turns away a call without a key, before any of its messages is read."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._quiet_until = 0.0

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        method, metadata = handler_call_details.method, dict(handler_call_details.invocation_metadata or ())
        if self._access.keys.identify(metadata.get("authorization", "")) is not None or method.startswith(
            _OPEN_METHODS
        ):
            return await continuation(handler_call_details)
        self._access.on_refusal(method, metadata)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARN_EVERY_S
            log.warning("refused a call from %s: %s", context.peer(), self._access.refusal)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._access.refusal)


@dataclass(frozen=True)
class Listener:
    """A running gRPC server."""

    port: int
    _server: grpc.aio.Server
    _health: health.aio.HealthServicer
    _services: tuple[str, ...]

    async def set_serving(self, serving: bool) -> None:
        response = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, response.SERVING if serving else response.NOT_SERVING)

    async def finish(self) -> None:
        """Stops, with a moment for the last responses to go out."""
        await self._server.stop(grace=1)


@asynccontextmanager
async def listen(
    address: str,
    services: Mapping[str, Callable[[grpc.aio.Server], None]],
    access: Access | None = None,
    health_port: int | None = None,
) -> AsyncIterator[Listener]:
    """Serves `services` (full name -> what adds it to a server), with reflection and with health at NOT_SERVING.

    Unless `access` says otherwise, it serves only the cluster. `health_port` serves health alone and without TLS, for
    probes that speak none.
    """
    deadline = _RequestDeadline("/" if access else _OPEN_METHODS)  # the cluster's own calls need none
    access = access or cluster_access()
    options = _server_options(access.request_bytes, access.connections)
    server = grpc.aio.server(options=options, interceptors=[_Guard(access), deadline])
    for add in services.values():
        add(server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    host, port = split_address(address)
    port = _add_port(server, host, port, access.tls)
    servers = [server]
    if health_port is not None:
        options = _server_options(port_limits.METADATA_BYTES, port_limits.CONNECTIONS)
        servers.append(probed := grpc.aio.server(options=options, interceptors=[deadline]))
        health_pb2_grpc.add_HealthServicer_to_server(checks, probed)
        _add_port(probed, host, health_port, None)
    if access.is_open_at(host):
        log.warning("anyone who can reach %s can use this server: set %s", host, access.variable)
    listener = Listener(port, server, checks, tuple(services))
    await checks.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
    await listener.set_serving(False)
    for each in servers:
        await each.start()
    try:
        yield listener
    finally:
        for each in servers:
            await each.stop(grace=None)


def _add_port(server: grpc.aio.Server, host: str, port: int, tls: Tls | None) -> int:
    address = join_address(host, port)
    try:
        if tls is None:
            return server.add_insecure_port(address)
        ca, key, cert = tls.pem()
        assert key and cert
        return server.add_secure_port(address, grpc.ssl_server_credentials([(key, cert)], ca, ca is not None))
    except RuntimeError:
        raise SetupError(f"cannot listen on {address}: the port is taken, or the address is not this host's") from None
