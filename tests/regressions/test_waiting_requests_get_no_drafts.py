"""A request that waits for its KV while gen steps on starts with exactly the drafts that ctx sent, and no others."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from support.answers import ask, assert_handed_off, fold, ids, stream, total
from support.cluster import Cluster, wait_until
from support.drafts import draft_target

WIDTH = 3


def test_a_request_with_a_grammar_waits_out_many_steps_of_others(tiny, tiny_plain):
    # The target drafts for itself, so a draft that came from ctx is accepted and any other would not be.
    # The grammar forbids next to nothing, and the answer is one token from ctx and one step of gen.
    waiter = {"prompt": ids(40, 1), "guided_regex": "[^\\x00]{1,200}", "max_tokens": WIDTH + 2}
    waiter |= {"logit_bias": {81: 60, 82: 60, 83: 60}, "temperature": 1, "seed": 1}
    other = {"prompt": ids(5, 2), "max_tokens": 2000, "ignore_eos": True}

    with Cluster(tiny, draft_target(tiny, WIDTH)) as cluster, ThreadPoolExecutor() as threads:
        decoding = stream(cluster, **other)
        chunks = [next(decoding), next(decoding)]
        (sidecar,) = cluster.worker("gen-0")["sidecar_pids"]
        arrived = total(cluster, "handoff_draft_tokens")

        os.kill(sidecar, signal.SIGSTOP)
        waiting = threads.submit(ask, cluster, **waiter)
        wait_until(lambda: total(cluster, "requests_waiting") == 1)
        decoded = total(cluster, "tokens_generated")
        wait_until(lambda: total(cluster, "tokens_generated") > decoded + 100)
        assert not waiting.done()
        os.kill(sidecar, signal.SIGCONT)

        reply = waiting.result()
        assert total(cluster, "handoff_draft_tokens") - arrived == reply.proposed == reply.accepted == WIDTH
        assert reply == ask(tiny_plain, **waiter)
        assert fold([*chunks, *decoding]) == ask(tiny_plain, **other)
        assert_handed_off(cluster)
