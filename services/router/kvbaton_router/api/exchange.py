"""What each HTTP API implements: a reader of its requests and a writer of its answers, around the one pipeline."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import orjson

from kvbaton.errors import RequestError
from kvbaton.text.vocabulary import Vocabulary
from kvbaton_router.output.deltas import Delta
from kvbaton_router.pipeline import Generation
from kvbaton_router.request import ChatRequest, CompletionRequest

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"  # how OpenAI's streams end


class Exchange(ABC):
    """One request and its answer. The constructor parses the body on a thread, and the rest runs on the event loop.

    A stream is `opening`, the `events` of each delta, and `closing`. At any point, `failure` may end it instead.
    """

    # What this API calls the fields of the pipeline's request, where that differs.
    field_names: ClassVar[Mapping[str, str]] = {}

    def __init__(self, body: Any, request_id: str, vocabulary: Vocabulary) -> None:
        self._request_id = request_id
        self._vocabulary = vocabulary
        self.request = self._read(body)

    @abstractmethod
    def _read(self, body: Any) -> ChatRequest | CompletionRequest: ...

    def begin(self, generation: Generation) -> None:
        """Called once workers have accepted the request."""
        self._generation = generation

    @abstractmethod
    async def whole(self, choices: Iterable[Delta]) -> bytes:
        """The body of an answer that is not streamed."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    async def events(self, delta: Delta) -> bytes:
        """The server-sent events for a delta. Empty if it has nothing to show yet."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """An event that tells clients that a silent stream is alive, and changes nothing in the answer."""

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: RequestError) -> bytes: ...

    def refuses_in_stream(self, error: RequestError) -> bool:
        """Whether a client that asked for a stream expects this refusal as events, and not as an HTTP status."""
        return False


@contextmanager
def renaming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Makes an error name the field that the client sent, and not the one that it was read into."""
    try:
        yield
    except RequestError as error:
        if name := names.get(re.split(r"[.\[]", error.param)[0]):
            if error.message.startswith(error.param):
                error.message = name + error.message.removeprefix(error.param)
            error.param = name
        raise


def named_event(kind: str, **fields: Any) -> bytes:
    """A server-sent event that has its type both as its name and in its data."""
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), orjson.dumps({"type": kind, **fields}))
