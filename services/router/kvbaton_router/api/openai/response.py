"""The response to a generation request. A client's hang-up cancels it, which stops the work, streamed or not."""

import asyncio
import logging
from contextlib import suppress

from aiohttp import web

from kvbaton.errors import RequestError
from kvbaton_router.api.openai.bodies import ChatWriter, CompletionWriter
from kvbaton_router.api.openai.errors import error_event, internal_error
from kvbaton_router.api.whole import whole_choices
from kvbaton_router.dispatch.request_log import RequestLog
from kvbaton_router.pipeline import Generation, Pipeline
from kvbaton_router.request import ChatRequest, CompletionRequest

log = logging.getLogger(__name__)

COMMENT_EVERY_S = 15.0  # proxies close a stream that stays silent

_PIECE_BYTES = 256 << 10
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # nginx would hold events back
}


class Responder:
    def __init__(
        self, pipeline: Pipeline, request: ChatRequest | CompletionRequest, request_log: RequestLog, tenant: str
    ) -> None:
        self._pipeline = pipeline
        self._request = request
        self._request_log = request_log
        self._tenant = tenant
        self._mid_event = False

    async def send(self, http: web.Request) -> web.StreamResponse:
        """A failure is raised if the 200 has not gone out, and is the stream's last event if it has."""
        response = web.StreamResponse()
        with suppress(ConnectionError):  # a write has met the hang-up before the cancellation has
            await (self._send_stream if self._request.stream else self._send_whole)(http, response)
        return response

    async def _send_whole(self, http: web.Request, response: web.StreamResponse) -> None:
        async with self._pipeline.generate(self._request, self._request_log, self._tenant) as generation:
            body = await self._writer(generation).whole(await whole_choices(generation))
        response.content_type, response.content_length = "application/json", len(body)
        await response.prepare(http)
        await self._write_in_pieces(response, body)

    async def _send_stream(self, http: web.Request, response: web.StreamResponse) -> None:
        try:
            async with self._pipeline.generate(self._request, self._request_log, self._tenant) as generation:
                writer = self._writer(generation)
                response.headers.update(_STREAM_HEADERS)
                await response.prepare(http)
                comments = asyncio.create_task(self._comment(response))
                try:
                    async for delta in generation:
                        if len(event := await writer.event(delta)) > _PIECE_BYTES:
                            await self._write_in_pieces(response, event)
                        elif event:
                            await response.write(event)
                finally:
                    comments.cancel()
                last = writer.usage_event()
        except Exception as error:
            if isinstance(error, ConnectionError) or not response.prepared:
                raise
            if not isinstance(error, RequestError):
                log.exception("request %s failed", self._request_log.id)
                error = internal_error()
            self._request_log.failed(error)
            last = error_event(error)
        await response.write_eof(last + b"data: [DONE]\n\n")

    def _writer(self, generation: Generation) -> ChatWriter | CompletionWriter:
        writer_type = ChatWriter if isinstance(self._request, ChatRequest) else CompletionWriter
        return writer_type(
            self._request_log.id, generation, self._request.stream_options, self._pipeline.planner.vocabulary
        )

    async def _write_in_pieces(self, response: web.StreamResponse, data: bytes) -> None:
        """So that the event loop is never held to copy or encrypt many megabytes."""
        for start in range(0, len(data), _PIECE_BYTES):
            self._mid_event = start + _PIECE_BYTES < len(data)
            await response.write(data[start : start + _PIECE_BYTES])
            if self._mid_event:
                await asyncio.sleep(0)

    async def _comment(self, response: web.StreamResponse) -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(COMMENT_EVERY_S)
                if not self._mid_event:
                    await response.write(b": keep-alive\n\n")
