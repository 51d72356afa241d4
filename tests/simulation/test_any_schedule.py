"""Whatever is delayed, dropped, frozen or killed: each block has one owner, and every request ends once and right.

A failure prints the steps that led to it. They replay exactly, as all chance comes from the seed among them.
"""

import os
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support.simulated import LONGEST, WORKERS, World
from support.simulated_tiers import tier_keys
from support.toy import DENSE, HYBRID, LATENT, STATE, reference, toy_job

SCHEDULES = int(os.environ.get("SCHEDULES", 500))  # `make test-simulation` runs more
TIERS = [(0, 0)] * 7 + [(6_000, 0), (0, 12_000), (3_000, 10**6)]  # bytes of the host and of the disk

workers = st.sampled_from(WORKERS)
hosts = st.sampled_from((*WORKERS, "router"))
moments = st.sampled_from([0.002, 0.006, 0.015, 0.04, 0.2])
ages = st.sampled_from([0.05, 2, 7, 25])  # a hiccup; past a lease; past the watchdog; past gRPC's pings

seen = Counter()  # over all schedules


class Cluster(RuleBasedStateMachine):
    world = None
    patch = None

    @initialize(
        seed=st.integers(0, 2**32),
        style=st.sampled_from([None, "context_first", "generation_first"]),
        local=st.sampled_from([None, None, {"max_local_prefill_length": 0}, {"max_local_prefill_length": 2}]),
        tpot_ms=st.sampled_from([None, 6]),
        max_retries=st.sampled_from([1, 1000]),  # with 1, each fault puts its requests on trial
        windows=st.sampled_from([DENSE, DENSE, (2,), (None, 3), (None, 5), HYBRID, (STATE,), (LATENT, 3, STATE)]),
    )
    def start(self, seed, style, local, max_retries, windows=DENSE, tpot_ms=None):
        keys = {"schedule_style": style, "conditional_disagg_config": local, "latency_targets": {"tpot_ms": tpot_ms}}
        keys["kv_cache_config"] = tier_keys(*TIERS[seed // 2 % len(TIERS)])
        self.world = World(seed, windows, max_retries=max_retries, peer_reads=("auto", "always")[seed % 2], **keys)
        self.world.start(self.patch)
        self.world.loop.run_for(0.05)
        self.ask(2, 0.01)

    @rule(count=st.integers(1, 2), then=moments)
    def ask(self, count, then):
        rng = self.world.rng
        for _ in range(count):
            jobs = []
            longest = LONGEST // 2 if self.world.windows == DENSE else LONGEST - 2
            for _ in range(rng.choice([1, 1, 1, 2])):
                prompt = [rng.choice([1, 1, 1, 2]) for _ in range(rng.randint(1, longest))]  # so that prefixes collide
                jobs.append(
                    toy_job(
                        prompt,
                        rng.choice([0, 1, 2, LONGEST - len(prompt), LONGEST - len(prompt)]),
                        seed=rng.randrange(3),
                        cache_salt=rng.choice(["", "", "", f"its own {rng.random()}"]),
                    )
                )
            self.world.submit(jobs, n=rng.choice([1, 1, 1, 2]), pause=rng.choice([0, 0, 0, 0.03]))
        self.world.loop.run_for(then)

    @rule(then=moments)
    def ask_next_turn(self, then):
        """Its start is on a gen, or is being computed."""
        world = self.world
        world.loop.run_for(world.rng.choice([0, 0.2]))
        for client in world.clients[-2:]:
            job = client.jobs[0]
            history = [*job.prompt, *client.outputs.get((0, 0), ())][: LONGEST - 3]
            salt = job.cache_salt and f"another {world.rng.random()}"
            world.submit([toy_job([*history, 3], 2, cache_salt=salt)])
        world.loop.run_for(then)

    @rule(then=moments)
    def hang_up(self, then):
        self.world.rng.choice(self.world.clients[-3:]).task.cancel()
        self.world.loop.run_for(then)

    @rule(worker=workers, downtime=st.sampled_from([0.01, 1]), then=moments)
    def crash(self, worker, downtime, then):
        self.world.crash(worker, downtime)
        self.world.loop.run_for(then)

    @rule(worker=workers, then=moments)
    def drain(self, worker, then):
        """More often a gen that is decoding, since its answers move."""
        decoding = [name for name in WORKERS[2:] if self.world.current[name].scheduler.running]
        self.world.drain(self.world.rng.choice([worker, *decoding * 3]))
        self.world.loop.run_for(then)

    @rule(host=hosts, seconds=ages, then=moments)
    def freeze(self, host, seconds, then):
        world = self.world
        (world.router if host == "router" else world.current[host].host).thaws_at = world.loop.now + min(seconds, 7)
        world.loop.run_for(then)

    @rule(a=hosts, b=hosts, seconds=st.none() | ages, then=moments)
    def break_link(self, a, b, seconds, then):
        if seconds:
            self.world.network.cut(a, b, seconds)
        else:
            self.world.network.drop(a, b)
        self.world.loop.run_for(then)

    @rule(then=moments)
    def spoil_transfers(self, then):
        self.world.bad_transfers = True
        self.ask(2, then)

    @precondition(lambda self: self.world.config.generation_servers.kv_cache_config.tier_sizes)
    @rule(fault=st.sampled_from([None, "damage", "full", "hang"]), then=moments)
    def restart_on_the_same_disk(self, fault, then):
        self.world.loop.run_for(0.2)
        self.world.disk.suffer(fault, self.world.rng)
        for worker in self.world.rng.sample(WORKERS, 3):
            self.world.crash(worker, 0.01)
        self.ask_next_turn(then)

    @rule(then=moments)
    def replace_router(self, then):
        self.world.crash_router()
        self.ask(1, then)

    @invariant()
    def each_block_has_one_owner(self):
        self.world.check_ownership()

    def teardown(self):
        if self.world:
            try:
                self.settle()
            finally:
                self.world.close()

    def settle(self):
        world = self.world
        world.settle()
        links = (*world.dispatcher.fleet.gens(), *world.dispatcher.fleet.ctxs())
        assert not any(link.load or link.backlog or link.cache._expected or link.cache._computing for link in links)
        assert world.dispatcher._pending.total == 0

        for client in world.clients:
            self.check(client)
        for node in world.nodes:
            seen.update({field.name: value for field, value in node.counters.ListFields()})
        seen["schedules"] += 1
        seen["disk_reads"] += world.disk.reads

    def check(self, client):
        expected = {
            (i, choice): reference(job, choice, self.world.windows)
            for i, job in enumerate(client.jobs)
            for choice in range(client.n)
        }
        if client.error:  # a second fault struck while it was on trial, which nothing can tell from its own
            assert self.world.config.max_retries == 1
            assert "only this request" in client.error.message
        if client.error or client.task.cancelled():
            assert all(output == expected[key][: len(output)] for key, output in client.outputs.items())
            return
        client.task.result()
        assert client.outputs == expected
        assert sorted(ending[:2] for ending in client.endings) == sorted(expected)
        for number, choice, usage in client.endings:
            assert usage.cached_tokens < usage.prompt_tokens == len(client.jobs[number].prompt)
            assert not (usage.cached_tokens and client.jobs[number].cache_salt), "it counts its own work as cached"
            assert usage.completion_tokens == len(expected[number, choice])
        assert len(client.cached_counts) == len(client.jobs)


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setattr(Cluster, "patch", monkeypatch)
    monkeypatch.setattr("kvbaton_router.dispatch.request_runner.BACKLOG", 3)  # so that slow readers are paused


def test_no_schedule_leaks_a_block_or_changes_a_token():
    run_state_machine_as_test(Cluster, settings=settings(max_examples=SCHEDULES, stateful_step_count=5))
    assert seen["schedules"] >= SCHEDULES
    for event in ("kv_bytes_received", "handoffs_failed", "preemptions", "handoff_draft_tokens", "tokens_fetched"):
        assert seen[event] > SCHEDULES / 40, seen
    assert seen["disk_reads"] > SCHEDULES / 40, seen


@pytest.mark.parametrize("seed", range(5))
def test_a_schedule_replays_exactly(seed):
    def play():
        cluster = Cluster()
        cluster.start(seed, (None, "generation_first")[seed % 2], None, 1)
        cluster.spoil_transfers(0.015)
        cluster.replace_router(0.015)
        cluster.ask(2, 0.015)
        cluster.crash("gen:1", 1, 0.006)
        cluster.hang_up(0.002)
        cluster.freeze("ctx:2", 7, 0.2)
        cluster.teardown()
        return cluster.world.trace

    assert play() == play() != []
