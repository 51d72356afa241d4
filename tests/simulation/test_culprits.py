"""A job that ends workers is found among any crowd. It alone fails, and it ends few of them."""

import math
from collections import Counter
from contextlib import ExitStack
from itertools import groupby

import pytest

from kvbaton_router.workers.culprits import FIRST_BAN_S
from support.simulated import ALWAYS_SPLIT, LONGEST, WORKERS, WatchedScheduler, World
from support.toy import reference, toy_job

SEEDS = range(12)


@pytest.fixture
def worlds(monkeypatch):
    with ExitStack() as stack:

        def start(seed, **keys):
            style = ("context_first", "generation_first")[seed % 2]
            world = World(seed, **ALWAYS_SPLIT | {"schedule_style": style, "max_retries": 2} | keys)
            stack.callback(world.close)
            world.start(monkeypatch)
            world.loop.run_for(1)
            return world

        yield start


@pytest.fixture
def one_gen(worlds, monkeypatch):
    """Worlds with one large gen and no ctx. `world.steps` says of each step so far whether gen was reserved."""
    monkeypatch.setattr("support.simulated.LONGEST", 4096)
    large = {"max_batch_size": 64, "max_num_tokens": 512, "stages": 1}
    retire = WatchedScheduler.retire

    def start(seed, **keys):
        keys |= {"context_servers": {"num_instances": 0}, "generation_servers": {"urls": ["gen:1"]}}
        world = worlds(seed, limits=large, **keys)
        world.steps = []

        def record(scheduler, chunks):
            world.steps.append(bool(world.current["gen:1"].worker._reservations))
            return retire(scheduler, chunks)

        monkeypatch.setattr(WatchedScheduler, "retire", record)
        return world

    return start


def run_until(world, condition):
    deadline = world.loop.now + 300
    while not condition():
        assert world.loop.now < deadline
        world.loop.run_for(0.002)


def run_steps(world, count):
    end = len(world.steps) + count
    run_until(world, lambda: len(world.steps) >= end)


def harmless(count, max_tokens):
    return [toy_job([1 + i % 7, 1 + i // 7 % 7, 1 + i // 49], max_tokens, eos=False) for i in range(count)]


def crowd(world, count):
    """Ordinary requests, each a moment after the last."""
    for _ in range(count):
        prompt = [world.rng.randint(1, 3) for _ in range(world.rng.randint(1, 4))]
        yield world.submit([toy_job(prompt, LONGEST - len(prompt), eos=False)], n=world.rng.choice([1, 1, 2]))
        world.loop.run_for(world.rng.random() / 100)


def culprit(seed=0, **fields):
    return toy_job([9, 9, 9], LONGEST - 3, eos=False, seed=seed, **fields)


def reaches(position):
    return lambda role, chunk: chunk.answer.job.prompt[0] == 9 and chunk.end >= position


def assert_answered(client):
    assert client.error is None
    choices = [(i, choice) for i in range(len(client.jobs)) for choice in range(client.n)]
    assert client.outputs == {(i, choice): reference(client.jobs[i], choice) for i, choice in choices}


@pytest.mark.parametrize(("harm", "max_retries"), [("crash", 1), ("crash", 2), ("hang", 2)])
def test_only_the_job_that_ends_workers_fails(worlds, harm, max_retries):
    for seed in SEEDS:
        world = worlds(seed, max_retries=max_retries)
        world.harm, world.harmful = harm, reaches(world.rng.choice([1, 4, 9]))
        others = [*crowd(world, 4)]
        guilty = world.submit([culprit()])
        others += crowd(world, 4)
        world.settle()
        assert "max_retries" in guilty.error.message, seed
        assert max_retries < len(world.harmed) <= max_retries + 1 + math.log2(8), seed  # one may be ctx
        for client in others:
            assert_answered(client)


def test_another_router_s_requests_are_not_blamed_either(worlds):
    for seed in SEEDS:
        world = worlds(seed, max_retries=1)
        world.harmful = reaches(5)
        others = [*crowd(world, 4)]
        world.start_router()
        guilty = world.submit([culprit()])
        others += crowd(world, 2)
        world.settle()
        assert "max_retries" in guilty.error.message, seed
        for client in others:
            assert_answered(client)


def test_repeats_are_refused_for_longer_and_longer_and_then_run_alone(worlds):
    world = worlds(0)

    def outcome(job, after):
        world.loop.run_for(after)
        world.harmed.clear()
        client = world.submit([job])
        world.settle()
        return client.error and client.error.message, len(world.harmed)

    world.harmful = reaches(5)
    assert outcome(culprit(), 0)[1] == 3
    message, harmed = outcome(culprit(seed=1), 2)
    assert ("is refused for" in message, harmed) == (True, 0)
    assert outcome(culprit(), FIRST_BAN_S)[1] == 1
    assert outcome(culprit(), FIRST_BAN_S)[1] == 0
    world.harmful = reaches(LONGEST + 1)
    assert outcome(culprit(cache_salt="another key's"), 0) == (None, 0)
    assert outcome(culprit(), FIRST_BAN_S) == (None, 0)
    assert world.dispatcher.fleet.culprits.find(culprit()) is None


def test_many_copies_end_few_workers_before_one_is_tried(worlds):
    world = worlds(0)
    world.harmful = reaches(5)
    copies = [world.submit([culprit(seed)]) for seed in range(20)]
    world.settle()
    assert all(copy.error for copy in copies)
    assert len(world.harmed) <= len(WORKERS) + 2  # each once, one that came back first, and the trial's


def test_a_job_that_ends_only_ctx_is_answered_by_gen(worlds):
    for seed in SEEDS[:4]:
        world = worlds(seed)
        world.harmful = lambda role, chunk: role == "ctx"
        client = world.submit([culprit()])
        world.settle()
        assert_answered(client)
        assert len(world.harmed) == 2


def test_a_gen_that_dies_of_any_job_fails_none(worlds):
    for seed in SEEDS:
        world = worlds(seed, max_retries=1, context_servers={"num_instances": 0})
        world.harmful = lambda role, chunk, world=world: chunk.allocation in world.current["gen:1"].blocks.allocations
        world.downtime = 0.001
        clients = [*crowd(world, 6)]
        world.settle()
        assert world.harmed
        for client in clients:
            assert_answered(client)


def test_a_job_that_outlasts_its_first_trial_gets_a_longer_one(worlds, monkeypatch):
    monkeypatch.setattr("kvbaton_router.dispatch.blame.FIRST_STEPS_TO_CLEAR", 1)
    monkeypatch.setattr("support.simulated.LONGEST", 200)  # or the steps between its crashes might finish it
    world, steps = worlds(0, max_retries=1, context_servers={"num_instances": 0}), Counter()

    def on_its_fourth_step(role, chunk):
        steps[chunk.answer] += 1
        return steps[chunk.answer] == 4

    world.harmful = on_its_fourth_step
    guilty = world.submit([toy_job([9], 199, eos=False)])
    world.settle()
    assert "max_retries" in guilty.error.message
    assert len(world.harmed) > 2


@pytest.mark.parametrize("steps_between", [2, 12])
def test_unrelated_crashes_slow_neither_a_large_request_nor_a_newcomer(one_gen, steps_between):
    undisturbed = one_gen(0)
    undisturbed.submit(harmless(200, 30))
    undisturbed.settle()

    world = one_gen(0)
    large = world.submit(harmless(200, 30))
    for _ in range(2):
        run_steps(world, steps_between)
        world.crash("gen:1", 1)
    run_steps(world, 1)
    small, asked_at = world.submit(harmless(1, 2)), len(world.steps)
    run_until(world, small.task.done)
    assert len(world.steps) - asked_at <= 20
    world.settle()
    assert_answered(large)
    assert_answered(small)
    assert len(world.steps) <= len(undisturbed.steps) + 8 * 24  # 8 groups, each with its round trips
    assert sum(world.steps) <= 16  # one job ran alone


@pytest.mark.parametrize("harm", ["crash", "hang"])
def test_a_culprit_that_strikes_at_once_is_the_first_to_be_tried(one_gen, harm):
    for seed in SEEDS[:3]:
        world = one_gen(seed)
        world.harm, world.harmful = harm, reaches(1)
        others = [world.submit([job]) for job in harmless(20, 60)]
        run_until(world, lambda others=others: all(client.outputs for client in others))
        guilty = world.submit([culprit()])
        run_until(world, lambda world=world: world.harmed)
        others += [world.submit([job]) for job in harmless(10, 20)]
        world.settle()
        assert "max_retries" in guilty.error.message, seed
        assert len(world.harmed) == 3, seed
        for client in others:
            assert_answered(client)


@pytest.mark.parametrize("routers", [1, 3])
def test_a_culprit_that_looks_like_the_others_is_found_by_bisection(one_gen, routers):
    for seed in SEEDS[:4]:
        world = one_gen(seed)
        world.harmful = reaches(6)
        jobs, clients = harmless(63, 20), {}
        jobs.insert(place := 21 * seed, culprit())
        for first in range(routers):
            if first:
                world.start_router()
                run_until(world, lambda world=world: world.dispatcher.fleet.ready)
            clients |= {i: world.submit([jobs[i]]) for i in range(first, len(jobs), routers)}
        world.settle()
        assert "max_retries" in clients.pop(place).error.message, seed
        assert len(world.harmed) <= 2 + math.log2(len(jobs)), seed
        for client in clients.values():
            assert_answered(client)


def test_ordinary_jobs_run_between_the_trials_of_several_routers(one_gen):
    world, suspects = one_gen(0, max_retries=1), []
    for _ in range(3):
        world.start_router()
        suspects.append(world.submit(harmless(1, 300)))
    run_until(world, lambda: all(client.outputs for client in suspects))
    world.crash("gen:1", 1)
    world.loop.run_for(0.5)
    ordinary = world.submit(harmless(1, 1000))
    world.settle()
    for client in (*suspects, ordinary):
        assert_answered(client)
    spells = [(reserved, len(list(steps))) for reserved, steps in groupby(world.steps)]
    assert [reserved for reserved, _ in spells] == [False, True] * 3 + [False]
    assert min(steps for reserved, steps in spells[1:-1] if not reserved) > 50


def test_the_wait_for_a_reserved_gen_has_a_limit(one_gen):
    world = one_gen(0, max_retries=1, worker_wait_ms=2000)
    world.submit(harmless(1, 100))
    run_steps(world, 3)
    world.crash("gen:1", 1)
    run_until(world, lambda: world.current["gen:1"].worker._reservations)
    world.router.thaws_at = world.loop.now + 4  # so it does not end its trial
    world.start_router()
    shut_out = world.submit(harmless(1, 2))
    world.loop.run_for(3)
    assert "reserved for a trial" in shut_out.error.message


def test_a_suspect_whose_client_does_not_read_holds_up_the_others_only_for_a_while(one_gen):
    world = one_gen(0, max_retries=1)
    first = world.submit(harmless(1, 100))
    run_steps(world, 5)
    stalled = world.submit(harmless(1, 100), pause=1000)
    run_until(world, lambda: stalled.outputs)
    world.crash("gen:1", 1)
    world.loop.run_for(30)
    assert_answered(first)
