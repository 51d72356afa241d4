"""However many prompts and choices a request has, a small one beside it starts within a few steps."""

from collections import Counter

import pytest

from support.rig import Rig
from support.toy import DENSE, reference, toy_answer, toy_job

FEW_STEPS = 4


def steps_until_it_speaks(rig, answer):
    return next(steps for steps in range(1, 1000) if rig.step() and answer.output_length)


def run(rig, steps):
    for _ in range(steps):
        rig.step()


def assert_all_right(rig, answers):
    rig.drain()
    assert all(rig.output(answer) == reference(answer.job, answer.index) for answer in answers)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("prompts", "n"), [(1, 128), (8, 16), (128, 1)])
@pytest.mark.parametrize("limits", [{"max_batch_size": 8, "blocks": 256}, {"max_batch_size": 128, "blocks": 24}])
def test_a_small_request_beside_one_that_fills_the_batch_or_the_pool(depth, prompts, n, limits):
    rig = Rig(depth=depth, **limits)
    jobs = [toy_job([1, 2, 3], 16, seed=seed, eos=False, request="large") for seed in range(prompts)]
    large = [answer for job in jobs for answer in rig.add(job, n)]
    run(rig, 4)
    (small,) = rig.add(toy_job([4, 5], 8, eos=False))
    assert steps_until_it_speaks(rig, small) <= FEW_STEPS
    run(rig, 2 * 8)
    assert small.finished
    assert_all_right(rig, [small, *large])


def test_blocks_to_pull_into_are_shared_in_the_same_way():
    rig, reserved = Rig(depth=2, blocks=256), []
    rig.add(toy_job([1, 2, 3], 40, eos=False), n=128)
    run(rig, 4)
    rig.scheduler.expect(toy_answer(toy_job([4, 5], 8)), reserved.append)
    run(rig, FEW_STEPS)
    assert reserved


def prefill_and_detach(rig):
    """As ctx does, until nothing more can run. Returns the blocks of each answer that got its first token."""
    leases = {}
    while chunks := rig.step():
        leases |= {chunk.answer: rig.scheduler.detach(chunk.answer) for chunk in chunks if chunk.outcome.sampled}
    return leases


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("windows", [DENSE, (None, 6)])
@pytest.mark.parametrize(("prompts", "n"), [(1, 128), (8, 16), (128, 1)])
def test_a_requests_leases_leave_half_of_the_pool_to_others(depth, windows, prompts, n):
    rig = Rig(depth=depth, blocks=64, windows=windows, spare=16)
    jobs = [toy_job([1, 2, 3], 16, seed=seed, eos=False, request="large") for seed in range(prompts)]
    large = [answer for job in jobs for answer in rig.add(job, n)]
    leases = prefill_and_detach(rig)
    assert len(leases) >= 24 and all(2 * each.available >= each.size for each in rig.blocks.allocators)

    (small,) = rig.add(toy_job([4] * 20, 8, eos=False))
    leases |= prefill_and_detach(rig)
    assert small in leases
    while leases:
        rig.scheduler.free(leases.popitem()[1])
        leases |= prefill_and_detach(rig)
    rig.drain()
    assert all(rig.output(answer) == reference(answer.job, answer.index, windows)[:1] for answer in (small, *large))


def test_the_choices_of_a_prompt_that_takes_most_of_the_pool_are_leased_one_at_a_time():
    rig = Rig(blocks=8)
    for answer in rig.add(toy_job([1] * 23, 4, eos=False), n=2):
        leases = prefill_and_detach(rig)
        assert list(leases) == [answer]
        rig.scheduler.free(leases[answer])
    assert rig.counters.prompt_tokens_computed == 23


def test_choices_that_share_their_prompts_blocks_are_charged_for_them_once():
    rig = Rig(blocks=32)
    answers = rig.add(toy_job([1] * 43, 4, eos=False), n=6)  # ten blocks in common, and one each
    assert prefill_and_detach(rig).keys() == set(answers)


def test_two_large_requests_come_to_equal_shares_and_stay_there():
    rig = Rig(depth=2, blocks=256)
    first = rig.add(toy_job([1], 60, eos=False, request="first"), n=16)
    run(rig, 4)
    second = rig.add(toy_job([2], 60, eos=False, request="second"), n=16)
    run(rig, 30)
    assert Counter(chunk.answer.request for chunk in rig.step()) == {"first": 4, "second": 4}
    assert rig.counters.preemptions == 4
    assert_all_right(rig, first + second)


def test_requests_of_one_choice_never_take_each_others_places():
    rig = Rig(depth=2, max_batch_size=2)
    answers = [rig.add(toy_job([token], 9, eos=False))[0] for token in range(1, 6)]
    assert_all_right(rig, answers)
    assert rig.counters.preemptions == 0


def test_a_request_of_many_long_prompts_is_never_so_overdue_that_nothing_can_pass_it():
    rig = Rig(max_num_tokens=4, blocks=64)
    for token in range(1, 15):
        rig.add(toy_job([token] * 40, 1, request="large"))
    run(rig, 81)
    (small,) = rig.add(toy_job([15] * 2, 1))
    assert steps_until_it_speaks(rig, small) == 1
