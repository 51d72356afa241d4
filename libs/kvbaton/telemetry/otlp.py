"""Spans that are recorded, and sent to a collector by the OpenTelemetry SDK from a thread of its own."""

import logging
import threading
import time

from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvbaton.setup_error import SetupError
from kvbaton.telemetry.otlp_settings import otlp_setting
from kvbaton.telemetry.span import Attributes, Carrier, Kind, Span

log = logging.getLogger(__name__)

_FLUSH_S = 0.5  # the most that a collector can add to a process's exit
_WARN_EVERY_S = 300.0
_W3C = TraceContextTextMapPropagator()


class Tracer:
    def __init__(self, service: str, process: str, endpoint: str) -> None:
        self._warnings = _SdkWarnings()
        library = logging.getLogger("opentelemetry")
        library.handlers, library.propagate = [self._warnings], False
        logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # it would quote a caller's bad headers

        ours = {"service.name": f"kvbaton-{service}", "kvbaton.process": process}
        resource = Resource.create(ours | dict(OTELResourceDetector().detect().attributes))
        try:
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        except ValueError as error:
            raise SetupError(f"cannot start tracing with these OTEL_* variables: {error}") from None
        self._tracer = self._provider.get_tracer("kvbaton")

    def begin(self, name: str, parent: Carrier, kind: Kind) -> Span:
        begun = self._tracer.start_span(name, _W3C.extract(parent), trace.SpanKind[kind.upper()])
        return _Recorded(self._tracer, begun)

    def flush(self) -> None:
        """The SDK's own flush would wait through all its retries. This one gives up at the first failure."""
        over = self._warnings.heard
        over.clear()

        def send() -> None:
            self._provider.force_flush()
            over.set()

        if not self._warnings.recent:
            threading.Thread(target=send, daemon=True).start()
            over.wait(_FLUSH_S)


def _exporter(endpoint: str) -> SpanExporter:
    """The exporters read the other variables: headers, certificates, compression and the time-out."""
    over_http = (endpoint or otlp_setting("ENDPOINT")).rstrip("/").endswith(("/v1/traces", ":4318"))
    protocol = otlp_setting("PROTOCOL").strip().lower() or ("http/protobuf" if over_http else "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

        return OverGrpc(endpoint or None, insecure=endpoint.startswith("grpc://") or None)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp

        has_no_path = endpoint.rstrip("/").count("/") == 2
        return OverHttp(endpoint.rstrip("/") + "/v1/traces" if has_no_path else endpoint or None)
    raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL should be grpc or http/protobuf, not {protocol!r}")


class _SdkWarnings(logging.Handler):
    """Passes on few of the SDK's warnings: without a collector, it has one for each retry and each dropped span."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.heard = threading.Event()
        self._last_heard = self._last_shown = float("-inf")

    @property
    def recent(self) -> bool:
        return time.monotonic() - self._last_heard < 10  # seconds, which the SDK spends on a batch by default

    def emit(self, record: logging.LogRecord) -> None:
        self._last_heard = time.monotonic()
        if self._last_heard - self._last_shown >= _WARN_EVERY_S:
            self._last_shown = self._last_heard
            log.warning("tracing: %s", record.getMessage())
        self.heard.set()


class _Recorded(Span):
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span)

    def carrier(self) -> Carrier:
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, self._context)
        return carrier

    def child(self, name: str, kind: Kind = "internal") -> Span:
        return _Recorded(self._tracer, self._tracer.start_span(name, self._context, trace.SpanKind[kind.upper()]))

    def rename(self, name: str) -> None:
        self._span.update_name(name)

    def note(self, attributes: Attributes) -> None:
        self._span.set_attributes({key: value for key, value in attributes.items() if value is not None})

    def fail(self, kind: str, message: str) -> None:
        self._span.set_attribute("error.type", kind)
        self._span.set_status(trace.StatusCode.ERROR, message)

    def end(self) -> None:
        self._span.end()
