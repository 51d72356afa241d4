"""Failures as HTTP statuses, with a body in OpenAI's shape."""

from aiohttp import web
from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton_router.api.openai.bodies import error_json

_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def error_response(error: RequestError, status: int | None = None) -> web.Response:
    status = status or _HTTP_STATUS.get(error.status, 500)
    body = error_json(error, status)
    return web.Response(body=body, status=status, headers=_HEADERS.get(status), content_type="application/json")


def error_event(error: RequestError) -> bytes:
    """For a stream whose 200 has gone out."""
    return b"data: %b\n\n" % error_json(error, _HTTP_STATUS.get(error.status, 500))


def internal_error() -> RequestError:
    return RequestError(StatusCode.INTERNAL, "the router failed on this request; its log says why")
