"""Sends a workload to a server, either at a fixed rate (open loop) or at a fixed concurrency (closed loop)."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

from kvbaton.bench.stream import TimedResponse, explain
from kvbaton.bench.workload import Question, Workload
from kvbaton.net.credentials import API_KEY
from kvbaton.net.http_client import Api

_LONGEST_LINE = 1 << 22  # bytes


@dataclass(frozen=True)
class Load:
    """A request rate or a concurrency. Exactly one of the two is set."""

    rate: float | None = None  # requests a second
    concurrency: int | None = None

    def __str__(self) -> str:
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} at once"


@dataclass(frozen=True)
class Server:
    api: Api
    chat: bool
    fields: dict[str, Any]  # of every request
    timeout_s: float

    @property
    def url(self) -> str:
        return self.api.url + ("/v1/chat/completions" if self.chat else "/v1/completions")

    def body(self, question: Question) -> bytes:
        asked: dict[str, Any]
        if self.chat:
            asked = {"messages": [{"role": role, "content": content} for role, content in question.messages]}
        else:
            asked = {"prompt": "\n\n".join(content for _, content in question.messages)}
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        return json.dumps(asked | {"max_tokens": question.max_tokens} | streamed | self.fields).encode()


async def apply(
    server: Server, workload: Workload, load: Load, on_response: Callable[[TimedResponse], None]
) -> list[TimedResponse]:
    """Sends the workload at this load, and returns the responses once every request has ended."""
    requests = [(server.body(question), question.max_tokens) for question in workload.questions()]
    responses: list[TimedResponse] = []
    # Each request has its own connection, as separate users would. The server could close a reused one just as it is
    # used.
    connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=server.api.tls or True)
    session = aiohttp.ClientSession(
        connector=connector, headers=server.api.headers, timeout=aiohttp.ClientTimeout(), read_bufsize=_LONGEST_LINE
    )
    began = time.perf_counter()

    def clock() -> float:
        return time.perf_counter() - began

    async def ask(body: bytes, max_tokens: int, due: float) -> None:
        responses.append(response := TimedResponse(due, clock(), max_tokens))
        try:
            async with asyncio.timeout(server.timeout_s):
                await _stream(session, server.url, body, response, clock)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            late = isinstance(error, TimeoutError) and not str(error)
            response.fail(f"no whole answer in {server.timeout_s:g} s" if late else f"the connection failed: {error}")
        response.ended = clock()
        on_response(response)

    async def one_after_another() -> None:
        for request in queue:
            await ask(*request, clock())

    async with session, asyncio.TaskGroup() as tasks:
        if load.rate:
            for request, due in zip(requests, workload.send_times(load.rate), strict=True):
                await asyncio.sleep(due - clock())
                tasks.create_task(ask(*request, due))
        else:
            queue = iter(requests)
            for _ in requests[: load.concurrency]:
                tasks.create_task(one_after_another())
    return responses


async def _stream(
    session: aiohttp.ClientSession, url: str, body: bytes, response: TimedResponse, clock: Callable[[], float]
) -> None:
    async with session.post(url, data=body, allow_redirects=False) as http:
        if http.status == 401:
            response.fail(f"HTTP 401: it needs one of its API keys: set {API_KEY} or {API_KEY}_FILE")
        elif http.status != 200:
            response.fail(f"HTTP {http.status}: {explain(await http.read()) or http.reason}")
        elif http.content_type == "application/json":
            response.fail("the answer was not streamed")
        else:
            async for line in http.content:
                response.read(line, clock())
            if response.finished is None:
                response.fail("the stream ended before the answer did")
