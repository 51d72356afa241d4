"""The router's HTTP API, as the commands use it. Every failure is a SetupError."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from kvbaton.setup_error import SetupError

_GET_TIMEOUT_S = 10.0
_POST_TIMEOUT_S = 600.0


class Api:
    def __init__(self, url: str) -> None:
        """`url` may be OpenAI's base URL, or just host:port."""
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")

    def get(self, path: str) -> Any:
        with self._call(path) as response:
            return json.load(response)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        with self._call(path, body) as response:
            return json.load(response)

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        with self._call(path, body | {"stream": True}) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    event = json.loads(line.removeprefix(b"data:"))
                    if "error" in event:
                        raise SetupError(event["error"]["message"])
                    yield event
        raise SetupError(f"{self.url} hung up in the middle of an answer")

    def model(self) -> dict[str, Any]:
        """The first entry of /v1/models."""
        first: dict[str, Any] = self.get("/v1/models")["data"][0]
        return first

    @contextmanager
    def _call(self, path: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        try:
            url = urlsplit(self.url + path)
            connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
            with closing(connect(url.netloc, timeout=_POST_TIMEOUT_S if body else _GET_TIMEOUT_S)) as connection:
                if body:
                    connection.request("POST", url.path, json.dumps(body), {"Content-Type": "application/json"})
                else:
                    connection.request("GET", url.path)
                response = connection.getresponse()
                if response.status != 200:
                    raise SetupError(f"{self.url}{path} answered {response.status}: {_reason(response)}")
                yield response
        except json.JSONDecodeError:
            raise SetupError(f"{self.url}{path} did not answer in JSON; is --url a kvbaton router?") from None
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise SetupError(f"no answer from {self.url} ({cause}); start `kvbaton serve`, or give --url") from None


def _reason(response: HTTPResponse) -> str:
    try:
        return str(json.load(response)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return response.reason
