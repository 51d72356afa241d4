"""`kvbaton.LLM`, on real clusters."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import psutil
import pytest

import kvbaton
from support.cluster import PATIENT, is_alive, wait_until, with_descendants
from support.private_clusters import forking

CONFIG = PATIENT | {"kv_cache_config": {"max_tokens": 8192}}
SAMPLING = {"max_tokens": 6, "temperature": 1.0, "seed": 3, "ignore_eos": True}
PROMPTS = [f"{'the river and the city ' * (number % 3)}{number}" for number in range(12)]


@pytest.fixture(scope="module")
def llm(tiny, certificates):
    """Made by a thread that then ends, in an environment that is set up for some other server."""
    with forking(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVBATON_API_KEY", "known-to-others")
        patch.setenv("KVBATON_TLS_CA", str(certificates["server"].ca))
        patch.setenv("KVBATON_TLS_CERT", str(certificates["server"].cert))
        patch.setenv("KVBATON_TLS_KEY", str(certificates["server"].key))
        with ThreadPoolExecutor() as thread:
            made = thread.submit(kvbaton.LLM, tiny, hostname="localhost", max_num_seqs=4, **CONFIG).result()
        assert made.generate("Hello", max_tokens=1)
        patch.undo()
    family = with_descendants(made._cluster._process.pid)
    with made:
        yield made
    assert len(family) >= 6
    assert not any(map(is_alive, family))
    with pytest.raises(RuntimeError, match="closed"):
        made.generate("Hello")


def bits(result):
    return result.text, result.token_ids, [entry.logprob for entry in result.logprobs]


async def test_results_are_in_order_and_exact_while_an_event_loop_runs(llm, tiny_plain, capsys):
    results = llm.generate(iter(PROMPTS), **SAMPLING)
    assert "12/12" in capsys.readouterr().err
    with kvbaton.Client(tiny_plain.grpc_address) as plain:
        expected = [plain.generate(prompt=prompt, top_logprobs=0, **SAMPLING) for prompt in PROMPTS]
    assert list(map(bits, results)) == list(map(bits, expected))
    assert {(len(result.logprobs), result.usage.completion_tokens) for result in results} == {(6, 6)}


def test_one_or_many(llm, capsys):
    def run(method, given):
        return [bits(result) for result in method(given, use_tqdm=False, **SAMPLING)]

    assert run(llm.generate, "Hello") == run(llm.generate, ["Hello", "Bye"])[:1]
    assert run(llm.generate, [5, 6]) == run(llm.generate, np.array([[5, 6], [7, 8]]))[:1]
    hello, bye = ([{"role": "user", "content": text}] for text in ("Hello", "Bye"))
    assert run(llm.chat, hello) == run(llm.chat, [bye, hello])[1:]
    assert run(llm.generate, []) == run(llm.chat, []) == []
    assert not capsys.readouterr().err


def test_logprobs_is_a_number_or_a_switch(llm):
    assert len(llm.generate("Hello", logprobs=3)[0].logprobs[0].top) == 3
    assert len(llm.generate("Hello", logprobs=True, top_logprobs=2)[0].logprobs[0].top) == 2
    assert not llm.generate("Hello", logprobs=None)[0].logprobs


def test_a_refused_prompt_is_named_and_the_cluster_goes_on(llm):
    with pytest.raises(kvbaton.RequestError) as refusal:
        llm.generate([[5], [10**6], *PROMPTS], max_tokens=200, ignore_eos=True)
    assert "index 1." in refusal.value.__notes__[0]
    with pytest.raises(TypeError, match="unknown option: max_token"):
        llm.generate("Hello", max_token=1)
    with pytest.raises(TypeError, match=r"chat\(\) takes messages"):
        llm.generate([{"role": "user", "content": "Hello"}])
    with pytest.raises(TypeError, match="list of messages"):
        llm.chat("Hello")
    assert llm.generate("Hello", **SAMPLING)[0].finish_reason == "length"


def test_nobody_else_can_use_it(llm):
    cluster = llm._cluster
    with httpx.Client(base_url=cluster.url, trust_env=False) as http:
        assert http.get("/v1/models", headers={"x-api-key": "known-to-others"}).status_code == 401
        workers = http.get("/cluster_info", headers={"x-api-key": cluster.api_key}).json()["workers"]
    assert {worker["transport"] for worker in workers} == {"grpc"}  # NIXL's ports take no key
    with kvbaton.Client(cluster.grpc_address) as stranger, pytest.raises(kvbaton.RequestError) as refusal:
        stranger.generate(prompt="Hello")
    assert refusal.value.status is grpc.StatusCode.UNAUTHENTICATED


def test_a_cluster_that_cannot_start_says_why(tmp_path):
    with pytest.raises(kvbaton.SetupError, match="nearest known one is max_seq_len"):
        kvbaton.LLM(tmp_path, max_seq_lem=8)
    with forking(), pytest.raises(kvbaton.SetupError, match=r"has no config\.json"):
        kvbaton.LLM(tmp_path)


def test_heartbeats_cannot_fill_the_lifeline(llm):
    _, _, (_, lifeline), _ = llm._cluster._stop.peek()
    while lifeline.recv(4096, socket.MSG_DONTWAIT):  # raises if the cluster can still write to it
        pass


SCRIPT = """
import os, sys
import kvbaton

llm = kvbaton.LLM(sys.argv[1], context_servers={"num_instances": 0}, kv_cache_config={"max_tokens": 1024})
tokens = llm.generate("Hello", max_tokens=2, ignore_eos=True)[0].token_ids
if not (fork := os.fork()):
    os.read(0, 1)
    os._exit(0)
print(len(tokens), fork, flush=True)
os.read(0, 1)
"""


def test_a_script_with_no_main_guard_is_killed_and_its_fork_lives_on(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script, tiny], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        tokens, fork = map(int, program.stdout.readline().split())
        cluster = [child for child in psutil.Process(program.pid).children(recursive=True) if child.pid != fork]
        assert tokens == 2
        assert len(cluster) >= 4
        os.kill(program.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, cluster)), "the cluster to end")
        assert is_alive(psutil.Process(fork))
