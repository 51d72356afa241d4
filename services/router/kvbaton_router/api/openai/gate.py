"""The middleware of every HTTP route: it checks who may call, and turns a failure into a response and a log line."""

import logging
from collections.abc import Collection
from contextlib import nullcontext

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from kvbaton.errors import InvalidRequest, RequestError
from kvbaton.net.browsers import BrowserPolicy
from kvbaton.net.rpc import Access
from kvbaton_router.api.openai.errors import error_response, internal_error
from kvbaton_router.api.request_id import request_id
from kvbaton_router.dispatch.request_log import RequestLog

log = logging.getLogger(__name__)

TENANT = web.RequestKey("tenant", str)
REQUEST_LOG = web.RequestKey("request_log", RequestLog)  # only a request that generates has one
_ID = web.RequestKey("id", str)

_OPEN_PATHS = ("/health", "/health/live", "/metrics")


class Gate:
    def __init__(self, access: Access, browsers: BrowserPolicy, logged_paths: Collection[str]) -> None:
        self._access = access
        self._browsers = browsers
        self._logged_paths = logged_paths

    @web.middleware
    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        request[_ID] = name = request_id(request.headers.get("x-request-id"))
        logged = request.method == "POST" and request.path in self._logged_paths
        with RequestLog(name, "http", request.headers) if logged else nullcontext() as request_log:
            if request_log:
                request[REQUEST_LOG] = request_log
            try:
                return await self._admit(request, handler)
            except RequestError as error:
                return _refuse(request_log, error)
            except web.HTTPError as error:
                reason = error.reason if request.match_info.http_exception else error.text
                response = _refuse(
                    request_log, InvalidRequest(f"{request.method} {request.path!r:.200}: {reason}"), error.status
                )
                response.headers.extend(("allow", methods) for methods in error.headers.getall("allow", ()))
                return response
            except web.HTTPRedirection:
                raise
            except Exception:
                log.exception("request %s failed", name)
                return _refuse(request_log, internal_error())

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """To every response, just before its headers go out."""
        response.headers.update(self._browsers.cors_headers(request))
        response.headers["x-request-id"] = request.get(_ID) or request_id(None)
        del response.headers["server"]

    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if refusal := self._browsers.refusal(request):
            raise RequestError(StatusCode.PERMISSION_DENIED, refusal)
        if self._browsers.is_preflight(request):
            return web.Response()
        if (tenant := self._access.keys.identify(request.headers.get("authorization", ""))) is not None:
            request[TENANT] = tenant
        elif request.path not in _OPEN_PATHS:
            raise RequestError(StatusCode.UNAUTHENTICATED, self._access.refusal, code="invalid_api_key")
        return await handler(request)


def _refuse(request_log: RequestLog | None, error: RequestError, status: int | None = None) -> web.Response:
    if request_log:
        request_log.failed(error)
    return error_response(error, status)
