"""The router process: one pipeline, served over HTTP and gRPC."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator
from functools import partial

import uvicorn

from kvbaton import rpc
from kvbaton.config import ClusterConfig
from kvbaton.hub import fetch_model
from kvbaton.setup_error import SetupError
from kvbaton.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server
from kvbaton.vocabulary import Vocabulary
from kvbaton_router.api.http import http_app
from kvbaton_router.api.inference import SERVICE_NAME, InferenceService
from kvbaton_router.dispatch import Dispatcher
from kvbaton_router.fleet import Fleet
from kvbaton_router.pipeline import Pipeline
from kvbaton_router.planner import Planner

log = logging.getLogger(__name__)

# Past a proxy's 90 seconds, or the proxy would send requests on connections that we are closing.
KEEP_ALIVE_S = 120


async def serve(config: ClusterConfig) -> None:
    """Serves until it is cancelled."""
    folder = fetch_model(config.model, config.revision, weights=False)
    vocabulary = Vocabulary.load(folder)
    planner = Planner(config, folder, vocabulary)
    with _bind(config.hostname, config.port) as http_socket:
        async with Fleet(config, vocabulary) as fleet:
            pipeline = Pipeline(planner, Dispatcher(fleet, config))
            services = {SERVICE_NAME: partial(add_InferenceServiceServicer_to_server, InferenceService(pipeline))}
            async with rpc.listen(rpc.join_address(config.hostname, config.grpc_port), services) as listener:
                port = http_socket.getsockname()[1]
                log.info("listening on %s: HTTP on port %d, gRPC on port %d", config.hostname, port, listener.port)
                health = asyncio.create_task(_report_health(fleet, listener))
                try:
                    await _serve_http(pipeline, http_socket)
                finally:
                    health.cancel()


def _bind(host: str, port: int) -> socket.socket:
    try:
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


async def _serve_http(pipeline: Pipeline, http_socket: socket.socket) -> None:
    settings = uvicorn.Config(
        http_app(pipeline),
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
    server = _Server(settings)
    try:
        await server.serve([http_socket])
    finally:
        if server.started:
            # To each open request this is a hang-up, which ends it and frees its work.
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await server.shutdown()
