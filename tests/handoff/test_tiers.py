"""Real clusters serve prompts from their tiers, with the bits of one plain worker."""

import shutil

import numpy as np
import pytest

from kvbaton.config import parse_config
from kvbaton.setup_error import SetupError
from kvbaton_engine.worker.plan import plan_worker
from support.answers import ask, ids, next_turn, total
from support.cluster import Cluster, wait_until
from support.families import write_example
from support.family_runs import job, run_jobs
from support.telemetry import Metrics

ALONE = {"context_servers": {"num_instances": 0}}
PROMPT = ids(100, "tiers")


def on_disk(folder, **keys):
    return {"kv_cache_config": {"disk_cache_path": folder, "disk_cache_size": 10**9, **keys}}


def blocks_in(folder):
    return set(folder.glob("*/" + "?" * 32 + ".kv"))


def tokens_from(cluster, origin):
    return Metrics(cluster.url)("prompt_kv_tokens_total", origin=origin)


def test_a_restarted_cluster_serves_from_disk_whatever_its_split(tiny, tiny_plain, tmp_path):
    with Cluster(tiny, on_disk(tmp_path) | {"context_servers": {"tensor_parallel_size": 2}}) as cluster:
        turn = next_turn(cluster, PROMPT, 30)
        ask(cluster, PROMPT[::-1], cache_salt="a")
    with Cluster(tiny, on_disk(tmp_path, tokens_per_block=12) | ALONE | {"pipeline_parallel_size": 2}) as cluster:
        reply = ask(cluster, turn)
        assert (reply, reply.cached) == (ask(tiny_plain, turn), 128)
        assert (tokens_from(cluster, "disk"), total(cluster, "prompt_tokens_computed")) == (128, len(turn) - 128)
        assert [ask(cluster, PROMPT[::-1], cache_salt=salt).cached for salt in "ba"] == [0, 96]
        cluster.wait_clean()


def test_a_state_is_read_from_disk_by_another_split(tmp_path):
    model, disk = write_example(tmp_path / "model", "qwen3_5_text"), on_disk(tmp_path, tokens_per_block=8)
    with Cluster(model, disk | ALONE | {"max_batch_size": 4}) as cluster:
        turn = next_turn(cluster, PROMPT[:30], 12)
    with Cluster(model, disk | ALONE | {"max_batch_size": 4, "tensor_parallel_size": 2}) as cluster:
        reply = ask(cluster, turn, ignore_eos=True)
    (plain,), _ = run_jobs(model, [[job(turn, seed=0, max_tokens=8)]])
    assert reply.cached == 30 + 11
    assert np.float32(reply.choices[0].logprobs).tolist() == [token.logprob for token in plain]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tier")


@pytest.fixture(scope="module")
def small(tiny, folder):
    """Its pool has room for one prompt."""
    with Cluster(tiny, on_disk(folder, max_tokens=128) | ALONE) as cluster:
        yield cluster
        cluster.wait_clean()
        assert "Traceback" not in cluster.log


def push_out(cluster, folder, prompt):
    """Has the prompt's three blocks stored, and then evicted from the pool. Returns their files."""

    def store(prompt):
        before = blocks_in(folder)
        ask(cluster, prompt, max_tokens=1)
        return wait_until(lambda: len(new := blocks_in(folder) - before) == 3 and sorted(new))

    files = store(prompt)
    store([prompt[0] + 1, *prompt[1:]])
    return files


@pytest.mark.parametrize(
    "spoil",
    [
        lambda own, other: own[:-100] + bytes(100),
        lambda own, other: own[: len(own) // 2],
        lambda own, other: b"",
        lambda own, other: other,
        lambda own, other: own[:16] + bytes(32) + own[48:],
    ],
    ids=["damaged", "half written", "empty", "another block", "another fingerprint"],
)
def test_a_bad_block_is_a_miss_and_is_then_replaced(small, folder, tiny_plain, spoil, request):
    prompt = ids(100, request.node.name)
    victim, other, _ = push_out(small, folder, prompt)
    sound, failed = victim.read_bytes(), total(small, "fetches_failed")
    victim.write_bytes(spoil(sound, other.read_bytes()))
    reply = ask(small, prompt)
    assert (reply, reply.cached, total(small, "fetches_failed")) == (ask(tiny_plain, prompt), 0, failed + 1)
    assert wait_until(lambda: victim.exists() and victim.read_bytes()) == sound


def test_requests_outlive_the_disk_and_the_tier_outlives_its_sidecar(small, folder, tiny_plain):
    shutil.rmtree(folder)
    folder.touch()  # so that nothing can be written
    assert ask(small, PROMPT) == ask(tiny_plain, PROMPT)
    wait_until(lambda: total(small, "tier_writes_failed"))
    small.child("gen-0 sidecar").kill()
    small.wait_for_log("its sidecar is back")
    folder.unlink()

    def is_served_from_disk():
        push_out(small, folder, prompt := ids(100, len(blocks_in(folder))))
        reply = ask(small, prompt, max_tokens=1)
        assert reply == ask(tiny_plain, prompt, max_tokens=1)
        return reply.cached == 96

    wait_until(is_served_from_disk)


def test_the_host_tier_has_what_a_small_pool_has_lost(tiny, tiny_plain):
    with Cluster(tiny, {"kv_cache_config": {"max_tokens": 128, "host_cache_size": "1e7"}} | ALONE) as cluster:
        ask(cluster, PROMPT)
        wait_until(lambda: total(cluster, "tier_bytes_written"))
        ask(cluster, PROMPT[::-1])
        reply = ask(cluster, PROMPT)
        assert (reply, reply.cached, tokens_from(cluster, "host")) == (ask(tiny_plain, PROMPT), 96, 96)


@pytest.mark.parametrize(("size", "refusal"), [(16, "is in bytes"), (1e18, "too little memory")])
def test_a_host_tier_that_cannot_work_is_refused_at_start(tiny, size, refusal):
    with pytest.raises(SetupError, match=refusal):
        plan_worker(tiny, parse_config({"kv_cache_config": {"host_cache_size": size}}).generation_servers)
