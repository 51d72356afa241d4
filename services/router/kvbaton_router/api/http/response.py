"""The response to a generation request. A client's hang-up cancels it, which stops the work, streamed or not."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from kvbaton.errors import RequestError
from kvbaton_router.api.errors import internal_error
from kvbaton_router.api.exchange import Exchange, renaming_fields
from kvbaton_router.api.whole import whole_choices
from kvbaton_router.dispatch.request_log import RequestLog
from kvbaton_router.pipeline import Generation, Pipeline

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 7.5  # a stream is never silent for twice this long, so proxies and clients keep it open

_PIECE_BYTES = 256 << 10
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # nginx would hold events back
}


class Responder:
    def __init__(self, pipeline: Pipeline, exchange: Exchange, request_log: RequestLog, tenant: str) -> None:
        self._pipeline = pipeline
        self._exchange = exchange
        self._request_log = request_log
        self._tenant = tenant
        self._response = web.StreamResponse()
        self._mid_event = False  # a delta's events are being made or written, and nothing may come between them
        self._silent = True  # nothing has been written since the last keep-alive check

    async def send(self, http: web.Request) -> web.StreamResponse:
        """Sends the answer. A failure is raised if the 200 has not been sent yet, and otherwise ends the stream."""
        with suppress(ConnectionError):  # the client hung up, and a write noticed before this task was cancelled
            await (self._send_stream if self._exchange.request.stream else self._send_whole)(http)
        return self._response

    @asynccontextmanager
    async def _generate(self) -> AsyncIterator[Generation]:
        with renaming_fields(self._exchange.field_names):
            async with self._pipeline.generate(self._exchange.request, self._request_log, self._tenant) as generation:
                self._exchange.begin(generation)
                yield generation

    async def _send_whole(self, http: web.Request) -> None:
        async with self._generate() as generation:
            body = await self._exchange.whole(await whole_choices(generation))
        self._response.content_type, self._response.content_length = "application/json", len(body)
        await self._response.prepare(http)
        await self._write(body)

    async def _send_stream(self, http: web.Request) -> None:
        self._response.headers.update(_STREAM_HEADERS)
        try:
            async with self._generate() as generation:
                await self._response.prepare(http)
                await self._write(self._exchange.opening())
                await self._relay(generation)
                last = self._exchange.closing()
        except ConnectionError:
            raise
        except Exception as error:
            in_stream = isinstance(error, RequestError) and self._exchange.refuses_in_stream(error)
            if not (self._response.prepared or in_stream):
                raise
            if not isinstance(error, RequestError):
                log.exception("request %s failed", self._request_log.id)
                error = internal_error()
            self._request_log.failed(error)
            await self._response.prepare(http)
            last = self._exchange.failure(error)
        await self._write(last)
        await self._response.write_eof()

    async def _relay(self, generation: Generation) -> None:
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            async for delta in generation:
                self._mid_event = True
                if events := await self._exchange.events(delta):
                    await self._write(events)
                    self._silent = False
                self._mid_event = False
        finally:
            keeping_alive.cancel()

    async def _write(self, data: bytes) -> None:
        """Writes in pieces, so that copying or encrypting many megabytes never blocks the event loop."""
        for start in range(0, len(data), _PIECE_BYTES):
            if start:
                await asyncio.sleep(0)
            await self._response.write(data[start : start + _PIECE_BYTES])

    async def _keep_alive(self) -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_S)
                if self._silent and not self._mid_event:
                    await self._response.write(self._exchange.keep_alive())
                self._silent = True
