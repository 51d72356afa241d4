"""Sends a batch's requests to a server, and waits out an overload or a restart."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import aiohttp
import orjson

from kvbaton.net.credentials import API_KEY
from kvbaton.net.http_client import Api
from kvbaton.offline.batch.lines import Line
from kvbaton.offline.batch.rows import Json, error_row, request_id, response_row, token_counts
from kvbaton.setup_error import SetupError

_PAUSE_S = 1.0  # before a request is sent again, as the router's Retry-After asks
_OUTAGE_S = 120.0  # a server that is down for longer ends the run
_ATTEMPTS = 3  # for a request that fails although the server is healthy


class Sender:
    def __init__(self, api: Api) -> None:
        self._api = api
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.was_interrupted = False  # if so, the server may have restarted, and with another model

    async def send_all(self, lines: Iterator[Line], concurrency: int, on_row: Callable[[Line, Json], None]) -> None:
        async def one_after_another() -> None:
            for line in lines:
                on_row(line, await self._row(session, line))

        connector = aiohttp.TCPConnector(limit=0, ssl=self._api.tls or True)
        timeout = aiohttp.ClientTimeout(sock_connect=30)  # an answer may take any time
        async with aiohttp.ClientSession(connector=connector, headers=self._api.headers, timeout=timeout) as session:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(concurrency):
                        tasks.create_task(one_after_another())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _row(self, session: aiohttp.ClientSession, line: Line) -> Json:
        if line.error_code:
            return error_row(line, line.error_code, line.error_message)
        for _ in range(_ATTEMPTS):
            try:
                status, content = await self._post(session, line)
            except aiohttp.ClientError as error:
                row = error_row(line, "connection_error", f"the connection failed: {error}")
            else:
                row = self._read(line, status, content)
                if status not in (502, 503):
                    break
            await self._until_healthy(session)
        return row

    async def _post(self, session: aiohttp.ClientSession, line: Line) -> tuple[int, bytes]:
        url, headers = self._api.url + line.url, {"X-Request-ID": request_id(line)}
        while True:
            async with session.post(url, data=line.body, headers=headers, allow_redirects=False) as response:
                status, content = response.status, await response.read()
            if status == 401:
                raise SetupError(f"{self._api.url} needs one of its API keys: set {API_KEY} or {API_KEY}_FILE")
            if status != 429:
                return status, content
            await asyncio.sleep(_PAUSE_S)

    def _read(self, line: Line, status: int, content: bytes) -> Json:
        try:
            body = orjson.loads(content)
        except orjson.JSONDecodeError:
            body = None
        if not isinstance(body, dict):
            return error_row(line, "invalid_response", f"the server answered {status}, but not with a JSON object")
        prompt, cached, output = token_counts(body)
        self.prompt_tokens += prompt
        self.cached_tokens += cached
        self.output_tokens += output
        return response_row(line, status, body)

    async def _until_healthy(self, session: aiohttp.ClientSession) -> None:
        self.was_interrupted = True
        deadline = time.monotonic() + _OUTAGE_S
        while time.monotonic() < deadline:
            await asyncio.sleep(_PAUSE_S)
            with suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(10), session.get(f"{self._api.url}/health", allow_redirects=False) as health:
                    if health.status < 500:
                        return
        raise SetupError(
            f"{self._api.url} has been down for {_OUTAGE_S:g} seconds; run the same command again to go on"
        )
