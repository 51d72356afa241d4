"""Faults between the prefill and the first decode step, with the KV on its way over TCP."""

import asyncio
import random
from contextlib import aclosing, contextmanager

import pytest

from kvbaton.client import AsyncClient
from support.answers import FOUR_LETTERS, ask, body, cold_ids, one_by_one, stream, together, total
from support.cluster import PATIENCE_S, wait_until
from support.drafts import ngram
from support.trap_hooks import UNWELCOME
from support.traps import frozen


@contextmanager
def stalled_source(pair):
    """Holds the next transfer in flight. One goes first, so that the sidecars are connected already."""
    moved = total(pair, "kv_bytes_received")
    ask(pair, cold_ids(5, "connects"))
    assert total(pair, "kv_bytes_received") > moved
    assert pair.worker("gen-0")["transport"] == "nixl"
    pair.wait_clean()
    with frozen(pair.pid("ctx-0 sidecar")):
        yield lambda: wait_until(lambda: pair.worker("gen-0")["blocks_in_use"], "the transfer to begin")


async def test_waves_of_cancellations_leave_the_pools_clean(pair, tiny_plain, fresh):
    rng = random.Random(0)

    async def cancelled(client, prompt):
        async with aclosing(client.stream(tokens=prompt, max_tokens=200, ignore_eos=True)) as pieces:
            async for _ in pieces:
                await asyncio.Event().wait()

    async with AsyncClient(pair.grpc_address) as client:
        for wave in range(5):
            calls = [asyncio.create_task(cancelled(client, fresh(40, (wave, i)))) for i in range(50)]
            await asyncio.to_thread(wait_until, lambda: pair.worker("ctx-0")["requests_waiting"])
            for call in rng.sample(calls, 50):
                await asyncio.sleep(rng.random() / 200)
                assert call.cancel()
            await asyncio.wait(calls)
    wait_until(lambda: not any(w["requests_waiting"] + w["requests_running"] for w in pair.workers()))
    pair.wait_clean()
    assert ask(pair, fresh(240)) == ask(tiny_plain, fresh(240))  # which takes every block


@pytest.mark.parametrize(
    "victims", [["ctx-0"], ["ctx-0 sidecar"], ["ctx-0", "ctx-0 sidecar"], ["gen-0 sidecar"]], ids=str
)
def test_a_process_dies_in_mid_transfer(pair, tiny_plain, background, fresh, victims):
    computed = total(pair, "prompt_tokens_computed")
    with stalled_source(pair) as in_flight:
        reply = background(ask, pair, fresh(100))
        in_flight()
        for victim in victims:
            pair.processes[victim].popen.kill()
            pair.processes[victim].popen.wait()
    assert reply.result(PATIENCE_S) == ask(tiny_plain, fresh(100))
    assert total(pair, "prompt_tokens_computed") >= computed + 100


def test_gen_dies_in_mid_transfer(pair, tiny_plain, background, fresh):
    with stalled_source(pair) as in_flight:
        reply = background(ask, pair, fresh(100))
        in_flight()
        pair.kill("gen-0")
        pair.wait_clean()
    pair.start_worker("gen-0")
    assert reply.result(PATIENCE_S) == ask(tiny_plain, fresh(100))


def test_gen_refuses_after_the_prefill(pair, fresh):
    computed = total(pair, "prompt_tokens_computed", "ctx")
    assert pair.http.post("/v1/completions", json=body([UNWELCOME, *fresh(99)])).status_code == 400
    assert total(pair, "prompt_tokens_computed", "ctx") == computed + 100
    pair.wait_clean()


def test_gen_stalls_past_its_lease_while_ctx_reuses_the_blocks(pair, tiny_plain, background, fresh):
    failed = total(pair, "handoffs_failed")
    with stalled_source(pair) as in_flight:
        reply = background(ask, pair, fresh(200))
        in_flight()
        with frozen(pair.pid("gen-0")):
            # It needs no gen, and every block of ctx: it ends only once the lease has lapsed.
            assert ask(pair, fresh(250, "next"), max_tokens=1) == ask(tiny_plain, fresh(250, "next"), max_tokens=1)
    assert reply.result(PATIENCE_S) == ask(tiny_plain, fresh(200))
    assert total(pair, "handoffs_failed") == failed + 1


def test_an_aborted_transfer_cannot_land_in_the_next_request(pair, tiny_plain, background, fresh):
    with stalled_source(pair) as in_flight:
        aborted = stream(pair, fresh(200, "aborted"))
        next(aborted)
        held = in_flight()
        aborted.close()
        wait_until(lambda: not pair.worker("ctx-0")["blocks_in_use"])
        reply = background(ask, pair, fresh(200))
        wait_until(lambda: pair.worker("gen-0")["requests_waiting"] == 2)  # the transfer still counts
        assert pair.worker("gen-0")["blocks_in_use"] == held
    assert reply.result(PATIENCE_S) == ask(tiny_plain, fresh(200))


def test_a_late_transfer_is_recomputed_and_counted(pair, tiny_plain, fresh):
    pair.start_worker("gen-0", cache_transceiver_config={"kv_transfer_timeout_ms": 1500})
    pair.wait_up("gen-0")
    with stalled_source(pair):
        assert ask(pair, fresh(100)) == ask(tiny_plain, fresh(100))
    gen = pair.worker("gen-0")
    assert (gen["handoffs_failed"], gen["prompt_tokens_computed"]) == (1, 100)


@pytest.mark.parametrize("drafts", [True, False])
def test_twenty_requests_share_pools_that_fit_one(pair, tiny_plain, fresh, drafts):
    if drafts:
        pair.start_worker("gen-0", **ngram())
        pair.wait_up("gen-0")
    fields = {"max_tokens": 36, "logit_bias": FOUR_LETTERS, "temperature": 1}
    requests = [{"prompt": fresh(220, i), "seed": i} | fields for i in range(20)]
    replies = together(pair, requests)
    assert replies == one_by_one(tiny_plain, requests)
    assert any(reply.accepted for reply in replies) == drafts


@pytest.mark.parametrize(("victim", "survivor"), [("ctx-0", "gen-0"), ("gen-0", "ctx-0")])
def test_a_worker_restarts_on_the_same_port_ten_times(pair, tiny_plain, fresh, victim, survivor):
    for turn in range(10):
        pair.kill(victim)
        pair.start_worker(victim)
        pair.wait_up(victim)
        moved = total(pair, "kv_bytes_received")
        assert ask(pair, fresh(40, turn)) == ask(tiny_plain, fresh(40, turn))
        assert total(pair, "kv_bytes_received") > moved
    assert pair.worker(survivor)["pids"] == [pair.pid(survivor)]
    assert all(process.popen.poll() is None for process in pair.processes.values())
