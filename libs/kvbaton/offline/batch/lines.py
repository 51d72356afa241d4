"""The input file. Each line is a request, or else has a problem that its row will report."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import orjson

from kvbaton.offline.prefixes import prefix_key
from kvbaton.setup_error import SetupError

ID_PREFIX = "batch_req_kv"  # OpenAI's own ids go on with hexadecimal digits, so none of theirs begins like this
NOT_JSON = "invalid_json_line"
_ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


@dataclass(frozen=True)
class Line:
    number: int
    id: str  # the id of its row: a hash of all that decides the answer, by which a later run recognises the row
    custom_id: bytes = b"null"  # as JSON
    url: str = ""
    body: bytes = b""  # as it is sent, with a seed
    prefix_key: bytes = b""
    error_code: str = ""  # set if the line cannot be sent
    error_message: str = ""

    def refused(self, code: str, message: str) -> "Line":
        row_id = _row_id(self.number, self.custom_id, message)
        return replace(self, id=row_id, body=b"", prefix_key=b"", error_code=code, error_message=message)


def read_lines(path: Path, seed: int) -> Iterator[Line]:
    """Skips blank lines. `seed` is the batch's, from which a request that has no seed gets its own."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text in enumerate(file, 1):
                if text := text.lstrip("\ufeff").strip():  # files that were joined have a byte order mark each
                    yield parse_line(number, text.encode(errors="surrogateescape"), seed)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def parse_line(number: int, text: bytes, seed: int) -> Line:
    line = Line(number, "")
    try:
        record = orjson.loads(text.decode())
        orjson.dumps(record)  # orjson can read deeper nesting than it can write
    except UnicodeDecodeError:
        return line.refused(NOT_JSON, "the line is not UTF-8; save the file as UTF-8")
    except orjson.JSONDecodeError as error:
        return line.refused(NOT_JSON, f"the line is not JSON: {error.msg}, at column {error.colno}")
    except orjson.JSONEncodeError:
        return line.refused(NOT_JSON, "the line is nested too deeply")
    if not isinstance(record, dict):
        return line.refused(NOT_JSON, "the line should be one JSON object, with custom_id, method, url and body")

    custom_id = record.get("custom_id")
    if type(custom_id) not in (str, int) or custom_id == "":
        return line.refused("invalid_custom_id", "custom_id should be a string that names the request")
    line = replace(line, custom_id=orjson.dumps(custom_id))
    if problem := _problem(record):
        return line.refused(*problem)

    fields = record["body"]
    if fields.get("seed") is None:
        fields["seed"] = int(_digest(seed, line.custom_id)[:13], 16)  # 52 bits, which any reader of JSON keeps exact
    fields = _in_standard_order(fields)
    url, body = record["url"], orjson.dumps(fields)
    return replace(line, id=_row_id(line.custom_id, url, body), url=url, body=body, prefix_key=prefix_key(fields))


def _problem(record: dict[str, Any]) -> tuple[str, str] | None:
    """An error code and message if the line cannot be sent. The server checks the rest of the body."""
    if str(record.get("method") or "POST").upper() != "POST":
        return "invalid_method", "method should be POST"
    if record.get("url") not in _ENDPOINTS:
        return "invalid_url", f"url should be one of {', '.join(_ENDPOINTS)}"
    if not isinstance(record.get("body"), dict):
        return "invalid_body", "body should be a JSON object"
    if record["body"].get("stream") not in (None, False):
        return "invalid_body", "a batch cannot stream its answers; leave out stream"
    return None


def _in_standard_order(body: dict[str, Any]) -> dict[str, Any]:
    """Sorts the keys of the body and of its messages. Deeper ones stay, since a schema's order shapes the answer."""

    def by_key(value: Any) -> Any:
        return dict(sorted(value.items())) if isinstance(value, dict) else value

    return {
        name: list(map(by_key, value)) if name in ("messages", "input") and isinstance(value, list) else value
        for name, value in by_key(body).items()
    }


def _row_id(*parts: int | str | bytes) -> str:
    return ID_PREFIX + _digest(*parts)


def _digest(*parts: int | str | bytes) -> str:
    joined = b"\n".join(part if isinstance(part, bytes) else str(part).encode() for part in parts)
    return hashlib.blake2b(joined, digest_size=15).hexdigest()
