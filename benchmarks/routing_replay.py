"""Replays a trace through each routing policy, with the real index, block pools and loans, and no model.

    python benchmarks/routing_replay.py conversation_trace.jsonl

The format is that of Mooncake's FAST'25 traces (Qin et al.; github.com/kvcache-ai/Mooncake, Apache-2.0): a JSON object
on each line, whose `timestamp` is in milliseconds and whose `hash_ids` each stand for one block of the prompt and all
before it. Here an id is one token and a block holds one token, so work and capacity are counted in trace blocks.
"""

import argparse
import asyncio
import heapq
import json
import sys
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from kvbaton.kv.block_hash import Name
from kvbaton.v1.job_pb2 import Job
from kvbaton_engine.kv_cache.block_manager import BlockManager
from kvbaton_engine.kv_cache.block_table import Allocation
from kvbaton_engine.kv_cache.claims import BlockRequest
from kvbaton_engine.kv_cache.demand import Demand
from kvbaton_engine.kv_cache.groups import TARGET, KvGroup
from kvbaton_engine.kv_cache.kinds import Full
from kvbaton_engine.worker.cache_feed import CacheFeed
from kvbaton_router.workers.cache_index import CacheIndex, HashedPrompt
from kvbaton_router.workers.holders import find_holders, peers_for
from kvbaton_router.workers.routing import POLICIES, PULLED_TOKEN_LOAD

Trace = Sequence[tuple[float, list[int]]]  # (arrival in seconds, the prompt's blocks), in order
GROUP = KvGroup(TARGET, 0, Full(model=None, declared=None, element_bytes=0))  # its blocks hold no bytes


@dataclass
class Request:
    arrival: float
    blocks: list[int]
    load: int  # as the router estimated it
    expected: Sequence[Name]
    fetched: int  # blocks


class Tier:
    """A model of one disk tier that all the workers share: the blocks that were used last."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def find(self, blocks: list[int]) -> int:
        return len(list(takewhile(self._blocks.__contains__, blocks)))

    def store(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._size:
            self._blocks.popitem(last=False)


class Worker:
    """A ctx that prefills one prompt at a time, with a router's view of it: `load` and `cache`."""

    def __init__(self, blocks: int) -> None:
        self.load, self.cache = 0, CacheIndex()
        self.queue: deque[Request] = deque()
        self.computed = 0
        self.news_seconds = 0.0  # that the router has spent on its reports
        self._blocks = BlockManager([GROUP], [blocks], Demand(tokens_per_block=1, rows_in_flight=blocks))
        self._feed = CacheFeed(self._blocks, max_seq_len=blocks, on_news=lambda: None)
        self._allocation: Allocation | None = None
        self._report()

    def lend(self, blocks: list[int]) -> int:
        """Returns how many of them it has."""
        if (loan := self._blocks.find_loan(BlockRequest(blocks, "", len(blocks)), reader_block=1)) is None:
            return 0
        loan.hold()
        loan.free()
        return loan.end

    def fetch(self, blocks: list[int]) -> int:
        """Brings these into its cache, and returns how many it lacked."""
        allocation = self._blocks.allocate(BlockRequest(blocks, "", len(blocks), len(blocks), pulled=True))
        if allocation is None:
            return 0
        lacked = range(allocation.computed, len(blocks))
        self._blocks.receive(allocation, blocks, {GROUP.name: lacked})
        self._blocks.free(allocation)
        self._report()
        return len(lacked)

    def begin(self) -> int:
        """Starts on the first in the queue, and returns how many blocks it has to compute."""
        blocks = self.queue[0].blocks
        self._allocation = self._blocks.allocate(BlockRequest(blocks, scope="", reuse=len(blocks), slots=len(blocks)))
        if self._allocation is None:
            raise SystemExit(f"a prompt of {len(blocks)} blocks does not fit a pool of {self._blocks.total}")
        self._report()
        self.computed += len(blocks) - self._allocation.computed
        return len(blocks) - self._allocation.computed

    def finish(self) -> Request:
        request = self.queue.popleft()
        self._blocks.advance(self._allocation, request.blocks, len(request.blocks), tail=False)
        self._blocks.free(self._allocation)
        self._report()
        self.load -= request.load
        self.cache.stop_expecting(request.expected)
        return request

    def _report(self) -> None:
        while (news := self._feed.take()) is not None:
            began = time.thread_time()
            self.cache.apply(news)
            self.news_seconds += time.thread_time() - began


@dataclass(frozen=True)
class Result:
    hit_rate: float
    fetch_rate: float  # the share of all blocks that came from a peer or the tier
    imbalance: float  # the busiest worker's computed blocks, over the mean
    waits: list[float]  # from arrival to the end of the prefill, in seconds, sorted
    router_seconds: float  # of CPU for each request: hashing, looking up, picking, and taking in the workers' reports
    index_names: int  # at the end
    index_bytes: int


async def replay(
    trace: Trace, policy_name: str, count: int, blocks: int, busy: float, peer_reads: bool = False, tier_blocks: int = 0
) -> Result:
    """`busy` is the share of the time that the workers would be computing if nothing were cached.

    A fetch takes none of a worker's time, and adds to its own request's wait as routing.py reckons it.
    """
    total = sum(len(prompt) for _, prompt in trace)
    seconds_per_block = busy * count * (trace[-1][0] - trace[0][0]) / total
    policy, workers, tier = POLICIES[policy_name](), [Worker(blocks) for _ in range(count)], Tier(tier_blocks)
    endings: list[tuple[float, int]] = []  # a heap of (time, worker)
    waits, all_fetched, router_seconds = [], 0, 0.0

    def begin(now: float, number: int) -> None:
        heapq.heappush(endings, (now + workers[number].begin() * seconds_per_block, number))

    def run_until(end: float) -> None:
        while endings and endings[0][0] <= end:
            now, number = heapq.heappop(endings)
            request = workers[number].finish()
            tier.store(request.blocks)
            waits.append(now - request.arrival + request.fetched * PULLED_TOKEN_LOAD * seconds_per_block)
            if workers[number].queue:
                begin(now, number)

    for arrival, tokens in trace:
        run_until(arrival)
        began, prompt = time.thread_time(), HashedPrompt(Job(prompt=tokens))
        if policy.reads_caches or peer_reads:
            await prompt.hash_blocks({worker.cache.blocking for worker in workers})
        holders = find_holders(workers, prompt) if peer_reads else []
        held = holders[0].tokens if holders else 0
        worker = policy.pick(workers, prompt)
        peers, load = peers_for(worker, holders, prompt), min(worker.cache.match(prompt).uncached, len(tokens) - held)
        expected = worker.cache.expect(prompt)
        router_seconds += time.thread_time() - began

        end = max(tier.find(tokens), peers[0].worker.lend(tokens) if peers else 0)
        all_fetched += (fetched := worker.fetch(tokens[:end]) if end else 0)
        worker.queue.append(Request(arrival, tokens, max(1, load), expected, fetched))
        worker.load += worker.queue[-1].load
        if len(worker.queue) == 1:
            begin(arrival, workers.index(worker))
    run_until(float("inf"))

    computed, indexes = [worker.computed for worker in workers], [worker.cache.stored for worker in workers]
    return Result(
        hit_rate=1 - sum(computed) / total,
        fetch_rate=all_fetched / total,
        imbalance=max(computed) * count / sum(computed),
        waits=sorted(waits),
        router_seconds=(router_seconds + sum(worker.news_seconds for worker in workers)) / len(trace),
        index_names=sum(map(len, indexes)),
        index_bytes=sum(sys.getsizeof(names) + sum(map(sys.getsizeof, names)) for names in indexes),
    )


def ceiling(trace: Trace) -> float:
    """The hit rate if no block were ever computed twice."""
    return 1 - len({block for _, prompt in trace for block in prompt}) / sum(len(prompt) for _, prompt in trace)


def read_trace(path: Path) -> Trace:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    return sorted(((row["timestamp"] / 1000, row["hash_ids"]) for row in rows), key=lambda row: row[0])


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--blocks", type=int, default=4000, help="in each worker's pool")
    parser.add_argument("--busy", type=float, default=0.8, help="the workers' utilisation if nothing were cached")
    parser.add_argument("--peer-reads", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--tier-blocks", type=int, default=0, help="in one tier that the workers share")
    options = parser.parse_args()
    trace = read_trace(options.trace)

    print(f"{'':16} blocks hit  fetched  most work / mean  median TTFT  p99 TTFT  router's CPU  index")
    for name in options.policies:
        sizes = options.workers, options.blocks, options.busy
        result = await replay(trace, name, *sizes, options.peer_reads, options.tier_blocks)
        median, tail = (result.waits[int(share * len(result.waits))] for share in (0.5, 0.99))
        print(
            f"{name:16} {result.hit_rate:10.2%} {result.fetch_rate:8.1%} {result.imbalance:17.3f} {median:10.2f} s "
            f"{tail:7.2f} s {1000 * result.router_seconds:10.2f} ms  "
            f"{result.index_names} names in {result.index_bytes / 1e6:.1f} MB"
        )
    print(f"{'the ceiling':16} {ceiling(trace):10.2%}")


if __name__ == "__main__":
    asyncio.run(main())
