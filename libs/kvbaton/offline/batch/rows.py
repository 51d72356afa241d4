"""The rows of the output. A row holds nothing that depends on when its request ran, or in which batch."""

import hashlib
from typing import Any

import orjson

from kvbaton.offline.batch.lines import ID_PREFIX, Line

Json = dict[str, Any]


def error_row(line: Line, code: str, message: str) -> Json:
    """The row for a line that got no response."""
    return _row(line, None, {"code": code, "message": message, "line": line.number})


def response_row(line: Line, status: int, body: Json) -> Json:
    """The row for a response. A refusal is repeated in `error`, so that readers need to test only that field."""
    response = {"status_code": status, "request_id": request_id(line), "body": body}
    if status == 200:
        _remove_what_varies(body, line.id)
        return _row(line, response, None)
    error = body["error"] if isinstance(body.get("error"), dict) else {}
    message = error.get("message") or f"the server answered {status}"
    return _row(
        line, response, {"code": error.get("code") or error.get("type"), "message": message, "line": line.number}
    )


def request_id(line: Line) -> str:
    """Sent as X-Request-ID. The server makes the answer's id from it, and logs it."""
    return line.id.removeprefix(ID_PREFIX)


def fingerprint_of(row: Json) -> str:
    match row:
        case {"response": {"body": {"system_fingerprint": str(fingerprint)}}}:
            return fingerprint
    return ""


def token_counts(body: Json) -> tuple[int, int, int]:
    """An answer's prompt tokens, how many of those were cached, and its output tokens."""
    usage = body.get("usage") or {}
    prompt, output = (
        ("input_tokens", "output_tokens") if "input_tokens" in usage else ("prompt_tokens", "completion_tokens")
    )
    return usage.get(prompt, 0), (usage.get(f"{prompt}_details") or {}).get("cached_tokens", 0), usage.get(output, 0)


def _row(line: Line, response: Json | None, error: Json | None) -> Json:
    return {"id": line.id, "custom_id": orjson.loads(line.custom_id), "response": response, "error": error}


def _remove_what_varies(body: Json, row_id: str) -> None:
    """Times and counts of work are left out, or are 0 where OpenAI's schema requires them. Random ids are replaced."""
    for field in ("created", "created_at", "completed_at"):
        if body.get(field):
            body[field] = 0
    usage = body.get("usage") or {}
    usage.pop("prompt_tokens_details", None)
    if details := usage.get("input_tokens_details"):
        details["cached_tokens"] = 0
    for field in ("draft_tokens_proposed", "draft_tokens_accepted"):
        (usage.get("completion_tokens_details") or {}).pop(field, None)

    calls = [call for choice in body.get("choices", ()) for call in choice.get("message", {}).get("tool_calls") or ()]
    for place, item in enumerate([*calls, *body.get("output", ())]):
        for field in {"id", "call_id"} & item.keys():
            # The new id has the old one's form, since some chat templates accept no other.
            kind, underscore, random = item[field].rpartition("_")
            digits = hashlib.sha256(f"{row_id} {place} {field}".encode()).hexdigest()
            item[field] = kind + underscore + digits[: len(random)]
