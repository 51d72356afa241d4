"""The log's two layouts, and counts that no healthy cluster makes on demand."""

import asyncio
import json
import logging
import sys

import pytest
from grpc import StatusCode
from prometheus_client import REGISTRY

from kvbaton.errors import RequestError
from kvbaton.runtime import logs
from kvbaton.setup_error import SetupError
from kvbaton.telemetry.metrics import TokenHistogram
from kvbaton.v1.handoff_pb2 import Handoff
from kvbaton.v1.transfer_pb2 import PullRequest
from kvbaton_ctx.lease import Lease
from kvbaton_router.dispatch.request_log import RequestLog
from kvbaton_sidecar.telemetry import measured

ODD = 'two words\n12:00:00 INFO outcome="completed" \x1b[2J\u2028%s {0} \ud800'


def value(name, **labels):
    return REGISTRY.get_sample_value(f"kvbaton_{name}", labels)


def entry(**more):
    return logging.makeLogRecord({"msg": "request", "levelname": "INFO", "fields": {"param": ODD, "n": 2}} | more)


def test_a_value_stays_one_word_of_one_line():
    line = logs._Text("router").format(entry(fields={"workers": ["ctx-0", "gen-0"], "param": ODD}))
    start, _, word = line.partition(" param=")
    assert start.endswith("router        request workers=ctx-0,gen-0")
    assert json.loads(word) == ODD and line.isascii() and line.isprintable()


def test_a_json_line_holds_its_fields_and_its_traceback():
    try:
        raise ValueError("a bug")
    except ValueError:
        [line] = logs._Json("gen-0").format(entry(exc_info=sys.exc_info())).splitlines()
    said = json.loads(line)
    assert (said["level"], said["process"], said["param"], said["n"]) == ("info", "gen-0", ODD, 2)
    assert said["traceback"].endswith("ValueError: a bug") and said["time"].endswith("+00:00")


def test_an_unknown_layout_is_refused(monkeypatch):
    monkeypatch.setenv("KVBATON_LOG_FORMAT", "xml")
    with pytest.raises(SetupError, match="KVBATON_LOG_FORMAT should be text or json, not 'xml'"):
        logs.start_logging("router")


@pytest.mark.parametrize(
    ("status", "outcome", "quoted"),
    [
        (StatusCode.INVALID_ARGUMENT, "refused", False),
        (StatusCode.RESOURCE_EXHAUSTED, "overloaded", True),
        (StatusCode.DEADLINE_EXCEEDED, "failed", True),
        (StatusCode.UNAVAILABLE, "failed", True),
    ],
)
def test_an_error_s_message_is_logged_unless_it_may_quote_the_request(caplog, status, outcome, quoted):
    before, trace_id = value("requests_total", api="http", outcome=outcome), "ab" * 16
    with (
        caplog.at_level("INFO"),
        RequestLog("id", "http", {"traceparent": f"00-{trace_id}-{'cd' * 8}-01"}) as request_log,
    ):
        request_log.failed(RequestError(status, "why"))
    [fields] = [each.fields for each in caplog.records]
    assert (fields["outcome"], fields["trace_id"], "error" in fields) == (outcome, trace_id, quoted)
    assert value("requests_total", api="http", outcome=outcome) == before + 1


def test_tokens_that_come_together_share_their_wait():
    histogram = TokenHistogram("kvbaton_test_seconds", "", (0.25, 1.0))
    histogram.share(1.0, 4)
    histogram.share(2.0, 1)
    assert [value("test_seconds_bucket", le=bound) for bound in ("0.25", "1.0", "+Inf")] == [4, 4, 5]
    assert (value("test_seconds_sum"), value("test_seconds_count")) == (3, 5)
    REGISTRY.unregister(histogram)


async def test_a_lease_that_nobody_renews_counts_as_expired():
    held, expired, freed = value("leases"), value("leases_ended_total", outcome="expired"), asyncio.Queue()
    Lease(0.01, freed.put_nowait, None, {}).hand_off("a table", Handoff())
    assert value("leases") == held + 1
    await freed.get()
    assert (value("leases"), value("leases_ended_total", outcome="expired")) == (held, expired + 1)


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        (StatusCode.DEADLINE_EXCEEDED, "timeout"),
        (StatusCode.PERMISSION_DENIED, "lease_ended"),
        (StatusCode.UNAVAILABLE, "error"),
    ],
)
async def test_a_failed_pull_counts_by_its_reason(status, reason):
    async def pull(request):
        raise RequestError(status, "it broke")

    before = value("transfer_failures_total", reason=reason)
    with pytest.raises(RequestError):
        await measured(pull, PullRequest(lengths=[64]))
    assert value("transfer_failures_total", reason=reason) == before + 1
