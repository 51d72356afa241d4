"""`kvbaton verify` passes only if no bit differs, and its probes crossed every part of the cluster."""

import math
import re
from collections import Counter

import pytest

from kvbaton.cli.verify import verify
from kvbaton.v1.worker_pb2 import Counters
from support.by_hand import ByHand
from support.cluster import run_kvbaton
from support.mock_server import mock_server

USAGE = {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 0}}
NGRAM = {"speculative_config": {"decoding_type": "NGram"}}


def flipping(field, when, info=lambda probes: {"workers": []}):
    """A router whose third token's `field` is off by its last bit `when(the request, how often it has been asked)`."""
    asked = Counter()

    def answer(request, body):
        if request.path == "/v1/models":
            return 200, {}, {"data": [{"id": "mock", "max_model_len": 4096}]}
        if request.path == "/cluster_info":
            return 200, {}, info(asked.total())
        asked[body["prompt"]] += 1
        values = {"token": -0.5, "top": -0.5}
        if when(body, asked[body["prompt"]]):
            values[field] = math.nextafter(-0.5, 0)
        scores = {
            "tokens": ["a", "b", "c"],
            "token_logprobs": [-1.0, -2.0, values["token"]],
            "top_logprobs": [{"a": -1.0}, {"b": -2.0}, {"z": values["top"]}],
        }
        return 200, {}, {"choices": [{"text": "abc", "finish_reason": "length", "logprobs": scores}], "usage": USAGE}

    return mock_server(answer)


@pytest.mark.parametrize(
    ("field", "when", "status", "expected"),
    [
        ("token", lambda body, times: False, 0, "Every token and every logprob bit is the same"),
        ("token", lambda body, times: times == 2 and "seed" not in body, 1, "then warm: 4 of 8 probes differ"),
        ("top", lambda body, times: times == 3 and "seed" in body, 1, "alone, then in a crowd of 40: 4 of 8 probes"),
    ],
    ids=["exact", "greedy when warm", "seeded in a crowd"],
)
def test_verify_fails_on_one_flipped_bit(field, when, status, expected):
    with flipping(field, when) as url:
        done = run_kvbaton("verify", "--url", url)
    assert expected in done.stdout
    assert done.returncode == status
    assert ("at token 2" in done.stdout) == bool(status)


def test_verify_does_not_pass_a_server_that_sends_no_logprobs():
    reply = {
        "data": [{"id": "mock"}],
        "workers": [],
        "choices": [{"text": "", "finish_reason": "stop", "logprobs": None}],
    }
    with mock_server(lambda *_: (200, {}, reply)) as url:
        done = run_kvbaton("verify", "--url", url)
    assert done.returncode == 1
    assert "no bits to compare" in done.stderr


@pytest.mark.parametrize(
    ("roles", "later", "expected"),
    [
        ({"ctx": {}}, {}, "the config has ctx workers, but the router has found none"),
        ({}, {"handoffs_failed": 3}, "3 handoffs to gen-0 at g:1 failed"),
        ({}, {"pids": [2]}, "gen-0 at g:1 was restarted"),
        ({}, {"address": "g:2"}, "gen-0 at g:1 is gone"),
    ],
)
def test_it_fails_on_a_fault_that_the_answers_hide(capsys, roles, later, expected):
    def info(probes):
        worker = {"id": "gen-0", "role": "gen", "address": "g:1", "state": "ready", "pids": [1], "handoffs_failed": 0}
        counters = dict.fromkeys(Counters.DESCRIPTOR.fields_by_name, probes)
        return {"roles": roles, "workers": [counters | worker | (later if probes else {})]}

    with flipping("token", lambda *_: False, info) as url:
        assert not verify(url, crowd=0, max_tokens=3)
    assert expected in capsys.readouterr().out


@pytest.fixture(scope="module")
def workers(tiny):
    """Only ctx has a drafter, and nothing is cached. Each test's router says what the cluster should have."""
    config = {"max_seq_len": 256, "kv_cache_config": {"max_tokens": 4096, "enable_block_reuse": False}}
    with ByHand(tiny, config) as cluster:
        cluster.start("ctx-0", **NGRAM)
        cluster.start("gen-0")
        cluster.wait_ready()
        yield cluster


@pytest.fixture
def verdict(workers, capsys):
    def run(router=workers):
        return verify(router.url, crowd=0, max_tokens=1), capsys.readouterr().out

    return run


def test_it_sends_what_is_needed_to_cross_every_part(workers, verdict):
    """The first probes are too short to leave gen, and have no room for a draft."""
    ctx = workers.config["context_servers"] | NGRAM
    conditional = {"max_local_prefill_length": 120}
    with workers.another_router(context_servers=ctx, conditional_disagg_config=conditional) as router:
        router.wait_ready()
        passed, said = verdict(router)
    assert passed
    assert re.search(r"is the same, across 1 ctx and 1 gen, [\d,]+ bytes of KV moved", said)


def test_it_names_each_part_that_does_no_work(workers, verdict):
    config = NGRAM | {"kv_cache_config": {}, "conditional_disagg_config": {"max_local_prefill_length": 256}}
    with workers.another_router(**config) as router:
        router.wait_ready()
        passed, said = verdict(router)
    assert not passed
    for gap in ("ctx-0 at .* prefilled nothing", "no KV moved to gen-0", "gen-0 at .* verified no draft"):
        assert re.search(gap, said)
    for gap in ("no draft came from ctx", "found in a cache", "max_local_prefill_length"):
        assert gap in said


def test_it_fails_while_ctx_is_down(workers):
    workers.stop("ctx-0")
    done = run_kvbaton("verify", "--url", workers.url, "--crowd=0", "--max-tokens=2")
    assert done.returncode == 1
    assert re.search(r"NOT verified: .*\n  ctx-0 at \S+ is down", done.stdout)
