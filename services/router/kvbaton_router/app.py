"""The router process: one pipeline, served over HTTP and gRPC."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from aiohttp import web

from kvbaton.config import ClusterConfig
from kvbaton.net import http_server, port_limits, rpc
from kvbaton.runtime import process
from kvbaton.runtime.launch import ROUTER_SOCKET_VARIABLE
from kvbaton.runtime.liveness import race
from kvbaton_router.api.grpc.service import SERVICE_NAME, InferenceService, log_refusal
from kvbaton_router.api.http.routes import http_app
from kvbaton_router.dispatch.dispatcher import Dispatcher
from kvbaton_router.dispatch.request_log import count_workers
from kvbaton_router.pipeline import Pipeline
from kvbaton_router.preflight import plan_router
from kvbaton_router.request import limits
from kvbaton_router.workers.discovery import Discovery
from kvbaton_router.workers.fleet import Fleet

log = logging.getLogger(__name__)

_FINAL_ERRORS_S = 1.0  # time for clients to be sent the errors of requests that a drain gave up on


async def serve(config: ClusterConfig, reread: Callable[[], ClusterConfig] | None, health_port: int | None) -> None:
    """Serves until it is cancelled or has drained. `reread` loads the config file again, to find new workers."""
    # Overload then gets a 429 before the connections run out.
    connections = max(port_limits.CONNECTIONS, 4 * config.max_pending_choices)
    access = replace(rpc.public_access(limits.BODY_BYTES), connections=connections, on_refusal=log_refusal)
    rpc.cluster_access()  # reports a bad cluster secret now, and not when a worker is first dialled
    planner = plan_router(config)
    with http_server.bind(config.hostname, config.port) as http_socket:
        port = http_socket.getsockname()[1]
        async with Fleet(config, planner.vocabulary) as fleet:
            count_workers(fleet)
            dispatcher = Dispatcher(fleet, config)
            pipeline = Pipeline(planner, dispatcher, config.request_timeout_ms)
            services = {SERVICE_NAME: InferenceService(pipeline, access.keys).add_to}
            grpc_address = rpc.join_address(config.hostname, config.grpc_port)
            new_app = partial(http_app, pipeline, access, config)
            async with (
                rpc.listen(grpc_address, services, access, health_port) as grpc,
                http_server.listen(new_app(), http_socket, access.tls, access.connections) as http,
            ):
                log.info("listening on %s: HTTP on port %d, gRPC on port %d", config.hostname, port, grpc.port)
                await race(
                    _serve_until_drained(dispatcher, grpc, http, config.drain_timeout_ms / 1000),
                    Discovery(fleet, config, reread).follow(),
                    *([_serve_locally(new_app(), path)] if (path := os.environ.get(ROUTER_SOCKET_VARIABLE)) else []),
                )


async def _serve_until_drained(
    dispatcher: Dispatcher, grpc: rpc.Listener, http: http_server.Listener, patience_s: float
) -> None:
    await race(_report_health(dispatcher.fleet, grpc), process.terminated())
    await grpc.set_serving(False)
    finished = await dispatcher.drain()
    await asyncio.gather(grpc.finish(), http.finish(_FINAL_ERRORS_S + patience_s * finished))


async def _report_health(fleet: Fleet, listener: rpc.Listener) -> None:
    changed = asyncio.Event()
    fleet.on_change(changed.set)
    while True:
        await listener.set_serving(fleet.ready)
        await changed.wait()
        changed.clear()


async def _serve_locally(app: web.Application, path: str) -> None:
    with socket.socket(socket.AF_UNIX) as sock:
        Path(path).unlink(missing_ok=True)  # left by the router that this one replaces
        sock.bind(path)
        try:
            async with http_server.listen(app, sock):
                await asyncio.Event().wait()
        finally:
            Path(path).unlink(missing_ok=True)  # `kvbaton serve` removes it too, unless it was killed
