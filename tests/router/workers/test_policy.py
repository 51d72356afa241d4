import random
import runpy
from pathlib import Path

import pytest

from kvbaton_router.workers.cache_index import CacheIndex
from kvbaton_router.workers.holders import find_holders, peers_for
from kvbaton_router.workers.routing import CHOICE_LOAD, PATIENCE, PULLED_TOKEN_LOAD, CacheAware
from support.answers import ids
from support.caches import catch_up, cut_prompt, feed_of, store
from support.toy import toy_manager

PREFIX = ids(512, "prefix")


class Worker:
    def __init__(self, has=(), load=0, tokens_per_block=32, lookahead=0):
        self.load, self.cache = load, CacheIndex()
        manager = toy_manager(256, tokens_per_block, lookahead)
        store(manager, has)
        catch_up(self.cache, feed_of(manager))


def send(policy, workers, tokens, token_cost=1, salt=""):
    """Returns the number of the worker that is picked. It then expects the prompt."""
    prompt = cut_prompt(tokens, *(worker.cache for worker in workers), salt=salt)
    worker = policy.pick(workers, prompt, token_cost)
    worker.cache.expect(prompt)
    return workers.index(worker)


def test_the_longest_match_wins_whatever_the_block_sizes():
    workers = [Worker(PREFIX[:200], 0, 7), Worker(PREFIX[:400], 0, 64, lookahead=1), Worker(PREFIX[:300], 0, 16)]
    assert send(CacheAware(), workers, PREFIX) == 1


def test_another_salt_matches_nothing():
    assert send(CacheAware(), [Worker(), Worker(PREFIX, load=1)], PREFIX, salt="other") == 0


@pytest.mark.parametrize(
    ("load", "token_cost", "picked"),
    [
        (512, 1, 1),
        (512 * PATIENCE, 1, 0),
        (CHOICE_LOAD // 2, PULLED_TOKEN_LOAD, 1),
        (2 * CHOICE_LOAD, PULLED_TOKEN_LOAD, 0),
    ],
)
def test_a_match_is_weighed_against_load(load, token_cost, picked):
    assert send(CacheAware(), [Worker(), Worker(PREFIX, load)], PREFIX + ids(8, 0), token_cost) == picked


def test_a_job_names_the_few_workers_that_have_the_most_and_more_than_its_own():
    workers = [
        Worker(PREFIX[:length], load) for length, load in [(64, 0), (0, 0), (512, 9), (512, 1), (96, 0), (128, 0)]
    ]
    prompt = cut_prompt(PREFIX, workers[0].cache)

    def peers(worker):
        return [workers.index(peer) for peer, _ in peers_for(workers[worker], find_holders(workers, prompt), prompt)]

    assert [peers(0), peers(5), peers(2)] == [[3, 2, 5], [3, 2], []]
    computing = workers[1].cache.begin_computing(prompt, 0)
    assert peers(5) == [1, 3, 2]
    workers[1].cache.end_computing(computing)
    assert peers(5) == [3, 2]


def test_new_prompts_take_turns_even_between_repeats():
    policy, workers = CacheAware(), [Worker(), Worker()]
    assert [send(policy, workers, ids(100, i // 2)) for i in range(8)] == [0, 0, 1, 1, 0, 0, 1, 1]


def test_a_burst_of_one_new_prefix_goes_to_one_worker_before_any_news():
    policy, workers = CacheAware(), [Worker() for _ in range(4)]
    assert send(policy, workers, PREFIX + ids(8, "first")) == 0
    workers[0].load = 520
    assert {send(policy, workers, PREFIX + ids(8, i)) for i in range(6)} == {0}


@pytest.mark.parametrize("load", [0, 100])
def test_a_popular_prefix_spreads_even_under_light_load(load):
    policy, workers = CacheAware(), [Worker(PREFIX, load), Worker(), Worker()]
    picks = [send(policy, workers, PREFIX + ids(100, i)) for i in range(120)]
    assert set(picks[:10]) == {0}
    assert set(picks[-10:]) >= {1, 2}


def test_a_conversation_stays_where_it_began():
    policy, workers = CacheAware(), [Worker(PREFIX, load=500), Worker()]
    assert {send(policy, workers, PREFIX + ids(100 * turn, "talk")) for turn in range(1, 16)} == {0}


def conversations(count, seed):
    """All open with one block. Each turn sends the whole of its conversation again, and a little more."""
    rng, trace = random.Random(seed), []
    for number in range(1, count + 1):
        time, blocks = rng.uniform(0, 600), [0]
        for turn in range(rng.choice([1, 1, 2, 4, 8])):
            blocks = blocks + [1000 * number + len(blocks) + i for i in range(rng.randint(1, 4 if turn else 20))]
            trace.append((time := time + rng.expovariate(1 / 10), blocks))
    return sorted(trace)


@pytest.mark.parametrize("busy", [0.1, 1.2])
async def test_a_replay_hits_nearly_as_often_as_one_shared_cache_and_stays_even(busy):
    replay = runpy.run_path(Path(__file__).parents[3] / "benchmarks/routing_replay.py")["replay"]
    trace = conversations(400, seed=1)
    aware, turns = [await replay(trace, policy, 4, 200, busy) for policy in ("kv_cache_aware", "round_robin")]
    shared = await replay(trace, "round_robin", 1, 800, busy)
    assert aware.hit_rate > 0.9 * shared.hit_rate > 1.5 * turns.hit_rate
    assert aware.imbalance < 1.15
    fetching = await replay(trace, "kv_cache_aware", 4, 200, busy, peer_reads=True)
    assert fetching.hit_rate > 0.97 * shared.hit_rate
