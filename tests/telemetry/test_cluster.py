"""What real clusters tell a real collector, a scraper and their logs.

One runs under `kvbaton serve`, in `context_first`, with API keys, and sends OTLP over gRPC by `otlp_config`. The other
runs role by role, in `generation_first`, and sends it over HTTP by the environment.
"""

import re
import secrets
import time

import grpc
import psutil
import pytest
import yaml
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv.attributes.http_attributes import HTTP_ROUTE

from kvbaton.runtime.launch import socket_path
from kvbaton.v1.inference_pb2 import GenerateRequest
from kvbaton.v1.inference_pb2_grpc import InferenceServiceStub
from support import manual
from support.answers import FOUR_LETTERS, ask, body, cold_ids, fold, ids, stream
from support.cluster import Cluster, Process, free_port, run_kvbaton, wait_until
from support.telemetry import FILES, PROMPTLY, Apart, Collector, Metrics, dashboard_queries, record, records
from support.traps import frozen

KEY = "of-the-telemetry-tests"
CALLER = "00f067aa0ba902b7"
CONFIG = {
    "served_model_name": "tiny",
    "max_num_tokens": 32,
    "speculative_config": {"decoding_type": "NGram", "adaptive": False},
}
PHASES = ("prepare", "route", "queue", "prefill", "handoff", "decode", "failover")
ROOT = "kvbaton-router: text_completion tiny"
PARENTS = {
    "kvbaton-router: prepare": ROOT,
    "kvbaton-router: route": ROOT,
    "kvbaton-router: attempt": ROOT,
    "kvbaton-ctx: queue": "kvbaton-router: attempt",
    "kvbaton-ctx: prefill": "kvbaton-router: attempt",
    "kvbaton-ctx: lease": "kvbaton-router: attempt",
    "kvbaton-gen: handoff": "kvbaton-router: attempt",
    "kvbaton-gen: queue": "kvbaton-router: attempt",
    "kvbaton-sidecar: transfer": "kvbaton-gen: handoff",
    "kvbaton-gen: decode": "kvbaton-router: attempt",
}
MANUAL = manual.text("docs/observability.md") + manual.text("docs/troubleshooting.md")


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def served(tiny, collector, session_traps):
    config = CONFIG | {"otlp_config": {"otlp_traces_endpoint": f"grpc://127.0.0.1:{collector.grpc_port}"}}
    env = PROMPTLY | session_traps.env | {"KVBATON_API_KEY": KEY, "KVBATON_LOG_FORMAT": "json"}
    with Cluster(tiny, config, env) as cluster:
        cluster.http.headers["authorization"] = f"Bearer {KEY}"
        yield cluster


@pytest.fixture(scope="module")
def apart(tiny, collector):
    env = PROMPTLY | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.http_port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=us",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
    }
    with Apart(tiny, CONFIG | {"schedule_style": "generation_first"}, env) as cluster:
        yield cluster


def call(cluster, flags="01"):
    """From now on, its HTTP requests are in a new trace, whose id is also their own."""
    name = secrets.token_hex(16)
    cluster.http.headers.update({"traceparent": f"00-{name}-{CALLER}-{flags}", "x-request-id": name})
    return name


def generate(cluster, metadata, **fields):
    with grpc.insecure_channel(cluster.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield from InferenceServiceStub(channel).Generate(GenerateRequest(**fields), metadata=list(metadata.items()))


def scrape(cluster):
    """Of a quiet cluster, and whole: on a busy machine, a process may miss a scrape."""

    def whole():
        metrics = Metrics(cluster.url)
        return metrics("process_up") == 5 and not metrics("requests_in_flight") and metrics

    return wait_until(whole, "every process to answer")


def growth(cluster):
    before = scrape(cluster)

    def since():
        after = scrape(cluster)
        return lambda name, **labels: after(name, **labels) - before(name, **labels)

    return since


def test_the_metrics_and_the_trace_say_where_a_prompts_kv_came_from(served, collector):
    served.wait_clean()
    prompt, fields = cold_ids(20, "origins"), {"max_tokens": 50, "temperature": 0, "ignore_eos": True}
    (answer,) = generate(served, {"authorization": f"Bearer {KEY}"}, tokens=prompt, **fields)
    since, name = growth(served), call(served)
    ask(served, [*prompt, *answer.choices[0].token_ids, *ids(5, "question")])
    expected = {"local": 20, "peer": 49, "host": 0, "disk": 0, "computed": 6}

    grown = since()
    assert {origin: grown("prompt_kv_tokens_total", origin=origin) for origin in expected} == expected
    spans = collector.trace(name, [ROOT, *PARENTS, "kvbaton-ctx: fetch"])
    by_title = {span.title: span for span in spans}
    prefill, fetch = (by_title[f"kvbaton-ctx: {each}"].attributes for each in ("prefill", "fetch"))
    assert {origin: prefill[f"kvbaton.kv_tokens.{origin}"] for origin in expected} == expected
    assert fetch == {"kvbaton.fetch.origin": "peer", "kvbaton.fetch.tokens": 49}


@pytest.mark.parametrize("which", ["served", "apart"])
def test_a_request_is_one_trace_across_the_four_services(request, which, collector):
    cluster = request.getfixturevalue(which)
    prompt, fields = ids(100, which), {"max_tokens": 40, "seed": 2**64 - 1, "logit_bias": FOUR_LETTERS}
    ask(cluster, prompt[:20])
    received, name = cluster.worker("gen-0")["kv_bytes_received"], call(cluster)
    cluster.http.headers["tracestate"] = "vendor=theirs"
    reply = ask(cluster, prompt, **fields)
    spans = collector.trace(name, [ROOT, *PARENTS])

    by_id, by_title = {span.id: span for span in spans}, {span.title: span for span in spans}
    assert by_title[ROOT].parent == CALLER
    assert {(span.title, by_id[span.parent].title) for span in spans if span.title != ROOT} == set(PARENTS.items())
    transfers = [span.attributes for span in spans if span.name == "transfer"]
    assert len(spans) - len(transfers) == len(PARENTS) and len(transfers) <= 3  # one for a chunk, and none for a token
    assert {(span.failed, span.state) for span in spans} == {(False, "vendor=theirs")}

    gen = cluster.worker("gen-0")
    assert sum(each["kvbaton.transfer.bytes"] for each in transfers) == gen["kv_bytes_received"] - received > 0
    assert {each["kvbaton.transfer.transport"] for each in transfers} == {gen["transport"]}
    assert by_title["kvbaton-ctx: prefill"].attributes["kvbaton.cached_tokens"] == reply.cached == 20
    assert by_title["kvbaton-ctx: lease"].attributes["kvbaton.lease.outcome"] == "released"
    assert by_title["kvbaton-gen: decode"].attributes["kvbaton.draft_tokens.accepted"] == reply.accepted > 0
    placed = {"kvbaton.gen.address": gen["address"], "kvbaton.prefill.place": "ctx"}
    assert placed.items() <= by_title["kvbaton-router: attempt"].attributes.items()
    expected = {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": "tiny",
        "gen_ai.request.seed": -1,
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.cache_read.input_tokens": 20,
        "gen_ai.usage.output_tokens": 40,
        "kvbaton.draft_tokens.proposed": reply.proposed,
        "kvbaton.request.id": name,
    }
    assert expected.items() <= by_title[ROOT].attributes.items()

    keys = {key for span in spans for key in span.attributes}
    conventions = {value for key, value in vars(gen_ai_attributes).items() if key.startswith("GEN_AI_")}
    assert {key for key in keys if not key.startswith("kvbaton.")} <= conventions | {HTTP_ROUTE}
    assert [key for key in keys if f"`{key}`" not in MANUAL] == []

    call(cluster)
    again = ask(cluster, prompt, **fields)
    assert (again, again.cached) == (reply, 99)  # a trace is no part of an answer, or of a cache's key


def test_the_standard_variables_are_honoured(apart, collector):
    name = call(apart)
    ask(apart, ids(40, "variables"))
    assert {span.resource["deployment.environment.name"] for span in collector.trace(name, PARENTS)} == {"test"}
    assert {headers.get("x-tenant") for headers in collector.headers if "host" in headers} == {"us"}


def test_a_grpc_caller_is_traced_and_its_words_are_not(served, collector):
    name, words = secrets.token_hex(16), "a private question"
    metadata = {"traceparent": f"00-{name}-{CALLER}-01", "x-request-id": name, "authorization": f"Bearer {KEY}"}
    fields = {"messages": [{"role": "user", "content": words}], "stop": [words], "cache_salt": words, "max_tokens": 4}
    [response] = generate(served, metadata, grammar={"regex": f"{words}[a-z]+"}, **fields)
    spans = collector.trace(name, ["kvbaton-router: chat tiny", "kvbaton-ctx: grammar", "kvbaton-gen: decode"])
    assert spans[0].parent == CALLER
    said = record(served, name)
    assert (said["api"], said["trace_id"], said["seed"]) == ("grpc", name, response.seed)
    assert said["fingerprint"] == response.system_fingerprint
    assert words.encode() not in collector.raw and words not in served.log


def test_a_caller_that_samples_nothing_or_sends_nonsense(served, collector):
    unsampled = call(served, flags="00")
    ask(served, ids(40, "unsampled"))
    name = call(served, flags="no flags")
    served.http.headers["tracestate"] = "not a state"
    ask(served, ids(40, "nonsense"))
    own = record(served, name)["trace_id"]
    assert own != name and collector.trace(own, [ROOT, *PARENTS])[0].parent == ""
    assert record(served, unsampled)["trace_id"] == unsampled
    assert unsampled not in {span.trace_id for span in collector.spans}
    assert "not a state" not in served.log


def test_the_router_under_serve_counts_for_the_whole_cluster(served):
    ask(served, ids(20, "counted"))
    since, before, name = growth(served), served.worker("gen-0"), call(served)
    reply = ask(served, ids(70, "counted"), n=2, max_tokens=20, logit_bias=FOUR_LETTERS)
    served.wait_clean()
    grew = since()

    assert grew("requests_total") == grew("requests_total", api="http", outcome="completed") == 1
    assert [grew(f"{kind}_tokens_total") for kind in ("prompt", "cached", "completion")] == [70, 20, 40]
    assert grew("generated_tokens_total") == 40 and grew("generated_tokens_total", process="ctx-0") == 2
    assert grew("computed_prompt_tokens_total") == 50
    assert grew("accepted_draft_tokens_total") == reply.accepted > 0
    assert grew("time_to_first_token_seconds_count") == 1 and grew("inter_token_latency_seconds_count") == 38
    assert grew("queue_time_seconds_count", role="ctx") == grew("queue_time_seconds_count", role="gen") == 1
    assert grew("leases_ended_total") == grew("leases_ended_total", outcome="released") == 2
    moved = served.worker("gen-0")["kv_bytes_received"] - before["kv_bytes_received"]
    assert grew("transfer_bytes_total", process="gen-0-sidecar", transport=before["transport"]) == moved > 0
    assert grew("leases") == grew("kv_blocks_in_use") == grew("transfer_failures_total") == 0

    said = record(served, name)
    assert (said["api"], said["route"]) == ("http", "/v1/completions")
    assert (said["outcome"], said["workers"], said["finish_reasons"]) == ("completed", ["ctx-0", "gen-0"], ["length"])
    assert (said["prompt_tokens"], said["cached_tokens"], said["completion_tokens"]) == (70, 20, 40)
    assert sum(said[f"{phase}_ms"] for phase in PHASES[:-1]) == pytest.approx(said["total_ms"], abs=0.5)
    assert [field for field in said if f"`{field}`" not in MANUAL] == []


def test_a_wait_in_the_queue_shows_in_the_gauges_and_the_record(served, traps):
    traps.set("ctx", 32)
    call(served)
    with served.http.stream("POST", "/v1/completions", json=body(ids(150, "holds ctx"), stream=True)) as holding:
        traps.sprung("ctx")
        name = call(served)
        with served.http.stream("POST", "/v1/completions", json=body(ids(90, "waits"), stream=True)) as waiting:
            metrics = wait_until(lambda: (found := Metrics(served.url))("process_up") == 5 and found)
            assert metrics("requests_waiting", role="ctx") == metrics("requests_running", role="ctx") == 1
            assert 90 + 150 - 2 * 32 <= metrics("queued_prompt_tokens", role="ctx") <= 90 + 150 - 32
            assert metrics("kv_pool_usage_ratio", role="ctx") == 5 / metrics("kv_blocks", role="ctx")
            assert metrics("requests_in_flight") == 2
            held_s = 0.2
            time.sleep(held_s)
            traps.release()
            holding.read(), waiting.read()
    assert record(served, name)["queue_ms"] >= 1000 * held_s


def test_refused_and_aborted_requests_have_one_record_each(served, traps):
    since, before = growth(served), len(records(served))
    odd = 'x"}\\,outcome=completed{'

    def post(name, key=KEY, **request):
        served.http.post("/v1/completions", headers={"x-request-id": name, "authorization": f"Bearer {key}"}, **request)

    post(odd, json=body("hi", model='not ours\n{"message": "request"}'))
    post("no key", key="another", json=body("hi"))  # no id has a space, so it gets a new one
    post("not-json", content=b"a private question")
    post("too-long", json=body(ids(3000, "too long")))
    for name, key in (("grpc-no-key", "another"), ("grpc-invalid", KEY)):
        with pytest.raises(grpc.RpcError):
            list(generate(served, {"x-request-id": name, "authorization": f"Bearer {key}"}))
    record(served, "grpc-invalid")
    assert [(each["outcome"], each["status"]) for each in records(served)[before:]] == [
        ("refused", status) for status in ["NOT_FOUND", "UNAUTHENTICATED", *["INVALID_ARGUMENT"] * 2]
    ] + [("refused", "UNAUTHENTICATED"), ("refused", "INVALID_ARGUMENT")]
    assert record(served, odd)["param"] == "model"
    assert record(served, "too-long")["code"] == "context_length_exceeded"

    name, long = call(served), {"max_tokens": 500, "ignore_eos": True}
    metadata = {"x-request-id": "grpc-gone", "authorization": f"Bearer {KEY}"}
    traps.set("gen", 30)
    for pieces in (
        stream(served, ids(20, "hangs up"), **long),
        generate(served, metadata, tokens=ids(20, "cancels"), stream=True, **long),
    ):
        next(pieces)
        pieces.close()
    for said in (record(served, name), record(served, "grpc-gone")):
        assert (said["outcome"], said["prompt_tokens"]) == ("aborted", 20) and 0 < said["completion_tokens"] < 500
    traps.release()
    grew = since()
    assert (grew("requests_total", outcome="refused"), grew("requests_total", outcome="aborted")) == (6, 2)
    assert len(records(served)) == before + 8 and grew("request_duration_seconds_count") == 0
    served.wait_clean()


def test_a_frozen_process_is_left_out_of_a_scrape(served):
    with frozen(served.child("gen-0").pid), frozen(served.child("ctx-0 sidecar").pid):
        metrics = wait_until(lambda: (found := Metrics(served.url))("process_up") == 3 and found)
    assert metrics("process_up", process="gen-0") == metrics("process_up", process="ctx-0-sidecar") == 0
    assert metrics("worker_ready") == metrics("worker_ready", process="ctx-0") == 1


def test_a_failover_is_in_the_trace_and_counts_nothing_twice(served, traps, collector):
    since, name = growth(served), call(served)
    pid, finish = traps.catch_stream(served, ids(50, "moved"), max_tokens=30, ignore_eos=True)
    with frozen(served.pid):  # so that gen stays dead for a scrape
        psutil.Process(pid).kill()
        wait_until(lambda: not Metrics(served.url)("process_up", process="gen-0"))
    traps.release()
    reply, grew, said = finish(), since(), record(served, name)

    assert (reply.completion_tokens, reply.cached) == (30, 0)
    assert [grew(f"{kind}_tokens_total") for kind in ("prompt", "cached", "completion")] == [50, 0, 30]
    assert grew("requests_total") == grew("failovers_total") == grew("failovers_total", reason="fault") == 1
    assert grew("time_to_first_token_seconds_count") == 1 and grew("inter_token_latency_seconds_count") == 29
    assert (said["outcome"], said["failovers"], said["completion_tokens"]) == ("completed", 1, 30)
    assert said["failover_ms"] > 0
    assert sum(said[f"{phase}_ms"] for phase in PHASES) == pytest.approx(said["total_ms"], abs=0.5)

    spans = collector.trace(name, [ROOT, "kvbaton-router: failover", "kvbaton-gen: decode"])
    lost, second = [span for span in spans if span.name == "attempt"]
    assert (lost.failed, second.failed, spans[0].failed) == (True, False, False)
    assert [span.parent for span in spans if span.name == "decode"] == [second.id]


def test_each_role_alone_serves_its_own_metrics_only(apart):
    ask(apart, ids(40, "apart"))
    names = {process: Metrics(url).names for process, url in apart.metrics_urls.items()}
    owners = {
        "kvbaton_requests_total": {"router"},
        "kvbaton_queued_prompt_tokens": {"ctx-0", "gen-0"},
        "kvbaton_leases": {"ctx-0"},
        "kvbaton_transfer_bytes_total": {"ctx-0 sidecar", "gen-0 sidecar"},
        "process_cpu_seconds_total": set(names),
    }
    assert {metric: {process for process in names if metric in names[process]} for metric in owners} == owners
    assert Metrics(apart.url).names == names["router"]


def test_a_worker_that_starts_its_sidecars_serves_their_metrics(tiny):
    port, config = free_port(), {"kv_cache_config": {"max_tokens": 256}}
    options = [f"--listen=127.0.0.1:{free_port()}", "--start-sidecars", f"--metrics-port={port}"]
    with Process("gen", tiny, *options, config=config) as worker:
        worker.wait_for_log("KV blocks of")
        metrics = wait_until(lambda: (found := Metrics(f"http://127.0.0.1:{port}"))("process_up") == 2 and found)
    assert metrics("transfer_bytes_total", process="gen-0-sidecar") == 0
    assert metrics("process_up", process="gen-0") == 1
    assert not list(socket_path("any").parent.glob(f"{worker.pid}-*"))


def test_a_metrics_port_that_is_taken_is_one_line(apart):
    port = apart.metrics_urls["router"].rpartition(":")[2]
    done = run_kvbaton("sidecar", f"127.0.0.1:{free_port()}", "--metrics-port", port)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and f"cannot serve metrics on 127.0.0.1:{port}" in line


def test_the_dashboard_the_rules_and_the_manual_name_the_metrics_that_exist(served, apart):
    rules = [rule for group in yaml.safe_load((FILES / "rules.yaml").read_text())["groups"] for rule in group["rules"]]
    queries = " ".join([*dashboard_queries(), *(rule["expr"] for rule in rules)])
    named = set(re.findall(r"\b(?:kvbaton|process)_\w+", queries))
    for cluster in (served, apart):
        ask(cluster, ids(40, "every metric"))
    together = scrape(served).names
    assert len(named) > 20 and named <= together
    assert set().union(*(Metrics(url).names for url in apart.metrics_urls.values())) == together - {
        "kvbaton_process_up"
    }

    ours = {re.sub("_(bucket|count|sum)$", "", name) for name in together if name.startswith("kvbaton_")}
    assert set(re.findall(r"^\| `(kvbaton_\w+)`", MANUAL, re.MULTILINE)) == ours
    assert re.findall(r"^\| `(Kvbaton\w+)`", MANUAL, re.MULTILINE) == [rule["alert"] for rule in rules]


def test_a_collector_that_hangs_holds_up_no_request(served, collector):
    collector.open.clear()
    try:
        name = call(served)
        assert fold(stream(served, ids(40, "hung collector"))).completion_tokens == 8
        assert name not in {span.trace_id for span in collector.spans}
    finally:
        collector.open.set()
