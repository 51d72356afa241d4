"""A cluster that places prefills and cuts steps by the clock gives the same bits, and says what it has decided."""

import secrets
from pathlib import Path

import pytest

from kvbaton.cli.verify import verify
from support.answers import ask, cold_ids, mixed_requests, one_by_one, together, total
from support.cluster import SELF_TUNING, Cluster, wait_until
from support.telemetry import PROMPTLY, Collector, Metrics, record

MANUAL = (Path(__file__).parents[2] / "docs/observability.md").read_text()


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def at_leisure(tiny, collector):
    """Under these targets every prompt is short, on any machine."""
    config = SELF_TUNING | {
        "latency_targets": {"tpot_ms": 10**8},
        "otlp_config": {"otlp_traces_endpoint": f"grpc://127.0.0.1:{collector.grpc_port}"},
    }
    with Cluster(tiny, config, PROMPTLY | {"KVBATON_LOG_FORMAT": "json"}) as cluster:
        assert placed(cluster, cold_ids(9, 0))[1]["prefill"] == ["ctx:unmeasured"]
        wait_until(lambda: placed(cluster, cold_ids(9, 0))[1]["prefill"] == ["gen:short"], "ctx's costs to be known")
        yield cluster


def placed(cluster, prompt, **fields):
    """The reply, and the router's record of it."""
    name = secrets.token_hex(16)
    cluster.http.headers.update({"traceparent": f"00-{name}-{name[:16]}-01", "x-request-id": name})
    return ask(cluster, prompt, ignore_eos=True, **fields), record(cluster, name)


@pytest.mark.parametrize(
    "targets", [None, {"ttft_ms": 1, "tpot_ms": 1, "max_pause_ms": 1}], ids=["default", "hopeless"]
)
def test_no_answer_depends_on_the_targets(tiny, tiny_plain, targets):
    requests = mixed_requests(24, "self-tuning", longest=400)
    with Cluster(tiny, SELF_TUNING | {"latency_targets": targets}) as cluster:
        cold, warm = together(cluster, requests), together(cluster, requests)
        assert cold == warm == one_by_one(tiny_plain, requests)
        assert total(cluster, "kv_bytes_received") > 0 == total(cluster, "handoffs_failed")
        cluster.wait_clean()


@pytest.mark.parametrize("first_splits", [False, True])
def test_whoever_prefills_counts_only_what_it_had_cached(at_leisure, tiny_plain, first_splits):
    prompt = cold_ids(70, 0)
    first, said = placed(at_leisure, prompt, always_split=first_splits)
    assert said["prefill"] == ["ctx:requested" if first_splits else "gen:short"]
    again, said = placed(at_leisure, prompt)
    assert said["workers"] == ["gen-0"]
    assert (first.cached, again.cached) == (0, 69)
    assert first == again == ask(tiny_plain, prompt, ignore_eos=True)


def test_the_decision_is_in_the_trace_and_the_metrics(at_leisure, collector):
    def scrape():
        return wait_until(lambda: (found := Metrics(at_leisure.url))("process_up") == 5 and found)

    before, (_, said), after = scrape(), placed(at_leisure, cold_ids(40, 0)), scrape()
    labels = {"place": "gen", "reason": "short"}
    assert after("prefills_total", **labels) - before("prefills_total", **labels) == 1
    assert after("tpot_target_seconds", role="gen") == after("max_pause_target_seconds", role="gen") / 4 == 10**5
    assert after("decode_step_seconds", role="gen") > 0 < after("prompt_token_seconds", role="ctx")

    spans = collector.trace(said["trace_id"], ["kvbaton-router: attempt", "kvbaton-gen: prefill"])
    [noted] = [span.attributes for span in spans if span.name == "attempt"]
    assert {key: noted[f"kvbaton.prefill.{key}"] for key in labels} == labels
    assert noted["kvbaton.prefill.ctx_seconds"] > 0 < noted["kvbaton.prefill.gen_seconds"]
    assert [key for key in noted if f"`{key}`" not in MANUAL] == []


def test_verify_crosses_the_split_that_other_requests_would_skip(at_leisure):
    moved = total(at_leisure, "kv_bytes_received")
    assert verify(at_leisure.url, crowd=0, max_tokens=4)
    assert total(at_leisure, "kv_bytes_received") > moved
