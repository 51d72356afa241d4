"""The response to a generation request. It stops the work as soon as the client hangs up, streamed or not."""

import asyncio
import logging

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvbaton.errors import RequestError
from kvbaton_router.api.http_errors import error_response, internal_error
from kvbaton_router.api.openai_json import ChatWriter, CompletionWriter
from kvbaton_router.api.whole import whole_choices
from kvbaton_router.pipeline import Pipeline
from kvbaton_router.record import Record
from kvbaton_router.request import ChatRequest, CompletionRequest

log = logging.getLogger(__name__)

COMMENT_EVERY_S = 15.0  # proxies close a stream that stays silent

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold events back
]


class Answer(Response):
    def __init__(
        self, pipeline: Pipeline, request: ChatRequest | CompletionRequest, record: Record, tenant: str
    ) -> None:
        self._pipeline = pipeline
        self._request = request
        self._record = record
        self._tenant = tenant
        self._streaming = False  # the 200 has gone out

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._generate(send))
        hang_up = asyncio.ensure_future(receive())  # the body has been read, so nothing else can arrive
        try:
            while not (work.done() or hang_up.done()):
                done, _ = await asyncio.wait((work, hang_up), timeout=COMMENT_EVERY_S, return_when="FIRST_COMPLETED")
                if not done and self._streaming:
                    await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
        finally:
            work.cancel()
            hang_up.cancel()
        if not work.done():
            await asyncio.wait([work])  # for what it has to record
            return

        if isinstance(end := work.result(), RequestError):
            self._record.failed(end)
        if self._streaming:
            last = end if isinstance(end, bytes) else b"data: %b\n\n" % bytes(error_response(end).body)
            await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})
        else:
            response = Response(end, media_type="application/json") if isinstance(end, bytes) else error_response(end)
            await response(scope, receive, send)

    async def _generate(self, send: Send) -> bytes | RequestError:
        """Returns what is left to send: the whole body, a stream's last event, or an error."""
        request, vocabulary = self._request, self._pipeline.planner.vocabulary
        writer_type = ChatWriter if isinstance(request, ChatRequest) else CompletionWriter
        try:
            async with self._pipeline.generate(request, self._record, self._tenant) as generation:
                writer = writer_type(self._record.id, generation, request.stream_options, vocabulary)
                if not request.stream:
                    return await writer.whole(await whole_choices(generation))
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self._streaming = True
                async for delta in generation:
                    if event := await writer.event(delta):
                        await send({"type": "http.response.body", "body": event, "more_body": True})
                return writer.usage_event()
        except RequestError as error:
            return error
        except Exception:
            log.exception("request %s failed", self._record.id)
            return internal_error()
