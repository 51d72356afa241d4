"""A worker whose hosts are all on loopback. tests/outside/test_namespaces.py gives each a network of its own."""

import asyncio
import gc
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from kvbaton.cli.hosts import on_its_host
from kvbaton.cli.serve import serve
from kvbaton.config import WorkerConfig, parse_config
from kvbaton.net.credentials import CLUSTER_SECRET, Keys
from kvbaton.net.rpc import cluster_access
from kvbaton.runtime.launch import WorkerLaunch, socket_path
from kvbaton.setup_error import SetupError
from kvbaton.v1.ranks_pb2 import SetKeyRequest, SidecarState
from kvbaton.v1.ranks_pb2_grpc import RankServiceStub
from kvbaton.v1.transfer_pb2 import TRANSPORT_GRPC, SidecarAddress
from kvbaton_engine.backends.base import Pending, Span
from kvbaton_engine.kv_cache.block_table import BlockCopy
from kvbaton_engine.kv_cache.layout import pool_bytes
from kvbaton_engine.ranks.links import authenticate
from kvbaton_engine.ranks.messages import decode_pass, encode_pass
from kvbaton_engine.worker.other_host import _Leader
from kvbaton_engine.worker.plan import plan_worker
from kvbaton_engine.worker.remote_sidecar import RemoteSidecar
from kvbaton_engine.worker.sidecar import LocalSidecar
from kvbaton_engine.worker.sizes import rank_sizes
from support.answers import ask, ids, mixed_requests, one_by_one, together, total
from support.by_hand import ByHand
from support.cluster import PATIENCE_S, Process, free_port, is_alive, wait_until
from support.traps import Traps

TWO_HOSTS = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "num_hosts": 2}
LONG = {"max_tokens": 30, "ignore_eos": True, "temperature": 1, "seed": 5}


def test_two_hosts_give_the_plain_workers_bits_admit_no_stranger_and_end_together(tiny, tiny_plain, tmp_path):
    traps, secret = Traps(tmp_path), {CLUSTER_SECRET: "hush"}
    disk = {"max_tokens": 4096, "disk_cache_size": 1 << 24, "disk_cache_path": tmp_path / "kv"}
    config = {"cache_transceiver_config": {"backend": "GRPC"}, "kv_cache_config": disk, "peer_reads": "always"}
    with ByHand(tiny, config, gen=2, env=secret) as cluster:
        address = cluster.addresses["gen-0"]

        def other_host(env=secret, **keys):
            options = ["--host-index=1", f"--leader={address}", f"--listen=127.0.0.1:{free_port()}", "--start-sidecars"]
            return Process("gen", tiny, *options, config=cluster.config | TWO_HOSTS | keys, env=env)

        def refusal(**differences):
            with other_host(**differences) as refused:
                assert refused.popen.wait(PATIENCE_S) == 1
            return refused.log

        cluster.start_worker("gen-0", env=traps.env, options=["--start-sidecars"], **TWO_HOSTS)
        cluster.start("gen-1")
        cluster.wait_for("gen-1", state="ready")
        stored = ask(cluster, ids(70, "stored"))
        cluster.stop("gen-1")

        cluster.wait_for("gen-0", detail="waiting for its host 1")
        assert "the cluster secret is missing or wrong" in refusal(env={CLUSTER_SECRET: "guess"})
        assert "quantization is int8 here, but unset on its leader" in refusal(quantization="int8")
        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            RankServiceStub(channel).SetKey(SetKeyRequest(key="an address"))

        host, leader = cluster.enter_context(other_host()), cluster.processes["gen-0"]
        gen = cluster.wait_for("gen-0", state="ready")
        assert (again := ask(cluster, ids(70, "stored"))) == stored and again.cached >= 64  # each host read its part
        cluster.start("ctx-0")
        cluster.wait_for("ctx-0", state="ready")
        assert "it is not waiting for a host 1" in refusal()
        assert {*gen["pids"][2:], *gen["sidecar_pids"][2:]} < {process.pid for process in host.family()}
        for port in (each.laddr for each in psutil.Process(gen["pids"][2]).net_connections() if not each.raddr):
            with socket.create_connection(port) as stranger:  # gloo's
                stranger.sendall(bytes(4096))
        requests = mixed_requests(6, seed=3)
        assert together(cluster, requests) == one_by_one(tiny_plain, requests)
        assert total(cluster, "prompt_tokens_computed") == again.prompt_tokens - again.cached  # ctx did all the rest
        cluster.wait_clean()

        # The other host replaces a sidecar, and the leader pulls through the new one.
        os.kill(gen["sidecar_pids"][3], signal.SIGKILL)
        wait_until(lambda: cluster.worker("gen-0")["sidecar_pids"] != gen["sidecar_pids"])
        received, prompt = total(cluster, "kv_bytes_received"), ids(40, "lost")
        _, finish = traps.catch_stream(cluster, prompt, "hang", **LONG)
        assert total(cluster, "kv_bytes_received") > received and not total(cluster, "handoffs_failed")

        # In the middle of that answer, the host is lost.
        family = leader.family() + host.family()
        cluster.start_worker("gen-1")
        host.popen.kill()
        assert finish() == ask(tiny_plain, prompt, **LONG)
        wait_until(lambda: not any(map(is_alive, family)))
        assert leader.popen.wait() == 1
        assert "error: it lost its host 1: its connection ended" in leader.log and "Traceback" not in leader.log


@pytest.mark.parametrize("keys", [(b"ours", b"ours"), (b"ours", b"a guess")])
def test_a_link_counts_only_if_its_other_end_has_the_key(keys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    store, groups = dist.HashStore(), []

    def meet(rank):
        group, gloo = dist.ProcessGroup(store, rank, 2), dist.ProcessGroupGloo(store, rank, 2)
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        groups.append(group)  # its links must outlast both threads
        authenticate(group, keys[rank])

    with ThreadPoolExecutor(2) as threads:
        errors = [each.exception() for each in [threads.submit(meet, rank) for rank in range(2)]]
    assert [type(error) for error in errors] == [type(None) if keys[0] == keys[1] else SetupError] * 2


async def test_a_pull_whose_call_broke_holds_its_blocks_until_the_sidecar_is_known_to_have_gone():
    port, states, ranges = free_port(), asyncio.Queue(), np.array([[0, 0, 8]])
    with Process("sidecar", f"127.0.0.1:{port}"):
        local = await LocalSidecar.connect(socket_path(str(port)), 4096, TRANSPORT_GRPC)
        remote = RemoteSidecar(SidecarState(identity=local.identity), states)
        with pytest.raises(grpc.aio.AioRpcError):  # the sidecar's own refusal comes at once
            await asyncio.wait_for(remote.pull(SidecarAddress(), ranges + 4096, 1000), PATIENCE_S)

    pull = asyncio.create_task(remote.pull(SidecarAddress(), ranges, 1000))
    with pytest.raises(SetupError, match="lost its link to its sidecar"):
        await remote.stay_attached(0.05, lambda: None)
    assert not pull.done()

    states.put_nowait(SidecarState(identity=local.identity, trouble="its sidecar has gone", gone=True))
    attached = asyncio.create_task(remote.stay_attached(PATIENCE_S, lambda: None))
    with pytest.raises(grpc.aio.AioRpcError):
        await pull
    assert remote.trouble.result() == "its sidecar has gone"
    attached.cancel()


async def test_a_host_that_waits_for_its_leader_logs_that_and_no_error(monkeypatch, caplog):
    monkeypatch.setattr("kvbaton_engine.worker.other_host._RETRY_S", 0)
    joining = asyncio.create_task(_Leader.join(f"127.0.0.1:{free_port()}", {}))
    while "still waiting for its leader" not in caplog.text:
        await asyncio.sleep(0.01)
    gc.collect()
    joining.cancel()
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_pass_arrives_as_it_was_sent_but_for_the_values_of_drafts_on_a_device():
    copies, plain = [BlockCopy("target", 3, 0)], Span([0, 151_000], 70, [[-1, 9, 0], []], 0)
    arrived, [first, second] = decode_pass(encode_pass(copies, [plain, Span([5, Pending([7], 0)], 0, [[1], [2]], 2)]))
    assert (arrived, first) == (copies, plain)
    assert second.tokens[0] == 5 and second.tokens[1].array is None and second.logit_rows == 2


def test_a_model_may_outgrow_one_host_and_the_smallest_host_sizes_the_pool(tiny):
    config = WorkerConfig(**TWO_HOSTS)
    weights = [rank.weight_bytes for rank in rank_sizes(tiny, config)]
    on_a_host = max(sum(weights[:2]), sum(weights[2:]))
    plan = plan_worker(tiny, config, free_elsewhere=[on_a_host + 40_000])
    assert on_a_host + 40_000 < sum(weights)
    assert 10_000 < sum(map(pool_bytes, plan.layouts[2:])) <= 20_000
    with pytest.raises(SetupError, match="too little memory"):
        plan_worker(tiny, config, free_elsewhere=[on_a_host])


@pytest.mark.parametrize(
    ("keys", "secrets", "options", "problem"),
    [
        ({}, ["hush"], (0, None, "lo"), "whose num_hosts is above 1"),
        (TWO_HOSTS, ["hush"], (2, "127.0.0.1:1", None), "below num_hosts, which is 2"),
        (TWO_HOSTS, ["hush"], (1, None, None), "both --host-index and --leader"),
        (TWO_HOSTS, ["hush"], (0, None, "nic9"), "'nic9' has no address on this host; these have: .*lo"),
        (TWO_HOSTS, [], (0, None, None), "anyone could join"),
    ],
)
def test_options_that_cannot_work_are_refused(keys, secrets, options, problem, monkeypatch):
    monkeypatch.setenv("KVBATON_ALLOW_ANONYMOUS", "1")
    monkeypatch.setattr("kvbaton.cli.hosts.cluster_access", lambda: replace(cluster_access(), keys=Keys(secrets)))
    with pytest.raises(SetupError, match=problem):
        on_its_host(WorkerLaunch("127.0.0.1:8001", socket_path("any")), WorkerConfig(**keys), *options)


async def test_hosts_must_divide_the_ranks_and_serve_has_only_one():
    with pytest.raises(SetupError, match=r"num_hosts 3 should divide .* which is 4"):
        parse_config({"generation_servers": TWO_HOSTS | {"num_hosts": 3}})
    with pytest.raises(SetupError, match=r"generation_servers\.num_hosts is 2, but serve runs on one host"):
        await serve(parse_config({"generation_servers": TWO_HOSTS}))
