"""Failures in Anthropic's shape."""

from kvbaton.errors import RequestError
from kvbaton_router.api.errors import is_overflow
from kvbaton_router.api.exchange import Json
from kvbaton_router.request import ContextOverflow

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: RequestError, status: int) -> Json:
    fields: Json = {"type": _TYPES.get(status, "invalid_request_error"), "message": _message(error)}
    if error.param == "thread":
        # The client's tool runner asks for a thread by default. This code makes it send the whole history instead.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


def _message(error: RequestError) -> str:
    """Anthropic's errors have no code, so clients recognise a context overflow by its wording, and may parse it."""
    if isinstance(error, ContextOverflow) and error.prompt_tokens >= error.context:
        return f"prompt is too long: {error.prompt_tokens} tokens > {error.context - 1} maximum"
    return f"prompt is too long: {error.message}" if is_overflow(error) else error.message
