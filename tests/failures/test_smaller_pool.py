"""A worker sizes its pool by the memory that is free, so it may come back smaller than a job was planned for."""

import os
import signal

import pytest

from support.answers import ask, fold, ids, stream
from support.by_hand import ByHand

PLANNED, SMALLER = 2040, 1500


def test_an_answer_resumes_on_a_smaller_gen_and_fails_only_if_it_outgrows_it(tiny, tiny_plain):
    endless = {"prompt": ids(8, 1), "max_tokens": PLANNED, "ignore_eos": True, "temperature": 1, "seed": 1}
    whole = ask(tiny_plain, **endless)
    ending = endless | {"stop": "".join(whole.choices[0].tokens[SMALLER - 200 :][:3])}

    with ByHand(tiny, ctx=0) as cluster:
        cluster.start("gen-0")
        cluster.wait_ready()
        fits, outgrows = stream(cluster, **ending), stream(cluster, **endless)
        chunks, _ = [next(fits)], next(outgrows)
        os.kill(cluster.processes["gen-0"].pid, signal.SIGKILL)
        cluster.start_worker("gen-0", max_seq_len=SMALLER)

        reply = fold([*chunks, *fits])
        assert (reply, reply.finish_reason) == (ask(tiny_plain, **ending), "stop")
        with pytest.raises(AssertionError, match=r"outgrown|maximum context length"):
            list(outgrows)
        assert cluster.worker("gen-0")["prompt_tokens_computed"] > 0
