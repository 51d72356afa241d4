"""The choice of draft length, against made-up step costs."""

import random
from statistics import harmonic_mean, mode

import pytest

from kvbaton_engine.scheduling.cost_curve import CostCurve
from kvbaton_engine.speculative.width import AdaptiveWidth

MOST = 6


def step_seconds(rows):
    """Bound by memory up to about eight rows, and by arithmetic after."""
    return max(0.020 + 0.0003 * rows, 0.003 * rows)


def fixed_speed(width, sequences, acceptance, draft_seconds):
    tokens = sequences * sum(acceptance**ahead for ahead in range(width + 1))
    return tokens / (step_seconds(sequences * (1 + width)) + width * draft_seconds)


def adaptive_widths(policy, sequences, acceptance, draft_seconds, steps):
    rng = random.Random(0)
    for _ in range(steps):
        width = policy.choose(sequences)
        rows = sequences * (1 + width)
        policy.steps.observe(rows, step_seconds(rows) * rng.choice([1, 1, 1.1, 2]))  # with interference
        if width:
            for _ in range(sequences):
                policy.observe_verdict(width, next((i for i in range(width) if rng.random() > acceptance), width))
            policy.observe_drafting([width] * sequences, [width] * sequences, width * draft_seconds)
        yield width


@pytest.mark.parametrize("sequences", [1, 3, 32])
@pytest.mark.parametrize("acceptance", [0.05, 0.4, 0.8])
@pytest.mark.parametrize("draft_seconds", [0.0001, 0.004])
def test_it_comes_near_the_best_fixed_length(sequences, acceptance, draft_seconds):
    load = sequences, acceptance, draft_seconds
    speeds = [fixed_speed(width, *load) for width in range(MOST + 1)]
    widths = adaptive_widths(AdaptiveWidth(MOST, CostCurve()), *load, steps=600)
    assert harmonic_mean([speeds[width] for width in widths]) > 0.94 * max(speeds)


def test_it_stops_drafting_for_a_crowd_and_starts_again_after():
    policy = AdaptiveWidth(MOST, CostCurve())
    assert mode(adaptive_widths(policy, 32, 0.7, 0.001, steps=100)) == 0
    assert mode(adaptive_widths(policy, 1, 0.7, 0.001, steps=200)) >= 3


@pytest.mark.parametrize("slow", ["drafting", "verifying"])
def test_runs_that_were_slow_once_do_not_end_drafting_for_good(slow):
    policy = AdaptiveWidth(MOST, CostCurve())
    policy.steps.observe(1, step_seconds(1))
    for width in range(1, MOST + 1):
        policy.steps.observe(1 + width, 0.4 if slow == "verifying" else step_seconds(1 + width))
        policy.observe_drafting([width], [width], width * (0.06 if slow == "drafting" else 0.001))
    assert policy.choose(1) == 0
    assert mode(list(adaptive_widths(policy, 1, 0.7, 0.001, steps=1200))[-300:]) >= 3


def test_a_drafter_whose_one_pass_makes_any_length_is_asked_for_more():
    def usual_width(one_pass):
        policy, rng, widths = AdaptiveWidth(MOST, CostCurve(), one_pass), random.Random(0), []
        for _ in range(300):
            widths.append(width := policy.choose(1))
            policy.steps.observe(1 + width, step_seconds(1 + width))
            if width:
                policy.observe_verdict(width, next((i for i in range(width) if rng.random() > 0.6), width))
                policy.observe_drafting([width], [width], 0.006 * (1 if one_pass else width))
        return mode(widths)

    assert usual_width(one_pass=True) >= 4 > 2 >= usual_width(one_pass=False)


def test_a_proposal_is_cut_where_a_draft_stops_paying_and_whatever_comes_after():
    policy = AdaptiveWidth(MOST, CostCurve())
    assert mode(adaptive_widths(policy, 3, 0.9, 0.0001, steps=200)) > 0
    assert policy.worth_verifying([1, 1, 1]) == 3
    assert policy.worth_verifying([1, 0.001, 1]) == policy.worth_verifying([1, 0.001, 0]) == 1
    assert policy.worth_verifying([0.001, 1, 1]) == policy.worth_verifying([float("nan")]) == 0


def test_a_crowd_that_gains_nothing_from_drafts_loses_under_one_percent_to_trying_them():
    policy = AdaptiveWidth(MOST, CostCurve())
    for sequences in range(1, 32):
        list(adaptive_widths(policy, sequences, 0.4, 0.001, steps=1))
    widths = list(adaptive_widths(policy, 32, 0.4, 0.001, steps=300))
    seconds = sum(step_seconds(32 * (1 + width)) + 0.001 * width for width in widths)
    tokens = sum(0.4**ahead for width in widths for ahead in range(width + 1))
    assert tokens / seconds > 0.99 / step_seconds(32)
