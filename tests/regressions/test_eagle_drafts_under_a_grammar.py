"""Requests with JSON schemas wait for their KV while others decode, and an EAGLE-3 head drafts for them all."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from support.answers import FOUR_LETTERS, ask, assert_handed_off, ids, one_by_one, total
from support.cluster import Cluster, wait_until
from support.heads import eagle3, make_head
from support.traps import frozen

WIDTH = 3


def request(seed, letters):
    fields = {"name": {"type": "string", "pattern": f"^[a-d]{{{letters}}}$"}, f"ok{seed}": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    sampling = {"temperature": seed % 2, "seed": seed, "logit_bias": FOUR_LETTERS}
    return {"prompt": ids(20 + 7 * seed, seed), "guided_json": schema, "max_tokens": letters + 60} | sampling


WAITERS = [request(seed, letters=24) for seed in range(6)]
BYSTANDER = {"prompt": ids(5, "other"), "max_tokens": 150, "ignore_eos": True, "logit_bias": FOUR_LETTERS}


@pytest.fixture(scope="module", params=["llguidance", "xgrammar"])
def grammar_engine(request, tiny):
    """Its settings, and a plain worker's answers under them."""
    config = {"guided_decoding_backend": request.param, "disable_overlap_scheduler": True}
    with Cluster(tiny, config | {"context_servers": {"num_instances": 0}}) as plain:
        return config, one_by_one(plain, [BYSTANDER, *WAITERS])


@pytest.mark.parametrize("one_model", [True, False], ids=["one model", "two models"])
def test_delayed_schema_requests_get_the_plain_workers_answers(tiny, traps, tmp_path, grammar_engine, one_model):
    config, expected = grammar_engine
    config = config | eagle3(make_head(tmp_path), WIDTH, eagle3_one_model=one_model)
    with Cluster(tiny, config, traps.env) as cluster, ThreadPoolExecutor(len(WAITERS)) as threads:
        (sidecar,) = cluster.worker("gen-0")["sidecar_pids"]
        one_by_one(cluster, [each | {"prompt": [1], "max_tokens": 2} for each in WAITERS])  # compiles the grammars
        _, finish = traps.catch_stream(cluster, act="hang", **BYSTANDER)
        arrived = total(cluster, "handoff_draft_tokens")

        with frozen(sidecar):
            waiting = [threads.submit(ask, cluster, **each) for each in WAITERS]
            wait_until(lambda: total(cluster, "requests_waiting") == len(WAITERS))
            traps.run_on("gen", 60, "hang")
            assert not any(future.done() for future in waiting)
        wait_until(lambda: total(cluster, "requests_running") == 1 + len(WAITERS))
        traps.release()

        replies = [future.result() for future in waiting]
        assert [finish(), *replies] == expected
        for each, reply in zip(WAITERS, replies, strict=True):
            jsonschema.validate(json.loads(reply.text), each["guided_json"])
        assert total(cluster, "handoff_draft_tokens") - arrived == WIDTH * len(WAITERS)
        assert 0 < sum(reply.accepted for reply in replies) < sum(reply.proposed for reply in replies)
        assert "the drafter has failed" not in cluster.log
        assert_handed_off(cluster)
