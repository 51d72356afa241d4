"""Failures in OpenAI's shape."""

from kvbaton.errors import RequestError
from kvbaton_router.api.exchange import Json


def error_body(error: RequestError, status: int) -> Json:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param or None, "code": error.code or None}}
