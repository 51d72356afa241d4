"""Prometheus's own judgement of our metrics, rules and dashboard. It needs `promtool` on PATH."""

import subprocess

import pytest
import yaml

from support.answers import ask, ids
from support.cluster import Cluster, wait_until
from support.telemetry import FILES, Apart, Metrics, dashboard_queries

RULES = [rule for group in yaml.safe_load((FILES / "rules.yaml").read_text())["groups"] for rule in group["rules"]]
# What Prometheus knows a process by: when it scrapes each pod, and when it scrapes the router of `kvbaton serve`.
TARGETS = {
    "pods": lambda process: {"namespace": "llm", "job": f"kvbaton-{process}", "instance": f"{process}:9400"},
    "serve": lambda process: {"job": "kvbaton", "instance": "host:8000", "process": process},
}
IDLE = {'requests_waiting{role="ctx"}': "0x30", 'requests_running{role="ctx"}': "0x30"}
STUCK = IDLE | {
    'requests_waiting{role="ctx"}': "2x30",
    'generated_tokens_total{role="ctx"}': "9x30",
    'computed_prompt_tokens_total{role="ctx"}': "9x30",
}


def histogram(name, bound, above, labels=""):
    """A hundred a minute, of which so many are just above the bound."""
    counts = {bound: 100 - above, 2.5 * bound: 100, "+Inf": 100}
    return {f'{name}_bucket{{{labels}le="{le}"}}': f"0+{count}x30" for le, count in counts.items()}


def outcomes(**each_minute):
    return {f'requests_total{{outcome="{outcome}"}}': f"0+{count}x30" for outcome, count in each_minute.items()}


# For each alert: half an hour of a process's series that set it off, then others that must not.
CASES = {
    "KvbatonNoGenWorker": [
        {'ready_workers{role="gen"}': "1x20 0x10"},
        {'ready_workers{role="gen"}': "1x28 0 0", 'ready_workers{role="ctx"}': "0x30"},
    ],
    "KvbatonRequestsFailing": [
        outcomes(completed=90, failed=4, overloaded=4, refused=900),
        outcomes(completed=90, failed=1, refused=900, aborted=50),
        outcomes(completed=0, failed=0),
    ],
    "KvbatonSlowFirstToken": [histogram("time_to_first_token_seconds", 10, above) for above in (10, 2)],
    "KvbatonSlowTokens": [histogram("inter_token_latency_seconds", 0.5, above) for above in (10, 2)],
    "KvbatonProcessDown": [{"process_up{}": "1x20 0x10"}, {"process_up{}": "1x28 0 0"}],
    "KvbatonNoProgress": [
        STUCK,
        STUCK | IDLE,
        STUCK | {'computed_prompt_tokens_total{role="ctx"}': "0+512x30"},
        STUCK | {'generated_tokens_total{role="ctx"}': "0+1x30"},
    ],
    "KvbatonStrandedBlocks": [
        IDLE | {'kv_blocks_in_use{role="ctx"}': "3x30", "leases{}": "0x30"},
        IDLE | {'kv_blocks_in_use{role="ctx"}': "3x30", "leases{}": "1x30"},
        STUCK | {'kv_blocks_in_use{role="ctx"}': "3x30"},
        IDLE | {'kv_blocks_in_use{role="ctx"}': "0x30"},
    ],
    "KvbatonPreempting": [{'preemptions_total{role="gen"}': f"0+{count}x30"} for count in (30, 1)],
    "KvbatonTransportFellBack": [
        {f'transport_info{{configured="{configured}",transport="{used}"}}': "1x30"}
        for configured, used in (("nixl", "grpc"), ("nixl", "nixl"), ("grpc", "grpc"), ("grpc", "grpc_staged"))
    ],
    "KvbatonSlowTransfers": [
        histogram("transfer_duration_seconds", 1, above, 'transport="nixl",') for above in (10, 2)
    ],
    "KvbatonHandoffsFailing": [{'handoff_failures_total{role="gen"}': counts} for counts in ("0+1x30", "0x26 5x3")],
    "KvbatonLeasesExpiring": [
        {f'leases_ended_total{{outcome="{outcome}"}}': "0+1x30"} for outcome in ("expired", "cancelled")
    ],
}


def promtool(*arguments, input=None):
    done = subprocess.run(["promtool", *map(str, arguments)], input=input, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_service_s_metrics_follow_the_conventions(tiny):
    with Apart(tiny) as apart:
        ask(apart, ids(40, "apart"))
        for url in apart.metrics_urls.values():
            promtool("check", "metrics", input=Metrics(url).text)
    with Cluster(tiny) as served:
        ask(served, ids(40, "served"))
        whole = wait_until(lambda: (metrics := Metrics(served.url))("process_up") == 5 and metrics)
        promtool("check", "metrics", input=whole.text)
        series = [(sample.name, *sorted(sample.labels.items())) for sample in whole.samples]
        assert len(series) == len(set(series))


def test_the_rules_and_the_dashboard_s_queries_are_valid(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in dashboard_queries()]
    rules = [{"record": f"panel:{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(yaml.dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", FILES / "rules.yaml", tmp_path / "panels.yaml")


@pytest.mark.parametrize("scraping", TARGETS)
@pytest.mark.parametrize("alert", [rule["alert"] for rule in RULES])
def test_an_alert_fires_when_it_should_and_only_then(tmp_path, alert, scraping):
    def series(case, process):
        target = "".join(f'{label}="{value}",' for label, value in TARGETS[scraping](process).items())
        return [{"series": f"kvbaton_{name}".replace("{", "{" + target), "values": case[name]} for name in case]

    def test(inputs, count):
        firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
        expected = {"expr": firing, "eval_time": "29m", "exp_samples": [{"labels": "{}", "value": count}]}
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [expected]}

    bad, *good = CASES[alert]
    tests = [test(series(bad, "a"), 1), *(test(series(case, "a"), 0) for case in good)]
    if "sum by" not in next(rule["expr"] for rule in RULES if rule["alert"] == alert):
        tests += [test(series(bad, "a") + series(case, "b"), 1) for case in good]  # a healthy neighbour hides nothing
    (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": [str(FILES / "rules.yaml")], "tests": tests}))
    promtool("test", "rules", tmp_path / "test.yaml")
