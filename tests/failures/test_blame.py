"""A fault is put down to the request that caused it, if any did, and leaves no mark on another's answer."""

from support.answers import ask
from support.cluster import PATIENCE_S
from support.traps import frozen


def test_a_prompt_whose_worker_is_stopped_part_way_counts_nothing_as_cached(pair, traps, tiny_plain, background, fresh):
    hasty = {"freeze_timeout_ms": 2000}
    pair.start_worker("gen-0", max_num_tokens=512, kv_cache_config={"max_tokens": 2048}, **hasty)
    with pair.another_router(context_servers={"num_instances": 0}, **hasty) as router:
        pair.wait_up("gen-0", router)
        traps.set("gen", 1024)
        asking = background(ask, router, fresh(1400))
        with frozen(traps.sprung("gen")):
            router.process.wait_for_log("lost gen-0")
        traps.release()
        reply = asking.result(PATIENCE_S)
        assert (reply, reply.cached) == (ask(tiny_plain, fresh(1400)), 0)
        assert router.worker("gen-0")["prompt_tokens_computed"] < 1024 + 1400, "its first chunk was computed twice"
        assert ask(router, fresh(1400)).cached == 1399
