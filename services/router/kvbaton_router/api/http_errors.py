"""Failures as HTTP statuses, with a body in OpenAI's shape."""

from grpc import StatusCode
from starlette.responses import Response

from kvbaton.errors import RequestError
from kvbaton_router.api.openai_json import error_json

_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_RETRY_AFTER_S = "1"


def error_response(error: RequestError, status: int | None = None) -> Response:
    status = status or _HTTP_STATUS.get(error.status, 500)
    headers = {"retry-after": _RETRY_AFTER_S} if status in (429, 503) else None
    return Response(error_json(error, status), status, headers, "application/json")


def internal_error() -> RequestError:
    return RequestError(StatusCode.INTERNAL, "the router failed on this request; its log says why")
