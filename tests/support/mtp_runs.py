"""Runs a checkpoint's next-token layer in a real cluster."""

import os
import signal

import numpy as np

from support.answers import FOUR_LETTERS, ask, assert_handed_off, ids, total
from support.cluster import Cluster
from support.drafting import Worker, job, outcome
from support.drafts import mtp
from support.traps import Traps


def assert_a_cluster_drafts_as_one_worker(model, folder, style, ctx=None, gen=None):
    """Through a handoff between unlike pools, a warm cache, and the death of gen. Its bits are those of no drafter."""
    prompts, traps = [ids(40, "first"), ids(40, "first") + ids(7, "more"), ids(30, "interrupted")], Traps(folder)
    fields = {"max_tokens": 24, "temperature": 1, "seed": 1, "logit_bias": FOUR_LETTERS}
    jobs = [job(index, prompt, **fields) for index, prompt in enumerate(prompts)]
    (plain := Worker(model, {})).run(jobs)
    alone = Worker(model, mtp(), cache={"enable_block_reuse": False}).run(jobs[:2])

    config = mtp() | {
        "schedule_style": style,
        "context_servers": (ctx or {}) | {"max_num_tokens": 16, "kv_cache_config": {"tokens_per_block": 4}},
        "generation_servers": gen or {},
    }
    with Cluster(model, config, traps.env) as cluster:
        replies = [ask(cluster, prompt, **fields) for prompt in prompts[:2]]
        assert [(reply.proposed, reply.accepted) for reply in replies] == [each[1:] for each in outcome(alone)]
        assert replies[1].cached >= 39 and total(cluster, "handoff_draft_tokens") == 6
        assert_handed_off(cluster)
        pid, finish = traps.catch_stream(cluster, prompts[2], **fields)
        os.kill(pid, signal.SIGKILL)
        traps.release()
        replies.append(finish())
        assert total(cluster, "draft_tokens_accepted") > 0  # by the new gen
        assert "the drafter has failed" not in cluster.log
    for index, reply in enumerate(replies):
        assert np.float32(reply.choices[0].logprobs).tolist() == [t.logprob for t in plain.said[str(index), 0]]
