"""Headers that are too large, callers that are too slow, and connections that are too many."""

import asyncio
import socket
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest
from aiohttp import web
from grpc_health.v1.health_pb2 import HealthCheckRequest

from kvbaton.config import ClusterConfig
from kvbaton.net import http_server, port_limits, rpc
from kvbaton.runtime.launch import split_address
from kvbaton.telemetry import metrics_port
from kvbaton_router.api.grpc.service import SERVICE_NAME, InferenceService
from kvbaton_router.api.http.routes import http_app
from support.answers import ask, fold, ids, stream
from support.cluster import PATIENCE_S, free_port
from support.traps import grpc_health

HOST = "127.0.0.1"
DIRECT = [("grpc.enable_http_proxy", 0)]
GET = b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
HALF_A_HEADER = GET[:-8]
HALF_A_BODY = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{"
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])  # and empty settings
PING = bytes([0, 0, 8, 6, 0, 0, 0, 0, 0])
CHECK = "/grpc.health.v1.Health/Check"
# No request here gets as far as a tokenizer or a worker.
PIPELINE = SimpleNamespace(
    planner=SimpleNamespace(vocabulary=SimpleNamespace(token_bytes=[]), model_names=[]), fleet=None
)
PIPELINE.dispatcher = SimpleNamespace(prepare=None)


@pytest.fixture
def impatient(monkeypatch):
    for module, name in [(port_limits, "HANDSHAKE_S"), (port_limits, "BODY_S"), (rpc, "_IDLE_S")]:
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(http_server, "KEEP_ALIVE_S", 10 * PATIENCE_S)


@pytest.fixture
def patient(monkeypatch):
    for name in ("HANDSHAKE_S", "BODY_S"):
        monkeypatch.setattr(port_limits, name, 10 * PATIENCE_S)


@asynccontextmanager
async def serving(app=None, **options):
    """Yields the port, and the listener."""
    door = http_server.bind(HOST, 0)
    app = app or http_app(PIPELINE, rpc.public_access(), ClusterConfig())
    async with http_server.listen(app, door, **options) as listener:
        yield door.getsockname()[1], listener


@asynccontextmanager
async def connected(port, data=b""):
    reader, writer = await asyncio.open_connection(HOST, port)
    with closing(writer):
        writer.write(data)
        yield reader, writer


async def rest(reader):
    """All that comes until the server closes the connection."""
    heard = b""
    with suppress(ConnectionResetError):
        while more := await asyncio.wait_for(reader.read(1 << 20), PATIENCE_S):
            heard += more
    return heard


def test_a_header_of_200_mb_is_cut_off_and_cuts_no_stream(default):
    request = {"prompt": ids(8, "beside a header"), "max_tokens": 200, "ignore_eos": True}
    first, router = next(chunks := stream(default, **request)), default.child("router")
    with socket.create_connection(split_address(default.url.removeprefix("http://")), PATIENCE_S) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nAuthorization: hush")
        with pytest.raises(ConnectionError):
            for _ in range(200):
                connection.sendall(b"a" * (1 << 20))
    assert fold([first, *chunks]) == ask(default, **request)
    assert default.child("router") == router and "hush" not in default.log


def test_headers_within_the_limits_are_served_and_others_get_431(default):
    def status(count, length, path="/health"):
        return default.http.get(path, headers={f"x-{i}": "a" * length for i in range(count)}).status_code

    assert (status(1, 30_000), status(90, 10)) == (200, 200)
    assert (status(1, 38_000), status(101, 10), status(0, 0, "/health?" + "a" * 38_000)) == (431, 431, 431)
    with grpc.insecure_channel(default.grpc_address, DIRECT) as channel:
        channel.unary_unary(CHECK)(b"", metadata=[("x", "a" * 7000)])
        with pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary(CHECK)(b"", metadata=[("x", "a" * 17_000)])
    assert refusal.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("before", [b"", GET], ids=["first", "after a request"])
async def test_many_headers_are_cut_off_at_their_total_size(patient, before):
    headers = b"".join(b"x-%d: %b\r\n" % (i, b"a" * 8000) for i in range(6))
    async with serving() as (port, _), connected(port, before + b"GET / HTTP/1.1\r\n" + headers) as (reader, _):
        assert b" 431 " in await rest(reader)


@pytest.mark.parametrize("sent", [b"", HALF_A_HEADER], ids=["nothing", "half a header"])
async def test_a_silent_connection_is_closed_on_every_port(impatient, certificates, sent):
    health, metrics = free_port(), free_port()
    async with (
        serving() as (plain, _),
        serving(tls=certificates["server"]) as (secure, _),
        metrics_port.listen(HOST, metrics),
        rpc.listen(f"{HOST}:0", {}, health_port=health) as listener,
        AsyncExitStack() as stack,
    ):
        ports = dict.fromkeys((plain, metrics), sent) | {secure: sent and b"\x16\x03\x01"}
        ports |= dict.fromkeys((listener.port, health), sent and HTTP2_PREFACE[:10])
        strangers = [await stack.enter_async_context(connected(port, data)) for port, data in ports.items()]
        for reader, _ in strangers:
            assert not (await rest(reader)).startswith(b"HTTP")


async def test_a_kept_connection_may_rest_but_not_in_the_middle_of_a_header(impatient):
    async with serving() as (port, _), connected(port) as (reader, writer):
        for _ in range(2):
            writer.write(GET)
            assert b"200 OK" in await reader.readuntil(b"}")
            await asyncio.sleep(1.2 * port_limits.HANDSHAKE_S)
        writer.write(HALF_A_HEADER)
        assert await rest(reader) == b""


async def test_half_a_body_gets_408_and_is_closed(impatient):
    async with serving() as (port, _), connected(port, HALF_A_BODY) as (reader, _):
        answer = await reader.readuntil(b"}}")
        assert b" 408 " in answer and b"Connection: close" in answer and b"did not arrive" in answer
        assert await rest(reader) == b""


@pytest.mark.parametrize("method", [CHECK, f"/{SERVICE_NAME}/Generate"])
async def test_a_grpc_call_that_sends_no_request_is_ended(impatient, method):
    access = rpc.public_access()
    services = {SERVICE_NAME: InferenceService(PIPELINE, access.keys).add_to}
    async with (
        rpc.listen(f"{HOST}:0", services, access) as listener,
        grpc.aio.insecure_channel(f"{HOST}:{listener.port}", DIRECT) as channel,
    ):
        call = channel.stream_stream(method)(wait_for_ready=True)
        assert (await call.code(), "did not arrive" in await call.details()) == (
            grpc.StatusCode.DEADLINE_EXCEEDED,
            True,
        )


async def test_an_idle_grpc_connection_is_closed(impatient):
    async with rpc.listen(f"{HOST}:0", {}) as listener, connected(listener.port, HTTP2_PREFACE) as (reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionResetError):
            while True:  # a caller that did not answer pings would be given 20 seconds more
                await asyncio.wait_for(reader.readuntil(PING), PATIENCE_S)
                writer.write(bytes([0, 0, 8, 6, 1, 0, 0, 0, 0]) + await reader.readexactly(8))
        assert await rest(reader) == b""


@pytest.mark.parametrize("sent", [b"", HALF_A_HEADER, HALF_A_BODY, GET])
async def test_at_the_limit_idle_connections_make_room(patient, sent):
    async with serving(connections=4) as (port, listener), AsyncExitStack() as stack:
        strangers = [await stack.enter_async_context(connected(port, sent)) for _ in range(12)]
        async with connected(port, GET) as (reader, _):
            assert b"200 OK" in await reader.readuntil(b"}")
            assert len(listener.connections) == 4
        await rest(strangers[0][0])


async def test_a_connection_that_is_being_answered_never_makes_room(patient):
    arrived, go_on = asyncio.Event(), asyncio.Event()

    async def slow(request):
        arrived.set()
        await go_on.wait()
        return web.json_response({})

    app = web.Application()
    app.router.add_get("/health/live", slow)
    async with serving(app, connections=1) as (port, _), connected(port, GET) as (first, _):
        await arrived.wait()
        async with connected(port, GET) as (second, _):
            assert await rest(second) == b""
        go_on.set()
        assert b"200 OK" in await first.readuntil(b"}")


async def test_a_full_grpc_port_turns_callers_away_until_there_is_room(patient):
    async with rpc.listen(f"{HOST}:0", {}, replace(rpc.public_access(), connections=2)) as listener:
        address = f"{HOST}:{listener.port}"
        async with connected(listener.port) as (first, _), connected(listener.port) as (second, _):
            await first.read(1), await second.read(1)  # the server's settings
            assert await asyncio.to_thread(grpc_health, address) == "UNAVAILABLE"
        async with grpc.aio.insecure_channel(address, DIRECT) as channel:
            request = HealthCheckRequest().SerializeToString()
            await channel.unary_unary(CHECK)(request, wait_for_ready=True, timeout=PATIENCE_S)


async def test_a_server_that_finishes_lets_a_large_response_out():
    async def large(request):
        return web.Response(body=bytes(16 << 20))

    app = web.Application()
    app.router.add_get("/health/live", large)
    async with AsyncExitStack() as client:
        async with serving(app) as (port, listener):
            reader, _ = await client.enter_async_context(connected(port, GET))
            await reader.readuntil(b"\r\n\r\n")
            reading = asyncio.create_task(rest(reader))
            await listener.finish(PATIENCE_S)
        assert len(await reading) == 16 << 20


@pytest.mark.parametrize(
    "sent",
    [
        b"GET / HTTP/1.1\r\nHost: localhost\r\nAuthorization: hush\0\xff\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n|1\r\n{\r\nhush\r\n",
        b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n|1\r\n{\r\nhush\r\n",
        b"GET /\xff HTTP/1.1\r\nHost: [\xff\r\nX-Request-Id: \xff\r\n\r\n|hush\r\n",
        b"GET /health HTTP/1.1\r\nHost: localhost\r\nExpect: x\xff\r\n\r\n",
    ],
)
async def test_what_is_not_http_is_refused_and_not_logged(impatient, caplog, sent):
    async with serving() as (port, _), connected(port) as (reader, writer):
        for piece in sent.split(b"|"):
            writer.write(piece)
            await asyncio.sleep(0.02)
        assert (await rest(reader))[9:11] == b"40"
    assert not caplog.records
