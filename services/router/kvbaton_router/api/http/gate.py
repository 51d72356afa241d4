"""The middleware of every HTTP route: it checks who may call, and turns a failure into a response and a log line."""

import logging
from collections.abc import Collection
from contextlib import nullcontext

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from kvbaton.errors import InvalidRequest, RequestError
from kvbaton.net.browsers import BrowserPolicy
from kvbaton.net.rpc import Access
from kvbaton_router.api.anthropic import errors as anthropic
from kvbaton_router.api.errors import http_status, internal_error
from kvbaton_router.api.openai import errors as openai
from kvbaton_router.api.request_id import request_id
from kvbaton_router.dispatch.request_log import RequestLog

log = logging.getLogger(__name__)

TENANT = web.RequestKey("tenant", str)
REQUEST_LOG = web.RequestKey("request_log", RequestLog)  # only a request that generates has one
_ID = web.RequestKey("id", str)

OPEN_PATHS = ("/health", "/health/live", "/metrics")
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


class Gate:
    def __init__(self, access: Access, browsers: BrowserPolicy, logged_paths: Collection[str]) -> None:
        self._access = access
        self._browsers = browsers
        self._logged_paths = logged_paths

    @web.middleware
    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        request[_ID] = name = request_id(request.headers.get("x-request-id"))
        logged = request.method == "POST" and request.path in self._logged_paths
        with RequestLog(name, "http", request.headers, request.path) if logged else nullcontext() as request_log:
            if request_log:
                request[REQUEST_LOG] = request_log
            try:
                return await self._admit(request, handler)
            except RequestError as error:
                return _refuse(request, error)
            except web.HTTPError as error:
                reason = error.reason if request.match_info.http_exception else error.text
                response = _refuse(
                    request, InvalidRequest(f"{request.method} {request.path!r:.200}: {reason}"), error.status
                )
                response.headers.extend(("allow", methods) for methods in error.headers.getall("allow", ()))
                return response
            except web.HTTPRedirection:
                raise
            except Exception:
                log.exception("request %s failed", name)
                return _refuse(request, internal_error())

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Adds the CORS and request id headers. It runs for every response, just before its headers are sent."""
        response.headers.update(self._browsers.cors_headers(request))
        response.headers["x-request-id"] = request.get(_ID) or request_id(None)
        if _is_anthropic(request):
            response.headers["request-id"] = response.headers["x-request-id"]
        del response.headers["server"]

    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if refusal := self._browsers.refusal(request):
            raise RequestError(StatusCode.PERMISSION_DENIED, refusal)
        if self._browsers.is_preflight(request):
            return web.Response()
        if (tenant := self._tenant(request)) is not None:
            request[TENANT] = tenant
        elif request.path not in OPEN_PATHS:
            refusal = f"{self._access.refusal}, or as `x-api-key: KEY`"
            raise RequestError(StatusCode.UNAUTHENTICATED, refusal, code="invalid_api_key")
        return await handler(request)

    def _tenant(self, request: web.Request) -> str | None:
        """The caller's tenant, or None for a bad key. Anthropic's clients send the key in `x-api-key`."""
        keys, headers = self._access.keys, request.headers
        other = "Bearer " + headers.get("x-api-key", "")
        return keys.identify(headers.get("authorization", "")) or keys.identify(other)


def _is_anthropic(request: web.Request) -> bool:
    return request.path.startswith("/v1/messages")


def _refuse(request: web.Request, error: RequestError, status: int | None = None) -> web.Response:
    if request_log := request.get(REQUEST_LOG):
        request_log.failed(error)
    status = status or http_status(error)
    if _is_anthropic(request):
        body = anthropic.error_body(error, status) | {"request_id": request[_ID]}
    else:
        body = openai.error_body(error, status)
    headers = _ERROR_HEADERS.get(status)
    return web.Response(body=orjson.dumps(body), status=status, headers=headers, content_type="application/json")
