"""SIGTERM: no new work, and the work in hand finishes or moves."""

import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from support.answers import ask, body
from support.cluster import PATIENCE_S, Cluster, is_alive, wait_until
from support.traps import frozen, grpc_health

LONG = {"max_tokens": 40, "ignore_eos": True}
FOR_EVER = {"drain_timeout_ms": 10_000 * PATIENCE_S}


def test_a_draining_worker_finishes_its_streams(pair, traps, tiny_plain, fresh):
    address, gen = pair.addresses["gen-0"], pair.processes["gen-0"].popen
    _, finish = traps.catch_stream(pair, fresh(20), **LONG)
    gen.terminate()
    pair.wait_for("gen-0", state="draining")
    assert (grpc_health(address), grpc_health(address, "liveness")) == ("NOT_SERVING", "SERVING")
    traps.release()
    assert finish() == ask(tiny_plain, fresh(20), **LONG)
    assert gen.wait(PATIENCE_S) == 0


def test_streams_that_outlast_the_grace_period_move_and_it_costs_no_retry(pair, traps, tiny_plain, fresh):
    pair.start_worker("gen-0", drain_timeout_ms=300)
    with pair.another_router(max_retries=0) as router:
        pair.wait_up("gen-0", router)
        _, finish = traps.catch_stream(router, fresh(20), **LONG)
        gen = pair.processes["gen-0"].popen
        gen.terminate()
        assert gen.wait(PATIENCE_S) == 0
        pair.start_worker("gen-0")
        assert finish() == ask(tiny_plain, fresh(20), **LONG)


def drain(process, router, traps, prompt):
    """Returns the answer of a stream that was in flight at the signal."""
    _, finish = traps.catch_stream(router, prompt, **LONG)
    process.popen.terminate()
    wait_until(lambda: router.http.get("/health").status_code == 503)
    assert grpc_health(router.grpc_address) == "NOT_SERVING"
    assert router.http.get("/health/live").status_code == 200
    assert router.http.post("/v1/completions", json=body(prompt)).status_code == 503
    traps.release()
    reply = finish()
    assert process.popen.wait(PATIENCE_S) == 0
    return reply


def test_a_draining_router_finishes_its_streams(pair, traps, tiny_plain, fresh):
    with pair.another_router() as router:
        pair.wait_up("gen-0", router)
        assert drain(router.process, router, traps, fresh(20)) == ask(tiny_plain, fresh(20), **LONG)


def test_a_router_whose_answers_make_no_progress_tells_its_clients(pair, traps, fresh):
    with pair.another_router(drain_timeout_ms=300) as router:
        pair.wait_up("gen-0", router)
        _, finish = traps.catch_stream(router, fresh(20), **LONG)
        with frozen(pair.pid("gen-0")), pytest.raises(AssertionError, match="this router has shut down"):
            router.process.popen.terminate()
            finish()
        assert router.process.popen.wait(PATIENCE_S) == 0


def assert_a_second_signal_ends_it(process, router, traps, prompt):
    _, finish = traps.catch_stream(router, prompt, **LONG)
    family = process.family()
    process.popen.terminate()
    wait_until(lambda: router.http.get("/health").status_code == 503)
    process.popen.terminate()
    assert process.popen.wait(PATIENCE_S) == 0
    assert not any(map(is_alive, family))
    with pytest.raises(httpx.TransportError):
        finish()


def test_a_second_signal_ends_a_router(pair, traps, fresh):
    with pair.another_router(**FOR_EVER) as router:
        pair.wait_up("gen-0", router)
        assert_a_second_signal_ends_it(router.process, router, traps, fresh(20))


def test_a_second_signal_ends_serve(tiny, traps, fresh):
    with Cluster(tiny, FOR_EVER | {"context_servers": {"num_instances": 0}}, traps.env) as cluster:
        assert_a_second_signal_ends_it(cluster, cluster, traps, fresh(20))


def test_a_draining_serve_keeps_its_workers_up_until_the_answers_end(tiny, traps, tiny_plain, fresh):
    with Cluster(tiny, FOR_EVER, traps.env) as cluster:
        family = cluster.family()
        gen, finish = traps.catch_stream(cluster, fresh(20), **LONG)
        cluster.child("router").terminate()  # as systemd does, which signals every process
        wait_until(lambda: cluster.http.get("/health").status_code == 503)
        cluster.popen.terminate()
        psutil.Process(gen).kill()
        assert finish() == ask(tiny_plain, fresh(20), **LONG)
        assert cluster.popen.wait(PATIENCE_S) == 0
        assert not any(map(is_alive, family))
        assert cluster.log.count("restarting it") == 1


def test_the_processes_of_a_test_end_when_it_is_killed():
    script = "from support.cluster import *\nwith Process('sidecar', f'127.0.0.1:{free_port()}') as p:"
    script += " print(p.pid, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[1], **pipes) as test:
        sidecar = psutil.Process(int(test.stdout.readline()))
        test.send_signal(signal.SIGKILL)
    wait_until(lambda: not is_alive(sidecar))
