"""When tracing is on, where it sends, and how little a dead collector matters. Each case is a process of its own."""

import os
import subprocess
import sys

import pytest

from kvbaton.config import parse_config
from kvbaton.setup_error import SetupError
from support.cluster import free_port
from support.telemetry import Collector

PROGRAM = """
import sys
from kvbaton.runtime import process
from kvbaton.telemetry import tracing
from kvbaton.telemetry.service import with_telemetry

async def work():
    for _ in range(int(sys.argv[2])):
        tracing.root("work", {}).end()
    print("opentelemetry" in sys.modules)

def start():
    tracing.start("gen", "gen-0", sys.argv[1])
    return with_telemetry(work(), "gen-0", "127.0.0.1", None)

process.run("gen-0", start)
"""


def run(endpoint="", spans=1, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    env |= {f"OTEL_{name}": value for name, value in variables.items()}
    command = [sys.executable, "-c", PROGRAM, endpoint, str(spans)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@pytest.fixture
def collector():
    with Collector() as running:
        running.over_http, running.over_grpc = (f"http://127.0.0.1:{p}" for p in (running.http_port, running.grpc_port))
        yield running


def test_unless_it_is_asked_for_the_sdk_is_not_imported(collector):
    assert run(SERVICE_NAME="alone").stdout == "False\n"
    assert run(collector.over_grpc, SDK_DISABLED="TRUE").stdout == "False\n"
    assert run(EXPORTER_OTLP_ENDPOINT=collector.over_grpc, TRACES_EXPORTER="none").stdout == "False\n"


def test_the_last_spans_go_out_as_the_process_ends(collector):
    def sent():  # on a busy machine, the flush may run out of time
        run(EXPORTER_OTLP_TRACES_ENDPOINT=f"{collector.over_http}/v1/traces", SERVICE_NAME="theirs")
        return collector.spans

    assert any(sent() for _ in range(5))
    assert (collector.spans[0].title, collector.spans[0].resource["kvbaton.process"]) == ("theirs: work", "gen-0")


def test_the_sampler_is_honoured(collector):
    assert run(collector.over_grpc, TRACES_SAMPLER="always_off").stdout == "True\n"
    assert not collector.spans


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
@pytest.mark.parametrize("state", ["absent", "hung"])
def test_a_dead_collector_costs_one_line_and_no_wait(collector, protocol, state):
    collector.open.clear()
    hung = collector.over_grpc if protocol == "grpc" else collector.over_http
    endpoint = hung if state == "hung" else f"http://127.0.0.1:{free_port()}"
    patience = {"EXPORTER_OTLP_TIMEOUT": "3600", "BSP_MAX_QUEUE_SIZE": "8", "BSP_MAX_EXPORT_BATCH_SIZE": "4"}
    done = run(endpoint, 100 if state == "absent" else 1, EXPORTER_OTLP_PROTOCOL=protocol, **patience)
    assert done.returncode == 0
    assert len(done.stderr.splitlines()) == done.stderr.count("WARNING gen-0         tracing: ") == (state == "absent")


@pytest.mark.parametrize(
    ("variable", "value"), [("EXPORTER_OTLP_PROTOCOL", "http/json"), ("TRACES_EXPORTER", "zipkin")]
)
def test_what_is_not_supported_is_refused(collector, variable, value):
    done = run(collector.over_grpc, **{variable: value})
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and f"OTEL_{variable} should be" in line and value in line


def test_an_endpoint_needs_a_scheme():
    with pytest.raises(SetupError, match=r"otlp_traces_endpoint: should be a URL"):
        parse_config({"otlp_config": {"otlp_traces_endpoint": "jaeger:4317"}})
