"""A job that ends workers is found among any crowd. It alone fails, and it ends few of them."""

from collections import Counter
from contextlib import ExitStack

import pytest

from kvbaton_router.workers.culprits import FIRST_BAN_S
from support.simulated import LONGEST, World
from support.toy import reference, toy_job

SEEDS = range(12)


@pytest.fixture
def worlds(monkeypatch):
    with ExitStack() as stack:

        def start(seed, **keys):
            style = ("context_first", "generation_first")[seed % 2]
            world = World(seed, **{"schedule_style": style, "max_retries": 2} | keys)
            stack.callback(world.close)
            world.start(monkeypatch)
            world.loop.run_for(1)
            return world

        yield start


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
    [job] = client.jobs
    assert client.error is None
    assert client.outputs == {(0, choice): reference(job, choice) for choice in range(client.n)}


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
        assert max_retries < len(world.harmed) <= max_retries + 2, seed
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


def test_many_copies_end_no_more_workers_than_there_are_before_one_is_tried(worlds):
    world = worlds(0)
    world.harmful = reaches(5)
    copies = [world.submit([culprit(seed)]) for seed in range(20)]
    world.settle()
    assert all(copy.error for copy in copies)
    assert len(world.harmed) <= 5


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
        world.harmful = lambda role, chunk, world=world: chunk.table in world.current["gen:1"].pool.tables
        world.downtime = 0.001
        clients = [*crowd(world, 6)]
        world.settle()
        assert world.harmed
        for client in clients:
            assert_answered(client)


def test_a_job_that_outlasts_its_first_trial_gets_a_longer_one(worlds, monkeypatch):
    monkeypatch.setattr("kvbaton_router.dispatch.blame.FIRST_TRIAL_STEPS", 1)
    world, steps = worlds(0, max_retries=1, context_servers={"num_instances": 0}), Counter()

    def on_its_fourth_step(role, chunk):
        steps[chunk.answer] += 1
        return steps[chunk.answer] == 4

    world.harmful = on_its_fourth_step
    guilty = world.submit([toy_job([9], LONGEST - 1, eos=False)])
    world.settle()
    assert "max_retries" in guilty.error.message
    assert len(world.harmed) > 2
