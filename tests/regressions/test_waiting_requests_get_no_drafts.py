"""A request that waits for its KV while gen steps on starts with exactly the drafts that ctx sent, and no others."""

from concurrent.futures import ThreadPoolExecutor

from support.answers import ask, assert_handed_off, ids, total
from support.cluster import Cluster, wait_until
from support.drafts import draft_target
from support.traps import frozen

WIDTH = 3


def test_a_request_with_a_grammar_waits_out_many_steps_of_others(tiny, tiny_plain, traps):
    # The target drafts for itself, so a draft that came from ctx is accepted and any other would not be.
    # The grammar forbids next to nothing, and the answer is one token from ctx and one step of gen.
    waiter = {"prompt": ids(40, 1), "guided_regex": "[^\\x00]{1,200}", "max_tokens": WIDTH + 2}
    waiter |= {"logit_bias": {81: 60, 82: 60, 83: 60}, "temperature": 1, "seed": 1}
    other = {"prompt": ids(5, 2), "max_tokens": 200, "ignore_eos": True}

    with Cluster(tiny, draft_target(tiny, WIDTH), traps.env) as cluster, ThreadPoolExecutor() as threads:
        _, finish = traps.catch_stream(cluster, act="hang", **other)
        (sidecar,) = cluster.worker("gen-0")["sidecar_pids"]
        arrived = total(cluster, "handoff_draft_tokens")

        with frozen(sidecar):
            waiting = threads.submit(ask, cluster, **waiter)
            wait_until(lambda: total(cluster, "requests_waiting") == 1)
            traps.run_on("gen", 150, "hang")
            assert not waiting.done()
        wait_until(lambda: total(cluster, "requests_running") == 2)
        traps.release()

        reply = waiting.result()
        assert total(cluster, "handoff_draft_tokens") - arrived == reply.proposed == reply.accepted == WIDTH
        assert reply == ask(tiny_plain, **waiter)
        assert finish() == ask(tiny_plain, **other)
        assert_handed_off(cluster)
