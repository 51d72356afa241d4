"""What the tiers save, and what a bad disk costs, between pools of any block sizes and kinds."""

from contextlib import closing, contextmanager

import pytest

from kvbaton_engine.worker.tiers.reader import SURVEY_EVERY_S
from support.simulated import ALWAYS_SPLIT, WORKERS, World
from support.simulated_tiers import tier_keys
from support.toy import DENSE, HYBRID, LATENT, STATE, reference, toy_job

ROOMY = {"max_seq_len": 80, "max_batch_size": 8, "block_reuse": True}
PROMPT = [1 + i * i % 13 for i in range(30)]
LARGEST_BLOCK = 5
kinds = pytest.mark.parametrize("windows", [DENSE, (7,), (None, 3), HYBRID, (LATENT, 3)], ids=str)


@pytest.fixture
def start(monkeypatch):
    @contextmanager
    def started(seed=0, windows=DENSE, host=0, disk=10**7, limits=()):
        keys = ALWAYS_SPLIT | {"peer_reads": "always", "kv_cache_config": tier_keys(host, disk)}
        with closing(World(seed, windows, ROOMY | dict(limits), 100, **keys)) as world:
            world.start(monkeypatch)
            world.loop.run_for(1)
            yield world

    return started


def ask(world, prompt, max_tokens=12, **fields):
    """Returns the whole sequence, and its cached tokens."""
    job = toy_job(prompt, max_tokens, eos=False, **fields)
    client = world.submit([job])
    world.settle()
    world.loop.run_for(2 * SURVEY_EVERY_S)
    assert client.outputs == {(0, 0): reference(job, 0, world.windows)}
    return [*prompt, *client.outputs[0, 0]], client.endings[0][2].cached_tokens


def restart(world):
    """Each worker comes back with a block size and a drafter of its own."""
    for worker in WORKERS:
        world.crash(worker, 0.01)
    world.loop.run_for(2)


def empty_pools(world):
    for allocator in (allocator for node in world.living() for allocator in node.blocks.allocators):
        for block in [allocator.take() for _ in range(allocator.available)]:
            allocator.drop(block)
    world.loop.run_for(1)


def total(world, counter):
    return sum(getattr(node.counters, counter) for node in world.nodes)


@kinds
@pytest.mark.parametrize("seed", range(2))
def test_a_restarted_cluster_finds_the_last_turn_but_at_most_a_block(start, windows, seed):
    with start(seed, windows) as world:
        history, _ = ask(world, PROMPT)
        for _ in range(2):
            restart(world)
            computed = len(history) - 1
            history, cached = ask(world, [*history, 5, 6, 7])
            assert cached == computed if STATE in windows else computed - LARGEST_BLOCK < cached <= computed
        assert total(world, "fetches_failed") == 0


@pytest.mark.parametrize("windows", [DENSE, HYBRID], ids=str)
def test_blocks_are_shared_with_workers_whose_drafter_looks_a_token_ahead(start, windows):
    with start(2, windows) as world:
        history, _ = ask(world, PROMPT)
        for lookahead in (1, 1, 0):
            world.lookahead = lookahead
            restart(world)
            computed = len(history) - 1
            history, cached = ask(world, [*history, 5, 6, 7], 6)
            assert computed - LARGEST_BLOCK < cached <= computed


@pytest.mark.parametrize("windows", [DENSE, (7,)], ids=str)
def test_a_pool_without_partial_reuse_loads_only_its_own_whole_blocks(start, windows):
    with start(1, windows, limits={"partial_reuse": False}) as world:
        ask(world, PROMPT)
        restart(world)
        _, cached = ask(world, PROMPT)
        assert len(PROMPT) - 2 * LARGEST_BLOCK <= cached == total(world, "tokens_fetched")


@pytest.mark.parametrize("windows", [DENSE, HYBRID], ids=str)
def test_what_a_pool_has_lost_comes_from_its_host_tier_and_the_router_knows_which(start, windows):
    with start(0, windows, host=10**6, disk=0) as world:
        prompts = [[first, *PROMPT] for first in range(1, 5)]
        for client in [world.submit([toy_job(prompt, 1)]) for prompt in prompts]:
            world.settle()
            assert not client.error
        world.loop.run_for(2)
        assert all(node.counters.prompt_tokens_computed for node in world.nodes[:2])
        empty_pools(world)
        assert all(ask(world, prompt, 1)[1] > len(PROMPT) - LARGEST_BLOCK for prompt in prompts)


def test_a_salt_reaches_only_its_own_blocks(start):
    with start() as world:
        ask(world, PROMPT, cache_salt="a")
        restart(world)
        assert [ask(world, PROMPT, cache_salt=salt)[1] > 0 for salt in ("", "b", "a")] == [False, False, True]


def test_a_small_tier_keeps_the_start_of_a_prompt(start):
    with start(disk=6_000) as world:
        ask(world, PROMPT * 2, 1)
        restart(world)
        assert LARGEST_BLOCK <= ask(world, PROMPT * 2, 1)[1] < 2 * len(PROMPT) - LARGEST_BLOCK


def test_a_block_that_is_overwritten_while_it_is_copied_is_not_stored(start, monkeypatch):
    with start() as world:
        has = world.disk.has

        def overwrite_first(key):  # the sidecar asks this after the worker has named its blocks, and before it copies
            for node in world.living():
                if len(key) == 16 and node.counters.prompt_tokens_computed and not node.blocks.in_use:
                    allocator = node.blocks.allocators[0]
                    for block in [allocator.take() for _ in range(allocator.available)]:
                        allocator.drop(block)
                    node.sidecar.memory[:] = bytes(len(node.sidecar.memory))
            return has(key)

        monkeypatch.setattr("kvbaton_engine.worker.tiers.writer.GATHER_S", 1)
        world.disk.has = overwrite_first
        ask(world, PROMPT, 1)
        world.disk.has = has
        assert ask(world, PROMPT, 1)[1] == 0


def test_a_full_disk_still_serves_what_it_has(start):
    with start() as world:
        ask(world, PROMPT)
        world.disk.suffer("full", world.rng)
        ask(world, PROMPT[::-1])
        assert total(world, "tier_writes_failed") > 0
        restart(world)
        assert [ask(world, prompt)[1] > 0 for prompt in (PROMPT, PROMPT[::-1])] == [True, False]


def test_a_disk_that_hangs_is_found_out_and_then_delays_no_request(start):
    with start() as world:
        ask(world, PROMPT)
        world.disk.suffer("hang", world.rng)
        ask(world, PROMPT[::-1])
        world.loop.run_for(60)
        failed, began = total(world, "fetches_failed"), world.loop.now
        ask(world, [9, *PROMPT], 1)
        assert total(world, "fetches_failed") == failed
        assert world.trace[-1][0] - began < 1
