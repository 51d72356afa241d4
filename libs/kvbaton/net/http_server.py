"""HTTP servers, set up the same way for every port.

aiohttp limits the size of each header, and the time between requests. `_Connection` adds the limits that it lacks: on
the number of connections, the total size of the headers, and the time that they take to arrive.
"""

import asyncio
import socket
import ssl
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import cast

from aiohttp import web
from aiohttp.http_exceptions import BadHttpMessage, LineTooLong
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader
from aiohttp.typedefs import Handler

from kvbaton.net import port_limits
from kvbaton.net.credentials import Tls
from kvbaton.net.rpc import join_address
from kvbaton.runtime.liveness import Watchdog, race
from kvbaton.setup_error import SetupError

# Longer than a proxy's usual 90 seconds, or the proxy would send requests on connections that we are closing.
KEEP_ALIVE_S = 120
_BACKLOG = 2048
_POLL_S = 0.02
_PIECE_BYTES = 4 << 10  # parsed at a time, so that the count of a header's bytes is off by less than this
_HEADER_LIMITS = (
    f"A request may have {port_limits.HEADERS} headers, of {port_limits.HEADER_BYTES} bytes with its URL.\n"
)
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\n\r\n" + _HEADER_LIMITS.encode()


def bind(host: str, port: int, purpose: str = "listen") -> socket.socket:
    try:
        if host == "::":  # as gRPC takes it: every address, of the families that the host has
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            return socket.create_server(("", port), family=family, dualstack_ipv6=both)
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (")[0].lower()
        raise SetupError(f"cannot {purpose} on {join_address(host, port)}: {reason}") from None


@asynccontextmanager
async def listen(
    app: web.Application, sock: socket.socket, tls: Tls | None = None, connections: int = port_limits.CONNECTIONS
) -> AsyncIterator["Listener"]:
    """Serves `app` at a bound socket. A handler is cancelled when its client hangs up, or when this block ends."""
    app.middlewares.insert(0, _tell_connection)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    assert runner.server
    listener = Listener(runner.server, port_limits.affordable(connections))
    server = await asyncio.get_running_loop().create_server(
        lambda: _Connection(listener),
        sock=sock,
        backlog=_BACKLOG,
        ssl=_ssl_context(tls) if tls else None,
        ssl_handshake_timeout=port_limits.HANDSHAKE_S if tls else None,
    )
    try:
        with closing(server):
            yield listener
    finally:
        for connection in list(listener.connections):
            connection.abort()
        await runner.cleanup()


class Listener:
    """A running HTTP server."""

    def __init__(self, server: web.Server, most: int) -> None:
        self.server = server
        self.connections: OrderedDict[_Connection, None] = OrderedDict()  # the one that was used longest ago is first
        self._most = most

    def admit(self, newcomer: "_Connection") -> None:
        """Adds a connection. At the limit it closes the one idle longest, so idle clients cannot lock others out."""
        self.connections[newcomer] = None
        if len(self.connections) > self._most:
            next(connection for connection in self.connections if connection.idle).abort()

    async def finish(self, patience_s: float) -> None:
        """Returns when the last response has gone out, or when none has moved for `patience_s`."""
        watchdog = Watchdog(patience_s)

        async def flushed() -> None:
            before = None
            while sending := [progress for each in self.connections if (progress := each.progress())]:
                if sending != before:
                    watchdog.feed()
                before = sending
                await asyncio.sleep(_POLL_S)

        await race(flushed(), watchdog.expiry())


class _Connection(web.RequestHandler):
    def __init__(self, listener: Listener) -> None:
        super().__init__(
            listener.server,
            loop=asyncio.get_running_loop(),
            max_line_size=port_limits.HEADER_BYTES,
            max_field_size=port_limits.HEADER_BYTES,
            max_headers=port_limits.HEADERS,
            keepalive_timeout=KEEP_ALIVE_S,
            lingering_time=port_limits.HANDSHAKE_S,
            auto_decompress=False,
        )
        self._listener = listener
        self._serving: web.Request | None = None
        self._header_deadline: asyncio.TimerHandle | None = None
        self._header_bytes = 0  # of a request whose headers are not yet whole
        self._body: StreamReader = EMPTY_PAYLOAD  # of the latest request

    @property
    def idle(self) -> bool:
        """Whether it is waiting for its client: for a request, or for the rest of one."""
        return self._serving is None or not self._serving.content.is_eof()

    def progress(self) -> tuple[int, int] | None:
        """A value that changes while a response is being sent. None if there is nothing to send."""
        unsent = self._wire.get_write_buffer_size()
        if self._serving is not None and not self.idle:
            return self._serving.writer.output_size, unsent
        return (0, unsent) if unsent else None

    def abort(self) -> None:
        del self._listener.connections[self]
        self._wire.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._wire = cast(asyncio.Transport, transport)  # aiohttp forgets it before it has closed
        self._expect_header()
        self._listener.admit(self)

    def data_received(self, data: bytes) -> None:
        if data and self._serving is None:
            self._expect_header()
        for start in range(0, len(data) or 1, _PIECE_BYTES):  # aiohttp passes no data to resume its parser
            self._parse(data[start : start + _PIECE_BYTES])
            if self._header_bytes > port_limits.HEADER_BYTES:
                if self._serving is None:
                    self._wire.write(_TOO_LARGE)
                self._wire.close()
                return

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._stop_deadline()
        self._listener.connections.pop(self, None)

    def serve(self, request: web.Request | None) -> None:
        self._serving = request
        self._stop_deadline()
        with suppress(KeyError):  # it has been lost
            self._listener.connections.move_to_end(self)

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """Answers malformed HTTP without logging it. aiohttp would log the bytes, which may hold a key."""
        if not request.headers.get("expect", "").isascii():  # aiohttp fails as it quotes this in its own refusal
            status, message = web.HTTPBadRequest.status_code, "the Expect header is not ASCII"
        if status != web.HTTPBadRequest.status_code:
            return super().handle_error(request, status, exc, message)
        if isinstance(exc, LineTooLong) or (isinstance(exc, BadHttpMessage) and exc.message.startswith("Too many")):
            response = web.Response(status=431, text=_HEADER_LIMITS)
        else:
            response = web.Response(status=status, text=f"This is not valid HTTP: {message!a:.200}\n")
        response.force_close()
        return response

    def _parse(self, piece: bytes) -> None:
        in_header, requests = self._body.is_eof(), self._request_count
        super().data_received(piece)
        if self._request_count > requests:
            self._header_bytes, (_, self._body) = 0, self._messages[-1]
        elif in_header:
            self._header_bytes += len(piece)

    def _expect_header(self) -> None:
        if self._header_deadline is None:
            self._header_deadline = asyncio.get_running_loop().call_later(port_limits.HANDSHAKE_S, self._wire.abort)

    def _stop_deadline(self) -> None:
        if self._header_deadline:
            self._header_deadline.cancel()
            self._header_deadline = None


@web.middleware
async def _tell_connection(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection = cast(_Connection, request.protocol)
    connection.serve(request)
    try:
        response = await handler(request)
        if not request.content.is_eof():  # aiohttp discards the rest of the body, so that the answer can be read
            response.force_close()
        return response
    finally:
        connection.serve(None)


def _ssl_context(tls: Tls) -> ssl.SSLContext:
    assert tls.cert
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls.cert, tls.key)
    if tls.ca:
        context.load_verify_locations(tls.ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
