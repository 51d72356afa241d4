"""The choice of draft length, against made-up step costs."""

import random

import pytest

from kvbaton_engine.drafters.width import AdaptiveWidth

MOST = 6


def step_seconds(rows):
    """Bound by memory up to about eight rows, and by arithmetic after."""
    return max(0.020 + 0.0003 * rows, 0.003 * rows)


def speed(choose, sequences, acceptance, draft_seconds, steps=1500, policy=None):
    rng, tokens, seconds = random.Random(0), 0, 0.0
    for _ in range(steps):
        width = choose(sequences)
        accepted = [next((i for i in range(width) if rng.random() > acceptance), width) for _ in range(sequences)]
        cost = step_seconds(sequences * (1 + width))
        tokens, seconds = tokens + sequences + sum(accepted), seconds + cost + width * draft_seconds
        if policy:
            policy.observe_step(sequences * (1 + width), cost * rng.choice([1, 1, 1.1, 2]))  # with interference
            for count in accepted:
                policy.observe_verdict(width, count)
            if width:
                policy.observe_drafting([width] * sequences, [width] * sequences, width * draft_seconds)
    return tokens / seconds


@pytest.mark.parametrize("sequences", [1, 3, 32])
@pytest.mark.parametrize("acceptance", [0.05, 0.4, 0.8])
@pytest.mark.parametrize("draft_seconds", [0.0001, 0.004])
def test_it_comes_near_the_best_fixed_length(sequences, acceptance, draft_seconds):
    load = sequences, acceptance, draft_seconds
    best = max(speed(lambda _, width=width: width, *load) for width in range(MOST + 1))
    policy = AdaptiveWidth(MOST)
    assert speed(policy.choose, *load, policy=policy) > 0.94 * best


def test_it_stops_drafting_for_a_crowd_and_starts_again_after():
    policy = AdaptiveWidth(MOST)
    speed(policy.choose, 32, 0.7, 0.001, steps=100, policy=policy)
    assert policy.choose(32) == 0
    speed(policy.choose, 1, 0.7, 0.001, steps=100, policy=policy)
    assert policy.choose(1) >= 3
