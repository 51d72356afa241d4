"""The interface of a span, which needs no OpenTelemetry. otlp.py has the spans that are recorded."""

from collections.abc import Mapping
from typing import Any, Literal

Carrier = Mapping[str, str]  # W3C's traceparent and tracestate: how a span is named to another process
Attributes = Mapping[str, Any]
Kind = Literal["internal", "server", "client"]


class Span:
    """The base class records nothing, and serves when tracing is off."""

    def carrier(self) -> Carrier:
        return {}

    def child(self, name: str, kind: Kind = "internal") -> "Span":
        return self

    def rename(self, name: str) -> None:
        pass

    def note(self, attributes: Attributes) -> None:
        """Sets the attributes whose values are not None."""

    def fail(self, kind: str, message: str) -> None:
        pass

    def end(self) -> None:
        pass


NO_SPAN = Span()
