"""The span and the metrics of each pull."""

from collections.abc import Awaitable, Callable
from time import monotonic

from grpc import StatusCode
from prometheus_client import Counter, Histogram

from kvbaton.errors import RequestError
from kvbaton.telemetry import tracing
from kvbaton.telemetry.metrics import SECONDS
from kvbaton.v1.transfer_pb2 import PullRequest, PullResponse, Transport

# It is normal for a lease to end during a pull when a client hangs up, so that has its own label. The default is
# "error".
_REASONS = {StatusCode.PERMISSION_DENIED: "lease_ended", StatusCode.DEADLINE_EXCEEDED: "timeout"}
_TRANSPORTS = {number: name.removeprefix("TRANSPORT_").lower() for name, number in Transport.items() if number}

_BYTES = Counter("kvbaton_transfer_bytes", "KV pulled into this pool.", ["transport"])
_DURATION = Histogram("kvbaton_transfer_duration_seconds", "A pull that succeeded.", ["transport"], buckets=SECONDS)
_FAILURES = Counter("kvbaton_transfer_failures", "Pulls that failed.", ["reason"])

# Start each series at 0, since Prometheus sees no increase in one that first appears at 1.
for _transport in _TRANSPORTS.values():
    _BYTES.labels(_transport)
    _DURATION.labels(_transport)
for _reason in (*_REASONS.values(), "error"):
    _FAILURES.labels(_reason)


async def measured(pull: Callable[[PullRequest], Awaitable[PullResponse]], request: PullRequest) -> PullResponse:
    began, size = monotonic(), sum(request.lengths)
    with tracing.span("transfer", request.trace) as span:
        span.note(
            {
                "kvbaton.transfer.source": request.source.address,
                "kvbaton.transfer.bytes": size,
                "kvbaton.transfer.ranges": len(request.lengths),
            }
        )
        try:
            response = await pull(request)
        except RequestError as error:
            reason = _REASONS.get(error.status, "error")
            _FAILURES.labels(reason).inc()
            span.note({"kvbaton.transfer.failure": reason})
            raise
        transport = _TRANSPORTS[response.transport]
        span.note({"kvbaton.transfer.transport": transport})
    _BYTES.labels(transport).inc(size)
    _DURATION.labels(transport).observe(monotonic() - began)
    return response
