"""Real ranks on gloo, against one plain worker. They are slow to start, so each cluster shows several things."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvbaton.runtime.launch import rendezvous_file, socket_path
from support.answers import (
    FOUR_LETTERS,
    ask,
    assert_handed_off,
    fold,
    ids,
    mixed_requests,
    one_by_one,
    stream,
    together,
    total,
)
from support.block_heads import dspark, make_block_head
from support.by_hand import ByHand
from support.checkpoints import make_checkpoint
from support.cluster import Cluster, free_port, is_alive, run_kvbaton, wait_until
from support.heads import eagle3, make_head
from support.traps import Traps, frozen

LAYERS, KV_HEADS, HEAD_DIM = 3, 6, 16
LETTERED = {"logit_bias": FOUR_LETTERS, "max_tokens": 24}  # so that drafts are accepted
REQUESTS = [
    *mixed_requests(6, seed=8),
    {"prompt": ids(30, "letters"), **LETTERED},
    {"prompt": ids(9, "choices"), "n": 3, "temperature": 1, "seed": 1, **LETTERED},
    {"prompt": ids(40, "grammar"), "guided_regex": "[a-d]{9}-[0-9]{3}", **LETTERED},
    {"prompt": ids(50, "scored"), "echo": True},
]
LONG = {"max_tokens": 30, "ignore_eos": True, "temperature": 1, "seed": 5}
CHUNK = 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two or three ranks can share its heads. Its other widths, and its layers, divide unevenly."""
    shape = {"num_attention_heads": 12, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM}
    return make_checkpoint(tmp_path_factory.mktemp("model"), "qwen2", num_hidden_layers=LAYERS, **shape)


@pytest.fixture(scope="module")
def unsplit(model):
    with Cluster(model, {"context_servers": {"num_instances": 0}}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def expected(unsplit):
    return one_by_one(unsplit, REQUESTS)


@pytest.fixture
def traps(tmp_path):
    return Traps(tmp_path)


def split(tensor=1, pipeline=1, block=32, **keys):
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
    return sizes | {"max_num_tokens": CHUNK, "kv_cache_config": {"tokens_per_block": block}} | keys


def check(cluster, expected, ranks):
    assert together(cluster, REQUESTS) == expected
    warm = one_by_one(cluster, REQUESTS[:3])
    assert warm == expected[:3]
    assert [reply.cached for reply in warm] == [reply.prompt_tokens - 1 for reply in warm]
    assert_handed_off(cluster)
    for worker, count in zip(cluster.workers(), ranks, strict=True):
        assert len({*worker["pids"], *worker["sidecar_pids"]}) == 2 * count


def processes(worker):
    return [psutil.Process(pid) for pid in worker["pids"]]


def test_tp3_to_pp2_with_decodes_in_both_stages_at_once(model, unsplit, expected, traps):
    ngram = {"decoding_type": "NGram", "adaptive": False}
    config = {
        "context_servers": split(tensor=3, block=7),
        "generation_servers": split(pipeline=2, speculative_config=ngram),
    }
    with Cluster(model, config, traps.env) as cluster:
        ask(cluster, ids(33, "bytes"))
        assert total(cluster, "kv_bytes_received") == 33 * LAYERS * 2 * KV_HEADS * HEAD_DIM * 2
        check(cluster, expected, ranks=[3, 2])
        assert total(cluster, "draft_tokens_accepted") > 0

        # While the last stage is held in a step of one answer, the first begins a later step, of the other.
        prompt = ids(50, "held")
        traps.set("gen", len(prompt) + 10, "hang")
        with traps.slowed("gen-0.1"):  # so that neither answer ends before the other has arrived
            other, held = stream(cluster, ids(3, "other"), **LONG | {"max_tokens": 45}), stream(cluster, prompt, **LONG)
            _, first = next(other), next(held)
            wait_until(lambda: total(cluster, "requests_running") == 2)
        traps.sprung("gen")

        def overlapping():
            *_, before, latest = traps.passes("gen-0.1")
            return min(before) > len(prompt) > max(latest)

        wait_until(overlapping)
        traps.release()
        other.close()
        assert fold([first, *held]) == ask(unsplit, prompt, **LONG)

        # NCCL goes on reading the file through which the ranks met.
        rendezvous = rendezvous_file(socket_path(f"{cluster.pid}-gen-0"))
        assert rendezvous.stat().st_size

        # The other ranks do not outlive rank 0.
        ranks = processes(cluster.worker("ctx-0"))
        ranks[0].kill()
        wait_until(lambda: not any(map(is_alive, ranks)))
    assert not rendezvous.exists()


def test_pp2_to_tp3_with_chunks_in_both_stages_at_once_and_a_killed_rank(model, unsplit, expected, traps, tmp_path):
    config = {"context_servers": split(pipeline=2), "generation_servers": split(tensor=3, block=5)}
    config |= {"schedule_style": "generation_first"}
    config |= eagle3(make_head(tmp_path / "head", captured=(0, 1, 2)))
    with Cluster(model, config, traps.env) as cluster, ThreadPoolExecutor(1) as threads:
        check(cluster, expected, ranks=[2, 3])
        assert total(cluster, "handoff_draft_tokens") > 0 and total(cluster, "draft_tokens_accepted") > 0

        # While the last stage is held in a prompt's first chunk, the first begins its second.
        prompt, begun = ids(5 * CHUNK, "held"), len(traps.passes("ctx-0.1"))
        traps.set("ctx", CHUNK, "hang")
        traps.set("gen", len(prompt) + 20, "hang")
        reply = threads.submit(ask, cluster, prompt, stream=True, **LONG)
        traps.sprung("ctx")
        wait_until(lambda: traps.passes("ctx-0.1")[begun:] == [[0], [CHUNK]])
        traps.release("ctx")

        # In the middle of that answer, one of gen's ranks dies.
        traps.sprung("gen")
        ranks = processes(cluster.worker("gen-0"))
        ranks[2].kill()
        wait_until(lambda: not any(map(is_alive, ranks)))
        assert reply.result() == ask(unsplit, prompt, **LONG)
        assert "gen-0 ended: gen-0.2 ended: it was killed" in cluster.log
        assert "Traceback" not in cluster.log
        cluster.wait_clean()


def test_tp2_to_pp2_with_a_block_head_accepts_as_one_rank_does_and_drafts_on_after_a_failover(model, traps, tmp_path):
    drafter = dspark(make_block_head(tmp_path / "head", model, captured=(0, 1, 3)))
    requests = [{"prompt": ids(25 + 9 * i, i), "temperature": i % 2, "seed": i, **LETTERED} for i in range(4)]
    with Cluster(model, drafter | {"context_servers": {"num_instances": 0}}) as single:
        *alone, interrupted = one_by_one(single, requests)
    assert sum(reply.accepted for reply in alone)

    config = {"context_servers": split(tensor=2, block=7), "generation_servers": split(pipeline=2, block=5)}
    with Cluster(model, drafter | config, traps.env) as cluster:
        for _ in ("cold", "warm"):
            replies = one_by_one(cluster, requests[:-1])
            assert [(r, r.proposed, r.accepted) for r in replies] == [(r, r.proposed, r.accepted) for r in alone]
        assert_handed_off(cluster)

        pid, finish = traps.catch_stream(cluster, **requests[-1])
        os.kill(pid, signal.SIGKILL)
        traps.release()
        assert finish() == interrupted
        assert total(cluster, "handoff_draft_tokens") > 0  # the new gen's count
        assert "the drafter has failed" not in cluster.log


def test_tp2_by_pp2_to_tp1_with_its_own_sidecars_and_a_slow_rank_and_a_frozen_one(model, unsplit, expected, traps):
    config = {"context_servers": split(tensor=2, pipeline=2), "cache_transceiver_config": {"backend": "GRPC"}}
    with ByHand(model, config | {"freeze_timeout_ms": 5000}) as cluster, ThreadPoolExecutor(1) as threads:
        cluster.start_worker("ctx-0", env=traps.env, options=["--start-sidecars"])
        cluster.start_worker("gen-0", options=["--start-sidecars", f"--sidecar-port={(port := free_port())}"])
        cluster.wait_ready()
        check(cluster, expected, ranks=[4, 1])
        assert f"at 127.0.0.1:{port} over" in cluster.processes["gen-0"].log
        ctx = cluster.worker("ctx-0")
        listening = {c.laddr.ip for rank in processes(ctx) for c in rank.net_connections() if c.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}

        # The worker replaces a sidecar, under the pool that its rank goes on using. One on a GPU would end with it.
        if os.environ["KVBATON_BACKEND"] != "cuda":
            os.kill(ctx["sidecar_pids"][3], signal.SIGKILL)
            wait_until(lambda: cluster.worker("ctx-0")["sidecar_pids"] != ctx["sidecar_pids"])
            cluster.wait_ready()

        # Rank 0 waits for longer than freeze_timeout_ms, but another is at work.
        with traps.slowed("ctx-0.3"):
            reply = threads.submit(ask, cluster, ids(20, "slow"))
            time.sleep(7)
        assert reply.result() == ask(unsplit, ids(20, "slow"))
        assert_handed_off(cluster)

        family = cluster.processes["ctx-0"].family()
        assert sum("kvbaton_engine.grammar.hosting" not in process.cmdline() for process in family) == 8
        with frozen(ctx["pids"][2]):
            assert ask(cluster, ids(20, "frozen")) == ask(unsplit, ids(20, "frozen"))
            wait_until(lambda: not any(map(is_alive, family)))
        assert "its step loop has made no progress" in cluster.processes["ctx-0"].log


def test_a_sidecar_port_that_cannot_be_had_is_refused_at_once(model):
    address = f"127.0.0.1:{(port := free_port())}"
    result = run_kvbaton("gen", model, "--listen", address, "--start-sidecars", "--sidecar-port", port)
    assert (result.returncode, result.stderr) == (
        1,
        f"kvbaton: error: --listen and --sidecar-port both name {address}\n",
    )
