"""One streamed answer, reduced to the times at which its parts arrived."""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

_SHOWN = ("content", "reasoning_content", "reasoning", "refusal", "tool_calls")
_LONGEST_CAUSE = 300


@dataclass
class TimedResponse:
    """The timing of one response. Times are in seconds since the load began."""

    due: float  # when it was to be sent. Latency counts from here, so a client that falls behind hides nothing.
    sent: float
    max_tokens: int
    chunks: list[float] = field(default_factory=list)  # the arrival time of each chunk that had tokens
    finished: float | None = None  # when the server said that the answer was whole
    ended: float = 0.0  # when the request ended, in any way
    prompt_tokens: int | None = None  # these three are the server's own counts
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    failure: str = ""

    def read(self, line: bytes, now: float) -> None:
        """Takes one line of server-sent events."""
        name, _, value = line.strip().partition(b":")
        if name == b"error":  # older releases of llama.cpp
            self.fail(f"error in the stream: {explain(value)}")
        elif name == b"data" and value.strip() == b"[DONE]":
            if self.finished is None and self.chunks:
                self.finished = now
        elif name == b"data" and value:
            try:
                event = json.loads(value)
                if event.get("error"):
                    self.fail(f"error in the stream: {explain(value)}")
                else:
                    self._take(event, now)
            except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
                self.fail(f"an event is not one of OpenAI's: {value.decode(errors='replace')}")

    def fail(self, cause: str) -> None:
        """Records the first cause of failure, as one printable line, since it may quote the server."""
        printable = "".join(c if c.isprintable() else " " for c in cause[:_LONGEST_CAUSE])
        self.failure = self.failure or " ".join(printable.split())

    def _take(self, event: dict[str, Any], now: float) -> None:
        if usage := event.get("usage"):
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            counts = (usage.get("prompt_tokens"), cached, usage.get("completion_tokens"))
            self.prompt_tokens, self.cached_tokens, self.completion_tokens = (
                None if count is None else int(count) for count in counts
            )
        for choice in event.get("choices") or ():
            delta, last = choice.get("delta") or {}, choice.get("finish_reason")
            if last in ("abort", "error"):
                self.fail(f"the answer ended with the finish_reason {last}")
            # An empty chunk counts as a token that has no text, unless it carries the role or the finish reason.
            if choice.get("text") or any(map(delta.get, _SHOWN)) or not (delta.get("role") or last):
                self.chunks.append(now)
            if last:
                self.finished = now

    # The rest is for an answer that has not failed.

    @property
    def tokens(self) -> int:
        return len(self.chunks) if self.completion_tokens is None else self.completion_tokens

    @property
    def first_token(self) -> float:
        return self._moments[0] - self.due

    @property
    def per_token(self) -> float | None:
        """The mean time per token after the first. It counts tokens and not chunks, since a chunk may hold several."""
        return (self._moments[-1] - self._moments[0]) / (self.tokens - 1) if self.tokens > 1 else None

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunks)]

    @property
    def longest_pause(self) -> float | None:
        return max(b - a for a, b in pairwise(self._moments)) if self.chunks and self.tokens > 1 else None

    @property
    def latency(self) -> float:
        return self._moments[-1] - self.due

    @property
    def _moments(self) -> list[float]:
        """The times of the chunks and of the finish, which counts because the last tokens may have had no text."""
        assert self.finished is not None
        return [*self.chunks, self.finished]


def explain(body: bytes) -> str:
    """The message in an error's body, wherever this server puts it."""
    text = body.decode(errors="replace")
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return text
    for key in ("error", "detail", "message"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return found if isinstance(found, str) else text
