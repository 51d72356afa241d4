"""Failures in OpenAI's shape."""

from kvbaton.errors import RequestError
from kvbaton_router.api.errors import is_overflow
from kvbaton_router.api.exchange import Json

# LangChain recognises a context overflow only by its wording. It looks for "prompt is too long" in an HTTP error, and
# for "exceeds the context window" in a stream.
_OVERFLOW_WORDS = "The prompt is too long: with its answer, it exceeds the context window."


def error_body(error: RequestError, status: int) -> Json:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    message = f"{error.message.removesuffix('.')}. {_OVERFLOW_WORDS}" if is_overflow(error) else error.message
    return {"error": {"message": message, "type": kind, "param": error.param or None, "code": error.code or None}}
