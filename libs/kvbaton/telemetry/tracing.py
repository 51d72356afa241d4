"""Begins spans. Unless tracing is asked for they do nothing, and OpenTelemetry is not imported."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from kvbaton.setup_error import SetupError
from kvbaton.telemetry.otlp_settings import otlp_setting
from kvbaton.telemetry.span import NO_SPAN, Carrier, Span

if TYPE_CHECKING:
    from kvbaton.telemetry.otlp import Tracer

configured_endpoint = ""  # from `otlp_config`; a worker passes it on to its sidecars
_identity = ("", "")  # the service and the process
_tracer: "Tracer | None" = None
_current: ContextVar[Carrier] = ContextVar("span")


def start(service: str, process: str, endpoint: str | None = None) -> None:
    global _identity
    _identity = service, process
    send_to(endpoint or "")


def send_to(endpoint: str) -> None:
    """Turns tracing on if `endpoint` asks for it or, failing that, the environment does."""
    global _tracer, configured_endpoint
    if _tracer and endpoint in ("", configured_endpoint):
        return
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return
    if exporter not in ("", "otlp"):
        raise SetupError(f"OTEL_TRACES_EXPORTER should be otlp or none, not {exporter!r}")
    if endpoint or exporter or otlp_setting("ENDPOINT"):
        from kvbaton.telemetry.otlp import Tracer

        _tracer, configured_endpoint = Tracer(*_identity, endpoint), endpoint


def flush() -> None:
    if _tracer:
        _tracer.flush()


def root(name: str, caller: Carrier) -> Span:
    """The span of a whole request, in its caller's trace or in a new one."""
    return _tracer.begin(name, caller, "server") if _tracer else NO_SPAN


def begin(name: str, parent: Carrier) -> Span:
    """Begins a span under `parent`, which is in another process. If there is no parent, nothing is recorded."""
    return _tracer.begin(name, parent, "internal") if _tracer and parent else NO_SPAN


@contextmanager
def span(name: str, parent: Carrier) -> Iterator[Span]:
    """Like `begin`, for the length of a `with` block. Inside the block, `carrier()` refers to this span.

    An exception marks the span as failed, with its type. Its message is left out, since it may quote the request.
    """
    begun = begin(name, parent)
    token = _current.set(begun.carrier())
    try:
        yield begun
    except Exception as error:
        begun.fail(type(error).__name__, "")
        raise
    finally:
        _current.reset(token)
        begun.end()


def carrier() -> Carrier:
    return _current.get({})
