"""With steps that take a GPU's time, a cluster that tunes itself does as well as one that is tuned for each load."""

import random
from collections.abc import Callable
from contextlib import closing
from statistics import mean
from typing import NamedTuple

import pytest

from support.timed import LIMITS, TimedWorld

TARGETS = {"ttft_ms": 1000, "tpot_ms": 60, "max_pause_ms": 200}
FIXED_RULES = (0, 500, 2000, LIMITS.max_seq_len)  # values of max_local_prefill_length


class Mix(NamedTuple):
    requests: int
    rate: float
    prompt_tokens: Callable[[random.Random], int]
    output_tokens: int


MIXES = {
    "chat, which fills gen": Mix(300, 115, lambda rng: rng.randint(200, 900), 48),
    "documents, which swamp ctx": Mix(150, 38, lambda rng: rng.randint(1000, 4000), 12),
    "a few long among the short": Mix(300, 115, lambda rng: rng.choice([4000, *[rng.randint(50, 800)] * 6]), 12),
}


def offer(world, mix):
    """The same requests at the same Poisson times, in any world."""
    rng, timings = random.Random(0), []
    for _ in range(mix.requests):
        timings.append(world.ask(world.new_prompt(mix.prompt_tokens(rng)), mix.output_tokens))
        world.loop.run_for(rng.expovariate(mix.rate))
    return timings


def share_kept(timings):
    return mean(all(1000 * getattr(t, key[:-3]) <= ms for key, ms in TARGETS.items()) for t in timings)


def under_a_fixed_rule(monkeypatch, mix, limit):
    rule = {"max_local_prefill_length": limit}
    with closing(TimedWorld(monkeypatch, 8, 8, latency_targets=TARGETS, conditional_disagg_config=rule)) as world:
        timings = offer(world, mix)
        world.settle()
    return share_kept(timings)


def test_under_a_shifting_mix_it_matches_the_best_fixed_rule_for_each(monkeypatch):
    """Each fixed rule starts each mix on an idle cluster. The policy goes from one to the next without a break."""
    with closing(TimedWorld(monkeypatch, 8, 8, latency_targets=TARGETS)) as world:
        timings = {name: offer(world, mix) for name, mix in MIXES.items()}
        world.settle()

    best_everywhere = set(FIXED_RULES)
    for name, mix in MIXES.items():
        fixed = {limit: under_a_fixed_rule(monkeypatch, mix, limit) for limit in FIXED_RULES}
        assert share_kept(timings[name]) >= max(fixed.values()), (name, fixed)
        best_everywhere -= {limit for limit, share in fixed.items() if share < max(fixed.values()) - 0.05}
    assert not best_everywhere, "the mixes are too easy to need a policy"


@pytest.mark.parametrize(("tpot_ms", "max_pause_ms"), [(40, 400), (100, 400), (400, 120)])
def test_a_lone_worker_gives_prompts_the_time_that_its_targets_leave(monkeypatch, tpot_ms, max_pause_ms):
    targets = {"tpot_ms": tpot_ms, "max_pause_ms": max_pause_ms}
    with closing(TimedWorld(monkeypatch, 0, 1, latency_targets=targets)) as world:
        stream = world.ask(world.new_prompt(100), 40)
        world.loop.run_for(0.1)
        for _ in range(4):
            world.ask(world.new_prompt(12_000), 1)
        world.settle()
    assert 0.75 * min(tpot_ms, max_pause_ms / 2) < 1000 * stream.tpot <= tpot_ms
    assert 1000 * stream.max_pause <= max_pause_ms


def test_a_conversation_goes_on_where_its_kv_is_and_counts_it_as_cached(monkeypatch):
    with closing(TimedWorld(monkeypatch, 8, 8)) as world:
        prompt = world.new_prompt(4096)
        first = world.ask(prompt, 300)
        world.settle()
        second = world.ask([*prompt, *[1] * 300, *world.new_prompt(50)], 5)
        world.settle()
    computed = {address[:3]: n for address, c in world.counters.items() if (n := c.prompt_tokens_computed)}
    assert (first.cached_tokens, second.cached_tokens) == (0, 4096 + 299)
    assert computed == {"ctx": 4096, "gen": 51}


@pytest.mark.parametrize(
    ("keys", "splits"),
    [
        ({}, [False, True]),
        ({"schedule_style": "context_first"}, [False, True]),
        ({"schedule_style": "generation_first"}, [True, True]),
        ({"conditional_disagg_config": {"max_local_prefill_length": 0}}, [True, True]),
        ({"conditional_disagg_config": {"max_local_prefill_length": 5000}}, [False, False]),
        (
            {"conditional_disagg_config": {"max_local_prefill_length": 50}, "schedule_style": "generation_first"},
            [False, True],
        ),
    ],
)
def test_which_keys_fix_the_place_of_a_short_prompt_and_of_a_long_one(monkeypatch, keys, splits):
    with closing(TimedWorld(monkeypatch, 1, 1, **keys)) as world:

        def is_split(length):
            moved = world.counters["gen:1"].kv_bytes_received
            world.ask(world.new_prompt(length), 10)
            world.settle()
            return world.counters["gen:1"].kv_bytes_received > moved

        is_split(1000)  # so that costs are known
        assert [is_split(40), is_split(4000)] == splits
