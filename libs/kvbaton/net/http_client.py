"""A client of the router's HTTP API, for the commands. Every failure is a SetupError."""

import json
import socket
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kvbaton.net.credentials import API_KEY, Keys, Tls, client_tls
from kvbaton.setup_error import SetupError

_GET_TIMEOUT_S = 10.0
_POST_TIMEOUT_S = 600.0


class Api:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        """`url` may be OpenAI's base URL, or just host:port. The key defaults to the one that the environment sets."""
        if "@" in url:  # errors and reports would repeat it
            raise SetupError(f"--url may not hold a user or password; give a key in {API_KEY}")
        tls = client_tls()
        self.url = (url if "://" in url else f"{'https' if tls else 'http'}://{url}").rstrip("/").removesuffix("/v1")
        self.tls = (tls or Tls()).context() if self.url.lower().startswith("https:") else None
        keys = Keys([api_key]) if api_key else Keys.read(API_KEY)
        self.headers = {"Content-Type": "application/json", **dict(keys.headers)}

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
            with closing(self._connect(url.netloc, _POST_TIMEOUT_S if body else _GET_TIMEOUT_S)) as connection:
                connection.request(
                    "POST" if body else "GET", url.path, json.dumps(body) if body else None, self.headers
                )
                response = connection.getresponse()
                if response.status == 401:
                    raise SetupError(f"{self.url} needs one of its API keys: set {API_KEY} or {API_KEY}_FILE")
                if response.status != 200:
                    raise SetupError(f"{self.url}{path} answered {response.status}: {_reason(response)}")
                yield response
        except json.JSONDecodeError:
            raise SetupError(f"{self.url}{path} did not answer in JSON; is --url a kvbaton router?") from None
        except ssl.SSLError as error:
            hint = "see KVBATON_TLS_CA and KVBATON_TLS_CLIENT_CERT"
            raise SetupError(f"TLS with {self.url} failed ({error.strerror}); {hint}") from None
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise SetupError(f"no answer from {self.url} ({cause}); start `kvbaton serve`, or give --url") from None

    def _connect(self, address: str, timeout: float) -> HTTPConnection:
        if self.tls:
            return HTTPSConnection(address, timeout=timeout, context=self.tls)
        return HTTPConnection(address, timeout=timeout)


class LocalApi(Api):
    """The API of a router that `serve` started, at its private socket. `serve` may hold no client certificate."""

    def __init__(self, path: Path) -> None:
        super().__init__("http://localhost")
        self._path = path

    def _connect(self, address: str, timeout: float) -> HTTPConnection:
        connection = HTTPConnection(address)
        with socket.socket(socket.AF_UNIX) as attempt:
            attempt.settimeout(timeout)
            attempt.connect(str(self._path))
            connection.sock = attempt.dup()
        return connection


def _reason(response: HTTPResponse) -> str:
    try:
        return str(json.load(response)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return response.reason
