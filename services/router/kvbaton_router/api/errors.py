"""The error handling that all the APIs share. Each API has its own module for the shape of an error."""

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
    """Whether the prompt is too long. Agents then shorten their history, if they recognise the error."""
    return error.code == "context_length_exceeded"


def internal_error() -> RequestError:
    return RequestError(StatusCode.INTERNAL, "the router failed on this request; its log says why")
