"""What a failure is in every API, before one of them puts it in its own words."""

from grpc import StatusCode

from kvbaton.errors import RequestError

_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


def http_status(error: RequestError) -> int:
    return _HTTP_STATUS.get(error.status, 500)


def is_overflow(error: RequestError) -> bool:
    """Agents recover from this one by shortening their history, if it comes in the form that they know."""
    return error.code == "context_length_exceeded"


def internal_error() -> RequestError:
    return RequestError(StatusCode.INTERNAL, "the router failed on this request; its log says why")
