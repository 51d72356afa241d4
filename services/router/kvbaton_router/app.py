"""The router process: one pipeline, served over HTTP and gRPC."""

import asyncio
import contextlib
import logging
import os
import socket
import ssl
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from kvbaton import process, rpc
from kvbaton.cli.api import LocalApi
from kvbaton.config import ClusterConfig
from kvbaton.credentials import Tls
from kvbaton.liveness import race
from kvbaton.setup_error import SetupError
from kvbaton_router import limits
from kvbaton_router.api.http import http_app
from kvbaton_router.api.inference import SERVICE_NAME, InferenceService, record_refusal
from kvbaton_router.discovery import Discovery
from kvbaton_router.dispatch import Dispatcher
from kvbaton_router.fleet import Fleet
from kvbaton_router.pipeline import Pipeline
from kvbaton_router.preflight import plan_router
from kvbaton_router.record import count_workers

log = logging.getLogger(__name__)

# Past a proxy's 90 seconds, or the proxy would send requests on connections that we are closing.
KEEP_ALIVE_S = 120


async def serve(config: ClusterConfig, reread: Callable[[], ClusterConfig] | None, health_port: int | None) -> None:
    """Serves until it is cancelled or has drained. `reread` gives the config as its file now has it."""
    access = replace(rpc.public_access(limits.BODY_BYTES), on_refusal=record_refusal)
    rpc.cluster_access()  # a bad secret fails the start, not a link
    planner = plan_router(config)
    with _bind(config.hostname, config.port) as http_socket:
        async with Fleet(config, planner.vocabulary) as fleet:
            count_workers(fleet)
            dispatcher = Dispatcher(fleet, config)
            pipeline = Pipeline(planner, dispatcher, config.request_timeout_ms)
            services = {SERVICE_NAME: InferenceService(pipeline, access.keys).add_to}
            grpc_address = rpc.join_address(config.hostname, config.grpc_port)
            async with rpc.listen(grpc_address, services, access, health_port) as listener:
                port = http_socket.getsockname()[1]
                log.info("listening on %s: HTTP on port %d, gRPC on port %d", config.hostname, port, listener.port)
                app = http_app(pipeline, access)
                http = _http_server(app, access.tls)
                await race(
                    _serve_http(http, http_socket),
                    _serve_until_drained(dispatcher, listener, http),
                    Discovery(fleet, config, reread).follow(),
                    *([_serve_locally(app, path)] if (path := os.environ.get(LocalApi.VARIABLE)) else []),
                )


async def _serve_until_drained(dispatcher: Dispatcher, listener: rpc.Listener, http: uvicorn.Server) -> None:
    await race(_report_health(dispatcher.fleet, listener), process.terminated())
    await listener.set_serving(False)
    await dispatcher.drain()
    await listener.finish()
    if http.server_state.tasks:  # responses whose last bytes are still to go out
        await asyncio.wait(http.server_state.tasks, timeout=1)


def _bind(host: str, port: int) -> socket.socket:
    try:
        if host == "::":  # as gRPC takes it: every address, of the families that the host has
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            return socket.create_server(("", port), family=family, dualstack_ipv6=both)
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0].lower()
        raise SetupError(f"cannot listen on {rpc.join_address(host, port)}: {reason}") from None


async def _report_health(fleet: Fleet, listener: rpc.Listener) -> None:
    changed = asyncio.Event()
    fleet.on_change(changed.set)
    while True:
        await listener.set_serving(fleet.ready)
        await changed.wait()
        changed.clear()


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are for whoever runs `serve`


async def _serve_locally(app: ASGIApp, path: str) -> None:
    with socket.socket(socket.AF_UNIX) as door:
        Path(path).unlink(missing_ok=True)  # that of the router before this one
        door.bind(path)
        try:
            await _serve_http(_http_server(app, None), door)
        finally:
            Path(path).unlink(missing_ok=True)  # `serve` may have been killed


def _http_server(app: ASGIApp, tls: Tls | None) -> uvicorn.Server:
    tls = tls or Tls()
    settings = uvicorn.Config(
        app,
        ssl_certfile=tls.cert,
        ssl_keyfile=tls.key,
        ssl_ca_certs=str(tls.ca) if tls.ca else None,
        ssl_cert_reqs=ssl.CERT_REQUIRED if tls.ca else ssl.CERT_NONE,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_S,
    )
    return _Server(settings)


async def _serve_http(server: uvicorn.Server, http_socket: socket.socket) -> None:
    try:
        await server.serve([http_socket])
    finally:
        if server.started:
            # To each open request this is a hang-up, which ends it and frees its work.
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await server.shutdown()
