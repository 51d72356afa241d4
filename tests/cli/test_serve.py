"""`kvbaton serve` and the single roles, as real processes on a tiny model."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
import pytest

from kvbaton.runtime.launch import socket_path
from support.cluster import (
    PATIENCE_S,
    PREDICTABLE,
    Cluster,
    Process,
    Router,
    free_port,
    is_alive,
    run_kvbaton,
    wait_until,
)

NO_CTX = {"context_servers": {"num_instances": 0}}


def complete(router, model):
    request = {"model": model, "prompt": "one two three " * 20, "max_tokens": 6, "seed": 1, "logprobs": 1}
    return router.http.post("/v1/completions", json=request | {"ignore_eos": True}).raise_for_status().json()["choices"]


def sockets_of(serve):
    return list(socket_path("any").parent.glob(f"{serve.pid}-*"))


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    """A read-only folder, with the hub out of reach."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("read only") / "it's a model")
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    files = sorted(folder.iterdir())
    config = {"backend": "pytorch", "generation_servers": {"urls": [f"127.0.0.1:{free_port()}"]}}
    with Cluster(folder, config, env={"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}, forked=False) as cluster:
        yield cluster
    assert sorted(folder.iterdir()) == files  # modes do not stop root
    folder.chmod(0o755)


def test_each_role_is_a_process_of_its_own_on_loopback(served):
    workers = served.workers()
    assert [(worker["id"], worker["state"]) for worker in workers] == [("ctx-0", "ready"), ("gen-0", "ready")]
    assert [workers[1]["address"]] == served.config["generation_servers"]["urls"]
    pids = {pid for worker in workers for pid in worker["pids"] + worker["sidecar_pids"]}
    children = served.family()[1:]
    assert (len(pids), len(children)) == (4, 5)
    assert pids < {child.pid for child in children}

    listening = {c.laddr.ip for child in children for c in child.net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert served.log.count("have no effect here: backend") == 1


def test_the_printed_curl_line_is_a_request_that_works(served):
    _, url, _, header, _, body = shlex.split(re.search(r"^curl .*", served.log, re.MULTILINE)[0])
    answer = served.http.post(url, headers=dict([header.split(": ")]), content=body).raise_for_status().json()
    assert answer["model"] == served.arguments[1]
    assert answer["usage"]["completion_tokens"] > 0


def test_status_shows_every_worker(served):
    table = run_kvbaton("status", "--url", f"{served.url}/v1").stdout
    for worker in served.workers():
        assert re.search(rf"{worker['id']} +ready +{worker['address']} +{worker['transport']}", table)
    with Process("status", "--watch", "--json", env={"KVBATON_URL": served.url}) as watch:
        readings = watch.wait_for_log(r"(.*)\n(.*)\n").groups()
    assert [len(json.loads(reading)["workers"]) for reading in readings] == [2, 2]


def test_chat_keeps_the_conversation_until_it_is_cleared(served):
    def answer(*turns):
        messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
        request = {"model": served.model, "messages": messages, "temperature": 0, "max_tokens": 5}
        return served.http.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]["content"]

    done = run_kvbaton("chat", "--url", served.url, "--temperature=0", "--max-tokens=5", input="a\nb\n\n/clear\nb\n")
    expected = [answer("a"), answer("a", answer("a"), "b"), answer("b")]
    assert expected[1] != expected[2]
    assert done.stdout == "".join(f"{text}\n" for text in expected)


def test_verify_passes_a_real_cluster(served):
    done = run_kvbaton("verify", "--url", served.url, "--crowd=8", "--max-tokens=6")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("0 of 8 probes differ") == 3


@pytest.mark.parametrize(("victim", "survivor"), [("sidecar_pids", "pids"), ("pids", "sidecar_pids")])
def test_a_killed_worker_or_sidecar_is_restarted_and_the_other_lives_on(served, victim, survivor):
    answer, before = complete(served, served.model), served.worker("gen-0")
    os.kill(before[victim][0], signal.SIGKILL)

    def restarted():
        worker = served.worker("gen-0")
        return worker if worker["state"] == "ready" and worker[victim] not in ([], before[victim]) else None

    after = wait_until(restarted)
    assert (after["address"], after[survivor]) == (before["address"], before[survivor])
    assert complete(served, served.model) == answer


def test_a_killed_router_comes_back_on_its_port(served):
    [router] = [process for process in served.family() if "kvbaton_router" in process.cmdline()]
    router.kill()
    served.wait_for_log("router ended: it was killed")
    served.wait_ready()
    assert complete(served, served.model)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_nothing_is_left_behind(tiny, number):
    with Cluster(tiny, NO_CTX, forked=False) as cluster:
        family, log = cluster.family(), cluster.log
        assert sockets_of(cluster)
        named = {mapped.path for process in family for mapped in process.memory_maps() if "/dev/shm/" in mapped.path}

        os.killpg(cluster.pid, number)  # as a terminal sends Ctrl-C
        assert cluster.popen.wait(PATIENCE_S) == (-number if number == signal.SIGKILL else 0)
        if number == signal.SIGKILL:
            wait_until(lambda: not any(map(is_alive, family)), "the children's end")
        assert not any(map(is_alive, family))
        assert not sockets_of(cluster)
        assert not any(Path(path).exists() for path in named)
        alarms = "Traceback|ERROR" if number == signal.SIGKILL else "Traceback|ERROR|WARNING"
        assert not re.search(alarms, cluster.log.removeprefix(log))


def test_children_that_are_still_loading_end_with_a_killed_serve(tiny):
    with Process("serve", tiny, "--port=0", "--grpc-port=0", forked=False) as serve:
        wait_until(lambda: len(serve.family()) == 6)
        family = serve.family()
        serve.popen.kill()
        wait_until(lambda: not any(map(is_alive, family)), "the children's end")
        assert "is serving" not in serve.log
        assert not sockets_of(serve)


def failure(*arguments):
    """The one error line of a `serve` that cannot start."""
    done = run_kvbaton("serve", "--port=0", "--grpc-port=0", *arguments)
    assert (done.returncode, done.stdout) == (1, "")
    *log, line = done.stderr.splitlines()
    assert all(re.match(r"[\d:]{8} (INFO|WARNING) ", entry) for entry in log), done.stderr
    return line


@pytest.mark.parametrize(
    ("argument", "fix"),
    [("--port={}", "--port"), ("--grpc-port={}", "--grpc-port"), ("--set=context_servers.urls=127.0.0.1:{}", "urls")],
)
def test_a_taken_port_is_found_before_the_model_is_looked_for(argument, fix):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = failure("./absent", argument.format(port))
    assert f"cannot listen on 127.0.0.1:{port}: the port is taken" in line
    assert line.endswith(fix)


def test_a_taken_port_is_one_line_in_a_role_started_alone(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = run_kvbaton("gen", tiny, "--listen", address)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith(f"kvbaton: error: cannot listen on {address}")


def test_roles_started_by_hand_find_each_other(tiny, served):
    ctx, gen, port = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}", free_port()
    config = PREDICTABLE | {
        "model": tiny,
        "kv_cache_config": {"max_tokens": 1024},
        "context_servers": {"urls": [ctx]},
        "generation_servers": {"urls": [gen]},
    }
    command = partial(Process, forked=False)
    with ExitStack() as stack:
        roles = [
            command("router", f"--port={port}", "--grpc-port=0", config=config),
            command("ctx", config=config),
            command("sidecar", ctx),
            command("sidecar", gen),
            command("gen", tiny, "--listen", gen, "--set=kv_cache_config.max_tokens=1024"),
        ]
        for role in roles:
            stack.enter_context(role)
        router = Router(f"http://127.0.0.1:{port}")
        router.wait_ready()
        assert complete(router, str(tiny)) == complete(served, served.model)
        assert router.worker("gen-0")["kv_bytes_received"] > 0
    assert [role.popen.returncode for role in roles] == [0] * 5
    assert not any(socket_path(address.split(":")[1]).exists() for address in (ctx, gen))
