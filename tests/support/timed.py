"""A large cluster on a virtual clock: the real router and workers, around a model that only takes a GPU's time."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise
from types import SimpleNamespace

from kvbaton.config import parse_config
from kvbaton.kv.fingerprint import PROTOCOL
from kvbaton.v1.job_pb2 import Token
from kvbaton.v1.transfer_pb2 import TRANSPORT_NIXL, AttachResponse
from kvbaton.v1.worker_pb2 import Counters, Fingerprint
from kvbaton_ctx.role import CtxRole
from kvbaton_ctx.service import CtxServices
from kvbaton_engine.backends.base import Ruling
from kvbaton_engine.engine import Engine
from kvbaton_engine.runner import Runner
from kvbaton_engine.scheduling.limits import Limits
from kvbaton_engine.scheduling.scheduler import Scheduler
from kvbaton_engine.scheduling.step_costs import StepCosts
from kvbaton_engine.worker.core import Core
from kvbaton_engine.worker.server import Worker
from kvbaton_gen.role import GenRole
from kvbaton_gen.service import GenService
from kvbaton_router.dispatch.dispatcher import Dispatcher
from kvbaton_router.workers.fleet import Fleet
from support.toy import VOCABULARY, toy_job, toy_manager, toy_pool
from support.virtual import Host, Network, VirtualLoop

# About a 30B model on one H100. The workers are told none of it, and their `doubling_position` is off by half.
WEIGHTS_S, ROW_S, KV_READ_S, ATTENTION_S = 0.020, 0.000_1, 1e-7, 4e-9
DOUBLING_POSITION = 12_000
TRANSFER_S = 0.005
LIMITS = Limits(max_batch_size=16, max_num_tokens=4096, max_seq_len=16_384)
TOKENS_PER_BLOCK, BLOCKS = 256, 512


class TimedLoop(VirtualLoop):
    """A call in an executor lasts for as long as it says that it has `spent`."""

    def __init__(self):
        super().__init__(rng=None)
        self.spent = 0.0
        self._calls = {}  # by executor, the running one first

    def thread_time(self):
        return self.now + self.spent

    def run_in_executor(self, executor, function, *args):
        calls = self._calls.setdefault(executor, deque())
        calls.append((function, args, done := self.create_future()))
        if len(calls) == 1:
            self.call_soon(self._begin, calls)
        return done

    def _begin(self, calls):
        function, args, _ = calls[0]
        result = function(*args)
        self.call_later(self.spent, self._end, calls, result)
        self.spent = 0.0

    def _end(self, calls, result):
        if not (done := calls.popleft()[2]).done():
            done.set_result(result)
        if calls:
            self._begin(calls)


class QuickNetwork(Network):
    def delay(self):
        return 0.0002


class TimedModel:
    """A pass is bound by reading the weights or by its arithmetic, whichever is slower, and varies by a tenth."""

    def __init__(self, loop, rng):
        self._loop, self._rng = loop, rng

    def forward(self, spans):
        products = max(WEIGHTS_S, ROW_S * sum(len(span.tokens) for span in spans))
        attention = sum((KV_READ_S + ATTENTION_S * len(s.tokens)) * (s.start + len(s.tokens) / 2) for s in spans)
        self._loop.spent += (products + attention) * self._rng.uniform(1, 1.1)
        return SimpleNamespace(verify=lambda trials: [Ruling(tokens=[Token(id=1)] * len(t.draws)) for t in trials])


class TimedSidecar:
    transport, identity = TRANSPORT_NIXL, AttachResponse()

    def __init__(self, loop):
        self.trouble = loop.create_future()

    async def stay_attached(self, freeze_s, on_change):
        await asyncio.Event().wait()

    def lend(self, starts, ends):
        return self.identity.sidecar

    def recall(self, source):
        pass

    async def pull(self, source, ranges, timeout_ms, patience_ms):
        await asyncio.sleep(TRANSFER_S)


@dataclass
class Timing:
    """What a client saw of one request."""

    sent: float
    arrivals: list = field(default_factory=list)
    cached_tokens: int = 0

    @property
    def ttft(self):
        return self.arrivals[0] - self.sent

    @property
    def tpot(self):
        return (self.arrivals[-1] - self.arrivals[0]) / max(1, len(self.arrivals) - 1)

    @property
    def max_pause(self):
        return max((b - a for a, b in pairwise(self.arrivals)), default=0)


class TimedWorld:
    def __init__(self, monkeypatch, ctx, gen, **keys):
        self.loop, self._rng = TimedLoop(), random.Random(0)
        self._network = QuickNetwork(self.loop, self._rng)
        for module in ("kvbaton_router.workers.link", "kvbaton_engine.worker.channels"):
            monkeypatch.setattr(f"{module}.dial", self._network.dial)
        monkeypatch.setattr("kvbaton_engine.runner.perf_counter", self.loop.thread_time)
        monkeypatch.setattr("kvbaton_engine.scheduling.step_timer.monotonic", self.loop.time)

        ctxs, gens = ([f"{role}:{n + 1}" for n in range(count)] for role, count in (("ctx", ctx), ("gen", gen)))
        sections = {"context_servers": {"urls": ctxs, "num_instances": ctx}, "generation_servers": {"urls": gens}}
        self._config = parse_config(sections | {"freeze_timeout_ms": 10**9, "max_pending_choices": 10**6} | keys)
        self.counters = {address: self._start_worker(address) for address in (*ctxs, *gens)}
        self._router = Host(self.loop, "router")
        self._dispatcher = Dispatcher(Fleet(self._config, VOCABULARY), self._config)
        self._router.spawn(self._dispatcher.fleet.__aenter__())
        self._clients = []
        self.loop.run_for(0.1)

    def new_prompt(self, length):
        """No cache has a block of it."""
        return [*self._rng.choices(range(1, len(VOCABULARY)), k=8), *[1] * (length - 8)]

    def ask(self, prompt, max_tokens):
        timing = Timing(self.loop.now)
        self._clients.append(self._router.spawn(self._read(toy_job(prompt, max_tokens, eos=False), timing)))
        return timing

    def settle(self):
        """Runs until every request has ended."""
        self.loop.run_until_complete(asyncio.gather(*self._clients))

    def close(self):
        for _ in range(2):  # a task may start another as it ends
            for task in self.loop.tasks:
                task.cancel()
            self.loop.run_for(1)
        self.loop.close()

    def _start_worker(self, address):
        role, counters = address[:3], Counters()
        blocks = toy_manager(BLOCKS, TOKENS_PER_BLOCK, rows_in_flight=2 * LIMITS.max_num_tokens)
        kv, _ = toy_pool(blocks)
        runner = Runner(TimedModel(self.loop, self._rng), kv, None, counters, StepCosts(DOUBLING_POSITION))
        engine = Engine(Scheduler(blocks, LIMITS, counters), runner)
        fingerprint = Fingerprint(tokenizer=VOCABULARY.digest, protocol=PROTOCOL)
        core = Core(engine, VOCABULARY, None, [kv.layout], fingerprint, counters, self.loop.time)
        worker = Worker(role, CtxRole if role == "ctx" else GenRole, self._config)
        host = self._network.hosts[address] = Host(self.loop, address)
        host.servicers = [(CtxServices if role == "ctx" else GenService)(worker), worker, worker.lender]
        host.spawn(worker.work(core, [TimedSidecar(self.loop)]))
        return counters

    async def _read(self, job, timing):
        async with self._dispatcher.run([job], 1) as run:
            async for _, update in run:
                timing.arrivals += [self.loop.now] * len(update.tokens)
                timing.cached_tokens = update.usage.cached_tokens
