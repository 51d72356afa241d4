"""A worker sizes its pool by the memory that is free, so it may come back smaller than a job was planned for."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.answers import FOUR_LETTERS, ask, fold, ids, stream, total
from support.by_hand import ByHand
from support.cluster import wait_until

PLANNED, SMALLER = 300, 200


def test_an_answer_resumes_on_a_smaller_gen_and_fails_only_if_it_outgrows_it(tiny, tiny_plain, traps):
    endless = {"prompt": ids(8, 1), "max_tokens": PLANNED, "ignore_eos": True, "temperature": 1, "seed": 1}
    endless["logit_bias"] = FOUR_LETTERS
    whole = ask(tiny_plain, **endless)
    ending = endless | {"stop": whole.text[SMALLER - 50 :][:20]}

    with ByHand(tiny, ctx=0) as cluster:
        cluster.start("gen-0", env=traps.env)
        cluster.wait_ready()
        traps.set("gen", 20)
        fits, outgrows = stream(cluster, **ending), stream(cluster, **endless)
        chunks = [next(fits)]
        gen = traps.sprung("gen")
        with ThreadPoolExecutor(1) as threads:
            begun = threads.submit(next, outgrows)
            wait_until(lambda: sum(total(cluster, f"requests_{now}") for now in ("waiting", "running")) == 2)
            traps.run_on("gen", 40)
            begun.result()
        os.kill(gen, signal.SIGKILL)
        cluster.start_worker("gen-0", max_seq_len=SMALLER)

        reply = fold([*chunks, *fits])
        assert (reply, reply.finish_reason) == (ask(tiny_plain, **ending), "stop")
        with pytest.raises(AssertionError, match=r"outgrown|maximum context length"):
            list(outgrows)
        assert cluster.worker("gen-0")["prompt_tokens_computed"] > 0
