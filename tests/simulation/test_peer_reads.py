"""What peer reads and drains save, and what a bad peer costs, between pools of any block sizes and kinds."""

from contextlib import closing, contextmanager

import pytest

from kvbaton_engine.worker.fetch.fetcher import REST_S
from support.simulated import ALWAYS_SPLIT, TRANSFER_TIMEOUT_S, World
from support.toy import DENSE, HYBRID, LATENT, reference, toy_job

ROOMY = {"max_seq_len": 120, "max_batch_size": 8, "block_reuse": True}
TURNS = {"context_servers": {"urls": ["ctx:1", "ctx:2"], "router": {"type": "round_robin"}}}
PROMPT = [1 + i * i % 13 for i in range(30)]
kinds = pytest.mark.parametrize("windows", [DENSE, (7,), (None, 3), HYBRID, (LATENT, 3)], ids=str)


@pytest.fixture
def start(monkeypatch):
    @contextmanager
    def started(seed=0, windows=DENSE, limits=(), **keys):
        keys = ALWAYS_SPLIT | TURNS | {"peer_reads": "always", "drain_timeout_ms": 60_000} | keys
        with closing(World(seed, windows, ROOMY | dict(limits), 250, **keys)) as world:
            world.start(monkeypatch)
            world.loop.run_for(1)
            yield world

    return started


def finish(world, client):
    """Returns its first choice's whole sequence, and its cached tokens."""
    world.settle()
    world.loop.run_for(0.5)  # for the router to hear of the last blocks
    (job,) = client.jobs
    assert client.outputs == {(0, choice): reference(job, choice, world.windows) for choice in range(client.n)}
    return [*job.prompt, *client.outputs[0, 0]], client.endings[0][2].cached_tokens


def ask(world, prompt, max_tokens=20, **fields):
    return finish(world, world.submit([toy_job(prompt, max_tokens, eos=False, **fields)]))


def total(world, counter):
    return sum(getattr(node.counters, counter) for node in world.nodes)


def largest_block(world):
    return max(node.blocks.tokens_per_block for node in world.nodes)


def decoder(world, client):
    """Runs until the answer is well under way, and returns its gen."""
    while len(client.outputs.get((0, 0), ())) < 15:
        world.loop.run_for(0.002)
    return next(node for node in world.living() if node.scheduler.running)


@kinds
@pytest.mark.parametrize("seed", range(3))
def test_each_turn_finds_all_of_the_last(start, windows, seed):
    with start(seed, windows) as world:
        history, _ = ask(world, PROMPT)
        for _ in range(2):
            expected = len(history) - 1  # the last token of an answer is never computed
            history, cached = ask(world, [*history, 5, 6, 7])
            assert cached == expected
        assert total(world, "prompt_tokens_computed") == len(PROMPT) + 2 * 4


@kinds
def test_a_pool_that_reuses_only_whole_blocks_fetches_only_those(start, windows):
    with start(1, windows, {"partial_reuse": False}) as world:
        history, _ = ask(world, PROMPT, 21)
        _, cached = ask(world, [*history, 5])
        assert total(world, "tokens_fetched") == cached > (20 if windows == HYBRID else 45)


def test_salts_and_never_keep_kv_where_it_is(start):
    with start() as world:
        history, _ = ask(world, PROMPT, cache_salt="one")
        assert [ask(world, history, cache_salt=salt)[1] for salt in ("two", "", "one")] == [0, 0, len(history) - 1]
    with start(peer_reads="never") as world:
        assert [ask(world, PROMPT)[1] for _ in range(2)] == [0, 0]


def test_a_burst_computes_its_prefix_once_and_fetches_it_once(start):
    with start(limits={"max_num_tokens": 3}) as world:
        world.network.delay = lambda: 0.001
        clients = [world.submit([toy_job([*PROMPT * 2, 1 + i], 1)]) for i in range(6)]
        assert sorted(finish(world, client)[1] for client in clients) == [0] + [60] * 5
        assert (total(world, "prompt_tokens_computed"), total(world, "tokens_fetched")) == (66, 60)


def test_a_prompt_that_fetches_waits_through_the_queue_only_once(start):
    limits = {"max_num_tokens": 1, "max_batch_size": 1}
    with start(limits=limits, context_servers={"urls": ["ctx:1"]}) as world:
        history, _ = ask(world, PROMPT)
        world.network.delay = lambda: 0.001
        ctx, ended = world.current["ctx:1"], []
        prompts = [[13] * 110, [*history, 5], *([first] * 4 for first in range(3, 9))]
        for number, prompt in enumerate(prompts):
            world.submit([toy_job(prompt, 1)]).task.add_done_callback(lambda _, number=number: ended.append(number))
            while ctx.scheduler.running + ctx.scheduler.waiting <= number:
                assert not ended
                world.loop.run_for(0.001)
        world.settle()
        assert ctx.counters.tokens_fetched > 0
        assert ended.index(1) <= 2  # the next in line takes the place that the fetch gives back


def test_a_retry_fetches_its_own_work_and_does_not_count_it(start):
    with start(limits={"max_num_tokens": 3}, drain_timeout_ms=0) as world:
        client = world.submit([toy_job(PROMPT * 3, 5, eos=False)])
        while total(world, "prompt_tokens_computed") < 60:
            world.loop.run_for(0.002)
        assert world.current["ctx:1"].scheduler.running
        gen = next(node for node in world.living() if node.scheduler.waiting)
        world.crash(gen.host.name, 1)  # so the next attempt has the other ctx
        assert finish(world, client)[1] == 0
        assert total(world, "tokens_fetched") > 50


@pytest.mark.parametrize("fault", ["gone", "frozen", "evicted"])
def test_a_peer_that_fails_costs_a_bounded_delay(start, fault):
    with start(freeze_timeout_ms=600_000, generation_servers={"urls": ["gen:1"]}) as world:
        ask(world, PROMPT, 1)
        holder, began = world.current["ctx:1"], world.loop.now
        if fault == "frozen":
            holder.host.thaws_at = began + REST_S
        elif fault == "evicted":
            index = holder.blocks.allocators[0].index
            index.watchers.clear()  # so that the router does not hear of it
            for block in list(index.blocks.values()):
                index.remove(block)
        client = world.submit([toy_job(PROMPT, 1)])
        world.loop.run_for(0)
        if fault == "gone":
            world.crash("ctx:1", 60)
        assert finish(world, client)[1] == 0
        assert world.trace[-1][0] - began < TRANSFER_TIMEOUT_S * (fault == "frozen") + 0.9


@kinds
@pytest.mark.parametrize(("seed", "n", "reuse"), [(0, 1, True), (1, 2, True), (2, 1, False)])
def test_a_drain_moves_answers_with_their_kv(start, windows, seed, n, reuse):
    with start(seed, windows, {"block_reuse": reuse}) as world:
        client = world.submit([toy_job(PROMPT, 90, eos=False)], n)
        gen = decoder(world, client)
        computed = total(world, "prompt_tokens_computed")
        world.drain(gen.host.name)
        assert finish(world, client)[1] == 0
        assert gen.counters.tokens_generated < 80 * n and not gen.host.alive
        assert total(world, "prompt_tokens_computed") - computed < n * largest_block(world)


@pytest.mark.parametrize("lag", [0, 0.001, 0.003, 0.01])
def test_an_answer_ends_even_if_every_gen_drains_and_none_comes_back(start, lag):
    with start(worker_wait_ms=0) as world:
        client = world.submit([toy_job(PROMPT, 90, eos=False)])
        first = decoder(world, client)
        for node in (first, *(node for node in world.living()[2:] if node is not first)):
            node.host.spawn(node.worker.drain())
            world.loop.run_for(lag)
        finish(world, client)
