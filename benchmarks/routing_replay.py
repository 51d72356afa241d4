"""Replays a trace through each routing policy, with the real index and block pools and no model.

    python benchmarks/routing_replay.py conversation_trace.jsonl

The format is that of Mooncake's FAST'25 traces (Qin et al.; github.com/kvcache-ai/Mooncake, Apache-2.0): a JSON object
on each line, whose `timestamp` is in milliseconds and whose `hash_ids` each stand for one block of the prompt and all
before it. Here an id is one token and a block holds one token, so work and capacity are counted in trace blocks.
"""

import argparse
import asyncio
import heapq
import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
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
from kvbaton_router.workers.routing import POLICIES

Trace = Sequence[tuple[float, list[int]]]  # (arrival in seconds, the prompt's blocks), in order


@dataclass
class Request:
    arrival: float
    blocks: list[int]
    load: int  # as the router estimated it
    expected: Sequence[Name]


class Worker:
    """A ctx that prefills one prompt at a time, with a router's view of it: `load` and `cache`."""

    def __init__(self, blocks: int, seconds_per_block: float) -> None:
        self.load, self.cache = 0, CacheIndex()
        self.queue: deque[Request] = deque()
        self.computed = 0
        self._seconds_per_block = seconds_per_block
        group = KvGroup(TARGET, 0, Full(model=None, declared=None, element_bytes=0))  # its blocks hold no bytes
        self._blocks = BlockManager([group], [blocks], Demand(tokens_per_block=1, rows_in_flight=blocks))
        self._feed = CacheFeed(self._blocks, max_seq_len=blocks, on_news=lambda: None)
        self._allocation: Allocation | None = None
        self._report()

    def send(self, arrival: float, blocks: list[int], prompt: HashedPrompt) -> None:
        self.queue.append(Request(arrival, blocks, self.cache.match(prompt).uncached, self.cache.expect(prompt)))
        self.load += self.queue[-1].load

    def begin(self) -> float:
        """Starts on the first in the queue, and returns how long it will take."""
        blocks = self.queue[0].blocks
        self._allocation = self._blocks.allocate(BlockRequest(blocks, scope="", reuse=len(blocks), slots=len(blocks)))
        if self._allocation is None:
            raise SystemExit(f"a prompt of {len(blocks)} blocks does not fit a pool of {self._blocks.total}")
        self._report()
        self.computed += len(blocks) - self._allocation.computed
        return (len(blocks) - self._allocation.computed) * self._seconds_per_block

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
            self.cache.apply(news)


@dataclass(frozen=True)
class Result:
    hit_rate: float
    imbalance: float  # the busiest worker's computed blocks, over the mean
    waits: list[float]  # from arrival to the end of the prefill, in seconds, sorted


async def replay(trace: Trace, policy_name: str, count: int, blocks: int, busy: float) -> Result:
    """`busy` is the share of the time that the workers would be computing if nothing were cached."""
    total = sum(len(prompt) for _, prompt in trace)
    seconds_per_block = busy * count * (trace[-1][0] - trace[0][0]) / total
    policy, workers = POLICIES[policy_name](), [Worker(blocks, seconds_per_block) for _ in range(count)]
    endings: list[tuple[float, int]] = []  # a heap of (time, worker)
    waits = []

    def run_until(time: float) -> None:
        while endings and endings[0][0] <= time:
            now, number = heapq.heappop(endings)
            waits.append(now - workers[number].finish().arrival)
            if workers[number].queue:
                heapq.heappush(endings, (now + workers[number].begin(), number))

    for arrival, tokens in trace:
        run_until(arrival)
        prompt = HashedPrompt(Job(prompt=tokens))
        if policy.reads_caches:
            await prompt.hash_blocks({worker.cache.blocking for worker in workers})
        worker = policy.pick(workers, prompt)
        worker.send(arrival, tokens, prompt)
        if len(worker.queue) == 1:
            heapq.heappush(endings, (arrival + worker.begin(), workers.index(worker)))
    run_until(float("inf"))
    computed = [worker.computed for worker in workers]
    return Result(1 - sum(computed) / total, max(computed) * count / sum(computed), sorted(waits))


def read_trace(path: Path) -> Trace:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    return sorted(((row["timestamp"] / 1000, row["hash_ids"]) for row in rows), key=lambda row: row[0])


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--blocks", type=int, default=4000, help="in each worker's pool")
    parser.add_argument("--busy", type=float, default=0.8, help="the workers' utilisation if nothing were cached")
    options = parser.parse_args()
    trace = read_trace(options.trace)

    print(f"{'':18} {'blocks hit':>10} {'most work / mean':>17} {'median TTFT':>12} {'p99 TTFT':>9}")
    for name in POLICIES:
        result = await replay(trace, name, options.workers, options.blocks, options.busy)
        median, tail = (result.waits[int(share * len(result.waits))] for share in (0.5, 0.99))
        print(f"{name:18} {result.hit_rate:10.1%} {result.imbalance:17.3f} {median:10.2f} s {tail:7.2f} s")
    shared = await replay(trace, "round_robin", 1, options.workers * options.blocks, options.busy)
    print(f"{'one shared cache':18} {shared.hit_rate:10.1%}")


if __name__ == "__main__":
    asyncio.run(main())
