"""Two real ctx workers, with blocks of different sizes. Neither reads the other's, so only routing makes a hit."""

import pytest

from support.answers import ask, ids, together
from support.by_hand import ByHand
from support.cluster import wait_until

BLOCK_SIZES = {"ctx-0": 32, "ctx-1": 8}


def pool(name, **keys):
    return {"kv_cache_config": {"max_tokens": 4096, "tokens_per_block": BLOCK_SIZES[name], **keys}}


def indexed(router):
    return {worker["id"]: worker["blocks_indexed"] for worker in router.workers()}


def wait_watched(router):
    router.wait_ready()
    wait_until(lambda: all(indexed(router)[name] is not None for name in BLOCK_SIZES))


def prefiller(router, prompt, **fields):
    """The ctx that prefills a prompt, and how many of its tokens were cached."""
    before = {worker["id"]: worker["prompt_tokens_computed"] for worker in router.workers()}
    cached = ask(router, prompt, **fields).cached
    [name] = [worker["id"] for worker in router.workers() if worker["prompt_tokens_computed"] > before[worker["id"]]]
    return name, cached


@pytest.fixture(scope="module")
def fleet(tiny):
    with ByHand(tiny, {"peer_reads": "never"}, ctx=2) as fleet:
        fleet.start("gen-0")
        for name in BLOCK_SIZES:
            fleet.start(name, **pool(name))
        wait_watched(fleet)
        yield fleet
        fleet.wait_clean()


def test_a_prompt_returns_to_the_worker_that_has_its_start(fleet):
    prompts = [ids(96, f"return {i}") for i in range(4)]
    homes = [prefiller(fleet, prompt)[0] for prompt in prompts]
    assert sorted(homes) == ["ctx-0", "ctx-0", "ctx-1", "ctx-1"]
    for i in (0, 2, 3, 3, 1):
        prompts[i] += (more := ids(10, len(prompts[i])))
        assert prefiller(fleet, prompts[i]) == (homes[i], len(prompts[i]) - len(more))
    assert indexed(fleet)["gen-0"] is None  # it is alone in its role


def test_each_salt_has_a_home_of_its_own(fleet):
    homes = {salt: prefiller(fleet, ids(96, "salted"), cache_salt=salt) for salt in "ab"}
    assert sorted(homes.values()) == [("ctx-0", 0), ("ctx-1", 0)]
    for salt in "bba":
        assert prefiller(fleet, ids(96, "salted"), cache_salt=salt) == (homes[salt][0], 95)


def test_a_burst_of_one_new_prefix_goes_to_one_worker(fleet):
    replies = together(fleet, [{"prompt": ids(800, "burst") + ids(4, i)} for i in range(4)])
    assert [reply.cached for reply in replies].count(0) == 1


def test_a_new_router_learns_what_is_cached_and_each_hears_of_the_others_work(fleet):
    prompts = [ids(96, f"routers {i}") for i in range(3)]
    homes = [prefiller(fleet, prompt)[0] for prompt in prompts[:2]]
    with fleet.another_router() as new:
        new.wait_ready()
        wait_until(lambda: indexed(new) == indexed(fleet))
        assert [prefiller(new, prompts[i]) for i in (1, 1, 0)] == [(homes[i], 95) for i in (1, 1, 0)]
        home, _ = prefiller(new, prompts[2])
        wait_until(lambda: indexed(new) == indexed(fleet))
        assert [prefiller(fleet, prompts[2]) for _ in range(2)] == [(home, 95)] * 2


def test_a_lone_worker_is_watched_only_while_it_has_company(fleet):
    def listing(*names):
        return {"context_servers": {"urls": [fleet.addresses[name] for name in names]}}

    with fleet.another_router(**listing("ctx-0")) as router:
        router.wait_ready()
        ask(router, prompt := ids(96, "alone"))
        assert indexed(router) == {"ctx-0": None, "gen-0": None}
        router.process.write_config(router.process.config | listing("ctx-1", "ctx-0"))
        wait_until(lambda: indexed(router) == indexed(fleet))
        assert [prefiller(router, prompt) for _ in range(2)] == [("ctx-0", 95)] * 2
        router.process.write_config(router.process.config | listing("ctx-0"))
        wait_until(lambda: indexed(router) == {"ctx-0": None, "gen-0": None})


def test_a_restarted_worker_is_indexed_afresh_and_one_without_reuse_not_at_all(fleet):
    def restart(**keys):
        fleet.start_worker("ctx-1", **pool("ctx-1", **keys))
        fleet.wait_for("ctx-1", state="ready", pids=str(fleet.processes["ctx-1"].pid))

    restart(enable_block_reuse=False)
    assert {prefiller(fleet, ids(96, f"unshared {i}"))[0] for i in range(2)} == set(BLOCK_SIZES)
    assert indexed(fleet)["ctx-1"] is None

    restart()
    wait_until(lambda: indexed(fleet)["ctx-1"] == 0)
    homes = {prefiller(fleet, prompt)[0]: prompt for prompt in (ids(96, "after"), ids(96, "after too"))}
    wait_until(lambda: indexed(fleet)["ctx-1"] == 96 // 8)
    assert [prefiller(fleet, homes["ctx-1"]) for _ in range(2)] == [("ctx-1", 95)] * 2
