"""Whoever prefilled owns the prompt's usage: it crosses the handoff, and gen reports it."""

import itertools
from pathlib import Path

import pytest
import yaml

import kvbaton
from support.answers import ask, assert_handed_off, cold_ids, ids, together
from support.cluster import Cluster

NO_REUSE = {"kv_cache_config": {"enable_block_reuse": False}}


@pytest.fixture(
    scope="module",
    params=itertools.product(["context_first", "generation_first"], [True, False]),
    ids=lambda param: f"{param[0]}, gen's cache {'on' if param[1] else 'off'}",
)
def split(request, tiny):
    style, gen_caches = request.param
    with Cluster(tiny, {"schedule_style": style, "generation_servers": {} if gen_caches else NO_REUSE}) as cluster:
        yield cluster


def over_http(cluster, prompt, streamed):
    reply = ask(cluster, prompt, stream=streamed, ignore_eos=True)
    return reply.prompt_tokens, reply.cached, reply.completion_tokens


def over_grpc(cluster, prompt, streamed):
    with kvbaton.Client(cluster.grpc_address) as client:
        options = {"tokens": prompt, "max_tokens": 8, "ignore_eos": True}
        usage = (list(client.stream(**options))[-1] if streamed else client.generate(**options)).usage
    return usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens


@pytest.mark.parametrize("length", [17, 64, 70])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("call", [over_http, over_grpc])
def test_a_new_prompt_has_none_cached_and_its_repeat_all_but_one(split, call, streamed, length):
    prompt = cold_ids(length, 0)
    assert call(split, prompt, streamed) == (length, 0, 8)
    assert call(split, prompt, streamed) == (length, length - 1, 8)
    assert_handed_off(split)


def test_cached_tokens_are_the_longest_shared_prefix(split):
    prompt = cold_ids(80, 0)
    ask(split, prompt)
    assert ask(split, prompt[:45] + ids(9, 1)).cached == 45


def test_a_real_model_with_ctx_at_pp4_gives_the_plain_workers_answers_and_counts(smol, plain):
    config = yaml.safe_load((Path(__file__).parents[2] / "examples/pipelined_prefill.yaml").read_text())
    config["context_servers"]["max_num_tokens"] = 8  # so that short prompts fill the pipeline
    prompts = ["Rivers carve valleys. " * 9 + "In short,", "What is the capital of Germany?", "Seven times six is"]
    requests = [{"prompt": prompt, "temperature": seed % 2, "seed": seed} for seed, prompt in enumerate(prompts)]
    with Cluster(smol, config) as cluster:
        cold, warm = together(cluster, requests), together(cluster, requests)
        assert cold == warm == together(plain, requests)
        assert [reply.cached for reply in cold] == [0, 0, 0]
        assert [reply.cached for reply in warm] == [reply.prompt_tokens - 1 for reply in warm]
        assert len(cluster.worker("ctx-0")["pids"]) == 4
        assert_handed_off(cluster)
