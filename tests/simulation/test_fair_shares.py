"""A request whose choices wait on ctx for a place on gen leaves room there for others."""

from contextlib import closing

import pytest

from support.simulated import World
from support.toy import reference, toy_job


@pytest.mark.parametrize("style", ["context_first", "generation_first"])
def test_a_small_request_passes_one_whose_leases_would_fill_ctx(monkeypatch, style):
    one_each = {"context_servers": {"urls": ["ctx:1"]}, "generation_servers": {"urls": ["gen:1"]}}
    limits = {"max_batch_size": 4, "max_num_tokens": 32, "stages": 1}
    with closing(World(0, limits=limits, spare_blocks=24, schedule_style=style, **one_each)) as world:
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
