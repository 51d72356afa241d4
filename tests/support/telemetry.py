"""The other end of a cluster's telemetry: an OTLP receiver, and readers of metrics, logs and the dashboard."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import httpx
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server
from prometheus_client.parser import text_string_to_metric_families

from support.by_hand import ByHand
from support.cluster import Process, free_port, wait_until

FILES = Path(__file__).parents[2] / "helm/kvbaton/files"
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "50"}


@dataclass(frozen=True)
class Span:
    name: str
    trace_id: str
    id: str
    parent: str
    state: str
    failed: bool
    nanoseconds: tuple
    attributes: dict
    resource: dict

    @property
    def title(self):
        return f"{self.resource['service.name']}: {self.name}"


class Collector(ExitStack):
    """Takes OTLP on both `grpc_port` and `http_port`. While `open` is clear, it leaves exporters waiting."""

    def __enter__(self):
        self.spans, self.headers, self.raw = [], [], b""
        self.open = threading.Event()
        self.open.set()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = otlp.ExportTraceServiceRequest.FromString(
                    self.rfile.read(int(self.headers["content-length"]))
                )
                if self.path == "/v1/traces":
                    collector.take(request, self.headers.items())
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        over_http = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=over_http.serve_forever, daemon=True).start()
        self.callback(over_http.shutdown)
        over_grpc = grpc.server(ThreadPoolExecutor(16))
        add_TraceServiceServicer_to_server(self, over_grpc)
        self.http_port, self.grpc_port = over_http.server_port, over_grpc.add_insecure_port("127.0.0.1:0")
        over_grpc.start()
        self.callback(over_grpc.stop, None)
        self.callback(self.open.set)
        return self

    def Export(self, request, context):
        self.take(request, context.invocation_metadata())
        return otlp.ExportTraceServiceResponse()

    def take(self, request, headers):
        self.open.wait()
        self.headers.append({name.lower(): value for name, value in headers})
        self.raw += request.SerializeToString()
        for group in request.resource_spans:
            for span in (span for scope in group.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                failed = span.status.code == span.status.STATUS_CODE_ERROR
                times = span.start_time_unix_nano, span.end_time_unix_nano
                notes = _plain(span.attributes), _plain(group.resource.attributes)
                self.spans.append(Span(span.name, *ids, span.trace_state, failed, times, *notes))

    def trace(self, trace_id, titles):
        """Waits until a trace has spans of all these titles, and returns its spans in the order of their starts."""

        def arrived():
            spans = sorted((span for span in self.spans if span.trace_id == trace_id), key=lambda s: s.nanoseconds)
            return all([span.title for span in spans].count(t) >= list(titles).count(t) for t in titles) and spans

        return wait_until(arrived, f"the spans {titles}")


def _plain(attributes):
    def plain(value):
        kind = value.WhichOneof("value")
        return [plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)

    return {each.key: plain(each.value) for each in attributes}


class Metrics:
    """One scrape, with no key. `metrics("name", label=value)` is the sum of the series that match."""

    def __init__(self, url):
        self.text = httpx.get(f"{url}/metrics", trust_env=False, timeout=60).raise_for_status().text
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]
        self.names = {sample.name for sample in self.samples}

    def __call__(self, name, **labels):
        found = [s.value for s in self.samples if s.name == f"kvbaton_{name}" and labels.items() <= s.labels.items()]
        assert found, f"there is no kvbaton_{name} with {labels}"
        return sum(found)


class Apart(ByHand):
    """Five processes as pods would have them, each with a metrics port. `metrics_urls` has those by name."""

    def __init__(self, model, config=None, env=None):
        super().__init__(model, config)
        self.metrics_urls, self._env = {}, env or {}

    def __enter__(self):
        super().__enter__()
        self.start("ctx-0")
        self.start("gen-0")
        self.wait_ready()
        return self

    def _run(self, name, process):
        port = free_port()
        self.metrics_urls[name] = f"http://127.0.0.1:{port}"
        super()._run(name, Process(*process.arguments, f"--metrics-port={port}", config=process.config, env=self._env))


def records(process):
    """The requests' records in a JSON log."""
    lines = [json.loads(line) for line in process.log.splitlines(keepends=True) if line[0] + line[-1] == "{\n"]
    return [line for line in lines if line["message"] == "request"]


def record(process, request_id):
    [found] = wait_until(lambda: [each for each in records(process) if each["request_id"] == request_id])
    return found


def dashboard_queries():
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", ())]
