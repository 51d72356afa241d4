"""A request whose choices wait on ctx for a place on gen leaves room there for others."""

from contextlib import closing

import pytest

from support.simulated import ALWAYS_SPLIT, World
from support.toy import reference, toy_job

ONE_EACH = {"context_servers": {"urls": ["ctx:1"]}, "generation_servers": {"urls": ["gen:1"]}}


@pytest.mark.parametrize("style", ["context_first", "generation_first"])
def test_a_small_request_passes_one_whose_leases_would_fill_ctx(monkeypatch, style):
    limits = {"max_batch_size": 4, "max_num_tokens": 32, "stages": 1}
    with closing(World(0, limits=limits, spare_blocks=24, schedule_style=style, **ALWAYS_SPLIT, **ONE_EACH)) as world:
        world.start(monkeypatch)
        world.loop.run_for(1)
        large = world.submit([toy_job([1, seed], 12, seed=seed, eos=False, request="large") for seed in (1, 2)], n=64)
        while not large.endings:
            world.loop.run_for(0.01)

        small = world.submit([job := toy_job([2] * 6, 2, eos=False)])
        while not small.task.done():
            world.loop.run_for(0.01)
        assert small.outputs == {(0, 0): reference(job, 0)}
        assert len(large.endings) < 16
        world.settle()
        assert len(large.endings) == 128


def test_gen_holds_no_blocks_for_a_prompt_that_ctx_has_preempted(monkeypatch):
    """Else the prompt would wait for its request's leases to end, and those for the blocks that gen holds for it."""
    limits, preemptions = {"max_batch_size": 2, "max_num_tokens": 1, "stages": 1}, 0
    for seed in range(240, 280):
        world = World(seed, limits=limits, spare_blocks=2, schedule_style="generation_first", **ONE_EACH)
        with closing(world):
            world.start(monkeypatch)
            world.loop.run_for(0.1)
            ctx = world.current["ctx:1"].scheduler.batch
            large = world.submit([toy_job([1], 2, eos=False), toy_job([2] * 12, 2, eos=False)], n=4)
            while {len(answer.job.prompt) for answer in ctx.running} != {1, 12} and not large.task.done():
                world.loop.run_for(0.001)
            for token in (3, 4):
                world.submit([toy_job([token], 1, eos=False)])
            for _ in range(20):
                world.loop.run_for(0.005)
                world.check_ownership()
            world.settle()
            assert large.outputs == {(i, n): reference(job, n) for i, job in enumerate(large.jobs) for n in range(4)}
            preemptions += ctx.counters.preemptions
    assert preemptions
