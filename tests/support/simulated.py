"""A whole cluster in one thread: the real router logic, workers, schedulers, pools and leases around a toy model."""

import asyncio
import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import accumulate, count

import grpc

from kvbaton.config import parse_config
from kvbaton.errors import RequestError
from kvbaton.kv.fingerprint import PROTOCOL
from kvbaton.runtime.liveness import race
from kvbaton.v1.tier_pb2_grpc import TierServiceStub
from kvbaton.v1.transfer_pb2 import TRANSPORT_NIXL, AttachResponse, SidecarAddress
from kvbaton.v1.worker_pb2 import Counters, Fingerprint
from kvbaton_ctx.role import CtxRole
from kvbaton_ctx.service import CtxServices
from kvbaton_engine.engine import Engine
from kvbaton_engine.kv_cache.block_manager import BlockManager
from kvbaton_engine.kv_cache.groups import DRAFT, TARGET
from kvbaton_engine.kv_cache.state_table import StateTable
from kvbaton_engine.runner import Runner
from kvbaton_engine.scheduling.limits import Limits
from kvbaton_engine.scheduling.scheduler import Scheduler
from kvbaton_engine.scheduling.step_costs import StepCosts
from kvbaton_engine.speculative.draft_target import DraftTarget
from kvbaton_engine.speculative.speculation import Speculation
from kvbaton_engine.worker.core import Core
from kvbaton_engine.worker.server import Worker
from kvbaton_gen.role import GenRole
from kvbaton_gen.service import GenService
from kvbaton_router.dispatch.dispatcher import Dispatcher
from kvbaton_router.workers.fleet import Fleet
from support.simulated_tiers import SimulatedDisk, serve_tiers
from support.toy import DENSE, VOCABULARY, ToyModel, toy_groups, toy_pool
from support.virtual import Hang, Host, Network, VirtualLoop, rpc_error

WORKERS = ("ctx:1", "ctx:2", "gen:1", "gen:2")
LONGEST = 14  # prompt and output; the smallest pool holds just that
TRANSFER_TIMEOUT_S = 1
ALWAYS_SPLIT = {"conditional_disagg_config": {"max_local_prefill_length": 0}}
HANG_S = 3  # until a hung worker ends itself


class WatchedBlockManager(BlockManager):
    """Remembers the allocations that are not yet freed."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.allocations = set()

    def allocate(self, request):
        if allocation := super().allocate(request):
            self.allocations.add(allocation)
        return allocation

    def free(self, allocation, tokens=()):
        self.allocations.remove(allocation)  # so freeing it twice raises
        super().free(allocation, tokens)


class WatchedScheduler(Scheduler):
    """Remembers the steps that are in flight."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.steps = []

    def schedule(self, time_limit):
        if chunks := super().schedule(time_limit):
            self.steps.append(chunks)
        return chunks

    def retire(self, chunks):
        assert self.steps.pop(0) is chunks
        return super().retire(chunks)


class VulnerableRunner(Runner):
    """Crashes or hangs its worker on a chunk that the world holds `harmful`."""

    def __init__(self, world, node, *arguments):
        super().__init__(*arguments)
        self._world, self._node = world, node

    def run(self, chunks):
        world, host = self._world, self._node.host
        if host.alive and any(world.harmful(host.name[:3], chunk) for chunk in chunks):
            world.harmed.append(host.name)
            if world.harm == "hang":
                world.loop.call_later(HANG_S, world.crash, host.name, world.downtime, context=world.outside.context)
                raise Hang
            world.crash(host.name, world.downtime)
        super().run(chunks)


class SimulatedSidecar:
    """A transfer lands a range at a time, however late, and whether or not anyone still wants it."""

    transport = TRANSPORT_NIXL

    def __init__(self, world, node, memory):
        self.memory, self._world, self._node = memory, world, node
        self.trouble = world.loop.create_future()
        number = str(len(world.nodes))
        self.identity = AttachResponse(sidecar=SidecarAddress(address=number, incarnation=number))
        self.tiers = TierServiceStub(world.network.dial(number))

    async def until_landed(self, call):
        return await call

    async def stay_attached(self, freeze_s, on_change):
        await asyncio.Event().wait()

    def lend(self, starts, ends):
        return self.identity.sidecar

    def recall(self, source):
        """As over NIXL, where a read that has begun cannot be refused."""

    async def pull(self, source, ranges, timeout_ms, patience_ms):
        await asyncio.shield(self._world.outside.spawn(self._move(self._world.nodes[int(source.address)], ranges)))

    async def _move(self, source, ranges):
        rng = self._world.rng
        fate = rng.choice(["quick"] * 6 + ["late", "broken"]) if self._world.bad_transfers else "quick"
        turning_point = rng.randrange(len(ranges))
        for number, (start, offset, length) in enumerate(ranges.tolist()):
            if number == turning_point:
                await asyncio.sleep(rng.random() * (3 * TRANSFER_TIMEOUT_S if fate == "late" else 0.01))
                if fate == "broken" or not source.host.alive:
                    raise rpc_error(grpc.StatusCode.UNAVAILABLE, "the transfer broke")
            self._node.check_landing(offset)
            self.memory[offset : offset + length] = source.sidecar.memory[start : start + length]


class Node:
    """One life of one worker."""

    def __init__(self, world, address):
        rng, role = world.rng, address[:3]
        size = rng.randint(1, 5)
        spare, drafts = rng.choice([0, 0, 1, 8]), rng.random() < 0.5
        limits = Limits(
            max_batch_size=rng.choice([1, 3, 8, 8]),
            max_num_tokens=rng.choice([3, 7, 32] if world.windows == DENSE else [1, 2, 3, 32]),
            max_seq_len=LONGEST,
            block_reuse=rng.random() < 0.8,
            draft_slots=2 * drafts,
            max_drafts=2 * drafts,
            stages=rng.choice([1, 1, 1, 2, 3]),
        )
        limits, spare = replace(limits, **world.limits), world.spare_blocks or spare
        groups, demand = toy_groups(world.windows, drafts), limits.demand(size)
        sizes = [group.kind.peak(demand, LONGEST) + spare for group in groups]
        self.blocks = WatchedBlockManager(groups, sizes, demand, world.lookahead)
        self.kv, memory = toy_pool(self.blocks)
        self.counters = Counters()
        model, draft_model = (ToyModel(self.kv.regions_of(o), world.windows, errs=o == DRAFT) for o in (TARGET, DRAFT))
        drafter = DraftTarget(draft_model, 64, LONGEST, False)
        speculation = Speculation(drafter, 2, LONGEST, len(VOCABULARY)) if drafts else None
        self.scheduler = WatchedScheduler(self.blocks, limits, self.counters)
        runner = VulnerableRunner(world, self, model, self.kv, speculation, self.counters, StepCosts(LONGEST))
        engine = Engine(self.scheduler, runner, overlap=rng.random() < 0.7)
        fingerprint = Fingerprint(tokenizer=VOCABULARY.digest, protocol=PROTOCOL)
        core = Core(engine, VOCABULARY, None, [self.kv.layout], fingerprint, self.counters, world.loop.time)

        self._world, self._exit = world, ExitStack()
        self.sidecar = SimulatedSidecar(world, self, memory)
        self.worker = Worker(role, CtxRole if role == "ctx" else GenRole, world.config)
        self.host = world.network.hosts[address] = Host(world.loop, address)
        self.host.servicers = [
            (CtxServices if role == "ctx" else GenService)(self.worker),
            self.worker,
            self.worker.lender,
            serve_tiers(self, world.config.section(role).kv_cache_config, world.disk, self._exit),
        ]
        world.network.hosts[self.sidecar.identity.sidecar.address] = self.host
        self.life = self.host.spawn(self._live(core))

    async def _live(self, core):
        await race(self.worker.work(core, [self.sidecar]), self.worker.beat())

    def check_landing(self, offset):
        group, region = [(g, r) for g, r in enumerate(self.kv.layout.regions) if r.offset <= offset][-1]
        block = (offset - region.offset) // region.block_bytes
        owners = [allocation for allocation in self.blocks.allocations if block in allocation.tables[group].blocks]
        incoming = {each.allocation for each in self.scheduler.batch.incoming}
        if self.host.alive and not (len(owners) == 1 and owners[0] in incoming):
            self._world.faults.append(f"a transfer landed in block {block} of {self.host.name}, which is not its own")

    def check_ownership(self):
        batch, allocations = self.scheduler.batch, self.blocks.allocations
        leases = getattr(self.worker.role, "_leases", {})
        owned = [each.allocation for each in (*batch.running.values(), *batch.incoming)]
        assert {lease._allocation for lease in leases.values() if lease._allocation} == batch.detached.keys()
        on_offer = {key for key, lease in leases.items() if lease._offer and not lease._ended}
        assert not on_offer & {(queued.answer.job.id, queued.answer.index) for queued in batch.queue}
        owned += batch.detached
        ended = {c.allocation for step in self.scheduler.steps for c in step if c.answer not in batch.running}
        assert Counter([*owned, *ended]) == Counter(allocations)

        for group, allocator in enumerate(self.blocks.allocators):
            tables = [allocation.tables[group] for allocation in allocations]
            held = Counter(block for table in tables for block in table.held)
            held.update(block for loan in batch.loans for block in loan.runs[group].blocks)
            assert [held[block] for block in range(allocator.size)] == allocator.holders
            idle = [*allocator._empty, *allocator._cached, *allocator._passed]
            assert sorted([*held, *idle]) == list(range(allocator.size))
            assert allocator.quotas == sum(getattr(table, "quota", 0) for table in tables) and allocator.available >= 0
            for table in (allocation.tables[group] for allocation in owned):
                if isinstance(table, StateTable):
                    to_be_written = [*table.ring, *(block for at, block in table.kept.items() if at > table.computed)]
                    assert not any(block in allocator.index for block in to_be_written)
                else:
                    to_be_written = table.blocks[self.blocks.demand.blocks_for(table.computed) :]
                assert all(held[block] == 1 for block in to_be_written if block >= 0)


@dataclass
class Client:
    jobs: list
    n: int
    outputs: dict = field(default_factory=dict)  # by (job, choice)
    endings: list = field(default_factory=list)  # (job, choice, usage)
    cached_counts: set = field(default_factory=set)  # (job, cached_tokens), from every update
    error: RequestError | None = None
    task: asyncio.Task | None = None


class World:
    def __init__(self, seed, windows=DENSE, limits=None, spare_blocks=None, **keys):
        """Each worker draws its own limits and the size of its pool, but for what is given here."""
        self.windows, self.limits, self.spare_blocks = windows, limits or {}, spare_blocks
        self.rng = random.Random(seed)
        self.loop = VirtualLoop(self.rng)
        self.network = Network(self.loop, self.rng)
        self.config = parse_config(
            {
                "context_servers": {"urls": list(WORKERS[:2])},
                "generation_servers": {"urls": list(WORKERS[2:])},
                "cache_transceiver_config": {"kv_transfer_timeout_ms": 1000 * TRANSFER_TIMEOUT_S},
                "max_retries": 1000,
                "worker_wait_ms": 600_000,
                "drain_timeout_ms": 150,
                **keys,
            }
        )
        self.outside = Host(self.loop, "outside")  # never frozen, never killed
        self.nodes, self.clients, self.trace, self.faults = [], [], [], []
        self.bad_transfers = False
        self.lookahead = 0  # of the workers that start from now on
        self.disk = SimulatedDisk(self.config.generation_servers.kv_cache_config.disk_cache_size or 0)
        self.harmful = lambda role, chunk: False
        self.harm, self.downtime, self.harmed = "crash", 1, []
        self.routers = []
        self.loop.set_exception_handler(lambda loop, context: self.faults.append(context))

    def start(self, monkeypatch):
        for module in ("kvbaton_router.workers.link", "kvbaton_engine.worker.channels"):
            monkeypatch.setattr(f"{module}.dial", self.network.dial)
        stopwatch = accumulate(self.rng.random() / 200 for _ in count())  # so that workers measure all sorts of costs
        monkeypatch.setattr("kvbaton_engine.runner.perf_counter", stopwatch.__next__)
        monkeypatch.setattr("kvbaton_engine.scheduling.step_timer.monotonic", self.loop.time)
        self.current = {}
        for address in WORKERS:
            self._start_worker(address)
        self.start_router()

    def living(self):
        return [node for node in self.current.values() if node.host.alive]

    def submit(self, jobs, n=1, pause=0):
        client = Client(jobs, n)
        client.task = self.router.spawn(self._read(self.dispatcher, client, pause))
        self.clients.append(client)
        return client

    def crash(self, address, downtime):
        if (node := self.current[address]).host.alive:
            self._kill(node.host, node.life)
            self.loop.call_later(downtime, self._start_worker, address, context=self.outside.context)

    def drain(self, address):
        async def drain_and_exit(node):
            await node.worker.drain()
            if self.current[address] is node:
                self.crash(address, downtime=0.05)

        self.current[address].host.spawn(drain_and_exit(self.current[address]))

    def crash_router(self):
        self._kill(self.router, self._routing, *(client.task for client in self.clients))
        self.start_router()

    def start_router(self):
        """Later requests go to this one."""

        async def route(fleet):
            async with fleet:
                await asyncio.Event().wait()

        self.router = Host(self.loop, "router")
        self.routers.append(self.router)
        self.dispatcher = Dispatcher(Fleet(self.config, VOCABULARY), self.config)
        self._routing = self.router.spawn(route(self.dispatcher.fleet))
        self.loop.run_for(0)

    def check_ownership(self):
        assert not self.faults, self.faults
        for node in self.living():
            assert not node.life.done(), node.life.exception()
            node.check_ownership()

    def settle(self):
        """Runs until every request has ended, and every worker is free."""

        def busy():
            return not all(client.task.done() for client in self.clients) or any(
                node.blocks.allocations
                or node.blocks.in_use
                or node.scheduler.waiting
                or node.worker._tickets
                or node.worker._reservations
                for node in self.living()
            )

        wait, deadline = 0.05, self.loop.now + 300
        while busy():
            assert self.loop.now < deadline, "a request hangs, or a pool does not come clean"
            self.loop.run_for(wait := wait * 1.5)
            self.check_ownership()

    def close(self):
        for host in (*self.routers, *(node.host for node in self.nodes)):
            host.alive, host.thaws_at = False, 0
        for _ in range(2):  # a task may start another as it ends
            for task in self.loop.tasks:
                task.cancel()
            self.loop.run_for(60)
        self.loop.close()

    def _kill(self, host, *tasks):
        host.alive = False
        self.network.drop(host.name)
        for task in tasks:
            task.cancel()

    def _start_worker(self, address):
        self.current[address] = Node(self, address)
        self.nodes.append(self.current[address])

    async def _read(self, dispatcher, client, pause):
        try:
            async with dispatcher.run(client.jobs, client.n) as run:
                async for number, update in run:
                    output = client.outputs.setdefault((number, update.choice), [])
                    assert update.offset == len(output)
                    output += [token.id for token in update.tokens]
                    client.cached_counts.add((number, update.usage.cached_tokens))
                    self.trace.append((self.loop.now, number, update.choice, len(output)))
                    if update.finish_reason:
                        client.endings.append((number, update.choice, update.usage))
                    if pause:
                        await asyncio.sleep(pause)
        except RequestError as error:
            client.error = error
