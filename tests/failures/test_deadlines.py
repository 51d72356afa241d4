"""A deadline ends a request wherever it is, and a slow step is not taken for a fault."""

import time
from contextlib import ExitStack

import pytest
from grpc import StatusCode

from kvbaton.client import Client, RequestError
from support.answers import ask, assert_handed_off, body, ids
from support.cluster import PATIENCE_S, Cluster, wait_until
from support.traps import frozen


@pytest.fixture(scope="module")
def hasty(session_pair):
    with session_pair.another_router(request_timeout_ms=1500) as router:
        yield router


@pytest.mark.parametrize("phase", ["queued", "in transfer", "decoding", "waiting for a worker"])
def test_a_deadline_is_kept(pair, hasty, traps, tiny_plain, background, fresh, phase):
    pair.wait_up("gen-0", hasty)
    pair.wait_up("ctx-0", hasty)
    with ExitStack() as stack, Client(pair.grpc_address) as client:
        if phase == "queued":
            traps.set("ctx", 1)
            ahead = background(ask, pair, fresh(20))
            traps.sprung("ctx")
        elif phase == "in transfer":
            stack.enter_context(frozen(pair.pid("ctx-0 sidecar")))
        elif phase == "decoding":
            traps.set("gen", 25)
        else:
            pair.kill("gen-0")
        fields = {"max_tokens": 200, "ignore_eos": True}
        by_grpc = background(client.generate, tokens=fresh(20, "grpc"), timeout=1.5, **fields)
        response = hasty.http.post("/v1/completions", json=body(fresh(20, "http"), **fields))
        assert response.status_code == 504
        assert "request_timeout_ms" in response.json()["error"]["message"]
        with pytest.raises(RequestError) as failure:
            by_grpc.result(PATIENCE_S)
        assert failure.value.status is StatusCode.DEADLINE_EXCEEDED
        if phase == "in transfer":  # gen keeps its blocks for as long as bytes may land in them
            wait_until(lambda: not pair.worker("ctx-0")["blocks_in_use"])
        else:
            wait_until(lambda: not any(worker["requests_waiting"] for worker in pair.workers()))
    traps.release()
    if phase == "queued":
        assert ahead.result(PATIENCE_S) == ask(tiny_plain, fresh(20))


def test_a_stream_that_runs_out_of_time_ends_with_an_error_event(pair, hasty, traps, fresh):
    pair.wait_up("gen-0", hasty)
    traps.set("gen", 25)
    response = hasty.http.post("/v1/completions", json=body(fresh(20), max_tokens=40, ignore_eos=True, stream=True))
    *_, error, done = filter(None, response.text.splitlines())
    assert (response.status_code, done) == (200, "data: [DONE]")
    assert "request_timeout_ms" in error


def test_a_prefill_that_outlasts_the_freeze_timeout_is_not_a_freeze(smol):
    config = {"freeze_timeout_ms": 1500, "max_retries": 0, "max_num_tokens": 8192, "max_seq_len": 8192}
    with Cluster(smol, config, {"KVBATON_ISA": "portable", "KVBATON_THREADS": "1"}) as cluster:
        length, seconds = 100, 0
        while seconds < 2.5:  # of one step, on a machine of any speed
            began = time.monotonic()
            assert ask(cluster, ids(length, length), max_tokens=2).completion_tokens == 2
            length, seconds = 2 * length, time.monotonic() - began
        assert "WARNING" not in cluster.log
        assert_handed_off(cluster)
