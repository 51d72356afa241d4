"""Two ctx under round robin and a gen, each with its own block size, read each other's caches."""

import pytest

from support.answers import ask, cold_ids, ids, next_turn, total
from support.by_hand import ByHand
from support.cluster import wait_until

BLOCK_SIZES = {"ctx-0": 32, "ctx-1": 8, "gen-0": 16}


def pool(name):
    return {"kv_cache_config": {"max_tokens": 4096, "tokens_per_block": BLOCK_SIZES[name]}}


def wait_watched(fleet):
    wait_until(lambda: all(worker["blocks_indexed"] is not None for worker in fleet.workers()))


@pytest.fixture(scope="module")
def fleet(tiny):
    with ByHand(tiny, {"context_servers": {"router": {"type": "round_robin"}}}, ctx=2) as fleet:
        for name in BLOCK_SIZES:
            fleet.start(name, **pool(name))
        fleet.wait_ready()
        wait_watched(fleet)
        yield fleet
        fleet.wait_clean()
        assert not any(worker["fetches_failed"] or worker["handoffs_failed"] for worker in fleet.workers())


def test_each_turn_finds_all_of_the_last(fleet, tiny_plain):
    turn, computed = cold_ids(38, "turns"), total(fleet, "prompt_tokens_computed", "ctx")
    for _ in range(3):
        turn = next_turn(fleet, turn, 70, question=6)
    reply = ask(fleet, turn)
    assert (reply, reply.cached) == (ask(tiny_plain, turn), len(turn) - 7)  # an answer's last token has no KV
    assert total(fleet, "prompt_tokens_computed", "ctx") - computed == 38 + 3 * 7


def test_a_shared_prefix_is_computed_once(fleet, tiny_plain):
    shared, computed = cold_ids(100, "shared"), total(fleet, "prompt_tokens_computed", "ctx")
    prompts = [[*shared, 100 + i, *ids(9, i)] for i in range(4)]
    replies = [ask(fleet, prompt, max_tokens=1) for prompt in prompts]  # so that no gen has the KV
    assert replies == [ask(tiny_plain, prompt, max_tokens=1) for prompt in prompts]
    assert [reply.cached for reply in replies] == [0, 100, 100, 100]
    assert total(fleet, "prompt_tokens_computed", "ctx") - computed == 100 + 4 * 10


def test_a_salt_reaches_only_its_own_kv(fleet):
    prompt = ids(100, "salted")
    assert [ask(fleet, prompt, cache_salt=salt).cached for salt in "aabbca"] == [0, 99, 0, 99, 0, 99]


def test_a_restarted_worker_computes_nothing_that_the_others_have(fleet, tiny_plain):
    ask(fleet, prompt := cold_ids(100, "restart"))
    fleet.start_worker("ctx-1", **pool("ctx-1"))
    fleet.wait_for("ctx-1", state="ready", pids=str(fleet.processes["ctx-1"].pid))
    assert [ask(fleet, prompt) for _ in range(2)] == [ask(tiny_plain, prompt)] * 2
    assert [fleet.worker("ctx-1")[counter] for counter in ("tokens_fetched", "prompt_tokens_computed")] == [99, 1]
